from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import Linear
from torch_geometric.typing import OptTensor

from gat_sparse.backends.scatter import dot_logits, softmax_by, widen
from gat_sparse.graph.edges import Adjacency
from gat_sparse.nn.base import AttentionConv, Channels, Messages, Projected, Route
from gat_sparse.nn.checks import Features
from gat_sparse.nn.linear import Projection, edge_rows, project
from gat_sparse.ops.problem import Inputs


class TransformerConv(AttentionConv):
    """Dot-product graph attention (Shi et al., 2021), interchangeable with `torch_geometric.nn.TransformerConv`.

    For each head, with `e = lin_edge(edge_attr[j, i])`, over the edges j -> i::

        logit[j, i] = lin_query(x[i]) . (lin_key(x[j]) + e) / sqrt(out_channels)
        out[i] = sum_j softmax_j(logit[j, i]) (lin_value(x[j]) + e)

    No self-loops are added. With `root_weight`, `lin_skip(x[i])` is added to the output, or with `beta`
    mixed into it by a learned gate. `bias` applies to the projections of `x`. The other arguments are
    those of `GATConv`.
    """

    _score = "dot"
    _returned_attention = "undropped"

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        beta: bool = False,
        dropout: float = 0.0,
        edge_dim: int | None = None,
        bias: bool = True,
        root_weight: bool = True,
        *,
        backend: str = "auto",
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("aggr", "add")
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim, backend, **kwargs)
        self.beta, self.root_weight = beta and root_weight, root_weight
        self._alpha: Any = None  # set while messages are made: PyG's explainers read it
        senders, receivers = (in_channels, in_channels) if isinstance(in_channels, int) else in_channels
        width = heads * out_channels
        out_width = width if concat else out_channels
        self.lin_key, self.lin_query, self.lin_value = (Linear(n, width, bias) for n in (senders, receivers, senders))
        self.lin_edge = None if edge_dim is None else Linear(edge_dim, width, False)
        self.lin_skip = Linear(receivers, out_width, bias)
        self.lin_beta = Linear(3 * out_width, 1, False) if self.beta else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for linear in (self.lin_key, self.lin_query, self.lin_value, self.lin_edge, self.lin_skip, self.lin_beta):
            if linear is not None:
                linear.reset_parameters()

    def forward(
        self,
        x: Features,
        edge_index: Adjacency,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """As `GATConv.forward`, but targets must have features, and attention is returned before dropout."""
        return self._run(x, edge_index, edge_attr, None, return_attention_weights)

    def _projections(self, x_src: Tensor, x_dst: Tensor | None, fused: bool) -> list[Projection]:
        skip = self.lin_skip if self.root_weight else None
        return [(self.lin_value, x_src), (self.lin_key, x_src), (self.lin_query, x_dst), (skip, x_dst)]

    def _fused_inputs(self, rows: Projected, x_dst: Tensor | None, route: Route) -> tuple[str, Inputs]:
        edge_kind, edge, edge_weight = edge_rows(self.lin_edge, route.attr)
        return edge_kind, Inputs(rows.value, rows.key, rows.query, edge=edge, edge_weight=edge_weight)

    def _pass_messages(self, rows: Projected, messages: Messages) -> tuple[Tensor, Tensor]:
        value, key, query = (self._by_head(widen(part)) for part in rows[:3])
        made: list[Tensor] = []
        out = self.propagate(
            messages.edge_index,
            messages.size,
            query=query,
            key=key,
            value=value,
            edge_attr=messages.attr,
            attention=made,
        )
        # An overriding `message` that is written for PyG leaves its weights in `_alpha`.
        alpha, self._alpha = made[0] if made else self._alpha, None
        return out.to(self._output_dtype(rows.value, None)), alpha

    def message(
        self,
        query_i: Tensor,
        key_j: Tensor,
        value_j: Tensor,
        edge_attr: OptTensor,
        index: Tensor,
        ptr: OptTensor,
        size_i: int,
        attention: Any = None,
    ) -> Tensor:
        edge = None if self.lin_edge is None else self._by_head(project(self.lin_edge, edge_attr, "edge_attr"))
        alpha = softmax_by(dot_logits(key_j, query_i, edge), index, size_i)
        if attention is not None:  # unlike `_alpha`, safe when several threads share the layer
            attention.append(alpha)
        if attention is None or self._message_forward_hooks:
            self._alpha = alpha
        edge = edge_attr if edge is None else edge
        return F.dropout(alpha, self.dropout, self.training)[..., None] * (value_j if edge is None else value_j + edge)

    def _add_root(self, out: Tensor, root: Tensor, fused: bool) -> Tensor:
        if self.lin_beta is None:
            return super()._add_root(out, root, fused)
        gate = self.lin_beta(torch.cat([out, root, out - root], -1)).sigmoid()
        return gate * root + (1 - gate) * out


TransformerConv._stock_class = TransformerConv
