"""Fused attention and its pieces, for people who write their own attention layer."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import scatter

from gat_sparse.backends.interface import Spec, sum_dtype
from gat_sparse.backends.scatter import check_linear, widen
from gat_sparse.graph.edges import Adjacency, Edges, check_edges, edges_obstacle, read_edges, read_matrix
from gat_sparse.graph.loops import list_edges
from gat_sparse.ops import routing
from gat_sparse.ops.attend import attend, check_dropout
from gat_sparse.scores import Additive, Dot, GATv2, Score


def _route(backend: str, edges: Edges, **tensors: Tensor | None) -> Callable[..., Spec]:
    """`Spec` with the backend for these tensors, once they and the edges are checked."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    first = next(iter(given.values()))
    for name, tensor in given.items():
        if not tensor.is_floating_point() or tensor.layout != torch.strided:
            raise TypeError(f"{name} must be dense and floating-point, not {tensor.dtype}")
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}, but {next(iter(given))} is on {first.device}")
    chosen = routing.choose(backend, first, edges_obstacle(edges)).backend
    check_edges(edges, chosen, first.device)
    return functools.partial(Spec, chosen, falls_back=backend == "auto")


def _per_edge(name: str, values: Tensor, edges: Edges, heads: int, loops: bool, fill: float) -> Tensor:
    """[slots, heads], with `fill` for new loops."""
    count = edges.source.size(0)
    if values.shape != (count,) and values.shape != (count, heads):
        raise ValueError(f"{name} must have shape {[count]} or {[count, heads]}, not {list(values.shape)}")
    values = values if values.dim() == 2 else values[:, None].expand(count, heads)
    return F.pad(values, (0, 0, 0, min(edges.size)), value=fill) if loops else values


def _attend_with_weights(spec: Spec, edges: Edges, tensors: dict[str, Tensor], weights: Tensor) -> Tensor:
    """`weight * exp(logit)` stands for `exp(logit)`."""
    logits, weights = tensors.get("edge_logits"), widen(weights)
    if not (weights.requires_grad and torch.is_grad_enabled()):
        return attend(spec, edges, {**tensors, "edge_logits": weights.log() + (0 if logits is None else logits)})

    # A weight of zero has a gradient that its logarithm cannot carry, so here the weights stay factors.
    edges, edge_id = list_edges(edges, spec.loops)
    scored = dict(tensors)
    value = scored.pop("value")
    if edge_id is not None:
        weights = weights[edge_id]
        scored |= {} if logits is None else {"edge_logits": logits[edge_id]}
    plain = spec._replace(loops=False, softmax=False, dropout=0.0, dtype=sum_dtype(spec.dtype))
    logits, target = attend(plain._replace(output="edges"), edges, scored), edges.target.long()
    row_max = scatter(logits.detach().masked_fill(weights == 0, -math.inf), target, 0, edges.size[1], "max")[target]
    shifted = (logits - row_max.masked_fill(row_max == -math.inf, 0)).clamp(max=80)  # exp stays finite in fp32
    terms = weights * shifted.exp().masked_fill(row_max == -math.inf, 0)

    summing = plain._replace(score=None)
    ones = terms.new_ones(edges.size[0], spec.heads)
    total = attend(summing._replace(channels=1), edges, {"value": ones, "edge_logits": terms})
    out = attend(summing._replace(dropout=spec.dropout), edges, {"value": value, "edge_logits": terms})
    out = out.unflatten(1, (spec.heads, spec.channels)) / total.masked_fill(total == 0, 1).unsqueeze(2)
    return out.flatten(1).to(spec.dtype)


def _rows_shape(name: str, rows: Tensor) -> torch.Size:
    if rows.dim() != 3 or 0 in rows.shape[1:]:
        raise ValueError(f"{name} must have shape [nodes, heads, channels], not {list(rows.shape)}")
    return rows.shape


def _check_alike(**rows: Tensor) -> None:
    """All have the first's heads and channels, and all but the last, which is of the targets, its nodes."""
    first, *_, last = rows
    for name, tensor in rows.items():
        skip = int(name == last)
        if _rows_shape(name, tensor)[skip:] != rows[first].shape[skip:]:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but {first} has {list(rows[first].shape)}")


def _attention(
    score: type[Score],
    constant: float,
    given: dict[str, Tensor],
    edge_index: Adjacency,
    edge_logits: Tensor | None,
    edge_weights: Tensor | None,
    dropout: float,
    add_self_loops: bool,
    backend: str,
) -> Tensor:
    """`given` is the values, keys, queries and any `att`, in that order, under the caller's names."""
    value, key, query, *att = given.values()
    (sources, heads, channels), loops = value.shape, bool(add_self_loops)
    check_dropout(dropout)
    by_edge = edge_logits is not None or edge_weights is not None
    edges = read_edges(edge_index, sources, query.size(0), as_stored=by_edge)[0]
    routed = _route(backend, edges, **given, edge_logits=edge_logits, edge_weights=edge_weights)

    spec = routed(score, heads, channels, float(constant), float(dropout), loops, dtype=value.dtype)
    tensors = {"value": value.flatten(1), "key": key.flatten(1), "query": query.flatten(1)}
    if att:
        tensors["att"] = att[0]
    if edge_logits is not None:
        tensors["edge_logits"] = _per_edge("edge_logits", edge_logits, edges, heads, loops, 0)
    if edge_weights is None:
        out = attend(spec, edges, tensors)
    else:
        weights = _per_edge("edge_weights", edge_weights, edges, heads, loops, 1)
        out = _attend_with_weights(spec, edges, tensors, weights)
    return out.unflatten(1, (heads, channels))


def graph_attention(
    source_scores: Tensor,
    target_scores: Tensor,
    values: Tensor,
    edge_index: Adjacency,
    edge_logits: Tensor | None = None,
    *,
    edge_weights: Tensor | None = None,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    add_self_loops: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Sums `values` over each target's incoming edges, weighted by a softmax. Per head, for j -> i::

        logit[j, i] = LeakyReLU(source_scores[j] + target_scores[i]) + edge_logits[j, i]
        out[i] = sum_j softmax_j(logit[j, i]) values[j]

    `edge_weights`, which must not be negative, multiply `exp(logit)`. A weight of 0 or an edge logit of
    `-inf` masks an edge. A target with no edges, or only masked ones, gets zero. Loops that `add_self_loops`
    adds have an edge logit of 0 and a weight of 1. `dropout` always applies, so pass 0 when evaluating.

    Shapes:
        source_scores: `[sources, heads]`.
        target_scores: `[targets, heads]`.
        values: `[sources, heads, channels]`.
        edge_index: `[2, edges]`, a `Graph`, or a transposed sparse adjacency.
        edge_logits, edge_weights: `[edges, heads]`, or `[edges]` for all heads.
        out: `[targets, heads, channels]`, in the dtype of `values`.
    """
    sources, heads, _ = _rows_shape("values", values)
    if source_scores.shape != (sources, heads):
        raise ValueError(f"source_scores must have shape {[sources, heads]}, not {list(source_scores.shape)}")
    if target_scores.shape[1:] != (heads,):
        raise ValueError(f"target_scores must have shape [targets, {heads}], not {list(target_scores.shape)}")
    given = {"values": values, "source_scores": source_scores, "target_scores": target_scores}
    options = edge_logits, edge_weights, dropout, add_self_loops, backend
    return _attention(Additive, negative_slope, given, edge_index, *options)


def dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    edge_index: Adjacency,
    edge_logits: Tensor | None = None,
    *,
    edge_weights: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
    add_self_loops: bool = False,
    backend: str = "auto",
) -> Tensor:
    """As `graph_attention`, with `logit[j, i] = scale * query[i] . key[j] + edge_logits[j, i]`.

    `query` is `[targets, heads, channels]`; `key` and `value` are `[sources, heads, channels]`. `scale` is
    `channels ** -0.5` by default.
    """
    _check_alike(value=value, key=key, query=query)
    constant = value.size(2) ** -0.5 if scale is None else scale
    options = edge_logits, edge_weights, dropout, add_self_loops, backend
    return _attention(Dot, constant, {"value": value, "key": key, "query": query}, edge_index, *options)


def gatv2_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    att: Tensor,
    edge_index: Adjacency,
    edge_logits: Tensor | None = None,
    *,
    edge_weights: Tensor | None = None,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    add_self_loops: bool = False,
    backend: str = "auto",
) -> Tensor:
    """As `dot_product_attention`, with `logit[j, i] = att . LeakyReLU(query[i] + key[j]) + edge_logits[j, i]`.

    `att` is `[heads, channels]` or `[1, heads, channels]`. `GATv2Conv` has one tensor as `key` and `value`.
    """
    _check_alike(value=value, key=key, query=query)
    if att.shape != value.shape[1:] and att.shape != (1, *value.shape[1:]):
        raise ValueError(f"att must have shape {list(value.shape[1:])}, not {list(att.shape)}")
    given = {"value": value, "key": key, "query": query, "att": att.reshape(1, *value.shape[1:])}
    options = edge_logits, edge_weights, dropout, add_self_loops, backend
    return _attention(GATv2, negative_slope, given, edge_index, *options)


def edge_dot(source_rows: Tensor, target_rows: Tensor, edge_index: Adjacency, *, backend: str = "auto") -> Tensor:
    """`source_rows[j] . target_rows[i]` for each edge j -> i and head, as `[edges, heads]`.

    The rows are `[sources, heads, channels]` and `[targets, heads, channels]`. Here and in the other pieces,
    per-edge values are in the order in which the adjacency stores its edges.
    """
    _check_alike(source_rows=source_rows, target_rows=target_rows)
    sources, heads, channels = source_rows.shape
    edges = read_edges(edge_index, sources, target_rows.size(0), as_stored=True)[0]
    routed = _route(backend, edges, source_rows=source_rows, target_rows=target_rows)
    spec = routed(Dot, heads, channels, 1.0, output="edges", softmax=False)
    return attend(spec, edges, {"key": source_rows.flatten(1), "query": target_rows.flatten(1)})


def edge_softmax(
    logits: Tensor, edge_index: Adjacency, size: int | tuple[int, int] | None = None, *, backend: str = "auto"
) -> Tensor:
    """The softmax of `[edges, heads]` or `[edges]` logits over each target's incoming edges.

    A logit of `-inf` masks its edge, and a target with only masked edges gives them all zero. `size` is the
    number of nodes, or `(sources, targets)`, and is needed only with a plain `edge_index`.
    """
    sources, targets = size if isinstance(size, (tuple, list)) else (size, size)
    edges = read_edges(edge_index, sources, targets, as_stored=True)[0]
    heads = max(logits.size(1), 1) if logits.dim() > 1 else 1
    spec = _route(backend, edges, logits=logits)(None, heads, 1, output="edges")
    return attend(spec, edges, {"edge_logits": _per_edge("logits", logits, edges, heads, False, 0)}).view_as(logits)


def weighted_sum(
    weights: Tensor, values: Tensor, edge_index: Adjacency, targets: int | None = None, *, backend: str = "auto"
) -> Tensor:
    """`out[i] = sum_j weights[j, i] values[j]` for each head, as `[targets, heads, channels]`.

    `weights` is `[edges, heads]`, or `[edges]` for all heads, and `values` is `[sources, heads, channels]`.
    A plain `edge_index` has as many targets as sources unless `targets` is given.
    """
    sources, heads, channels = _rows_shape("values", values)
    edges = read_edges(edge_index, sources, targets, as_stored=True)[0]
    routed = _route(backend, edges, values=values, weights=weights)
    tensors = {"value": values.flatten(1), "edge_logits": _per_edge("weights", weights, edges, heads, False, 0)}
    spec = routed(None, heads, channels, dtype=values.dtype, softmax=False)
    return attend(spec, edges, tensors).unflatten(1, (heads, channels))


def sparse_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` of CSR features on a CPU, where torch would sort their transpose on every backward pass.

    It is a weighted sum of the weight's columns over a graph from features to nodes.
    """
    check_linear(x, weight, "x")
    if x.dense_dim() or x.dim() != 2:
        return F.linear(x, weight, bias)
    edges, entries = read_matrix(x)
    assert entries is not None
    try:
        check_edges(edges, "numba", x.device)
    except IndexError as error:
        raise IndexError(f"the indices of the sparse x do not fit its shape, {list(x.shape)}") from error
    tensors = {"value": weight.t().contiguous(), "edge_logits": entries.unsqueeze(1)}
    spec = Spec("numba", None, 1, weight.size(0), softmax=False)
    return attend(spec, edges, tensors if bias is None else {**tensors, "bias": bias})
