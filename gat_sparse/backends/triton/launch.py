"""The one place where kernels are started."""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, int], on: Tensor, *arguments: Any, **options: Any) -> None:
    """Runs `kernel` on the current stream of the device that holds `on`."""
    if grid[0]:
        with torch.cuda.device(on.get_device()):
            kernel[grid](*arguments, **options)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)
