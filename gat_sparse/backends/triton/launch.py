"""The one place where kernels are started.

On small graphs a step is bound by the host, and Triton's dispatch costs several times the launch itself.
So only the first launch of each variant goes through it; later ones go straight to the compiled kernel.
"""

from typing import Any

import torch
from torch import Tensor

_compiled: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any,
    grid: tuple[int, int],
    tensors: tuple[Tensor | None, ...],
    numbers: tuple[float, ...],
    constants: tuple[Any, ...] = (),
    warps: int = 4,
) -> None:
    """Runs `kernel(tensors, *numbers, *constants)` on the current stream of the first tensor's device.

    The kernel must name its integers in `do_not_specialize`, and each number must keep its type.
    """
    if not grid[0]:
        return
    assert tensors[0] is not None
    device = tensors[0].get_device()
    if device >= 0 and device != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return launch(kernel, grid, tensors, numbers, constants, warps)

    # All that Triton specialises on: dtypes, absent tensors, 16-byte alignment and 64-bit integers.
    addresses = tuple([None if tensor is None else tensor.data_ptr() for tensor in tensors])
    dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
    misaligned = [k for k, address in enumerate(addresses) if address and address & 15]
    wide = [k for k, number in enumerate(numbers) if number >= 2**31]
    variant = kernel.fn, device, warps, constants, tuple(misaligned), tuple(wide), *dtypes
    compiled = _compiled.get(variant)
    if compiled is None:  # and always in the interpreter, which returns nothing
        _compiled[variant] = dispatch(kernel, grid, tensors, *numbers, *constants, warps=warps)
    else:
        compiled[*grid, 1](addresses, *numbers, *constants, stream=torch._C._cuda_getCurrentRawStream(device))


def dispatch(kernel: Any, grid: tuple[int, int], *arguments: Any, warps: int) -> Any:
    # Left to fuse multiplies and adds itself, the compiler rounds one logit differently in each kernel.
    # Without a stated limit on registers, the assembler spills a few bytes to reach a round number of them.
    return kernel[grid](*arguments, num_warps=warps, enable_fp_fusion=False, maxnreg=min(255, 2048 // warps))


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
