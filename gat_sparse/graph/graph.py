"""The explicit, immutable form of a graph."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from gat_sparse.graph import cache
from gat_sparse.graph.topology import Topology, check_counts, check_indices, snapshot


def read_edge_index(edge_index: Tensor) -> Tensor:
    """A plain int64 or int32 tensor of shape [2, edges]."""
    if type(edge_index) is not Tensor and isinstance(edge_index, EdgeIndex):
        edge_index = edge_index.as_tensor()  # its sort order is a claim that we do not rely on
    if edge_index.dtype not in (torch.int64, torch.int32):
        if edge_index.dtype not in (torch.int16, torch.int8, torch.uint8):
            raise TypeError(
                f"edge_index must hold integers, not {edge_index.dtype}: "
                "pass edge_index.long(), or adj.nonzero().t() for a dense adjacency matrix"
            )
        edge_index = edge_index.long()
    if edge_index.dim() != 2 or edge_index.size(0) != 2:
        transposed = edge_index.dim() == 2 and edge_index.size(1) == 2
        fix = "edge_index.t()" if transposed else "torch.stack([sources, targets])"
        raise ValueError(f"edge_index must have shape [2, edges], not {list(edge_index.shape)}: pass {fix}")
    return edge_index


class Graph:
    """A checked, private copy of `edge_index`, accepted wherever a layer takes one.

    A plain `edge_index` is compared with its cached copy on every call, which on a GPU waits for the
    device. A `Graph` cannot change, so it needs neither, and it can be captured in a CUDA graph.

    Args:
        edge_index: integers, of shape `[2, edges]`.
        size: the number of nodes, or a pair with the numbers that the two rows index.
    """

    def __init__(self, edge_index: Tensor, size: int | tuple[int, int]) -> None:
        if not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided:
            raise TypeError("Graph takes a dense edge_index of shape [2, edges]")
        first, second = read_edge_index(edge_index)
        counts = tuple(map(operator.index, size if isinstance(size, tuple | list) else (size, size)))
        if len(counts) != 2 or min(counts) < 0:
            raise ValueError(f"size must be a number of nodes or a pair of them, not {size}")
        check_counts(first.size(0), counts)
        with torch.inference_mode(False):
            self._index = snapshot(first, second)
            check_indices(first, second, counts)  # waits for the copy too, so any stream may use it
            self._ends = self._index.unbind()
        self._forward, self._reversed = Topology(self._index, counts), Topology(self._index, counts[::-1], True)
        cache.register(self._forward)
        cache.register(self._reversed)

    @property
    def edge_index(self) -> Tensor:
        """A new int64 tensor with the edges."""
        return self._index.long()

    @property
    def size(self) -> tuple[int, int]:
        return self._forward.size

    @property
    def num_edges(self) -> int:
        return self._index.size(1)

    @property
    def device(self) -> torch.device:
        return self._index.device

    def to(self, device: torch.device | str | int) -> "Graph":
        return (
            self if self._index[:0].to(device).device == self.device else Graph(self.edge_index.to(device), self.size)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Graph, (self.edge_index, self.size)

    def __repr__(self) -> str:
        return f"Graph(num_edges={self.num_edges}, size={self.size}, device={self.device})"
