"""Checked edges, with the groupings that kernels walk."""

import torch
from torch import Tensor

from gat_sparse import backends
from gat_sparse.backends.interface import Grouping
from gat_sparse.graph import streams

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
        self._edges = streams.Shared(source)  # `target` is in the same allocation
        self._groupings: dict[tuple[str, bool, bool], tuple[Grouping, streams.Shared]] = {}

    def claim(self) -> None:
        """Call before the current stream reads the edges."""
        self._edges.claim()

    def grouping(self, backend: str, by_source: bool, loops: bool) -> Grouping:
        found = self._groupings.get((backend, by_source, loops))
        if found is not None:
            found[1].claim()
            return found[0]
        self.claim()
        ends = (self.source, self.target) if by_source else (self.target, self.source)
        rows = self.size[0 if by_source else 1]
        grouping = backends.load(backend).group(*ends, rows, min(self.size) if loops else 0)
        if not streams.is_capturing(self.source):  # captured work has not run yet
            self._groupings[backend, by_source, loops] = grouping, streams.Shared(*grouping)
        return grouping
