"""Attention that sums the sources' raw rows by head and projects the sums, for when sources far outnumber targets."""

import torch
from torch import Tensor

from gat_sparse.backends.interface import Spec
from gat_sparse.graph.edges import Edges
from gat_sparse.graph.loops import split_targets
from gat_sparse.ops.attend import attend


def sums_first(edges: Edges, heads: int, weight: Tensor) -> bool:
    """Whether that is clearly cheaper on a CPU. Costs are in multiply-adds of our own products."""
    (sources, targets), (width, features) = edges.size, weight.shape
    scores, sums = 16 * sources * features, edges.source.size(0) * heads * (6 * features + 400)
    return 1.25 * (scores + sums + 2 * targets * features * width) + (1 << 24) < sources * features * width


def attend_raw_rows(spec: Spec, edges: Edges, scored: dict[str, Tensor], x: Tensor, weight: Tensor) -> Tensor:
    """`scored` has the key and the query, and the value is `F.linear(x, weight)`. Loops must be listed."""
    weights = attend(spec._replace(output="edges"), edges, scored)
    summing = Spec(spec.backend, None, 1, x.size(1), softmax=False)
    sums = attend(summing, split_targets(edges, spec.heads), {"value": x, "edge_logits": weights.view(-1, 1)})
    by_head = torch.einsum("thf,hcf->thc", sums.view(-1, spec.heads, x.size(1)), weight.unflatten(0, (spec.heads, -1)))
    return (by_head.flatten(1) if spec.output == "concat" else by_head.mean(1)).contiguous()
