"""Kernels of the forward pass."""

import triton
import triton.language as tl

from gat_sparse.backends import interface
from gat_sparse.backends.triton.pieces import (
    PARTIAL_HEADS,
    PARTIAL_ROWS,
    find_pieces,
    load_entries,
    partial_heads,
    tail_chunks,
)
from gat_sparse.backends.triton.scores import dropout_factor, load_att, load_query, load_source, recompute_weight, score
from gat_sparse.backends.triton.tiles import (
    Tile,
    load_heads,
    load_parameter,
    load_rows,
    store_heads,
    store_rows,
    zero_heads,
    zero_rows,
)

TOP = tl.constexpr(interface.TOP)
INVERSE = tl.constexpr(interface.INVERSE)
STATS_FIELDS = tl.constexpr(interface.STATS_FIELDS)
LOWEST = tl.constexpr(-3.4028234663852886e38)  # finite, so a row of -inf logits gets weights of zero


@triton.jit
def _absorb(state: Tile, terms: Tile, tilts: tl.constexpr) -> Tile:
    """Steps of the running softmax. The state and each term are a logit, then four sums relative to it.

    The sums are of weights and of weighted messages, then of the same two over the edges on the positive
    side of the LeakyReLU, which give `tilt`. A term's two rows are each a factor and a row.
    """
    old_top, total, out, positive_total, positive_out = state
    top = old_top
    for k in tl.static_range(len(terms)):
        top = tl.maximum(top, terms[k][0])
    fade = tl.exp(old_top - top)
    total, out = total * fade, out * fade
    if tilts:
        positive_total, positive_out = positive_total * fade, positive_out * fade
    for k in tl.static_range(len(terms)):
        logit, count, row, positive_count, positive_row = terms[k]
        weight = tl.exp(logit - top)
        total += weight * count
        out = tl.fma(weight * row[0], row[1], out)
        if tilts:
            positive_total += weight * positive_count
            positive_out = tl.fma(weight * positive_row[0], positive_row[1], positive_out)
    return top, total, out, positive_total, positive_out


@triton.jit
def _load_piece(partial: Tile, heads: Tile, chunk: Tile, live: Tile, plan: tl.constexpr, tilts: tl.constexpr) -> Tile:
    top = tl.where(live, load_heads(heads, chunk * PARTIAL_HEADS, live, plan), float("-inf"))
    total = load_heads(heads, chunk * PARTIAL_HEADS + 1, live, plan)
    out = load_rows(partial, chunk * PARTIAL_ROWS, live, plan)
    positive_total, positive_out = total, out  # not read unless `tilts`
    if tilts:
        positive_total = load_heads(heads, chunk * PARTIAL_HEADS + 2, live, plan)
        positive_out = load_rows(partial, chunk * PARTIAL_ROWS + 1, live, plan)
    return top, total, (1.0, out), positive_total, (1.0, positive_out)


@triton.jit(do_not_specialize=["rows", "slots", "threshold"])
def aggregate(
    buffers: Tile,
    rows: Tile,
    slots: Tile,
    slope: Tile,
    threshold: Tile,
    kept_scale: Tile,
    plan: tl.constexpr,
    tails: tl.constexpr,
) -> None:
    row, exists, start, length, tail_pieces = find_pieces(buffers.ptr, tl.program_id(0), rows, plan, tails)
    if buffers.att_target is not None:
        query = load_source(buffers, load_parameter(buffers.att_target, 0, plan), row, exists, plan)[0]
        if not tails:
            store_heads(buffers.query, row, exists, query, plan)
    else:
        query = load_query(buffers, row, exists, plan)
    att = load_att(buffers, plan)
    tilts: tl.constexpr = buffers.tilt is not None
    state = zero_heads(plan) + LOWEST, zero_heads(plan), zero_rows(plan), zero_heads(plan), zero_rows(plan)

    step, steps = 0, tl.max(length)
    while step < steps:
        edges = load_entries(buffers.entries, start, length, step, plan)
        sources = [load_source(buffers, att, edge[0], edge[2], plan) for edge in edges]
        terms = ()
        for k in tl.static_range(len(edges)):
            _source, position, live = edges[k]
            key, value = sources[k]
            logit, inner, message = score(buffers, query, key, value, att, position, live, slope, plan)
            kept = dropout_factor(buffers, position, threshold, kept_scale, plan)
            positive = tl.where(inner > 0, 1.0, 0.0)
            terms += ((logit, 1.0, (kept, message), positive, (kept * positive, message)),)
        state = _absorb(state, terms, tilts)
        step += plan.unroll

    partial, heads = buffers.partial, partial_heads(buffers.partial, slots, plan)
    if tails:
        top, total, out, positive_total, positive_out = state
        chunk = start // plan.chunk
        store_heads(heads, chunk * PARTIAL_HEADS, exists, top, plan)
        store_heads(heads, chunk * PARTIAL_HEADS + 1, exists, total, plan)
        store_rows(partial, chunk * PARTIAL_ROWS, exists, out, plan)
        if tilts:
            store_heads(heads, chunk * PARTIAL_HEADS + 2, exists, positive_total, plan)
            store_rows(partial, chunk * PARTIAL_ROWS + 1, exists, positive_out, plan)
    else:
        step, steps = 0, tl.max(tail_pieces)
        while step < steps:
            chunks = tail_chunks(start, tail_pieces, step, plan)
            pieces = [_load_piece(partial, heads, chunk[0], chunk[1], plan, tilts) for chunk in chunks]
            state = _absorb(state, pieces, tilts)
            step += plan.unroll

        top, total, out, positive_total, positive_out = state
        inverse = 1 / tl.where(total == 0, float("inf"), total)
        out = out * inverse
        if buffers.stats is not None:
            store_heads(buffers.stats, row * STATS_FIELDS + TOP, exists, top, plan)
            store_heads(buffers.stats, row * STATS_FIELDS + INVERSE, exists, inverse, plan)
        if buffers.out is not None:
            store_rows(buffers.out, row, exists, out, plan)
        if tilts:
            tilt = (positive_out - positive_total * out) * (inverse * (1 - slope))
            store_rows(buffers.tilt, row, exists, tilt, plan)
        if buffers.bias is not None:
            out = out + load_parameter(buffers.bias, 0, plan)
        store_rows(buffers.result, row, exists, out, plan)


@triton.jit(do_not_specialize=["rows", "slots", "threshold"])
def weigh(
    buffers: Tile,
    rows: Tile,
    slots: Tile,
    slope: Tile,
    threshold: Tile,
    kept_scale: Tile,
    plan: tl.constexpr,
    tails: tl.constexpr,
) -> None:
    row, exists, start, length, _tail_pieces = find_pieces(buffers.ptr, tl.program_id(0), rows, plan, tails)
    query = load_query(buffers, row, exists, plan)
    att = load_att(buffers, plan)
    top = load_heads(buffers.stats, row * STATS_FIELDS + TOP, exists, plan)
    inverse = load_heads(buffers.stats, row * STATS_FIELDS + INVERSE, exists, plan)
    step, steps = 0, tl.max(length)
    while step < steps:
        edges = load_entries(buffers.entries, start, length, step, plan)
        sources = [load_source(buffers, att, edge[0], edge[2], plan) for edge in edges]
        for k in tl.static_range(len(edges)):
            _source, position, live = edges[k]
            key, value = sources[k]
            logit = score(buffers, query, key, value, att, position, live, slope, plan)[0]
            kept = dropout_factor(buffers, position, threshold, kept_scale, plan)
            store_heads(buffers.attention, position, live, recompute_weight(logit, top, inverse) * kept, plan)
        step += plan.unroll
