"""Output buffers, and the workspace in which a kernel keeps what does not outlive it."""

import ctypes
import mmap
import threading
from typing import Any

import torch
from torch import Tensor

KEPT_BYTES = 32 << 20  # a thread keeps a workspace up to this size, so that a step need not fault it in again

_HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only
_libc = None if _ADVICE is None else ctypes.CDLL(None)


def empty(like: Tensor, shape: Any, dtype: torch.dtype) -> Tensor:
    """Asks for huge pages: first touching small ones can cost more than the kernel that fills them."""
    tensor = like.new_empty(shape, dtype=dtype)
    if type(tensor) is Tensor and tensor.nbytes >= 2 * _HUGE_PAGE and tensor.is_cpu and _libc is not None:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(tensor.nbytes - skip), _ADVICE)
    return tensor


class _Workspace(threading.local):
    held: tuple[Tensor | None, int, int] = None, 0, 0  # with its address and size

    def grow(self, size: int) -> tuple[Tensor, int, int]:
        """A workspace of at least `size` bytes."""
        keep = size <= KEPT_BYTES
        if keep:
            self.release()
            size = min(size + size // 4, KEPT_BYTES)  # the next batch may be a little larger
        tensor = empty(torch.empty(0, device="cpu"), -(-size // 4), torch.float32)
        found = tensor, tensor.data_ptr(), size
        if keep:
            self.held = found
        return found

    def release(self) -> None:
        self.held = None, 0, 0


workspace = _Workspace()
