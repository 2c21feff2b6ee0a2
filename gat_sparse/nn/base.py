"""What the three layers share: checks, routing, and the order of a call."""

import warnings
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.aggr import MultiAggregation, SumAggregation
from torch_geometric.typing import OptTensor

from gat_sparse.backends.interface import Grouping
from gat_sparse.backends.scatter import sum_by
from gat_sparse.graph.edges import Adjacency, Edges, attention_like, is_matrix, read_edges
from gat_sparse.graph.loops import list_edges, with_loop_features
from gat_sparse.nn.checks import Features, Size, count_targets, edge_features, split_features
from gat_sparse.nn.linear import Projection, autocasts, has_hooks, project_all
from gat_sparse.ops import routing
from gat_sparse.ops.attend import attend, check_dropout
from gat_sparse.ops.lookup import checked, cpu_grouping
from gat_sparse.ops.problem import Inputs, Settings
from gat_sparse.ops.routing import Choice

Channels = int | tuple[int, int]
OptInt = Optional[int]  # noqa: UP045  (PyG inspects the steps' signatures, and cannot read `int | None`)

_STEPS = ("propagate", "edge_updater", "edge_update", "message", "aggregate", "update")


class Projected(NamedTuple):
    """The projections of the nodes, None where a layer has none. `root` bypasses the edges."""

    value: Tensor
    key: Any
    query: Any
    root: Any


class Messages(NamedTuple):
    """The edges of messages and of returned attention: self-loops replaced, in the caller's orientation."""

    edge_index: Tensor
    size: tuple[int, int]
    attr: Tensor | None
    position: Tensor | None  # of each edge, if given self-loops may have been dropped
    edges: Edges


class Route(NamedTuple):
    """What is settled once for a call, however many sets of features it has."""

    backend: str
    edges: Edges
    attr: Tensor | None  # by position
    loops: bool
    weighs: bool  # whether the attention is wanted
    messages: Messages | None


class AttentionConv(MessagePassing):
    """A layer gives its projections to the fused operation, or to `MessagePassing` if it needs real messages."""

    lin_edge: Any
    _score: str
    _returned_attention: str
    _stock_class: type  # the class whose steps the kernels reproduce
    _converted = False
    _warned = False
    _attention_log: list[tuple[Tensor, Tensor]] | None = None

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        heads: int,
        concat: bool,
        dropout: float,
        edge_dim: int | None,
        backend: str,
        **kwargs: Any,
    ) -> None:
        super().__init__(node_dim=0, **kwargs)
        if isinstance(self.aggr_module, MultiAggregation) and self.aggr_module.mode == "cat":
            raise ValueError(f"aggr must give one value a channel, but {self.aggr} concatenates several")
        for name, count in (("heads", heads), ("out_channels", out_channels)):
            if count < 1:
                raise ValueError(f"{name} must be at least 1, not {count}")
        check_dropout(dropout)
        routing.check_backend(backend)
        self.in_channels, self.out_channels, self.heads, self.concat = (in_channels, out_channels, heads, concat)
        self.dropout, self.edge_dim, self.backend = dropout, edge_dim, backend

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, heads={self.heads})"

    # What a layer provides.

    def _projections(self, x_src: Tensor, x_dst: Tensor | None, fused: bool) -> list[Projection]:
        """The module and the input behind each field of `Projected`."""
        raise NotImplementedError

    def _fused_inputs(self, rows: Projected, x_dst: Tensor | None, route: Route) -> tuple[str, Inputs]:
        """The edge kind and the inputs of the fused operation."""
        raise NotImplementedError

    def _pass_messages(self, rows: Projected, messages: Messages) -> tuple[Tensor, Tensor]:
        """The aggregate, [targets, heads, channels] in the output's dtype, and the attention."""
        raise NotImplementedError

    def _add_root(self, out: Tensor, root: Tensor, fused: bool) -> Tensor:
        # Nothing holds on to a fused result, so it can be reused.
        return out.add_(root) if fused and root.dtype == out.dtype else out + root

    # Routing.

    def choose_backend(self, x: Features) -> Choice:
        """The backend that a call with `x` takes here and now, and the reason."""
        return routing.choose(self.backend, x if isinstance(x, Tensor) else x[0], self._needs_messages())

    def _needs_messages(self) -> str | None:
        if self.explain:
            return "an explainer masks the messages"
        if (
            self._propagate_forward_pre_hooks
            or self._propagate_forward_hooks
            or self._edge_update_forward_pre_hooks
            or self._edge_update_forward_hooks
            or self._message_forward_pre_hooks
            or self._message_forward_hooks
            or self._aggregate_forward_pre_hooks
            or self._aggregate_forward_hooks
        ):
            return "a message-passing hook is registered"
        return self._customisation()

    def _customisation(self) -> str | None:
        if not self._sums():
            return f"aggr is {self.aggr}, not a plain sum"
        for step in _STEPS:
            if step in self.__dict__ or getattr(type(self), step) is not getattr(self._stock_class, step):
                return f"{step} is overridden"
        return None

    def _sums(self) -> bool:
        return type(self.aggr_module) is SumAggregation and not has_hooks(self.aggr_module)

    # A call.

    def _run(
        self, x: Features, adjacency: Adjacency, edge_attr: Tensor | None, size: Size, return_attention: bool | None
    ) -> Any:
        x_src, x_dst = split_features(x)
        if x_dst is None and self._score != "additive":
            raise ValueError("this layer needs features for the targets, but x[1] is None")
        targets, reverse = count_targets(x_src, x_dst, size), self.flow == "target_to_source"
        edges = read_edges(adjacency, edge_attr, x_src.size(-2), targets, reverse)
        route = self._route(x_src, edges, bool(return_attention) or self._attention_log is not None)

        if x_src.dim() == 2:
            out, attention = self._convolve(x_src, x_dst, route)
        elif return_attention and is_matrix(adjacency):
            raise ValueError("attention for a batch of features needs edge_index, not a sparse adjacency")
        else:
            out, attention = self._convolve_batch(x_src, x_dst, route)

        if attention is None or route.messages is None:
            return out
        if self._attention_log is not None:
            self._attention_log.append((route.messages.edge_index, attention.detach()))
        if not return_attention:
            return out
        return out, attention_like(
            adjacency, route.messages.edge_index, attention, self._returned_attention == "dropped"
        )

    def _route(self, x: Tensor, edges: Edges, weighs: bool) -> Route:
        check_dropout(self.dropout)
        attr, needs_messages = edges.attr, self._needs_messages()
        if attr is not None and self.lin_edge is not None:
            attr = edge_features(attr, edges, x.device)
        elif attr is not None:
            self._object_to_edge_attr()
            if self._score == "dot":
                needs_messages = "edge_attr is added to the messages without a projection"
            else:
                attr = None
        elif self.lin_edge is not None and self._score == "dot":
            raise ValueError("a TransformerConv made with edge_dim needs edge_attr")
        backend = routing.choose(self.backend, x, needs_messages).backend
        edges, loops = checked(edges, backend, x.device), self._score != "dot" and bool(self.add_self_loops)
        by_target = None
        if loops and (weighs or attr is not None):
            by_target = cpu_grouping(edges, attr, backend)
            attr = None if attr is None else with_loop_features(edges, attr, self.fill_value, by_target)
        messages = self._list_messages(edges, attr, loops, by_target) if weighs or backend == "scatter" else None
        return Route(backend, edges, attr, loops, weighs, messages)

    def _object_to_edge_attr(self) -> None:
        """A converted layer's caller may be someone else's code, which worked with PyG's."""
        problem = "edge_attr was given to a layer made without edge_dim"
        if not self._converted or self._score == "gatv2":
            raise ValueError(f"{problem}: pass edge_dim to its constructor, or leave edge_attr out")
        if not torch.compiler.is_compiling() and not self._warned:
            self._warned = True
            warnings.warn(f"{problem}; the result is PyG's, which learns nothing from it", stacklevel=2)

    def _convolve(self, x_src: Tensor, x_dst: Tensor | None, route: Route) -> tuple[Tensor, Any]:
        fused, messages = route.backend != "scatter", route.messages
        rows = Projected(*project_all(self._projections(x_src, x_dst, fused), fused))
        bias, attention = None if self._score == "dot" else self.bias, None
        if fused:
            edge_kind, inputs = self._fused_inputs(rows, x_dst, route)
            if self.concat or self.heads == 1:  # then the kernels can add the bias
                inputs, bias = inputs._replace(bias=bias), None
            out, attention = attend(inputs, route.edges, self._settings(edge_kind, inputs, route))
            if attention is not None and messages is not None and messages.position is not None:
                attention = attention.index_select(0, messages.position)
        else:
            assert messages is not None
            out, attention = self._pass_messages(rows, messages)
            out = out.flatten(1)
        if not self.concat and self.heads > 1:
            out = self._by_head(out).mean(1)
        if rows.root is not None:
            out = self._add_root(out, rows.root, fused)
        out = out if bias is None else out + bias
        return out, attention.to(out.dtype) if route.weighs and attention is not None else None

    def _convolve_batch(self, x_src: Tensor, x_dst: Tensor | None, route: Route) -> tuple[Tensor, Any]:
        each_src = x_src.unbind()
        each_dst = each_src if x_dst is x_src else [None] * len(each_src) if x_dst is None else x_dst.unbind()
        results = [self._convolve(src, dst, route) for src, dst in zip(each_src, each_dst, strict=True)]
        outs, attentions = zip(*results, strict=True)
        return torch.stack(outs), torch.stack(attentions) if route.weighs else None

    def _list_messages(self, edges: Edges, attr: Tensor | None, loops: bool, by_target: Grouping | None) -> Messages:
        index, position = list_edges(edges, loops, by_target)
        if self.flow == "target_to_source":
            return Messages(index.flip(0), (edges.size[1], edges.size[0]), attr, position, edges)
        return Messages(index, edges.size, attr, position, edges)

    def _output_dtype(self, value: Tensor, att: Tensor | None) -> torch.dtype:
        dtype = value.dtype if att is None else torch.promote_types(value.dtype, att.dtype)
        # On CUDA, autocast runs PyG's softmax in fp32, and the messages follow it.
        return torch.promote_types(dtype, torch.float32) if value.is_cuda and autocasts(value) else dtype

    def _settings(self, edge_kind: str, inputs: Inputs, route: Route) -> Settings:
        return Settings(
            route.backend,
            self._score,
            edge_kind,
            self.heads,
            0.0 if self._score == "dot" else float(self.negative_slope),
            float(self.dropout) if self.training else 0.0,
            route.loops,
            self._returned_attention if route.weighs else "none",
            self._output_dtype(inputs.value, inputs.att),
        )

    # MessagePassing.

    def _by_head(self, rows: Tensor) -> Tensor:
        return rows.unflatten(-1, (self.heads, self.out_channels))

    def aggregate(self, inputs: Tensor, index: Tensor, ptr: OptTensor = None, dim_size: OptInt = None) -> Tensor:
        if dim_size is not None and self._sums():
            return sum_by(inputs, index, dim_size)
        return super().aggregate(inputs, index, ptr, dim_size)

    def _collect(self, args: Any, edge_index: Any, size: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A pair is (sources, targets) under either flow, as in the code that PyG generates for its layers."""
        if self.flow == "target_to_source":
            kwargs = {name: value[::-1] if isinstance(value, tuple) else value for name, value in kwargs.items()}
        return super()._collect(args, edge_index, size, kwargs)

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Keeps the general `propagate`. A subclass could inherit a generated one that ignores explainers."""
