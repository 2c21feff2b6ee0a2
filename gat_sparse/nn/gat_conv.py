from typing import Any

from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.typing import OptTensor

from gat_sparse.backends.scatter import logits_of, node_scores
from gat_sparse.distributed.call import begin_call
from gat_sparse.distributed.shard import Shard
from gat_sparse.graph.edges import Adjacency
from gat_sparse.nn.base import OptInt, stock_layer
from gat_sparse.nn.checkpoints import upgrade_gat_conv
from gat_sparse.nn.checks import Features, Size
from gat_sparse.nn.linear import edge_scores
from gat_sparse.nn.looped import LoopedConv
from gat_sparse.scores import Additive


@stock_layer
class GATConv(LoopedConv, pyg.GATConv):
    """Graph attention (Veličković et al., 2018), interchangeable with `torch_geometric.nn.GATConv`.

    For each head, with `h = lin(x)`, over the edges j -> i::

        logit[j, i] = LeakyReLU(att_src . h[j] + att_dst . h[i] + att_edge . lin_edge(edge_attr[j, i]))
        out[i] = sum_j softmax_j(logit[j, i]) h[j]

    Args:
        in_channels: input features; a pair for bipartite input; -1 to take it from the first call.
        out_channels: output features of each head.
        heads: the number of heads.
        concat: whether heads are concatenated or averaged.
        negative_slope: of the LeakyReLU.
        dropout: the chance that a head ignores an edge while training.
        add_self_loops: whether to replace the given self-loops with one for each node.
        edge_dim: the number of edge features, if any.
        fill_value: the new loops' features: a number, a tensor, or a reduction over incoming edges.
        bias: whether to add a learned bias.
        residual: whether to add a learned projection of each target's input.
        backend: "auto", "numba", "triton" or "scatter". See `choose_backend`.
        **kwargs: for `MessagePassing`.
    """

    def forward(
        self,
        x: Features,
        edge_index: Adjacency | Shard,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """Returns `out`, or `(out, (edge_index, attention))` with the loops added and after dropout.

        Shapes:
            x: `[nodes, in]` or `[batch, nodes, in]`, or a pair of sources and targets (which may be None).
            edge_index: `[2, edges]`, a `Graph`, a `Shard`, or a transposed sparse adjacency.
            edge_attr: `[edges, edge_dim]`.
            size: `(sources, targets)`; needed only when the targets have no features.
            out: `[targets, heads * out_channels]`, or `[targets, out_channels]` without `concat`.
            attention: `[edges, heads]`.
        """
        if (out := self._repeat(x, edge_index, edge_attr, size, return_attention_weights)) is not None:
            return out
        call = begin_call(self, x, edge_index, edge_attr, size, return_attention_weights, self.add_self_loops)
        tensors, lin = call.tensors, self.lin
        lin_src, lin_dst = (self.lin_src, self.lin_dst) if lin is None else (lin, lin)
        one_projection = lin is not None and isinstance(x, Tensor) and not isinstance(edge_index, Shard)
        res = getattr(self, "res", None)
        sums_first = not one_projection and call.plan_to_sum_first(lin_src, self.att_src, res)
        call.add_root(res)
        if not sums_first:
            call.project("value", lin_src, call.x_src)

        if call.backend == "scatter":
            if not one_projection and call.x_dst is not None:
                call.project("query", lin_dst, call.x_dst)
            sources, targets = call.rows("value"), call.rows("value" if one_projection else "query")
            key = node_scores(sources, self.att_src)
            query = None if targets is None else node_scores(targets, self.att_dst)
            return self._pass_messages(call, (sources, targets), [self.att_src, self.att_dst], alpha=(key, query))

        if sums_first:
            call.project_to_scores("key", lin_src, call.x_src, self.att_src)
        else:
            tensors["att_source"] = self.att_src
        if one_projection:
            tensors["att_target"] = self.att_dst
        elif call.x_dst is None:
            tensors["query"] = self.att_src.new_zeros(call.edges.size[1], self.heads)
        else:
            call.project_to_scores("query", lin_dst, call.x_dst, self.att_dst)
        if call.edge_attr is not None and call.has_edges():
            call.project_edges(self.lin_edge, self.att_edge)
        return call.finish(call.attend(Additive, self.negative_slope, self.bias))

    def edge_update(
        self, alpha_j: Tensor, alpha_i: OptTensor, edge_attr: OptTensor, index: Tensor, ptr: OptTensor, dim_size: OptInt
    ) -> Tensor:
        if edge_attr is not None and self.lin_edge is not None and not self._is_empty(index):
            edge_attr = edge_attr.unsqueeze(1) if edge_attr.dim() == 1 else edge_attr
            alpha_j = alpha_j + edge_scores(self.lin_edge, edge_attr, self.att_edge, self.heads, self.out_channels)
        logits = logits_of(Additive, alpha_j, 0 if alpha_i is None else alpha_i, None, self.negative_slope)
        return self._normalise(logits, index, dim_size)

    def _upgrade_state(self, state_dict: dict[str, Any], prefix: str) -> None:
        upgrade_gat_conv(self, state_dict, prefix)

    def _unprojected_edge_attr(self) -> str | None:
        self._warn_once("edge_attr was given to a layer made without edge_dim, which ignores it, as PyG's does")
        return None
