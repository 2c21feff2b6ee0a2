"""Checked edges, with the groupings that kernels walk."""

from typing import Any

import torch
from torch import Tensor

from gat_sparse import backends
from gat_sparse.backends.interface import Grouping

LIMIT = 2**31 - 1  # node ids and positions in the input are stored as int32


def check_counts(edges: int, size: tuple[int, int]) -> None:
    if max(size) >= LIMIT or edges + min(size) >= LIMIT:
        raise ValueError(
            f"a graph of {edges} edges on {size[0]} source and {size[1]} target nodes is too large: "
            f"the nodes, and the edges with one self-loop a node, must each number under {LIMIT}"
        )


def check_indices(source: Tensor, target: Tensor, size: tuple[int, int]) -> None:
    if source.numel():
        extremes = torch.stack([*source.aminmax(), *target.aminmax()]).tolist()
        for k, index in enumerate(extremes):
            role, nodes = ("source", "target")[k // 2], size[k // 2]
            if not 0 <= index < nodes:
                raise IndexError(f"edge_index holds the {role} index {index}, but there are {nodes} {role} nodes")


def snapshot(source: Tensor, target: Tensor) -> Tensor:
    """A private int32 copy of checked edges."""
    index = source.new_empty((2, source.size(0)), dtype=torch.int32)
    index[0], index[1] = source, target
    return index


class Topology:
    """Edges that are within `size` and that nobody else can change. Each grouping is made on first use."""

    def __init__(self, source: Tensor, target: Tensor, size: tuple[int, int]) -> None:
        self.source, self.target, self.size = source, target, size
        self._groupings: dict[tuple[str, bool, bool], tuple[Grouping, Any, Any]] = {}

    def claim_for_stream(self) -> None:
        """Keeps the edges' memory from being reused while work queued on the current stream may read it."""
        if self.source.is_cuda and not torch.cuda.is_current_stream_capturing():
            self.source.record_stream(torch.cuda.current_stream(self.source.device))  # `target` shares its memory

    def grouping(self, backend: str, by_source: bool, loops: bool) -> Grouping:
        stream = torch.cuda.current_stream(self.source.device) if self.source.is_cuda else None
        found = self._groupings.get((backend, by_source, loops))
        if found is not None:
            grouping, maker, made = found
            # A capture starts with the device idle, and must not depend on work outside it.
            if stream is not None and stream != maker and not torch.cuda.is_current_stream_capturing():
                stream.wait_event(made)
                for tensor in grouping:
                    tensor.record_stream(stream)
            return grouping

        self.claim_for_stream()
        ends = (self.source, self.target) if by_source else (self.target, self.source)
        rows = self.size[0 if by_source else 1]
        grouping = backends.load(backend).group(*ends, rows, min(self.size) if loops else 0)
        if stream is None:
            self._groupings[backend, by_source, loops] = grouping, None, None
        elif not torch.cuda.is_current_stream_capturing():  # captured work has not run yet
            self._groupings[backend, by_source, loops] = grouping, stream, stream.record_event()
        return grouping
