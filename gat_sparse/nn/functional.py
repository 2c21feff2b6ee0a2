"""The fused operation, for people who write their own attention layer."""

import torch.nn.functional as F
from torch import Tensor

from gat_sparse.graph.edges import Adjacency, read_edges
from gat_sparse.ops import routing
from gat_sparse.ops.attend import attend, check_dropout
from gat_sparse.ops.lookup import checked
from gat_sparse.ops.problem import Inputs, Settings


def graph_attention(
    source_scores: Tensor,
    target_scores: Tensor,
    values: Tensor,
    edge_index: Adjacency,
    edge_logits: Tensor | None = None,
    *,
    negative_slope: float = 0.2,
    dropout: float = 0.0,
    add_self_loops: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Sums `values` over each target's incoming edges, weighted by a softmax. Per head, for j -> i::

        logit[j, i] = LeakyReLU(source_scores[j] + target_scores[i]) + edge_logits[j, i]
        out[i] = sum_j softmax_j(logit[j, i]) values[j]

    An edge logit of `log(w)` weights the edge by `w`, and `-inf` masks it. A target with no edges, or
    only masked ones, gets zero. Loops that `add_self_loops` adds have an edge logit of 0. `dropout`
    always applies, so pass 0 when evaluating.

    Shapes:
        source_scores: `[sources, heads]`.
        target_scores: `[targets, heads]`.
        values: `[sources, heads, channels]`.
        edge_index: `[2, edges]`, a `Graph`, or a transposed sparse adjacency.
        edge_logits: `[edges, heads]`, or `[edges]` for all heads.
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
    backend = routing.choose(backend, values).backend
    edges = checked(read_edges(edge_index, edge_logits, sources, target_scores.size(0)), backend, values.device)
    if edge_logits is not None:
        count = edges.source.size(0)
        if edge_logits.shape != (count,) and edge_logits.shape != (count, heads):
            raise ValueError(
                f"edge_logits must have shape {[count]} or {[count, heads]}, not {list(edge_logits.shape)}"
            )
        edge_logits = edge_logits if edge_logits.dim() == 2 else edge_logits[:, None].expand(count, heads)
        edge_logits = F.pad(edge_logits, (0, 0, 0, min(edges.size))) if add_self_loops else edge_logits
    edge_kind = "none" if edge_logits is None else "logit"
    settings = Settings(
        backend,
        "additive",
        edge_kind,
        heads,
        float(negative_slope),
        float(dropout),
        add_self_loops,
        "none",
        values.dtype,
    )
    out, _ = attend(Inputs(values.flatten(1), source_scores, target_scores, edge=edge_logits), edges, settings)
    return out.unflatten(1, (heads, channels))
