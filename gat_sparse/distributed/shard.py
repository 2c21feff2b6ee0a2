"""One rank's part of a graph."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gat_sparse.distributed.halo import Halo
from gat_sparse.graph.graph import Graph


@dataclass(frozen=True, eq=False, repr=False)
class Shard:
    """What `partition` and `from_local_edges` return, and a layer takes in place of `edge_index`.

    It is no tensor, so that a layer which knows nothing of shards raises.

    Attributes:
        nodes: the ids of the rank's own nodes, ascending. `x` and the output have a row for each.
        edges: the positions of the edges into them, in the given `edge_index`. `edge_attr` has a row for each.
        remote_nodes: the ids of the other ranks' nodes that those edges come from.
        total_nodes, total_edges: of the whole graph.
        flow: that of the layers which can take it.
    """

    nodes: Tensor
    edges: Tensor
    remote_nodes: Tensor
    total_nodes: int
    total_edges: int
    flow: str
    _graph: Graph  # from `nodes` and then `remote_nodes`, to `nodes`
    _halo: Halo
    _checksum: int  # the same on every rank

    @property
    def bytes_sent(self) -> int:
        """Of rows and their gradients, by this rank so far."""
        return self._halo.bytes_sent

    def to(self, device: torch.device | str | int) -> "Shard":
        """For layers on `device`. `nodes` and `edges` stay where they are, with the data that they index."""
        halo = copy.copy(self._halo)
        halo.index = halo.index.to(device)
        return replace(self, _graph=self._graph.to(device), _halo=halo)

    def __repr__(self) -> str:
        peers = self._halo.peers
        counts = f"nodes={len(self.nodes)}, remote_nodes={len(self.remote_nodes)}, edges={len(self.edges)}"
        return f"Shard(rank {peers.rank} of {peers.size}, {counts}, device={self._graph.device})"
