"""The part that differs between layers: an edge's logit and its derivative. Also its dropout factor."""

import triton
import triton.language as tl

from gat_sparse.backends import interface
from gat_sparse.backends.triton.tiles import (
    Tile,
    head_lanes,
    load_heads,
    load_parameter,
    load_rows,
    over_channels,
    zero_rows,
)

MIX_FIRST = tl.constexpr(interface.MIX_FIRST)
MIX_SECOND = tl.constexpr(interface.MIX_SECOND)
HEAD_STRIDE = tl.constexpr(interface.HEAD_STRIDE)
DRAW_BITS = tl.constexpr(interface.DRAW_BITS)


@triton.jit
def leaky_relu(values: Tile, slope: Tile) -> Tile:
    return tl.where(values > 0, values, values * slope)


@triton.jit
def load_query(buffers: Tile, target: Tile, live: Tile, plan: tl.constexpr) -> Tile:
    if plan.score == "additive":
        query = load_heads(buffers.query, target, live, plan)
    else:
        query = load_rows(buffers.query, target, live, plan)
    return query


@triton.jit
def load_source(buffers: Tile, att: Tile, source: Tile, live: Tile, plan: tl.constexpr) -> Tile:
    value = load_rows(buffers.value, source, live, plan)
    if plan.score == "additive" and buffers.att is not None:
        key = over_channels(value * att)  # cheaper than gathering a stored score
    elif plan.score == "additive":
        key = load_heads(buffers.key, source, live, plan)
    elif plan.score == "gatv2":
        key = value
    else:
        key = load_rows(buffers.key, source, live, plan)
    return key, value


@triton.jit
def load_att(buffers: Tile, plan: tl.constexpr) -> Tile:
    """Loaded once before a walk. Scores that have no `att` ignore the result."""
    att = 0.0
    if buffers.att is not None:
        att = load_parameter(buffers.att, 0, plan)
    return att


@triton.jit
def load_feature(buffers: Tile, position: Tile, live: Tile, feature: Tile, plan: tl.constexpr) -> Tile:
    return tl.load(buffers.edge + position * plan.edge_dim + feature, live, other=0).to(tl.float32)


@triton.jit
def _edge_rows(buffers: Tile, position: Tile, live: Tile, plan: tl.constexpr) -> Tile:
    if plan.edge == "rows":
        rows = load_rows(buffers.edge, position, live, plan)
    else:
        rows = zero_rows(plan)
        for feature in tl.static_range(tl.constexpr(plan.edge_dim)):
            weight = load_parameter(buffers.edge_weight, feature, plan)
            rows = tl.fma(load_feature(buffers, position, live, feature, plan), weight, rows)
    return rows


@triton.jit
def score(
    buffers: Tile,
    query: Tile,
    key: Tile,
    value: Tile,
    att: Tile,
    position: Tile,
    live: Tile,
    slope: Tile,
    plan: tl.constexpr,
) -> Tile:
    """The logit, the inner term that its derivative needs, and the message."""
    if plan.edge == "score":
        key = key + load_heads(buffers.edge, position, live, plan)
    elif plan.edge == "rows" or plan.edge == "features":
        edge = _edge_rows(buffers, position, live, plan)
        key = key + edge
        if plan.score == "dot":
            value = value + edge

    if plan.score == "additive":
        inner = key + query
        logit = leaky_relu(inner, slope)
    elif plan.score == "gatv2":
        inner = key + query
        logit = over_channels(att * leaky_relu(inner, slope))
    else:
        inner = key
        logit = over_channels(query * key) * plan.dot_scale

    if plan.edge == "logit":
        logit = logit + load_heads(buffers.edge, position, live, plan)
    return tl.where(live, logit, float("-inf")), inner, value


@triton.jit
def score_gradient(d_logit: Tile, inner: Tile, query: Tile, att: Tile, slope: Tile, plan: tl.constexpr) -> Tile:
    """An edge's share of the gradients of its query and its key."""
    if plan.score == "dot":
        d_logit = d_logit * plan.dot_scale
        d_query, d_key = d_logit * inner, d_logit * query
    else:
        if plan.score == "gatv2":
            d_logit = d_logit * att
        d_query = tl.where(inner > 0, d_logit, d_logit * slope)
        d_key = d_query
    return d_query, d_key


@triton.jit
def recompute_weight(logit: Tile, top: Tile, inverse: Tile) -> Tile:
    # Another kernel may round the logit differently, which must not overflow when logits are huge.
    gap = logit - top
    return tl.exp(tl.where(gap > 0, 0.0, gap)) * inverse


@triton.jit
def _mix(bits: Tile) -> Tile:
    bits = tl.mul(bits ^ (bits >> 16), MIX_FIRST, sanitize_overflow=False)
    bits = tl.mul(bits ^ (bits >> 15), MIX_SECOND, sanitize_overflow=False)
    return bits ^ (bits >> 15)


@triton.jit
def dropout_factor(buffers: Tile, position: Tile, threshold: Tile, kept_scale: Tile, plan: tl.constexpr) -> Tile:
    factor = 1.0
    if buffers.seed is not None:
        seed = tl.load(buffers.seed)
        stream = (seed * MIX_FIRST + (seed >> 32) + head_lanes(plan).to(tl.int64) * HEAD_STRIDE).to(tl.uint32)
        bits = _mix(tl.add(_mix(position.to(tl.uint32) ^ seed.to(tl.uint32)), stream, sanitize_overflow=False))
        factor = tl.where((bits >> (32 - DRAW_BITS)).to(tl.int32) >= threshold, kept_scale, 0.0)
    return factor
