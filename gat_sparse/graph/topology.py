"""Checked edges, with the CSR forms that kernels walk."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gat_sparse import backends
from gat_sparse.graph import streams

LIMIT = 2**31 - 1  # node ids and edge ids are stored as int32
MOST_DERIVED = 4


def is_too_large(edges: int, size: tuple[int, int]) -> bool:
    return max(size) >= LIMIT or edges + min(size) >= LIMIT


def check_counts(edges: int, size: tuple[int, int]) -> None:
    if min(size) < 0:
        raise ValueError(f"the numbers of source and target nodes must not be negative, but they are {size}")
    if is_too_large(edges, size):
        raise ValueError(
            f"a graph of {edges} edges on {size[0]} source and {size[1]} target nodes is too large: "
            f"the nodes, and the edges with one self-loop a node, must each number under {LIMIT}"
        )


def check_indices(source: Tensor, target: Tensor, size: tuple[int, int]) -> None:
    if source.numel():
        extremes = torch.stack([*source.aminmax(), *target.aminmax()]).cpu()
        for k, index in enumerate(map(int, extremes)):
            role, nodes = ("source", "target")[k // 2], size[k // 2]
            if not 0 <= index < nodes:
                raise IndexError(f"edge_index holds the {role} index {index}, but there are {nodes} {role} nodes")


def snapshot(source: Tensor, target: Tensor) -> Tensor:
    """A private int32 copy of checked edges."""
    index = source.new_empty((2, source.size(0)), dtype=torch.int32)
    index[0], index[1] = source, target
    return index


class Topology:
    """Edges that are within `size` and that nobody else can change. Each CSR is made on first use.

    `index` is int32 [2, edges]. Its first row holds the sources, unless it is `flipped`.
    """

    def __init__(self, index: Tensor, size: tuple[int, int], flipped: bool = False) -> None:
        self.index, self.size, self.flipped, self.edges = index, size, flipped, index.size(1)
        self._csr: dict[tuple[str, bool, bool], tuple[Tensor, ...]] = {}
        self._derived: dict[Any, Any] = {}
        self._shared = [streams.Shared(index)] if index.is_cuda else []

    def record_stream(self) -> None:
        """Call before the current CUDA stream reads anything that is held here."""
        for shared in self._shared:
            shared.record_stream()

    def ends(self) -> tuple[Tensor, Tensor]:
        """The sources and the targets."""
        self.record_stream()
        first, second = self.index.unbind()
        return (second, first) if self.flipped else (first, second)

    def csr(self, backend: str, by_source: bool, loops: bool) -> tuple[Tensor, ...]:
        if self._shared:
            self.record_stream()
        if (key := (backend, by_source, loops)) in self._csr:
            return self._csr[key]
        end, rows = 1 if by_source == self.flipped else 0, self.size[not by_source]
        csr = backends.load(backend).group(self.index, end, rows, min(self.size) if loops else 0)
        if not self._shared or self._share(csr):
            self._csr[key] = csr
        return csr

    def derive(self, key: Any, make: Callable[[], Any]) -> Any:
        """`make()`, which depends on these edges alone, kept for later calls."""
        self.record_stream()
        found = self._derived.get(key)
        if found is None:
            with torch.inference_mode(False):
                found = make()
            if not streams.is_capturing(self.index):
                self._derived = {**dict(list(self._derived.items())[1 - MOST_DERIVED :]), key: found}
        return found

    def _share(self, tensors: tuple[Tensor, ...]) -> bool:
        if streams.is_capturing(self.index):  # captured work has not run yet
            return False
        self._shared.append(streams.Shared(*tensors))
        return True
