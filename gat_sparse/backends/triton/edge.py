"""What every kernel does for one edge: loads its ends and its own term, and computes its logit and weight.

`call` is what `begin` returns. An edge is the tuple (a node, the edge's id, its mask).
"""

import math

import triton
import triton.language as tl

from gat_sparse.backends.triton.dropping import dropout_factor, start_dropout
from gat_sparse.backends.triton.tiles import Tile, head_lanes, load, load_parameter, over_channels, row_lanes, zeros

LOG2_E = tl.constexpr(math.log2(math.e))
EDGES, FEATURES, CONSTANT, ATT, ATT_SOURCE, ATT_TARGET, DROPOUT = map(tl.constexpr, range(7))


@triton.jit
def begin(
    tensors: Tile, edges: Tile, features: Tile, constant: Tile, threshold: Tile, kept_scale: Tile, config: tl.constexpr
) -> Tile:
    """What a program reads once."""
    dropout = threshold
    if tensors.seed is not None:
        dropout = start_dropout(tensors.seed, head_lanes(config), threshold, kept_scale)
    att_source, att_target = (
        load_parameter(tensors.att_source, 0, config),
        load_parameter(tensors.att_target, 0, config),
    )
    return edges, features, constant, load_parameter(tensors.att, 0, config), att_source, att_target, dropout


@triton.jit
def edges_by_id(tensors: Tile, call: Tile, first: Tile, stop: Tile, flipped: Tile, config: tl.constexpr) -> Tile:
    """A program's edges, if they go by id: (the source, the id, the mask), the target, and whether the id exists."""
    edge_id, edges = first + row_lanes(tl.program_id(0), config), call[EDGES]
    exists, given = edge_id < stop, edge_id < tl.minimum(stop, edges)
    source = tl.where(given, tl.load(tensors.index + flipped * edges + edge_id, given, other=0), edge_id - edges)
    target = tl.where(given, tl.load(tensors.index + (1 - flipped) * edges + edge_id, given, other=0), edge_id - edges)
    live = exists
    if config.loops:
        live = exists & ~(given & (source == target))
    return (source, edge_id, live), target, exists


@triton.jit
def _load_role(given: Tile, att: Tile, value: Tile, node: Tile, live: Tile, config: tl.constexpr) -> Tile:
    role = value
    if given is not None:
        role = load(given, node, live, config.score_channels, config)
    elif config.score is not None:
        if config.score.per_head:
            role = over_channels(value * att)  # cheaper than gathering a stored score
    return role


@triton.jit
def _load_value(tensors: Tile, node: Tile, live: Tile, config: tl.constexpr) -> Tile:
    if tensors.value is not None:
        value = load(tensors.value, node, live, config.channels, config)
    else:
        value = zeros(1, config)
    return value


@triton.jit
def load_source(tensors: Tile, call: Tile, source: Tile, live: Tile, config: tl.constexpr) -> Tile:
    """The key and the value. The compiler drops a load that nothing uses."""
    value = _load_value(tensors, source, live, config)
    return _load_role(tensors.key, call[ATT_SOURCE], value, source, live, config), value


@triton.jit
def load_query(tensors: Tile, call: Tile, target: Tile, live: Tile, config: tl.constexpr) -> Tile:
    if tensors.query is None:
        value = _load_value(tensors, target, live, config)
    else:
        value = zeros(1, config)
    return _load_role(tensors.query, call[ATT_TARGET], value, target, live, config)


@triton.jit
def load_edge_terms(tensors: Tile, call: Tile, edges: Tile, config: tl.constexpr) -> Tile:
    """`edge` for each of a few edges, which share each row of the weight if their features are projected here."""
    terms, givens = (), ()
    for k in tl.static_range(len(edges)):
        _node, edge_id, given = edges[k]
        term = zeros(config.score_channels, config)
        if tensors.loop_edge is not None:
            is_loop = given & (edge_id >= call[EDGES])
            term = load(tensors.loop_edge, edge_id - call[EDGES], is_loop, config.score_channels, config)
            given = given & (edge_id < call[EDGES])
        if tensors.edge is not None:
            term += load(tensors.edge, edge_id, given, config.score_channels, config)
            if config.has_features:  # with `att` folded into the weight, an inf could pass for a mask
                term = tl.fma(term, 0.0, term)
        terms += (term,)
        givens += (given,)

    if tensors.edge_weight is not None:
        feature = 0
        while feature < call[FEATURES]:
            weight, updated = load_parameter(tensors.edge_weight, feature, config), ()
            for k in tl.static_range(len(edges)):
                row = tensors.edge_features + edges[k][1].to(tl.int64) * call[FEATURES]
                updated += (tl.fma(tl.load(row + feature, givens[k], other=0).to(tl.float32), weight, terms[k]),)
            terms = updated
            feature += 1
    return terms


@triton.jit
def score_edge(
    tensors: Tile, call: Tile, edge: Tile, term: Tile, source: Tile, query: Tile, config: tl.constexpr
) -> Tile:
    """The logit, which gives no weight where the edge is masked off, the key, the message and the dropout factor."""
    _node, edge_id, live = edge
    key, message = source
    if config.has_edge:
        key = key + term
        if config.edge_in_message:
            message = message + term

    if config.score is not None:
        terms = config.score.term(key, query, call[ATT], call[CONSTANT], config.score.ops)
        logit = config.score.logit(over_channels(terms), call[CONSTANT])
        if tensors.edge_logits is not None:
            logit += load(tensors.edge_logits, edge_id, live, 1, config)
    elif tensors.edge_logits is not None:
        logit = load(tensors.edge_logits, edge_id, live, 1, config)
    else:
        logit = zeros(1, config) + 1  # a plain sum or mean

    kept = tl.full((1, 1, 1), 1, tl.float32)
    if tensors.seed is not None:
        kept = dropout_factor(call[DROPOUT], edge_id)
    return tl.where(live, logit, float("-inf") if config.softmax else 0.0), key, message, kept


@triton.jit
def exp(values: Tile) -> Tile:
    return tl.exp2(values * LOG2_E)  # unlike `tl.exp`, it spends no instructions on subnormal results


@triton.jit
def recompute_weight(logit: Tile, row_max: Tile, inv_sum: Tile) -> Tile:
    # Should a compiler round the logit differently here than in the forward pass, that must not overflow.
    return exp(tl.minimum(logit - row_max, 0.0, propagate_nan=tl.PropagateNan.ALL)) * inv_sum
