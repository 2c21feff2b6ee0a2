from typing import Any

from torch import Tensor
from torch_geometric.typing import OptTensor

from gat_sparse.backends.scatter import gatv2_logits, widen
from gat_sparse.graph.edges import Adjacency
from gat_sparse.graph.loops import FillValue
from gat_sparse.nn.base import Channels, Messages, OptInt, Projected, Route
from gat_sparse.nn.checks import Features
from gat_sparse.nn.linear import Projection, edge_rows, project
from gat_sparse.nn.looped import LoopedConv
from gat_sparse.ops.problem import Inputs


class GATv2Conv(LoopedConv):
    """Dynamic graph attention (Brody et al., 2022), interchangeable with `torch_geometric.nn.GATv2Conv`.

    For each head, over the edges j -> i::

        logit[j, i] = att . LeakyReLU(lin_l(x[j]) + lin_r(x[i]) + lin_edge(edge_attr[j, i]))
        out[i] = sum_j softmax_j(logit[j, i]) lin_l(x[j])

    With `share_weights`, `lin_r` is `lin_l`. `bias` applies to those two as well as to the output. The
    other arguments are those of `GATConv`.
    """

    _score = "gatv2"

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int = 1,
        concat: bool = True,
        negative_slope: float = 0.2,
        dropout: float = 0.0,
        add_self_loops: bool = True,
        edge_dim: int | None = None,
        fill_value: FillValue = "mean",
        bias: bool = True,
        share_weights: bool = False,
        residual: bool = False,
        *,
        backend: str = "auto",
        **kwargs: Any,
    ) -> None:
        kwargs.update(negative_slope=negative_slope, add_self_loops=add_self_loops, fill_value=fill_value)
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim, backend, **kwargs)
        left, right = (in_channels, in_channels) if isinstance(in_channels, int) else in_channels
        self.share_weights = share_weights
        self.lin_l = self._make_linear(left, bias)
        self.lin_r = self.lin_l if share_weights else self._make_linear(right, bias)
        self.att = self._make_att()
        self.lin_edge = None if edge_dim is None else self._make_linear(edge_dim)
        self._make_residual_and_bias(residual, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset([self.lin_l, self.lin_r], [self.att])

    def forward(
        self,
        x: Features,
        edge_index: Adjacency,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """As `GATConv.forward`, but targets must have features."""
        return self._run(x, edge_index, edge_attr, None, return_attention_weights)

    def _projections(self, x_src: Tensor, x_dst: Tensor | None, fused: bool) -> list[Projection]:
        return [(self.lin_l, x_src), (None, None), (self.lin_r, x_dst), (self.res, x_dst)]

    def _fused_inputs(self, rows: Projected, x_dst: Tensor | None, route: Route) -> tuple[str, Inputs]:
        edge_kind, edge, edge_weight = edge_rows(self.lin_edge, route.attr)
        return edge_kind, Inputs(rows.value, None, rows.query, self.att, None, edge, edge_weight)

    def _pass_messages(self, rows: Projected, messages: Messages) -> tuple[Tensor, Tensor]:
        left, right = self._by_head(rows.value), self._by_head(rows.query)
        return self._weigh_and_sum((left, right), messages, self.att, x=(widen(left), widen(right)))

    def edge_update(
        self, x_j: Tensor, x_i: Tensor, edge_attr: OptTensor, index: Tensor, ptr: OptTensor, dim_size: OptInt
    ) -> Tensor:
        edge = None
        if edge_attr is not None:
            edge_attr = edge_attr.unsqueeze(1) if edge_attr.dim() == 1 else edge_attr
            edge = self._by_head(project(self.lin_edge, edge_attr, "edge_attr"))
        return self._normalise(gatv2_logits(x_j, x_i, edge, self.att, self.negative_slope), index, dim_size)


GATv2Conv._stock_class = GATv2Conv
