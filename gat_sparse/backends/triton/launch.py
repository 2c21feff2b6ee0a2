"""The one place where kernels are built and started.

On small graphs a step is bound by the host, and Triton's dispatch costs several times the launch itself.
So it only builds each variant, and launches go straight to the compiled kernel.
"""

from collections.abc import Iterable
from operator import attrgetter, methodcaller
from typing import Any

import torch
import triton
from torch import Tensor

from gat_sparse import private
from gat_sparse.backends.interface import KernelError
from gat_sparse.backends.triton.tensors import NAMES, Tensors

_dtype_of, _address_of = attrgetter("dtype"), methodcaller("data_ptr")
_built: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any,
    grid: tuple[int, int],
    tensors: tuple[Tensor, ...] | dict[str, Tensor],
    numbers: tuple[float, ...],
    constants: tuple[Any, ...],
    warps: int = 4,
    registers: int | None = None,
) -> None:
    """Runs `kernel(*tensors, *numbers, *constants)` on the current stream of the first tensor's device.

    A dict of tensors becomes one `Tensors`, and they must be `aligned`. A variant is known by its dtypes and constants
    alone, so the kernel must name each integer, and any other tensor that can be misaligned, in `do_not_specialize`.
    """
    if not grid[0]:
        return
    names, values = (tuple(tensors), tuple(tensors.values())) if isinstance(tensors, dict) else ((), tensors)
    device = values[0].get_device()
    if device >= 0 and device != private.current_device():
        with torch.cuda.device(device):
            return launch(kernel, grid, tensors, numbers, constants, warps, registers)

    variant = kernel.fn, device, warps, registers, constants, names, *map(_dtype_of, values)
    compiled = _built.get(variant)
    if compiled is None:
        arguments = *_pack(names, values), *numbers, *constants
        if not isinstance(kernel, triton.JITFunction):  # TRITON_INTERPRET=1
            return kernel[grid](*arguments)
        compiled = _built[variant] = build(kernel, arguments, warps, registers)
    addresses = _pack(names, map(_address_of, values))
    compiled[(*grid, 1)](*addresses, *numbers, *constants, stream=private.current_stream_handle(device))


def _pack(names: tuple[str, ...], values: Iterable[Any]) -> Iterable[Any]:
    return (Tensors._make(map(dict(zip(names, values, strict=True)).get, NAMES)),) if names else values


def build(kernel: Any, arguments: tuple[Any, ...], warps: int, registers: int | None) -> Any:
    """Compiles and loads a variant."""
    try:
        # Left to fuse multiplies and adds itself, the compiler rounds one logit differently in each kernel.
        compiled = kernel.warmup(
            *arguments, grid=(1,), num_warps=warps, enable_fp_fusion=False, sanitize_overflow=False, maxnreg=registers
        )
        if hasattr(compiled, "result"):  # a future, under `triton.AsyncCompileMode`
            compiled = compiled.result()
        compiled[1, 1, 1]  # loads it
    except Exception as error:
        raise KernelError.describing(f"Triton could not build or load the kernel {kernel.__name__}", error) from error
    return compiled


def aligned(tensor: Tensor) -> Tensor:
    """A slice can start anywhere. A variant for it would load more slowly, and add in another order."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
