from typing import Any

from torch import Tensor
from torch_geometric.typing import OptTensor

from gat_sparse.backends.scatter import additive_logits, node_scores
from gat_sparse.graph.edges import Adjacency
from gat_sparse.graph.loops import FillValue
from gat_sparse.nn.base import Channels, Messages, OptInt, Projected, Route
from gat_sparse.nn.checks import Features, Size
from gat_sparse.nn.linear import Projection, project_to_scores
from gat_sparse.nn.looped import LoopedConv
from gat_sparse.ops.problem import Inputs


class GATConv(LoopedConv):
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

    _score = "additive"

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
        residual: bool = False,
        *,
        backend: str = "auto",
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("aggr", "add")
        kwargs.update(negative_slope=negative_slope, add_self_loops=add_self_loops, fill_value=fill_value)
        super().__init__(in_channels, out_channels, heads, concat, dropout, edge_dim, backend, **kwargs)
        if isinstance(in_channels, int):
            self.lin, self.lin_src, self.lin_dst = self._make_linear(in_channels), None, None
        else:
            self.lin, self.lin_src, self.lin_dst = None, *map(self._make_linear, in_channels)
        self.att_src, self.att_dst = self._make_att(), self._make_att()
        self.lin_edge = None if edge_dim is None else self._make_linear(edge_dim)
        self.register_parameter("att_edge", None if edge_dim is None else self._make_att())
        self._make_residual_and_bias(residual, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset([self.lin, self.lin_src, self.lin_dst], [self.att_src, self.att_dst, self.att_edge])

    def forward(
        self,
        x: Features,
        edge_index: Adjacency,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """Returns `out`, or `(out, (edge_index, attention))` with the loops added and after dropout.

        Shapes:
            x: `[nodes, in]` or `[batch, nodes, in]`, or a pair of sources and targets (which may be None).
            edge_index: `[2, edges]`, a `Graph`, or a transposed sparse adjacency.
            edge_attr: `[edges, edge_dim]`.
            size: `(sources, targets)`; needed only when the targets have no features.
            out: `[targets, heads * out_channels]`, or `[targets, out_channels]` without `concat`.
            attention: `[edges, heads]`.
        """
        return self._run(x, edge_index, edge_attr, size, return_attention_weights)

    def _projections(self, x_src: Tensor, x_dst: Tensor | None, fused: bool) -> list[Projection]:
        lin = self.lin_src if self.lin is None else self.lin
        # The fused path needs only the targets' scores, and gets those without their rows.
        shared = x_dst is x_src and self.lin is not None
        return [
            (lin, x_src),
            (None, None),
            (self._lin_dst(), x_dst if shared or not fused else None),
            (self.res, x_dst),
        ]

    def _lin_dst(self) -> Any:
        return self.lin_dst if self.lin is None else self.lin

    def _fused_inputs(self, rows: Projected, x_dst: Tensor | None, route: Route) -> tuple[str, Inputs]:
        query = att_target = edge = None
        if rows.query is rows.value:
            att_target = self.att_dst
        elif x_dst is None:
            query = rows.value.new_zeros(route.edges.size[1], self.heads)
        else:
            query = project_to_scores(self._lin_dst(), x_dst, self.att_dst, "x", True)
        if route.attr is not None:
            edge = project_to_scores(self.lin_edge, route.attr, self.att_edge, "edge_attr", True)
        return "none" if edge is None else "score", Inputs(rows.value, None, query, self.att_src, att_target, edge)

    def _pass_messages(self, rows: Projected, messages: Messages) -> tuple[Tensor, Tensor]:
        sources, targets = self._by_head(rows.value), None if rows.query is None else self._by_head(rows.query)
        source_scores = node_scores(sources, self.att_src)
        if targets is None:  # `edge_updater` takes the number of targets from their scores
            target_scores = source_scores.new_zeros(messages.edges.size[1], self.heads)
        else:
            target_scores = node_scores(targets, self.att_dst)
        return self._weigh_and_sum((sources, targets), messages, self.att_src, alpha=(source_scores, target_scores))

    def edge_update(
        self, alpha_j: Tensor, alpha_i: OptTensor, edge_attr: OptTensor, index: Tensor, ptr: OptTensor, dim_size: OptInt
    ) -> Tensor:
        edge = None
        if edge_attr is not None and self.lin_edge is not None:
            edge_attr = edge_attr.unsqueeze(1) if edge_attr.dim() == 1 else edge_attr
            edge = project_to_scores(self.lin_edge, edge_attr, self.att_edge, "edge_attr", False)
        return self._normalise(additive_logits(alpha_j, alpha_i, edge, self.negative_slope), index, dim_size)


GATConv._stock_class = GATConv
