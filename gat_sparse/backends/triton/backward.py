"""Kernels of the backward pass.

Programs stride over the blocks of rows in a fixed order, and each owns one share of `sums`, so the
parameters' gradients need no atomics.
"""

import triton
import triton.language as tl

from gat_sparse.backends import interface
from gat_sparse.backends.triton.forward import INVERSE, STATS_FIELDS, TOP
from gat_sparse.backends.triton.pieces import (
    PARTIAL_HEADS,
    PARTIAL_ROWS,
    count_chunks,
    find_pieces,
    load_entries,
    partial_heads,
    tail_chunks,
)
from gat_sparse.backends.triton.scores import (
    dropout_factor,
    leaky_relu,
    load_att,
    load_feature,
    load_source,
    recompute_weight,
    score,
    score_gradient,
)
from gat_sparse.backends.triton.tiles import (
    Tile,
    load_heads,
    load_parameter,
    load_rows,
    over_channels,
    row_lanes,
    store_heads,
    store_rows,
    zero_heads,
    zero_rows,
)

DELTA = tl.constexpr(interface.DELTA)
TARGET_SCORE = tl.constexpr(interface.TARGET_SCORE)
SUMMARY_FIELDS = tl.constexpr(interface.SUMMARY_FIELDS)
BIAS_SUM = tl.constexpr(interface.BIAS_SUM)
ATT_SUM = tl.constexpr(interface.ATT_SUM)
ATT_TARGET_SUM = tl.constexpr(interface.ATT_TARGET_SUM)
EDGE_WEIGHT_SUM = tl.constexpr(interface.EDGE_WEIGHT_SUM)


@triton.jit
def _add_to_sums(sums: Tile, field: Tile, values: Tile, plan: tl.constexpr) -> None:
    fields: tl.constexpr = EDGE_WEIGHT_SUM + plan.edge_dim
    index = tl.program_id(0) * tl.full((1, 1, 1), fields, tl.int64) + field
    total = load_rows(sums, index, index >= 0, plan) + tl.sum(values, 1, keep_dims=True)
    tl.debug_barrier()  # several threads may read an element that one of them writes
    store_rows(sums, index, index >= 0, total, plan)


@triton.jit(do_not_specialize=["targets"])
def summarise(buffers: Tile, targets: Tile, plan: tl.constexpr) -> None:
    d_bias = zero_rows(plan)
    block = tl.program_id(0).to(tl.int64)
    while block * plan.tile_rows < targets:
        row = row_lanes(block, plan)
        exists = row < targets
        grad = load_rows(buffers.grad, row, exists, plan)
        d_bias += grad
        delta = over_channels(grad * load_rows(buffers.out, row, exists, plan))
        if buffers.pull_total is not None:
            delta += load_heads(buffers.pull_total, row, exists, plan)
        top = load_heads(buffers.stats, row * STATS_FIELDS + TOP, exists, plan)
        inverse = load_heads(buffers.stats, row * STATS_FIELDS + INVERSE, exists, plan)
        if buffers.tilt is not None:
            d_query = over_channels(grad * load_rows(buffers.tilt, row, exists, plan))
            # A target without edges passes on no gradient, not even as inf * 0.
            store_heads(buffers.d_query, row, exists, tl.where(inverse == 0, 0.0, d_query), plan)
        if plan.score == "additive":
            query = load_heads(buffers.query, row, exists, plan)
            store_heads(buffers.summary, row * SUMMARY_FIELDS + TARGET_SCORE, exists, query, plan)
        store_heads(buffers.summary, row * SUMMARY_FIELDS + TOP, exists, top, plan)
        store_heads(buffers.summary, row * SUMMARY_FIELDS + INVERSE, exists, inverse, plan)
        store_heads(buffers.summary, row * SUMMARY_FIELDS + DELTA, exists, delta, plan)
        block += tl.num_programs(0)
    if buffers.bias is not None:
        _add_to_sums(buffers.sums, BIAS_SUM, d_bias, plan)


@triton.jit
def _load_target(buffers: Tile, target: Tile, live: Tile, plan: tl.constexpr) -> Tile:
    grad = load_rows(buffers.grad, target, live, plan)
    if plan.score == "additive":
        query = load_heads(buffers.summary, target * SUMMARY_FIELDS + TARGET_SCORE, live, plan)
    else:
        query = load_rows(buffers.query, target, live, plan)
    top = load_heads(buffers.summary, target * SUMMARY_FIELDS + TOP, live, plan)
    inverse = load_heads(buffers.summary, target * SUMMARY_FIELDS + INVERSE, live, plan)
    delta = load_heads(buffers.summary, target * SUMMARY_FIELDS + DELTA, live, plan)
    return query, grad, top, inverse, delta


@triton.jit
def _unproject_edges(
    buffers: Tile, d_rows: Tile, d_weight: Tile, position: Tile, live: Tile, slots: Tile, plan: tl.constexpr
) -> Tile:
    """Backward through the edge projection. `d_edge` has one slab for each group of heads."""
    updated = ()
    for feature in tl.static_range(len(d_weight)):
        updated += (tl.fma(d_rows, load_feature(buffers, position, live, feature, plan), d_weight[feature]),)
        if buffers.d_edge is not None:
            d_feature = over_channels(d_rows * load_parameter(buffers.edge_weight, feature, plan))
            index = (tl.program_id(1).to(tl.int64) * slots + position) * plan.edge_dim + feature
            tl.store(buffers.d_edge + index, tl.sum(d_feature, 0, keep_dims=True), live)
    return updated


@triton.jit(do_not_specialize=["rows", "slots", "threshold"])
def backpropagate(
    buffers: Tile,
    rows: Tile,
    slots: Tile,
    slope: Tile,
    threshold: Tile,
    kept_scale: Tile,
    plan: tl.constexpr,
    tails: tl.constexpr,
    by_source: tl.constexpr,
) -> None:
    additive: tl.constexpr = plan.score == "additive"
    att = load_att(buffers, plan)
    partial, heads = buffers.partial, partial_heads(buffers.partial, slots, plan)
    d_att, d_att_target = zero_rows(plan), zero_rows(plan)
    d_weight = ()
    for _feature in tl.static_range(tl.constexpr(plan.edge_dim)):
        d_weight += (zero_rows(plan),)
    if tails:
        pieces = count_chunks(slots, plan)
    else:
        pieces = rows

    block = tl.program_id(0).to(tl.int64)
    while block * plan.tile_rows < pieces:
        row, exists, start, length, tail_pieces = find_pieces(buffers.ptr, block, rows, plan, tails)
        if by_source:
            own = load_source(buffers, att, row, exists, plan)
        else:
            own = _load_target(buffers, row, exists, plan)
        d_value = zero_rows(plan)
        if additive:  # the gradient of the row's own key or query
            d_own = zero_heads(plan)
        else:
            d_own = zero_rows(plan)

        step, steps = 0, tl.max(length)
        while step < steps:
            edges = load_entries(buffers.entries, start, length, step, plan)
            if by_source:
                others = [_load_target(buffers, edge[0], edge[2], plan) for edge in edges]
            else:
                others = [load_source(buffers, att, edge[0], edge[2], plan) for edge in edges]
            for k in tl.static_range(len(edges)):
                _other, position, live = edges[k]
                if by_source:
                    key, value = own
                    query, grad, top, inverse, delta = others[k]
                else:
                    key, value = others[k]
                    query, grad, top, inverse, delta = own
                logit, inner, message = score(buffers, query, key, value, att, position, live, slope, plan)
                weight = recompute_weight(logit, top, inverse)
                kept = weight * dropout_factor(buffers, position, threshold, kept_scale, plan)
                d_logit = kept * over_channels(grad * message) - weight * delta
                if buffers.pull is not None:
                    d_logit += load_heads(buffers.pull, position, live, plan)
                d_logit = tl.where(live, d_logit, 0.0)
                d_query, d_key = score_gradient(d_logit, inner, query, att, slope, plan)

                if by_source:
                    d_value = tl.fma(kept, grad, d_value)
                    if plan.score == "gatv2":
                        d_value += d_key
                        d_att += tl.where(live, d_logit * leaky_relu(inner, slope), 0.0)
                    else:
                        d_own += d_key
                    d_edge = d_key
                    if plan.score == "dot":
                        d_edge = tl.fma(kept, grad, d_key)
                    if plan.edge == "features":
                        d_weight = _unproject_edges(buffers, d_edge, d_weight, position, live, slots, plan)
                    elif buffers.d_edge is not None:
                        if plan.edge == "rows":
                            store_rows(buffers.d_edge, position, live, d_edge, plan)
                        elif plan.edge == "score":
                            store_heads(buffers.d_edge, position, live, d_edge, plan)
                        else:
                            store_heads(buffers.d_edge, position, live, d_logit, plan)
                else:
                    d_own += d_query
            step += plan.unroll

        if tails:
            chunk = start // plan.chunk
            if by_source:
                store_rows(partial, chunk * PARTIAL_ROWS, exists, d_value, plan)
            if additive:
                store_heads(heads, chunk * PARTIAL_HEADS, exists, d_own, plan)
            else:
                store_rows(partial, chunk * PARTIAL_ROWS + 1, exists, d_own, plan)
        else:
            step, steps = 0, tl.max(tail_pieces)
            while step < steps:
                chunks = tail_chunks(start, tail_pieces, step, plan)
                for k in tl.static_range(len(chunks)):
                    chunk, present = chunks[k]
                    if by_source:
                        d_value += load_rows(partial, chunk * PARTIAL_ROWS, present, plan)
                    if additive:
                        d_own += load_heads(heads, chunk * PARTIAL_HEADS, present, plan)
                    else:
                        d_own += load_rows(partial, chunk * PARTIAL_ROWS + 1, present, plan)
                step += plan.unroll

            if by_source:
                if additive and buffers.att is not None:
                    d_value += d_own * att
                    d_att += d_own * own[1]
                elif additive:
                    store_heads(buffers.d_key, row, exists, d_own, plan)
                elif plan.score == "dot":
                    store_rows(buffers.d_key, row, exists, d_own, plan)
                if buffers.att_target is not None:
                    d_target_score = load_heads(buffers.d_query, row, exists, plan)
                    d_value += d_target_score * load_parameter(buffers.att_target, 0, plan)
                    d_att_target += d_target_score * own[1]
                store_rows(buffers.d_value, row, exists, d_value, plan)
            elif additive:
                store_heads(buffers.d_query, row, exists, d_own, plan)
            else:
                store_rows(buffers.d_query, row, exists, d_own, plan)
        block += tl.num_programs(0)

    if by_source:
        if buffers.att is not None:
            _add_to_sums(buffers.sums, ATT_SUM, d_att, plan)
        if buffers.att_target is not None:
            _add_to_sums(buffers.sums, ATT_TARGET_SUM, d_att_target, plan)
        for feature in tl.static_range(len(d_weight)):
            _add_to_sums(buffers.sums, EDGE_WEIGHT_SUM + feature, d_weight[feature], plan)
