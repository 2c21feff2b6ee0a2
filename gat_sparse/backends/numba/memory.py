"""Output buffers."""

import ctypes
import mmap

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only
_libc = None if _ADVICE is None else ctypes.CDLL(None)

# glibc keeps freed memory up to twice the largest block, below 32 MiB, that it has ever freed. Without this
# one, which is never touched, it would return a small graph's buffers after each step and fault them in again.
bytes(30 << 20)


def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Asks for huge pages: first touching small ones can cost more than the kernel that fills them."""
    tensor = like.new_empty(shape, dtype=dtype)
    if _libc is not None and tensor.nbytes >= 2 * _HUGE_PAGE:
        skip = -tensor.data_ptr() % mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(tensor.nbytes - skip), _ADVICE)
    return tensor
