"""Runs Triton's compiled NVIDIA kernels on CPU tensors, through Triton's own launcher. See README.md."""

import ctypes
import os
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

from tests.gpusim import ptx
from tests.gpusim.library import build

_kernels: list[tuple[str, ptx.Kernel]] = []
_machine: ctypes.CDLL


def install(architecture: int = 90) -> None:
    """From now on `kernel[grid](...)` compiles for `sm_<architecture>` and is simulated. One thread at a time."""
    global _machine
    library = build()
    _machine = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    os.environ["TRITON_LIBCUDA_PATH"] = str(library.parent)
    driver = nvidia.CudaDriver()
    driver.get_current_target = lambda: GPUTarget("cuda", architecture, 32)
    driver.get_current_device = lambda: 0
    driver.get_current_stream = torch._C._cuda_getCurrentRawStream = lambda _device: 0
    driver.utils.load_binary = lambda *_: (1, ctypes.addressof(_kernels[-1][1]), 0, 0, 1024)
    driver.utils.unload_module = lambda _module: None
    triton.runtime.driver.set_active(driver)

    @triton.knobs.runtime.kernel_load_start_hook.add
    def decode(_module: object, _function: object, name: str, files: dict[str, str], _hash: str) -> None:
        _kernels.append((name, ptx.decode(Path(files[f"{name}.ptx"]).read_text())))

    def data_ptr(tensor: torch.Tensor) -> int:
        """A kernel may touch only the tensors whose addresses were asked for since the last launch."""
        address = torch._C.TensorBase.data_ptr(tensor)
        if tensor.numel():
            span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            _machine.allow(ctypes.c_uint64(address), ctypes.c_uint64(span * tensor.element_size()))
        return address

    torch.Tensor.data_ptr = data_ptr


def check_races(enabled: bool) -> None:
    """On by default. It takes 16 bytes for each byte of a launch's tensors."""
    ctypes.c_int.in_dll(_machine, "check_races").value = enabled


def take_counts() -> dict[str, dict[str, int]]:
    """What each kernel has done since the last call."""
    totals: dict[str, dict[str, int]] = {}
    for name, kernel in _kernels:
        for field in ptx.COUNTS if kernel.launches else ():
            total = totals.setdefault(name, dict.fromkeys(ptx.COUNTS, 0))
            total[field] += getattr(kernel, field)
            setattr(kernel, field, 0)
    return totals
