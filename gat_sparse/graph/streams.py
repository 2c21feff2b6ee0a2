"""Makes tensors that we keep between calls safe to use from any CUDA stream."""

import functools

import torch
from torch import Tensor

from gat_sparse.private import current_stream_handle


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _current(device: int) -> torch.cuda.Stream:
    return _wrap_current(device, current_stream_handle(device))


@functools.cache  # building a `Stream` costs as much as launching a kernel
def _wrap_current(device: int, _handle: int) -> torch.cuda.Stream:
    return torch.cuda.current_stream(device)


class Shared:
    """Tensors that were allocated and filled on the current stream."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors, self._device = tensors, tensors[0].get_device()
        self._streams = [_current(self._device)]

    def record_stream(self) -> None:
        """The first time on another stream, waits for the tensors and stops their memory being reused under it."""
        if (stream := _current(self._device)) in self._streams:
            return
        if not is_capturing(self._tensors[0]):  # a capture starts with the device idle
            stream.wait_stream(self._streams[0])
            for tensor in self._tensors:
                tensor.record_stream(stream)
            self._streams.append(stream)
