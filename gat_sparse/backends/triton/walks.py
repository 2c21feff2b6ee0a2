"""Launches the attention kernels: along a CSR's rows, or over a range of edge ids."""

from collections import namedtuple
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gat_sparse.backends.triton.config import Config
from gat_sparse.backends.triton.forward import aggregate
from gat_sparse.backends.triton.launch import ceil_div, launch

if TYPE_CHECKING:
    from gat_sparse.graph.topology import Topology

_FIELDS = (
    "index ptr entries order partial "
    "value key query att att_source att_target edge loop_edge edge_features edge_weight edge_logits bias seed messages "
    "result out dout_dscore stats "
    "grad summary d_value d_key d_query d_edge d_edge_logits shares"
)
Tensors = namedtuple("Tensors", _FIELDS)  # type: ignore[misc]
_NAMES = _FIELDS.split()[5:]


class Walks:
    """Runs kernels of one configuration on one graph.

    `numbers` are the count of edge features, the score's constant, and the two constants of dropout.
    """

    def __init__(self, config: Config, topology: "Topology", numbers: tuple[float, ...] = (0, 0.0, 0, 0.0)):
        self.config, self.topology, self.numbers = config, topology, (topology.edges, *numbers)

    def csr(self, by_source: bool) -> Any:
        return self.topology.csr("triton", by_source, self.config.loops)

    def blocks(self, rows: int) -> int:
        return ceil_div(rows, self.config.tile_rows)

    def arguments(self, tensors: Mapping[str, Tensor], ptr: Tensor | None = None, *rest: Tensor) -> Any:
        return Tensors(self.topology.index, ptr, *(rest or (None, None, None)), *map(tensors.get, _NAMES))

    def along_rows(
        self, kernel: Any, tensors: Mapping[str, Tensor], by_source: bool, *constants: Any, programs: int = 0
    ) -> None:
        """Runs `kernel` on the tails of long rows, if there may be any, and then on every row."""
        config, csr = self.config, self.csr(by_source)
        rows, constants = self.topology.size[not by_source], (config, *constants)
        chunks = ceil_div(csr[1].size(0), config.chunk) if csr.bound_on_rows() > config.chunk else 0
        arguments = self.arguments(tensors, *csr, csr[0].new_empty(chunks * config.split_size, dtype=torch.float32))
        registers = config.registers[kernel is not aggregate]
        for tails, blocks in ((1, self.blocks(chunks)), (0, programs or self.blocks(rows))):
            numbers = rows, tails, *self.numbers
            launch(kernel, (blocks, config.head_groups), arguments, numbers, constants, config.warps, registers)

    def over_edges(self, kernel: Any, tensors: Mapping[str, Tensor], first: int, stop: int) -> None:
        config, numbers = self.config, (first, stop, int(self.topology.flipped), *self.numbers)
        grid = self.blocks(stop - first), config.head_groups
        launch(kernel, grid, self.arguments(tensors), numbers, (config,), config.warps)
