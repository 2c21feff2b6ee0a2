"""Runs Triton's compiled NVIDIA kernels on CPU tensors, through Triton's own launcher. See README.md."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia
from triton.compiler import CompiledKernel

from tests.gpusim import ptx
from tests.gpusim.library import build

_kernels: list[tuple[str, ptx.Kernel]] = []


@functools.cache
def _machine() -> ctypes.CDLL:
    return ctypes.CDLL(str(build()), ctypes.RTLD_GLOBAL)


def library_folder() -> Path:
    """Where the stand-in for libcuda is. It is built and loaded on first use."""
    return Path(_machine()._name).parent


@functools.cache
def _driver(architecture: int) -> Any:
    driver = nvidia.CudaDriver()
    driver.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda _device: 0
    driver.utils.load_binary = lambda *_: (1, ctypes.addressof(_kernels[-1][1]), 0, 0, 1024)
    driver.utils.unload_module = lambda _module: None
    return driver


def _data_ptr(tensor: torch.Tensor) -> int:
    """A kernel may touch only the tensors whose addresses were asked for since the last launch."""
    address = torch._C.TensorBase.data_ptr(tensor)
    if tensor.numel():
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        _machine().allow(ctypes.c_uint64(address), ctypes.c_uint64(span * tensor.element_size()))
    return address


_init_handles = CompiledKernel._init_handles


def _load(kernel: CompiledKernel) -> None:
    if kernel.module is None:
        _kernels.append((kernel.name, ptx.decode(kernel.asm["ptx"])))
        _init_handles(kernel)


@contextlib.contextmanager
def simulating(architecture: int = 90) -> Iterator[None]:
    """Inside, `kernel[grid](...)` compiles for `sm_<architecture>` and is simulated, one launch at a time.

    Triton remembers a kernel's first target, so a process can have only one architecture.
    """
    with (
        mock.patch.dict(os.environ, TRITON_LIBCUDA_PATH=str(library_folder())),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _device: 0, create=True),
        mock.patch.object(torch.Tensor, "data_ptr", _data_ptr),
        mock.patch.object(CompiledKernel, "_init_handles", _load),
    ):
        triton.runtime.driver.set_active(_driver(architecture))
        check_races(True)
        yield


def check_races(enabled: bool) -> None:
    """On by default. It takes 16 bytes for each byte of a launch's tensors."""
    ctypes.c_int.in_dll(_machine(), "check_races").value = enabled


def has_run(kernel: CompiledKernel) -> bool:
    """Whether it was launched since the last `take_counts`."""
    return ptx.Kernel.from_address(kernel.function).launches > 0


def take_counts() -> dict[str, dict[str, int]]:
    """What each kernel has done since the last call."""
    totals: dict[str, dict[str, int]] = {}
    for name, kernel in _kernels:
        for field in ptx.COUNTS if kernel.launches else ():
            total = totals.setdefault(name, dict.fromkeys(ptx.COUNTS, 0))
            total[field] += getattr(kernel, field)
            setattr(kernel, field, 0)
    return totals
