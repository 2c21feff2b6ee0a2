"""One call of a layer: its checked arguments, its route, and the operands that it gathers for `attend`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch_geometric import EdgeIndex
from torch_geometric.typing import SparseTensor, torch_sparse
from torch_geometric.utils import add_self_loops, remove_self_loops

from gat_sparse.backends.interface import Spec
from gat_sparse.backends.scatter import autocasts, check_linear, node_scores
from gat_sparse.functional import sparse_linear
from gat_sparse.graph.edges import Adjacency, check_edges, edges_obstacle, is_matrix, read_edges, with_attention
from gat_sparse.graph.graph import Graph
from gat_sparse.graph.loops import SUMS, list_edges, loop_features, repeat_edges
from gat_sparse.nn.base import AttentionConv
from gat_sparse.nn.checks import Features, Size, count_targets, edge_features, split_features
from gat_sparse.nn.linear import edge_scores, fold, initialise, plain_parameters, project
from gat_sparse.nn.shortcut import remember
from gat_sparse.ops import routing
from gat_sparse.ops.attend import attend, check_dropout
from gat_sparse.ops.sum_first import attend_raw_rows, sums_first
from gat_sparse.ops.weights import attend_in_two_steps, expose
from gat_sparse.private import ORDINARY, has_step_hooks, is_observed
from gat_sparse.scores import Score


def _may_change(attr: Tensor) -> bool:
    """PyG does not hold edge features if it adds loops or their projection is frozen, so callers may update them.

    Only a large table of wide input features is trusted to stay, since its copy would be most of a step's memory.
    """
    is_table = attr.size(1) > 16 and not torch.compiler.is_compiling() and attr.is_leaf and attr.nbytes > 32 << 20
    return torch.is_grad_enabled() and not is_table


class Call:
    attention: Tensor | None = None  # as it is returned
    root: Tensor | None = None  # these two are added to the output, unless the kernels did that
    bias: Tensor | None = None
    dtype: torch.dtype | None = None  # of the output, where the operands do not tell
    fill: str | None = None
    edge_id: Any = None  # of each listed edge, if loops were added
    attended: Tensor | None = None  # the operation's output
    late_weight: Tensor | None = None  # projects the sums, and not the sources
    batch = 0
    draws_like_pyg = False  # lazy weights that are drawn later must find the random stream where PyG leaves it

    def __init__(
        self,
        layer: AttentionConv,
        x: Features,
        adjacency: Adjacency,
        edge_attr: Tensor | None,
        size: Size,
        returns_attention: bool | None,
        loops: bool,
    ) -> None:
        self.layer, self.adjacency, self.returns_attention = layer, adjacency, returns_attention
        self.tensors: dict[str, Tensor] = {}
        self.loops = self.adds_loops = bool(loops)  # the first: whether they are yet to be added
        self.weighs = bool(returns_attention) or layer._attention_log is not None
        self.dropout = float(layer.dropout) if layer.training else 0.0
        if self.dropout:
            check_dropout(self.dropout)

        self.x_src, self.x_dst = x_src, x_dst = split_features(x)
        sources, targets = x_src.size(-2), None if x_dst is None else x_dst.size(-2)
        if size is not None:
            targets = count_targets(sources, targets, size)
        self.reverse = layer.flow == "target_to_source"
        edges, values = read_edges(adjacency, sources, targets, self.reverse, edge_attr is not None)
        self.edges = self.given_edges = edges
        self.edge_attr, obstacle = edge_attr, layer._needs_messages() or edges_obstacle(edges)
        if edge_attr is not None or values is not None:
            obstacle = self._read_edge_attr(values) or obstacle

        self.backend = routing.choose(layer.backend, x_src, obstacle).backend
        check_edges(edges, self.backend, x_src.device)
        if x_src.is_cuda and autocasts(x_src) and x_src.dtype != torch.float64:
            self.dtype = torch.float32  # autocast runs PyG's softmax in fp32 there, and the messages follow it
        if self.backend == "scatter" or self.weighs or x_src.dim() == 3:
            self._list_edges()
        if x_src.dim() == 3:
            self._flatten_batch()
        # The CPU kernels take plain projections along.
        self.fuses = (
            self.backend == "numba"
            and not torch.is_autocast_enabled("cpu")
            and (torch.compiler.is_compiling() or not is_observed())
        )
        is_plain = self.fuses and self.edge_attr is None and isinstance(x, Tensor) and not self.batch
        self.is_repeatable = is_plain and not torch.compiler.is_compiling()

    # The edges.

    @property
    def is_matrix(self) -> bool:
        return is_matrix(self.adjacency)

    def has_edges(self) -> bool:
        edges = self.edges
        return torch.compiler.is_compiling() or edges.source.size(0) > 0 or (self.loops and min(edges.size) > 0)

    def _read_edge_attr(self, values: Tensor | None) -> str | None:
        """Returns why the features need real messages, if they do."""
        layer, attr, linear, obstacle = self.layer, self.edge_attr, self.layer.lin_edge, None
        if attr is None and values is not None and values.dim() > 1:
            attr = values
        elif attr is None and linear is not None and layer.edge_dim == 1:
            layer._warn_once("a sparse adjacency's scalar values are ignored, as in PyG: pass them as edge_attr")
        if attr is not None and linear is None and not layer._override():
            obstacle = layer._unprojected_edge_attr()
            attr = attr if obstacle or has_step_hooks(layer) else None
        if attr is not None and (linear is not None or self.loops):
            attr = edge_features(attr, self.edges.source.size(0), self.x_src.device, linear)
        self.edge_attr = attr
        return obstacle

    def _list_edges(self) -> None:
        """Makes the loops explicit, in the order of PyG's messages."""
        edges, attr = self.edges, self.edge_attr
        if self.loops:
            self.edges, self.edge_id = list_edges(edges, True, self.is_matrix)
            self.loops = False
            if attr is not None:
                self.edge_attr = torch.cat([attr, loop_features(edges, attr, self.layer.fill_value)])[self.edge_id]
        self.listed_edges = self.edges

    def _flatten_batch(self) -> None:
        """A batch of features is one call on that many copies of the graph."""
        if self.returns_attention and self.is_matrix:
            raise ValueError("attention for a batch of features needs edge_index, not a sparse adjacency")
        x_src, x_dst, attr, self.batch = self.x_src, self.x_dst, self.edge_attr, self.x_src.size(0)
        self.x_src, self.edges = x_src.flatten(0, 1), repeat_edges(self.edges, self.batch)
        self.x_dst = self.x_src if x_dst is x_src else None if x_dst is None else x_dst.flatten(0, 1)
        self.edge_attr = None if attr is None else attr.expand(self.batch, *attr.shape).flatten(0, 1)

    def adjacency_for_steps(self) -> tuple[Any, tuple[int, int]]:
        """The first arguments of `propagate`: the live edges, in the caller's orientation."""
        matrix: Any = self.adjacency
        if self.is_matrix and has_step_hooks(self.layer) and not self.batch:  # hooks are given what PyG gives them
            if isinstance(matrix, SparseTensor):
                return torch_sparse.set_diag(matrix) if self.adds_loops else matrix, self.edges.size
            if self.adds_loops:
                matrix = add_self_loops(remove_self_loops(matrix)[0], fill_value=self.layer.fill_value)[0]
            if matrix.layout != torch.sparse_coo or matrix.is_coalesced():
                return matrix, self.edges.size
        index, size = self.edges.edge_index(), self.edges.size
        return (index.flip(0), (size[1], size[0])) if self.reverse else (index, size)

    # Projections. They come in PyG's order, in which lazy ones draw their weights.

    def _initialise(self, linear: Module, x: Tensor) -> bool:
        lazy = initialise(linear, x)
        self.draws_like_pyg |= lazy and self.dropout > 0
        return lazy

    def _takes(self, x: Tensor, weight: Tensor) -> bool:
        """A frozen projection stays outside, since the operation holds on to `x` and torch would not."""
        ready = self.fuses and type(x) in ORDINARY and x.layout == torch.strided and x.element_size() >= 4
        return ready and (weight.requires_grad or not torch.is_grad_enabled())

    def fuse(self, role: str, linear: Module, x: Any) -> bool:
        """Leaves `linear(x)` to the kernels, if they can take it."""
        plain = plain_parameters(linear)
        if plain is None and self._initialise(linear, x):
            plain = plain_parameters(linear)
        if plain is None or not self._takes(x, plain[0]):
            return False
        self.tensors["x_source" if x is self.x_src else "x_target"], self.tensors[role + "_weight"] = x, plain[0]
        if plain[1] is not None:
            self.tensors[role + "_bias"] = plain[1]
        return True

    def linear(self, linear: Module, x: Any) -> Tensor:
        plain = plain_parameters(linear)
        if plain is not None and self.fuses and x.layout == torch.sparse_csr and not (is_observed() or x.requires_grad):
            return sparse_linear(x, *plain)
        return project(linear, x)

    def project(self, role: str, linear: Module, x: Tensor | None) -> None:
        if x is None:
            raise ValueError("this layer needs features for the targets, but x[1] is None")
        if not self.fuse(role, linear, x):
            self.tensors[role] = self.linear(linear, x).reshape(-1, self.layer.heads * self.layer.out_channels)

    def project_to_scores(self, role: str, linear: Module, x: Tensor, att: Tensor) -> None:
        """`att` dotted with each head of `linear(x)`, which is not built if `att` can be folded into the weight."""
        self._initialise(linear, x)
        weight = fold(linear, att, self.layer.heads)
        if weight is None or (weight.requires_grad and not linear.weight.requires_grad):  # PyG would not hold `x`
            self.tensors[role] = node_scores(self._by_head(self.linear(linear, x)), att)
        elif self._takes(x, weight):
            self.tensors["x_source" if x is self.x_src else "x_target"], self.tensors[role + "_weight"] = x, weight
        else:
            check_linear(x, weight, "x")
            self.tensors[role] = F.linear(x, weight)

    def plan_to_sum_first(self, linear: Module, att: Tensor, root: Module | None) -> bool:
        """Leaves `linear` of the sources until after their sum, if that is possible and cheaper."""
        x, layer = self.x_src, self.layer
        if root is not None and self.x_dst is not None:  # a lazy layer's first call takes the route of its later ones
            self._initialise(root, self.x_dst)
        self._initialise(linear, x)
        plain = plain_parameters(linear) if self.fuses and not (self.weighs or self.batch or is_observed()) else None
        if plain is None or plain[1] is not None or not self._takes(x, plain[0]) or att.dtype != x.dtype:
            return False
        if plain[0].shape == (layer.heads * layer.out_channels, x.size(1)) and sums_first(
            self.edges, layer.heads, plain[0]
        ):
            self._list_edges()
            self.late_weight = plain[0]
        return self.late_weight is not None

    def add_root(self, linear: Module | None) -> None:
        if linear is None or self.x_dst is None:
            return
        if self.late_weight is not None or not self.fuse("root", linear, self.x_dst):
            self.root = self.linear(linear, self.x_dst)

    def project_edges(self, linear: Module, att: Tensor | None = None) -> None:
        """Gives the operation `linear(edge_attr)`, dotted by head with `att` if there is one."""
        layer, tensors = self.layer, self.tensors
        attr: Any = self.edge_attr
        self._initialise(linear, attr)
        plain = plain_parameters(linear)
        if att is not None:
            weight = fold(linear, att, layer.heads)
        else:
            weight = None if plain is None or plain[1] is not None else plain[0]

        if weight is None or attr.dim() != 2:
            if self.loops:
                self._list_edges()
                attr = self.edge_attr
            if att is None:
                tensors["edge"] = self._by_head(project(linear, attr, "edge_attr")).flatten(1)
            else:
                tensors["edge"] = edge_scores(linear, attr, att, layer.heads, layer.out_channels)
            return
        check_linear(attr, weight, "edge_attr")
        tensors["edge_features"] = (
            attr.clone() if (self.loops or not linear.weight.requires_grad) and _may_change(attr) else attr
        )
        tensors["edge_weight"] = weight
        if self.loops and isinstance(layer.fill_value, str) and layer.fill_value in SUMS:
            self.fill = SUMS[layer.fill_value]
        elif self.loops:
            tensors["loop_features"] = loop_features(self.edges, attr, layer.fill_value).clone()

    def _by_head(self, rows: Tensor) -> Tensor:
        return rows.reshape(-1, self.layer.heads, self.layer.out_channels)

    def rows(self, role: str) -> Any:
        """A projection for the scatter path, as [nodes, heads, channels], or None."""
        return self._by_head(self.tensors[role]) if role in self.tensors else None

    # The result.

    def attend(
        self, score: type[Score], constant: float, bias: Tensor | None = None, edge_in_message: bool = False
    ) -> Tensor:
        layer, tensors = self.layer, self.tensors
        spec = self.spec = Spec(
            self.backend,
            score,
            layer.heads,
            layer.out_channels,
            float(constant),
            self.dropout,
            self.loops,
            self.fill,
            "concat" if layer.concat or layer.heads == 1 else "mean",
            edge_in_message,
            self.dtype,
            falls_back=layer.backend == "auto",
        )
        if self.late_weight is not None:
            self.bias = bias
        elif bias is not None:
            tensors["bias"] = bias
        if self.draws_like_pyg:
            return self._attend_and_draw(spec)
        return self._attend(spec)

    def _attend(self, spec: Spec) -> Tensor:
        if self.late_weight is not None:
            return attend_raw_rows(spec, self.edges, self.tensors, self.x_src, self.late_weight)
        if not self.weighs:
            self.attended = attend(spec, self.edges, self.tensors)
            return self.attended
        out, self.attention = attend_in_two_steps(spec, self.edges, self.tensors, self.layer._returns_dropped)
        return out

    def _attend_and_draw(self, spec: Spec) -> Tensor:
        device = self.x_src.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            out = self._attend(spec)
        live = list_edges(self.edges, self.loops)[0].source
        F.dropout(out.new_empty(live.size(0), spec.heads), self.dropout)
        return out

    def expose(self, weights: Tensor) -> Tensor:
        """Keeps the scatter path's attention for the caller. Messages must use the result."""
        if self.weighs and self.dtype is not None:
            self.attention, weights = expose(weights, self.dtype)
        return weights

    def join_heads(self, out: Tensor) -> Tensor:
        out = out.reshape(-1, self.layer.heads * self.layer.out_channels) if self.layer.concat else out.mean(1)
        return out.to(self.dtype)

    def finish(self, out: Tensor) -> Any:
        """What the layer returns."""
        if self.is_repeatable and out is self.attended and self.root is None:
            remember(self.layer, self.spec, self.tensors, self.x_src)
        if self.root is not None:
            out = out + self.root
        if self.bias is not None:
            out = out + self.bias
        if self.batch:
            out = out.unflatten(0, (self.batch, -1))
        if not self.weighs or self.attention is None:
            return out

        adjacency: Any = self.adjacency
        attention = self.attention.unflatten(0, (self.batch, -1)) if self.batch else self.attention
        index = self.listed_edges.edge_index()
        index = index.flip(0) if self.reverse else index
        if self.layer._attention_log is not None:
            self.layer._attention_log.append((index, attention.detach()))
        if not self.returns_attention:
            return out
        if isinstance(adjacency, SparseTensor):
            return out, with_attention(adjacency, self.listed_edges, attention)
        if self.is_matrix and self.layer._returns_dropped:
            return out, (with_attention(adjacency, self.listed_edges, attention), attention)
        if isinstance(adjacency, Graph) or self.adds_loops:
            adjacency = EdgeIndex(index, sparse_size=adjacency.sparse_size()) if type(adjacency) is EdgeIndex else index
        return out, (adjacency, attention)
