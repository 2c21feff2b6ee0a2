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
from gat_sparse.backends.triton.scores import (
    drop,
    load_att,
    load_query,
    load_source,
    recompute_weight,
    score,
)
from gat_sparse.backends.triton.tiles import (
    Tile,
    load_heads,
    load_parameter,
    load_rows,
    over_channels,
    over_edges,
    row_lanes,
    store_heads,
    store_rows,
    zero_heads,
    zero_rows,
)

TOP = tl.constexpr(interface.TOP)
INVERSE = tl.constexpr(interface.INVERSE)
STATS_FIELDS = tl.constexpr(interface.STATS_FIELDS)
LOWEST = tl.constexpr(-3.4028234663852886e38)  # finite, so a row of -inf logits gets weights of zero


@triton.jit(do_not_specialize=["nodes"])
def score_nodes(buffers: Tile, nodes: Tile, plan: tl.constexpr) -> None:
    node = row_lanes(tl.program_id(0), plan)
    exists = node < nodes
    value = load_rows(buffers.value, node, exists, plan)
    store_heads(buffers.key, node, exists, over_channels(value * load_parameter(buffers.att, 0, plan)), plan)
    if buffers.att_target is not None:
        query = over_channels(value * load_parameter(buffers.att_target, 0, plan))
        store_heads(buffers.query, node, exists, query, plan)


@triton.jit
def _raise_top(top: Tile, logit: Tile) -> Tile:
    """One step of the running softmax: the new maximum, the factor on earlier sums, and the weights."""
    new_top = tl.maximum(top, tl.max(logit, 0, keep_dims=True))
    return new_top, tl.exp(top - new_top), tl.exp(logit - new_top)


@triton.jit(do_not_specialize=["rows", "slots", "threshold"])
def aggregate(
    buffers: Tile,
    ptr: Tile,
    entries: Tile,
    partial: Tile,
    rows: Tile,
    slots: Tile,
    slope: Tile,
    threshold: Tile,
    kept_scale: Tile,
    plan: tl.constexpr,
    tails: tl.constexpr,
) -> None:
    row, exists, start, length, tail_pieces = find_pieces(ptr, tl.program_id(0), rows, plan, tails)
    query = load_query(buffers, row, exists, plan)
    att = load_att(buffers, plan)
    top = zero_heads(plan) + LOWEST
    total, out = zero_heads(plan), zero_rows(plan)
    # The same two sums over the edges on the positive side of the LeakyReLU, for `tilt`.
    positive_total, positive_out = zero_heads(plan), zero_rows(plan)

    step, steps = 0, tl.max(length)
    while step < steps:
        source, position, live = load_entries(entries, start, length, step, plan)
        key, value = load_source(buffers, source, live, plan)
        logit, inner, message = score(buffers, query, key, value, att, position, live, slope, plan)
        top, fade, weight = _raise_top(top, logit)
        kept = drop(buffers, weight, position, threshold, kept_scale, plan)
        total = total * fade + over_edges(weight)
        out = out * fade + over_edges(kept * message)
        if buffers.tilt is not None:
            positive_total = positive_total * fade + over_edges(tl.where(inner > 0, weight, 0.0))
            positive_out = positive_out * fade + over_edges(tl.where(inner > 0, kept, 0.0) * message)
        step += plan.tile_edges

    heads = partial_heads(partial, slots, plan)
    if tails:
        chunk = start // plan.chunk
        store_heads(heads, chunk * PARTIAL_HEADS, exists, top, plan)
        store_heads(heads, chunk * PARTIAL_HEADS + 1, exists, total, plan)
        store_rows(partial, chunk * PARTIAL_ROWS, exists, out, plan)
        if buffers.tilt is not None:
            store_heads(heads, chunk * PARTIAL_HEADS + 2, exists, positive_total, plan)
            store_rows(partial, chunk * PARTIAL_ROWS + 1, exists, positive_out, plan)
    else:
        step, steps = 0, tl.max(tail_pieces)
        while step < steps:
            chunk, live = tail_chunks(start, tail_pieces, step, plan)
            piece_top = tl.where(live, load_heads(heads, chunk * PARTIAL_HEADS, live, plan), float("-inf"))
            top, fade, weight = _raise_top(top, piece_top)
            total = total * fade + over_edges(weight * load_heads(heads, chunk * PARTIAL_HEADS + 1, live, plan))
            out = out * fade + over_edges(weight * load_rows(partial, chunk * PARTIAL_ROWS, live, plan))
            if buffers.tilt is not None:
                piece_total = load_heads(heads, chunk * PARTIAL_HEADS + 2, live, plan)
                piece_out = load_rows(partial, chunk * PARTIAL_ROWS + 1, live, plan)
                positive_total = positive_total * fade + over_edges(weight * piece_total)
                positive_out = positive_out * fade + over_edges(weight * piece_out)
            step += plan.tile_edges

        inverse = 1 / tl.where(total == 0, float("inf"), total)
        out = out * inverse
        if buffers.stats is not None:
            store_heads(buffers.stats, row * STATS_FIELDS + TOP, exists, top, plan)
            store_heads(buffers.stats, row * STATS_FIELDS + INVERSE, exists, inverse, plan)
        if buffers.out is not None:
            store_rows(buffers.out, row, exists, out, plan)
        if buffers.tilt is not None:
            tilt = (positive_out - positive_total * out) * (inverse * (1 - slope))
            store_rows(buffers.tilt, row, exists, tilt, plan)
        if buffers.bias is not None:
            out = out + load_parameter(buffers.bias, 0, plan)
        store_rows(buffers.result, row, exists, out, plan)


@triton.jit(do_not_specialize=["rows", "slots", "threshold"])
def weigh(
    buffers: Tile,
    ptr: Tile,
    entries: Tile,
    partial: Tile,
    rows: Tile,
    slots: Tile,
    slope: Tile,
    threshold: Tile,
    kept_scale: Tile,
    plan: tl.constexpr,
    tails: tl.constexpr,
) -> None:
    row, exists, start, length, _tail_pieces = find_pieces(ptr, tl.program_id(0), rows, plan, tails)
    query = load_query(buffers, row, exists, plan)
    att = load_att(buffers, plan)
    top = load_heads(buffers.stats, row * STATS_FIELDS + TOP, exists, plan)
    inverse = load_heads(buffers.stats, row * STATS_FIELDS + INVERSE, exists, plan)
    step, steps = 0, tl.max(length)
    while step < steps:
        source, position, live = load_entries(entries, start, length, step, plan)
        key, value = load_source(buffers, source, live, plan)
        logit = score(buffers, query, key, value, att, position, live, slope, plan)[0]
        kept = drop(buffers, recompute_weight(logit, top, inverse), position, threshold, kept_scale, plan)
        store_heads(buffers.attention, position, live, kept, plan)
        step += plan.tile_edges
