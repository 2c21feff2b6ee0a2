from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.typing import OptTensor

from gat_sparse.backends.scatter import broadcasts, logits_of, softmax_by, widen
from gat_sparse.distributed.call import begin_call
from gat_sparse.distributed.shard import Shard
from gat_sparse.graph.edges import Adjacency
from gat_sparse.nn.base import AttentionConv, OptInt, stock_layer
from gat_sparse.nn.call import Call
from gat_sparse.nn.checks import Features
from gat_sparse.nn.linear import project, project_joined
from gat_sparse.private import has_message_hooks, swap_attention
from gat_sparse.scores import Dot

_NO_EDGE_ATTR = "a TransformerConv made with edge_dim needs edge_attr"


@stock_layer
class TransformerConv(AttentionConv, pyg.TransformerConv):
    """Dot-product graph attention (Shi et al., 2021), interchangeable with `torch_geometric.nn.TransformerConv`.

    For each head, with `e = lin_edge(edge_attr[j, i])`, over the edges j -> i::

        logit[j, i] = lin_query(x[i]) . (lin_key(x[j]) + e) / sqrt(out_channels)
        out[i] = sum_j softmax_j(logit[j, i]) (lin_value(x[j]) + e)

    No self-loops are added. With `root_weight`, `lin_skip(x[i])` is added to the output, or with `beta`
    mixed into it by a learned gate. `bias` applies to the projections of `x`. The other arguments are
    those of `GATConv`.
    """

    _returns_dropped = False

    def forward(
        self,
        x: Features,
        edge_index: Adjacency | Shard,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """As `GATConv.forward`, but targets must have features, and attention is returned before dropout."""
        if (out := self._repeat(x, edge_index, edge_attr, return_attention_weights)) is not None:
            return out
        call = begin_call(self, x, edge_index, edge_attr, None, return_attention_weights, False)
        call.project("query", self.lin_query, call.x_dst)
        call.project("key", self.lin_key, call.x_src)
        call.project("value", self.lin_value, call.x_src)
        has_root, lin_beta = self.root_weight, self.lin_beta

        if call.backend == "scatter":
            out = self._pass_messages(call)
        else:
            if call.edge_attr is not None:
                call.project_edges(self.lin_edge)
            elif self.lin_edge is not None:
                raise ValueError(_NO_EDGE_ATTR)
            if has_root and lin_beta is None and not call.draws_like_pyg:
                has_root = not call.fuse("root", self.lin_skip, call.x_dst)
            out = call.attend(Dot, self.out_channels**-0.5, edge_in_message=True)

        if has_root:
            root = call.linear(self.lin_skip, call.x_dst)
            if lin_beta is None:
                out = out + root
            else:
                gate = project_joined(lin_beta, [out, root, out - root], call.fuses).sigmoid()
                out = gate * root + (1 - gate) * out
        return call.finish(out)

    def _pass_messages(self, call: Call) -> Tensor:
        rows = {role: widen(call.rows(role)) for role in ("query", "key", "value")}
        call.dtype = call.dtype or call.rows("value").dtype
        index, size = call.adjacency_for_steps()
        out = self._run_step(self.propagate, index, size=size, **rows, edge_attr=call.edge_attr, call=call)
        held = swap_attention(self, None)
        if call.attention is None:  # an overriding `message` that is written for PyG leaves it there
            call.attention = held
        return call.join_heads(out)

    def message(
        self,
        query_i: Tensor,
        key_j: Tensor,
        value_j: Tensor,
        edge_attr: OptTensor,
        index: Tensor,
        ptr: OptTensor,
        size_i: OptInt,
        call: object = None,
    ) -> Tensor:
        if self.lin_edge is not None:
            if edge_attr is None:
                raise ValueError(_NO_EDGE_ATTR)
            edge_attr = project(self.lin_edge, edge_attr, "edge_attr").reshape(-1, self.heads, self.out_channels)
            key_j = key_j + edge_attr
        elif edge_attr is not None and not broadcasts(edge_attr.shape, value_j.shape):
            shapes = f"{list(edge_attr.shape)} does not fit the messages, {list(value_j.shape)}"
            raise ValueError(f"edge_attr of shape {shapes}: pass edge_dim to the layer's constructor")
        alpha = softmax_by(logits_of(Dot, key_j, query_i, None, self.out_channels**-0.5), index, size_i)
        if isinstance(call, Call):  # unlike the layer, it is safe from other threads
            alpha = call.expose(alpha)
        if call is None or has_message_hooks(self):
            swap_attention(self, alpha)
        weights = F.dropout(alpha, self.dropout, self.training)
        return weights[..., None] * (value_j if edge_attr is None else value_j + edge_attr)

    def _unprojected_edge_attr(self) -> str | None:
        self._warn_once("edge_attr was given to a layer made without edge_dim, which learns nothing from it")
        return "edge_attr is added to the messages without a projection"
