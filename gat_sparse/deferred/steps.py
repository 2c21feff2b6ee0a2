"""One call of `propagate` or `edge_updater`: PyG's own code passes the arguments on, but gathers nothing."""

import functools
import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.nn.aggr import SumAggregation

from gat_sparse.backends.interface import Spec
from gat_sparse.deferred import rules
from gat_sparse.deferred.expressions import NARROW, End, Reshaped, Rows, Weighted, computed, width
from gat_sparse.graph.edges import Edges, check_edges, edges_obstacle
from gat_sparse.ops.attend import attend
from gat_sparse.private import StandIn, has_hooks, has_step_hooks, own_plumbing
from gat_sparse.scores import Additive

if TYPE_CHECKING:
    from gat_sparse.deferred.run import Run


@dataclass
class _Gather:
    """Waits for the step's other arguments, which may give the number of nodes at the other end."""

    nodes: Tensor
    index: Tensor


def _is_same_view(a: Any, b: Tensor) -> bool:
    return type(a) is Tensor and all(
        read(a) == read(b)
        for read in (lambda t: (t.dtype, t.device, t.layout, t.shape), Tensor.stride, Tensor.data_ptr)
    )


def is_plain_sum(aggregation: Any) -> bool:
    return type(aggregation) is SumAggregation and not has_hooks(aggregation)


@functools.lru_cache(maxsize=1024)
def _takes_rows(step: Any) -> bool:
    names = set(inspect.signature(step).parameters) - MessagePassing.special_args
    return any(name.endswith(("_i", "_j")) for name in names)


def obstacle(layer: Any) -> str | None:
    """Why the layer's steps must be given real rows, if they must."""
    if has_step_hooks(layer):
        return "a message-passing hook is registered"
    if own_plumbing(layer) or layer.decomposed_layers != 1:
        return "it gathers rows in its own way"
    later_steps = layer.explain_message, layer.aggregate, layer.update
    if any(_takes_rows(getattr(step, "__func__", step)) for step in later_steps):
        return "a step after message takes rows too"
    return None


class Steps(StandIn):
    def __init__(self, run: "Run", edge_index: Tensor) -> None:
        super().__init__(run.layer)
        self._run, self._flipped = run, run.layer.flow == "target_to_source"
        self._given = edge_index.unbind()[:: -1 if self._flipped else 1]  # the caller's sources and targets
        self._ends: list[End] | None = None

    def gather(self, nodes: Tensor, index: Tensor) -> Any:
        return _Gather(nodes, index)

    def step(self, method: Any) -> Any:
        return functools.partial(self._take_step, method)

    def _take_step(self, method: Any, *arguments: Any, **options: Any) -> Any:
        if self._ends is None:
            self._ends = self._check_ends()
        options = {name: self._defer(value) if type(value) is _Gather else value for name, value in options.items()}
        out = self._run.call(method, *arguments, **options)
        is_message = method in (self.layer.message, self.layer.explain_message)
        return out if is_message else self._run.real(out)

    def _check(self, size: tuple[int, int]) -> Edges | None:
        edges = Edges(self._given[0], self._given[1], size)
        if edges_obstacle(edges) is not None:
            return None
        try:
            return check_edges(edges, self._run.backend, edges.source.device)
        except IndexError:  # PyG reports it in its own words, if it minds
            return None

    def _check_ends(self) -> list[End]:
        first, second = self.node_counts[:: -1 if self._flipped else 1]
        size = second if first is None else first, first if second is None else second
        edges = self._check(size) if all(type(count) is int for count in size) else None
        if edges is None or edges.topology is None:
            return []
        source, target = edges.topology.ends()
        private = Edges(source, target, edges.size, edges.topology)
        return [End(index, self._run.backend, private) for index in (source, target)]

    def _defer(self, gather: _Gather) -> Any:
        nodes, node_dim = gather.nodes, self.layer.node_dim
        if rules.is_plain(nodes) and nodes.dim() and node_dim in (0, -nodes.dim()):
            for k, end in enumerate(self._ends or ()):
                if end.edges and _is_same_view(gather.index, self._given[k]) and len(nodes) == end.edges.size[k]:
                    rows = self._run.defer_rows(nodes, end)
                    if rows is not None:
                        return rows
        if nodes.is_floating_point() and width(nodes) > NARROW:
            self._run.note("rows must be finite, in fp32 or fp64, on the first dimension, with 2 edges a node")
        return self.gather_now(nodes, gather.index)

    def _edges_into(self, index: Any, targets: Any) -> Edges | None:
        """This call's edges, if `index` still holds their targets."""
        edges = self._ends[0].edges if self._ends else None
        if edges is None or not _is_same_view(index, self._given[1]) or targets not in (None, edges.size[1]):
            return None
        now = self._check(edges.size)
        return edges if now is not None and now.topology is edges.topology else None

    # Rules that need the edges.

    def softmax(self, src: Any, index: Any = None, ptr: Any = None, num_nodes: Any = None, dim: Any = 0) -> Any:
        edges = self._edges_into(index, num_nodes) if ptr is None and type(dim) is int and dim == 0 else None
        if edges is None or getattr(src, "shape", ())[:1] != index.shape or not 0 < width(src) <= NARROW:
            return None
        if rules.is_additive_score(src) and {src.rows.end, src.other.end} == set(self._ends or ()):
            return src.score(Additive, width(src), src.slope, softmax=True).view(src.shape)
        logits = src.clone() if isinstance(src, Tensor) else computed(src)
        # The kernel gives zero where all of a node's logits are -inf, and PyG gives NaN.
        if not (rules.is_plain(logits) and logits.device == index.device and rules.is_finite(logits)):
            return None
        spec = Spec(self._run.backend, None, width(src), 1, output="edges", falls_back=True)
        return attend(spec, edges, {"edge_logits": logits.reshape(len(index), -1)}).view(src.shape)

    def softmax_by(self, logits: Any, index: Any, size: Any) -> Any:
        return self.softmax(logits, index, None, size)

    def scatter(self, src: Any, index: Any, dim: Any = 0, dim_size: Any = None, reduce: Any = "sum") -> Any:
        inner = src.inner if isinstance(src, Reshaped) else src
        if not isinstance(inner, Rows | Weighted) or reduce not in ("sum", "add") or dim not in (0, -len(src.shape)):
            return None
        rows = inner if isinstance(inner, Rows) else inner.rows
        edges = None if dim_size is None else self._edges_into(index, dim_size)
        if edges is None or rows.end.edges is not edges or rows.end.is_target:
            return None
        weights = inner.weights if isinstance(inner, Weighted) else rows.nodes.new_ones(len(index))
        heads = width(weights)
        spec = Spec(self._run.backend, None, heads, width(rows) // heads, softmax=False, falls_back=True)
        tensors = {"value": rows.nodes.reshape(len(rows.nodes), -1), "edge_logits": weights.reshape(-1, heads)}
        return attend(spec, edges, tensors).view(torch.Size([edges.size[1], *src.shape[1:]]))

    def sum_by(self, values: Any, index: Any, size: Any) -> Any:
        return self.scatter(values, index, 0, size)

    def sum_module(self, x: Any, index: Any = None, ptr: Any = None, dim_size: Any = None, dim: Any = -2) -> Any:
        return self.scatter(x, index, dim, dim_size) if ptr is None else None
