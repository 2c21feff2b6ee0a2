"""The vector registers of the processor that Numba compiles for, which its settings can make a lesser one."""

import platform

import numba
from llvmlite.binding import get_host_cpu_name
from numba.core.codegen import get_host_cpu_features

NAME = get_host_cpu_name() if numba.config.CPU_NAME is None else numba.config.CPU_NAME
_LISTED = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
FEATURES = frozenset(feature[1:] for feature in _LISTED.split(",") if feature.startswith("+"))
VECTOR_BYTES = 64 if "avx512f" in FEATURES else 32 if "avx" in FEATURES else 16
REGISTERS = 32 if VECTOR_BYTES == 64 or platform.machine().lower() in ("aarch64", "arm64") else 16
