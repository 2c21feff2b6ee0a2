"""Output buffers, and the workspace in which a kernel keeps what does not outlive it."""

import ctypes
import mmap
import threading
from operator import attrgetter

import torch
from torch import Tensor

KEPT_BYTES = 32 << 20  # a thread keeps a workspace up to this size, so that a step need not fault it in again

_LARGE = 4 << 20  # two huge pages
_bytes_of = attrgetter("nbytes")
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)  # Linux only
_libc = None if _ADVICE is None else ctypes.CDLL(None)


def use_huge_pages(*tensors: Tensor) -> None:
    """For new tensors: first touching small pages can cost more than the kernel that fills them."""
    if max(map(_bytes_of, tensors)) >= _LARGE and _libc is not None:
        for tensor in tensors:
            if tensor.nbytes >= _LARGE:
                skip = -tensor.data_ptr() % mmap.PAGESIZE
                _libc.madvise(ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(tensor.nbytes - skip), _ADVICE)


class _Workspace(threading.local):
    place = 0, 0  # the address and the size
    _tensor: Tensor | None = None

    def grow(self, size: int) -> tuple[Tensor, tuple[int, int]]:
        """A workspace of at least `size` bytes, and its place. The caller must hold it."""
        keep = size <= KEPT_BYTES
        if keep:
            self.release()
            size = min(size + size // 4, KEPT_BYTES)  # the next batch may be a little larger
        use_huge_pages(tensor := torch.empty(-(-size // 4), dtype=torch.float32, device="cpu"))
        if keep:
            self._tensor, self.place = tensor, (tensor.data_ptr(), size)
        return tensor, (tensor.data_ptr(), size)

    def release(self) -> None:
        self.place, self._tensor = (0, 0), None


workspace = _Workspace()
