"""The fused operation, for people who write their own attention layer."""

import math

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
from gat_sparse.scores import Additive


def _route(backend: str, edges: Edges, **tensors: Tensor | None) -> str:
    """The backend for these tensors, once they and the edges are checked."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    first = next(iter(given.values()))
    for name, tensor in given.items():
        if not tensor.is_floating_point() or tensor.layout != torch.strided:
            raise TypeError(f"{name} must be dense and floating-point, not {tensor.dtype}")
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}, but {next(iter(given))} is on {first.device}")
    backend = routing.choose(backend, first, edges_obstacle(edges)).backend
    check_edges(edges, backend, first.device)
    return backend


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
    if values.dim() != 3 or 0 in values.shape[1:]:
        raise ValueError(f"values must have shape [sources, heads, channels], not {list(values.shape)}")
    sources, heads, channels = values.shape
    if source_scores.shape != (sources, heads):
        raise ValueError(f"source_scores must have shape {[sources, heads]}, not {list(source_scores.shape)}")
    if target_scores.shape[1:] != (heads,):
        raise ValueError(f"target_scores must have shape [targets, {heads}], not {list(target_scores.shape)}")
    check_dropout(dropout)
    by_edge = edge_logits is not None or edge_weights is not None
    edges = read_edges(edge_index, sources, target_scores.size(0), as_stored=by_edge)[0]
    scores = {"source_scores": source_scores, "target_scores": target_scores}
    chosen = _route(backend, edges, values=values, **scores, edge_logits=edge_logits, edge_weights=edge_weights)

    loops = bool(add_self_loops)
    spec = Spec(chosen, Additive, heads, channels, float(negative_slope), float(dropout), loops)
    spec = spec._replace(dtype=values.dtype, falls_back=backend == "auto")
    tensors = {"value": values.flatten(1), "key": source_scores, "query": target_scores}
    if edge_logits is not None:
        tensors["edge_logits"] = _per_edge("edge_logits", edge_logits, edges, heads, loops, 0)
    if edge_weights is None:
        out = attend(spec, edges, tensors)
    else:
        out = _attend_with_weights(
            spec, edges, tensors, _per_edge("edge_weights", edge_weights, edges, heads, loops, 1)
        )
    return out.unflatten(1, (heads, channels))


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
