"""Which backend serves a call."""

import importlib.util
import os
from typing import NamedTuple

import torch
from torch import Tensor

from gat_sparse.ops import device_check
from gat_sparse.private import COMPILES_KERNELS, is_recording, is_transforming

BACKENDS = ("auto", "numba", "triton", "scatter")
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_TRITON_TAKES_CPU = os.environ.get("TRITON_INTERPRET") == "1"
_CPU_BACKEND = "numba"


class Choice(NamedTuple):
    backend: str
    reason: str


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")


def _mode_obstacle() -> str | None:
    if is_recording():
        return "export and tracing record only torch's own operations"
    if not COMPILES_KERNELS and torch.compiler.is_compiling():
        return "torch.compile keeps the kernels from torch 2.10"
    if is_transforming():
        return "torch.func and forward-mode differentiation cannot see into a kernel"
    return None


def _device_obstacle(backend: str, x: Tensor) -> str | None:
    if backend == "numba":
        return None if x.is_cpu else f"the tensors are on {x.device}"
    if not _HAS_TRITON:
        return "Triton is not installed"
    if torch.version.hip and x.is_cuda:
        return "the Triton kernels are launched in a way that holds only on NVIDIA GPUs"
    if not (x.is_cuda or (x.is_cpu and _TRITON_TAKES_CPU)):
        return f"the tensors are on {x.device}"
    return "the Triton kernels have no fp64" if x.dtype == torch.float64 else None


def check_kernels(backend: str, tensor: Tensor) -> None:
    obstacle = _device_obstacle(backend, tensor) if backend in ("numba", "triton") else "it has no kernels"
    if obstacle is not None:
        raise ValueError(f'backend="{backend}" cannot serve this call: {obstacle}')


def choose(requested: str, x: Tensor, obstacle: str | None = None) -> Choice:
    """`obstacle` is the caller's own reason, if any, why no kernel will do."""
    if requested != "auto":
        check_backend(requested)
    if requested == "scatter":
        return Choice("scatter", "it was asked for")
    backend = requested if requested != "auto" else "triton" if x.is_cuda else _CPU_BACKEND
    obstacle = obstacle or _mode_obstacle() or _device_obstacle(backend, x)
    if obstacle is None and backend == "triton":
        obstacle = device_check.obstacle(x.device, requested == "auto")
    if obstacle is None:
        return Choice(backend, "it is this device's fused backend" if requested == "auto" else "it was asked for")
    if requested != "auto":
        raise RuntimeError(f'backend="{requested}" cannot serve this call: {obstacle}. Use backend="auto".')
    return Choice("scatter", obstacle)
