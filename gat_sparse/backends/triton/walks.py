"""Launches the attention kernels: along a CSR's rows, or over a range of edge ids."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gat_sparse.backends.triton.config import Config
from gat_sparse.backends.triton.forward import aggregate
from gat_sparse.backends.triton.launch import ceil_div, launch

if TYPE_CHECKING:
    from gat_sparse.graph.topology import Topology


class Walks:
    """Runs kernels of one configuration on one graph.

    `numbers` are the count of edge features, the score's constant, and the two constants of dropout.
    """

    def __init__(self, config: Config, topology: "Topology", numbers: tuple[float, ...] = (0, 0.0, 0, 0.0)):
        self.config, self.topology, self.numbers = config, topology, (topology.edges, *numbers)
        self._csr: dict[bool, Any] = {}  # inside a CUDA graph's capture, a topology would sort again each time

    def csr(self, by_source: bool) -> Any:
        if by_source not in self._csr:
            self._csr[by_source] = self.topology.csr("triton", by_source, self.config.loops)
        return self._csr[by_source]

    def blocks(self, rows: int) -> int:
        return ceil_div(rows, self.config.tile_rows)

    def along_rows(
        self, kernel: Any, tensors: Mapping[str, Tensor], by_source: bool, *constants: Any, programs: int = 0
    ) -> None:
        """Runs `kernel` on the tails of long rows, if there may be any, and then on every row."""
        config, csr = self.config, self.csr(by_source)
        rows, constants = self.topology.size[not by_source], (config, *constants)
        ptr, entries, order = csr
        chunks = ceil_div(entries.size(0), config.chunk) if csr.bound_on_rows() > config.chunk else 0
        partial = ptr.new_empty(chunks * config.split_size, dtype=torch.float32)
        arguments = {**tensors, "ptr": ptr, "entries": entries, "order": order, "partial": partial}
        registers = config.registers[kernel is not aggregate]
        for tails, blocks in ((1, self.blocks(chunks)), (0, programs or self.blocks(rows))):
            numbers = rows, tails, *self.numbers
            launch(kernel, (blocks, config.head_groups), arguments, numbers, constants, config.warps, registers)

    def over_edges(self, kernel: Any, tensors: Mapping[str, Tensor], first: int, stop: int) -> None:
        config, numbers = self.config, (first, stop, int(self.topology.flipped), *self.numbers)
        grid = self.blocks(stop - first), config.head_groups
        launch(kernel, grid, {**tensors, "index": self.topology.index}, numbers, (config,), config.warps)
