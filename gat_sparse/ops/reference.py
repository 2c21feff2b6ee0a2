"""The whole operation through the scatter path's functions, differentiable to any order."""

import torch
import torch.nn.functional as F
from torch import Tensor

from gat_sparse.backends import scatter
from gat_sparse.graph.edges import Edges
from gat_sparse.graph.loops import list_edges
from gat_sparse.ops.problem import Inputs, Settings


def attend(inputs: Inputs, edges: Edges, settings: Settings, kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The result and the attention by position. `kept` is the dropout factor by position, if already drawn."""
    heads, targets = settings.heads, edges.size[1]
    value, key, query, att, att_target, edge, edge_weight, bias = (
        None if tensor is None else scatter.widen(tensor) for tensor in inputs
    )
    assert value is not None
    (source, target), positions = list_edges(edges, settings.loops)
    slots = edges.source.size(0) + (min(edges.size) if settings.loops else 0)
    positions = torch.arange(slots, device=source.device) if positions is None else positions

    def by_head(rows: Tensor) -> Tensor:
        return rows.unflatten(-1, (heads, rows.size(-1) // heads))

    value = by_head(value)
    message = value[source]
    if edge is not None:
        edge = edge[positions] if edge_weight is None else edge[positions] @ edge_weight
    if settings.score == "additive":
        key = key if att is None else scatter.node_scores(value, att)
        query = query if att_target is None else scatter.node_scores(value, att_target)
        assert key is not None and query is not None
        before = edge if settings.edge_kind == "score" else None
        logits = scatter.additive_logits(key[source], query[target], before, settings.slope)
        if edge is not None and settings.edge_kind == "logit":
            logits = logits + edge
    else:
        assert query is not None
        query, edge = by_head(query)[target], None if edge is None else by_head(edge)
        if att is not None:
            logits = scatter.gatv2_logits(message, query, edge, att, settings.slope)
        else:
            assert key is not None
            logits = scatter.dot_logits(by_head(key)[source], query, edge)
            message = message if edge is None else message + edge

    weights = scatter.softmax_by(logits, target, targets)
    dropped = F.dropout(weights, settings.dropout) if kept is None else weights * kept[positions]
    result = scatter.sum_by(dropped.unsqueeze(-1) * message, target, targets).flatten(1)
    returned = weights if settings.attention == "undropped" else dropped
    attention = returned.new_zeros(slots, heads).index_put((positions,), returned)
    return (result if bias is None else result + bias).to(settings.dtype), attention
