"""What the three layers share: checks, routing, and the order of a call."""

import warnings
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.aggr import MultiAggregation, SumAggregation
from torch_geometric.typing import OptTensor

from gat_sparse.backends.scatter import sum_by
from gat_sparse.graph.edges import Adjacency, Edges, attention_like, is_matrix, read_edges
from gat_sparse.graph.loops import live_positions, looped_ends, with_loop_features
from gat_sparse.nn.linear import autocasts, has_hooks
from gat_sparse.ops import routing
from gat_sparse.ops.attend import attend, check_dropout, checked
from gat_sparse.ops.problem import Inputs, Settings
from gat_sparse.ops.routing import Choice

Features = Tensor | tuple[Tensor, Tensor | None]
Channels = int | tuple[int, int]
OptInt = Optional[int]  # noqa: UP045  (PyG inspects the steps' signatures, and cannot read `int | None`)

_STEPS = ("propagate", "edge_updater", "edge_update", "message", "aggregate", "update")


class Messages(NamedTuple):
    """The scatter path's edges, with self-loops replaced, in the orientation that the caller used."""

    index: Tensor
    size: tuple[int, int]
    attr: Tensor | None
    position: Tensor | None  # of each edge, if self-loops were replaced
    edges: Edges


class AttentionConv(MessagePassing):
    """A layer gives its projections to the fused operation, or to `MessagePassing` if it needs real messages."""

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
        self.in_channels, self.out_channels, self.heads, self.concat = (
            in_channels,
            out_channels,
            heads,
            concat,
        )
        self.dropout, self.edge_dim, self.backend = dropout, edge_dim, backend

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, heads={self.heads})"

    # What a layer provides.

    def _fused_inputs(
        self, x_src: Tensor, x_dst: Tensor | None, attr: Tensor | None, targets: int
    ) -> tuple[str, Inputs]:
        """The edge kind and the inputs of the fused operation."""
        raise NotImplementedError

    def _pass_messages(
        self, x_src: Tensor, x_dst: Tensor | None, messages: Messages
    ) -> tuple[Tensor, Tensor]:
        """The aggregate, [targets, heads, channels] in the output's dtype, and the attention."""
        raise NotImplementedError

    def _finish(self, out: Tensor, x_dst: Tensor | None, biased: bool) -> Tensor:
        """Adds what does not come through the edges."""
        raise NotImplementedError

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
        self,
        x: Features,
        adjacency: Adjacency,
        edge_attr: Tensor | None,
        size: tuple[int | None, int | None] | None,
        return_attention: bool | None,
    ) -> Any:
        x_src, x_dst = _check_features(x)
        check_dropout(self.dropout)
        edges = self._read_edges(x_src, x_dst, adjacency, edge_attr, size)
        attr = self._check_edge_attr(edges, x_src.device)
        needs_messages = self._needs_messages()
        if attr is not None and self.lin_edge is None:
            needs_messages = "edge_attr is added to the messages without a projection"
        backend = routing.choose(self.backend, x_src, needs_messages).backend
        edges = checked(edges, backend, x_src.device)
        loops = bool(getattr(self, "add_self_loops", False))
        if loops and attr is not None:
            attr = with_loop_features(edges, attr, self.fill_value)

        weighs = bool(return_attention) or self._attention_log is not None
        messages = self._list_messages(edges, attr, loops) if weighs or backend == "scatter" else None

        def convolve(x_src: Tensor, x_dst: Tensor | None) -> tuple[Tensor, Tensor | None]:
            attention: Tensor | None
            if backend == "scatter":
                assert messages is not None
                (out, attention), biased = self._pass_messages(x_src, x_dst, messages), False
                out = out.flatten(1)
            else:
                edge_kind, inputs = self._fused_inputs(x_src, x_dst, attr, edges.size[1])
                settings = self._settings(backend, edge_kind, inputs, loops, weighs)
                (out, attention), biased = attend(inputs, edges, settings), inputs.bias is not None
                if attention is not None and messages is not None and messages.position is not None:
                    attention = attention.index_select(0, messages.position)
            if not self.concat and self.heads > 1:
                out = out.unflatten(1, (self.heads, self.out_channels)).mean(1)
            return self._finish(out, x_dst, biased), attention.to(
                out.dtype
            ) if weighs and attention is not None else None

        if x_src.dim() == 2:
            out, attention = convolve(x_src, x_dst)
        else:
            if return_attention and is_matrix(adjacency):
                raise ValueError("attention for a batch of features needs edge_index, not a sparse adjacency")
            each_src = x_src.unbind()
            each_dst = (
                each_src if x_dst is x_src else [None] * len(each_src) if x_dst is None else x_dst.unbind()
            )
            outs, attentions = zip(
                *[convolve(*pair) for pair in zip(each_src, each_dst, strict=True)], strict=True
            )
            out, attention = torch.stack(outs), torch.stack(attentions) if weighs else None

        if attention is None or messages is None:
            return out
        if self._attention_log is not None:
            self._attention_log.append((messages.index, attention.detach()))
        if not return_attention:
            return out
        return out, attention_like(
            adjacency, messages.index, attention, self._returned_attention == "dropped"
        )

    def _read_edges(
        self,
        x_src: Tensor,
        x_dst: Tensor | None,
        adjacency: Adjacency,
        edge_attr: Tensor | None,
        size: tuple[int | None, int | None] | None,
    ) -> Edges:
        if x_dst is None and self._score != "additive":
            raise ValueError("this layer needs features for the targets, but x[1] is None")
        targets = None if x_dst is None else x_dst.size(-2)
        if size is not None:
            found = x_src.size(-2), targets
            if len(size) != 2 or any(
                None not in pair and pair[0] != pair[1] for pair in zip(size, found, strict=True)
            ):
                raise ValueError(f"size is {tuple(size)}, but x has {found} nodes")
            if size[1] is not None and size[1] < 0:
                raise ValueError(f"size must not be negative, but it is {tuple(size)}")
            targets = size[1] if targets is None else targets
        reverse = self.flow == "target_to_source"
        return read_edges(adjacency, edge_attr, x_src.size(-2), targets, reverse)

    def _check_edge_attr(self, edges: Edges, device: torch.device) -> Tensor | None:
        attr = edges.attr
        if attr is None:
            return None
        if self.lin_edge is None:
            problem = "edge_attr was given to a layer made without edge_dim"
            if not self._converted or self._score == "gatv2":
                raise ValueError(f"{problem}: pass edge_dim to its constructor, or leave edge_attr out")
            if not torch.compiler.is_compiling() and not self._warned:
                self._warned = True
                warnings.warn(f"{problem}; the result is PyG's, which learns nothing from it", stacklevel=2)
            return attr if self._score == "dot" else None
        if attr.dim() not in (1, 2):
            raise ValueError(f"edge_attr must have shape [edges, edge_dim], not {list(attr.shape)}")
        if not torch.jit.is_tracing() and attr.size(0) != edges.source.size(0):
            raise ValueError(f"edge_attr has {attr.size(0)} rows, but there are {edges.source.size(0)} edges")
        if attr.device != device:
            raise ValueError(f"edge_attr is on {attr.device}, but x is on {device}")
        if not attr.is_floating_point():
            raise TypeError(f"edge_attr must be floating-point, not {attr.dtype}")
        attr = attr if attr.layout == torch.strided else attr.to_dense()
        return attr.unsqueeze(1) if attr.dim() == 1 else attr

    def _list_messages(self, edges: Edges, attr: Tensor | None, loops: bool) -> Messages:
        position = live_positions(edges) if loops else None
        if position is None:
            index = torch.stack([edges.source, edges.target]).long()
        else:
            index = looped_ends(edges).index_select(1, position)
        if self.flow == "target_to_source":
            return Messages(index.flip(0), (edges.size[1], edges.size[0]), attr, position, edges)
        return Messages(index, edges.size, attr, position, edges)

    def _output_dtype(self, value: Tensor, att: Tensor | None) -> torch.dtype:
        dtype = value.dtype if att is None else torch.promote_types(value.dtype, att.dtype)
        # On CUDA, autocast runs PyG's softmax in fp32, and the messages follow it.
        return torch.promote_types(dtype, torch.float32) if value.is_cuda and autocasts(value) else dtype

    def _settings(self, backend: str, edge_kind: str, inputs: Inputs, loops: bool, weighs: bool) -> Settings:
        return Settings(
            backend,
            self._score,
            edge_kind,
            self.heads,
            float(getattr(self, "negative_slope", 0.0)),
            float(self.dropout) if self.training else 0.0,
            loops,
            self._returned_attention if weighs else "none",
            self._output_dtype(inputs.value, inputs.att),
        )

    # MessagePassing.

    def _by_head(self, rows: Tensor) -> Tensor:
        return rows.unflatten(-1, (self.heads, self.out_channels))

    def aggregate(
        self, inputs: Tensor, index: Tensor, ptr: OptTensor = None, dim_size: OptInt = None
    ) -> Tensor:
        if dim_size is not None and self._sums():
            return sum_by(inputs, index, dim_size)
        return super().aggregate(inputs, index, ptr, dim_size)

    def _collect(self, args: Any, edge_index: Any, size: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """A pair is (sources, targets) under either flow, as in the code that PyG generates for its layers."""
        if self.flow == "target_to_source":
            kwargs = {
                name: value[::-1] if isinstance(value, tuple) else value for name, value in kwargs.items()
            }
        return super()._collect(args, edge_index, size, kwargs)

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """Keeps the general `propagate`. A subclass could inherit a generated one that ignores explainers."""


def _check_features(x: Features) -> tuple[Tensor, Tensor | None]:
    pair = (x, x) if isinstance(x, Tensor) else x
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], Tensor)):
        raise TypeError(f"x must be a tensor or a pair of tensors, not {type(x).__name__}")
    x_src, x_dst = pair
    for features in (x_src,) if x_dst is None or x_dst is x_src else pair:
        if not isinstance(features, Tensor) or not features.is_floating_point():
            raise TypeError(
                f"x must be floating-point, not {getattr(features, 'dtype', type(features).__name__)}"
            )
        if features.dim() != 2 and (features.dim() != 3 or features.size(0) == 0):
            raise ValueError(
                f"x must have shape [nodes, features] or [batch > 0, nodes, features], not {list(features.shape)}"
            )
    if x_dst is not None and x_dst is not x_src and x_dst.shape[:-2] != x_src.shape[:-2]:
        raise ValueError(
            f"the two parts of x have different batches: {list(x_src.shape)} and {list(x_dst.shape)}"
        )
    return x_src, x_dst
