"""A layer's call on a shard: a bipartite call from the own and the remote nodes to the own."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric import nn as pyg

from gat_sparse.distributed.peers import Peers, describe_rows
from gat_sparse.distributed.shard import Shard
from gat_sparse.graph.edges import Adjacency, Edges
from gat_sparse.nn.base import AttentionConv
from gat_sparse.nn.call import Call
from gat_sparse.nn.checks import Features, Size, count_targets, split_features
from gat_sparse.nn.linear import edge_scores
from gat_sparse.ops.attend import draw_seed
from gat_sparse.private import is_recording, is_transforming


def begin_call(layer: AttentionConv, x: Features, adjacency: Adjacency | Shard, *rest: Any) -> Call:
    if isinstance(adjacency, Shard):
        return ShardCall(layer, x, adjacency, *rest)
    return Call(layer, x, adjacency, *rest)


class ShardCall(Call):
    """Sends the sources' input or their projections, whichever is narrower."""

    def __init__(
        self,
        layer: AttentionConv,
        x: Features,
        shard: Shard,
        edge_attr: Tensor | None,
        size: Size,
        returns_attention: bool | None,
        loops: bool,
    ) -> None:
        self.shard, self.halo = shard, shard._halo
        with self.halo.peers.agreement(f"a call of {type(layer).__name__}") as facts:
            self.own, x_dst = _checked_features(layer, x, shard, size)
            # All checks come before the exchange, so sources without columns stand in for those to come.
            shape = *self.own.shape[:-2], len(shard.nodes) + len(shard.remote_nodes), 0
            blank = torch.empty(shape, dtype=self.own.dtype, device=self.own.device)
            super().__init__(layer, (blank, x_dst), shard._graph, edge_attr, None, returns_attention, loops)
            width = layer.heads * layer.out_channels * (2 if isinstance(layer, pyg.TransformerConv) else 1)
            facts |= {"the shard": f"checksum {shard._checksum}", "the layer's width": width}
            facts |= {"x": describe_rows(self.own), "x[1]": describe_rows(x_dst)}
            facts |= {"edge_attr": describe_rows(edge_attr, 0), "dropout": self.dropout}

        if self.dropout:
            _separate_random_streams(self.halo.peers, self.own.device)
        # At equal widths, sent input spares a copy of the own rows, and sent projections a copy of the halo's.
        self.sends_input = self.own.layout == torch.strided and self.own.size(-1) < width + self.halo.is_thin
        if self.sends_input:
            self.x_src = self.halo.extend(self.own).flatten(0, -2)

    def has_edges(self) -> bool:
        """In the whole graph, so that every rank uses the same parameters, as DDP requires."""
        return self.shard.total_edges > 0 or (self.adds_loops and self.shard.total_nodes > 0)

    def plan_to_sum_first(self, linear: Module, att: Tensor, root: Module | None) -> bool:
        return False  # ranks would choose differently, and some have no input of their remote sources

    def project(self, role: str, linear: Module, x: Tensor | None) -> None:
        if self.sends_input or x is not self.x_src:
            return super().project(role, linear, x)
        with self.halo.peers.agreement(f"the exchange of {role}s") as facts:
            rows = self.linear(linear, self.own)
            _check_rows(f"the projection to {role}s", rows, self.shard)
            facts["the projection"] = describe_rows(rows)
        self.tensors[role] = self.halo.extend(rows).flatten(0, -2)

    def finish(self, out: Tensor) -> Any:
        layer, shard = self.layer, self.shard
        skipped = self.backend == "scatter" and isinstance(layer, pyg.GATConv) and not len(self.edges.source)
        if skipped and self.has_edges() and self.edge_attr is not None and layer.lin_edge is not None:
            scores = edge_scores(layer.lin_edge, self.edge_attr, layer.att_edge, layer.heads, layer.out_channels)
            out = out + scores.sum()  # of no edges: it gives these parameters the zero gradient that DDP waits for
        if self.weighs:
            ids, listed = torch.cat([shard.nodes, shard.remote_nodes]).to(out.device), self.listed_edges
            self.listed_edges = Edges(ids[listed.source], ids[listed.target], (shard.total_nodes, shard.total_nodes))
        return super().finish(out)


def _checked_features(layer: AttentionConv, x: Features, shard: Shard, size: Size) -> tuple[Tensor, Tensor | None]:
    if is_recording() or is_transforming():
        raise RuntimeError("export, tracing, torch.func and forward-mode differentiation cannot take a shard")
    if layer.flow != shard.flow:
        raise ValueError(f'the shard was made for another flow: pass flow="{layer.flow}" when making it')
    x_src, x_dst = split_features(x)
    _check_rows("x", x_src, shard)
    if x_dst is not None:
        _check_rows("x[1]", x_dst, shard)
    if size is not None:
        count_targets(len(shard.nodes), len(shard.nodes), size)
    return x_src, x_dst


def _check_rows(name: str, rows: Tensor, shard: Shard) -> None:
    if rows.size(-2) != len(shard.nodes):
        raise ValueError(
            f"{name} has {rows.size(-2)} rows, but this rank owns {len(shard.nodes)} nodes, those in shard.nodes"
        )


def _separate_random_streams(peers: Peers, device: torch.device) -> None:
    """Reseeds a rank whose generator is in step with a lower rank's, or both would drop the same positions.

    That reaches the dropout between layers too. It depends on the generators alone, so checkpointing replays it.
    """
    draw = int(draw_seed(device))
    if draw in peers.gather(draw)[: peers.rank]:
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(draw + peers.rank)
