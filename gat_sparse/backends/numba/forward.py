"""Kernels of the forward pass.

Each block of a row's edges goes through three short loops: logits and their maximum, weights, and the
weighted sum of feature rows.
"""

from typing import Any

import numpy as np

from gat_sparse.backends.interface import INVERSE, STATS_FIELDS, TOP, Spec
from gat_sparse.backends.numba.jit import inline
from gat_sparse.backends.numba.pieces import AHEAD, BLOCK, find_piece, scratch_sizes, tail_chunks, task_pieces
from gat_sparse.backends.numba.scores import Scoring, recompute_weight
from gat_sparse.backends.numba.tiles import Tiling
from gat_sparse.backends.numba.vectors import (
    Value,
    cycle,
    exp,
    fold_max,
    fold_sum,
    full,
    given,
    load,
    maximum,
    prefetch,
    store,
    where,
)


def score_nodes(spec: Spec, bits: int) -> Any:
    heads, width = spec.heads, spec.heads * spec.channels
    tiling = Tiling(heads, spec.channels, bits)
    tiles, load_tile, collect = tiling.count, tiling.load, tiling.collect

    @inline
    def kernel(c: Value, task: int, _worker: int) -> None:
        for node in range(c.rows * task // c.tasks, c.rows * (task + 1) // c.tasks):
            for tile in range(tiles):
                value = load_tile(c.value + node * width, tile)
                collect(c.key + node * heads, tile, value * load_tile(c.att, tile))
                if given(c.att_target):
                    collect(c.query + node * heads, tile, value * load_tile(c.att_target, tile))

    return kernel


def aggregate(spec: Spec, bits: int, tilts: bool) -> Any:
    """A piece's state is two rows (out, positive out) and three per-head values (top and two totals).

    The positive sums cover the edges on the positive side of the LeakyReLU, and give `tilt`.
    """
    heads, channels, width = spec.heads, spec.channels, spec.heads * spec.channels
    additive, (block_size, state_size) = spec.score == "additive", scratch_sizes(spec)
    lowest = float(np.finfo(f"float{bits}").min)  # finite, so a row of -inf logits gets weights of zero
    scoring = Scoring(spec, bits, False)
    span, step, wide, tiling = scoring.span, scoring.step, scoring.wide, scoring.tiling
    score_rows, score, load_query = scoring.score_rows, scoring.score, scoring.load_query
    drop, message_tile, prefetch_edge = scoring.drop, scoring.message_tile, scoring.prefetch_edge
    tiles, lanes, spread = tiling.count, tiling.lanes, tiling.spread
    load_tile, store_tile, prefetch_tile = tiling.load, tiling.store, tiling.prefetch

    @inline
    def walk(c: Value, row: int, start: int, stop: int, state: Value, scratch: Value) -> None:
        kept, positive, fade = scratch, scratch + BLOCK * span, scratch + 2 * BLOCK * span
        query, top = load_query(c, row), full(scratch, lowest, span)
        total = positive_total = full(scratch, 0, span)
        for block in range(start, max(stop, start + 1), BLOCK):
            count = min(BLOCK, stop - block)
            score_rows(c, row, block, count, kept)
            peak = cycle(top, step)
            for edge in range(0, count, step):
                logit, inner = score(c, row, block + edge, count - edge, query, kept + edge * span)
                peak = maximum(peak, logit)
                store(kept + edge * span, logit, wide)
                if tilts:
                    store(positive + edge * span, inner, wide)

            new_top = fold_max(peak, span)
            if block > start:
                factor = exp(top - new_top)
                total, positive_total = total * factor, positive_total * factor
                store(fade, factor, heads)
            top = new_top
            sums = positive_sums = full(scratch, 0, wide)
            for edge in range(0, count, step):
                weight = exp(load(kept + edge * span, wide) - cycle(top, step))
                dropped = drop(c, weight, block + edge)
                sums += weight
                store(kept + edge * span, dropped, wide)
                if tilts:
                    is_positive = load(positive + edge * span, wide) > 0
                    positive_sums += where(is_positive, weight, 0)
                    store(positive + edge * span, where(is_positive, dropped, 0), wide)
            total, positive_total = (total + fold_sum(sums, span), positive_total + fold_sum(positive_sums, span))

            for tile in range(tiles):
                out = positive_out = full(scratch, 0, lanes)
                for edge in range(count):
                    slot = block + edge
                    prefetch_tile(c.value + c.entries[2 * (slot + AHEAD)] * width, tile)
                    if additive:
                        prefetch(c.key + c.entries[2 * (slot + BLOCK)] * heads, heads)
                        prefetch_edge(c, slot + BLOCK, tile)
                    message = message_tile(c, c.entries[2 * slot], slot, tile)
                    out += spread(kept + edge * span, tile) * message
                    if tilts:
                        positive_out += spread(positive + edge * span, tile) * message
                if block > start:
                    out += load_tile(state, tile) * spread(fade, tile)
                    if tilts:
                        positive_out += load_tile(state + width, tile) * spread(fade, tile)
                store_tile(state, tile, out)
                if tilts:
                    store_tile(state + width, tile, positive_out)
        store(state + 2 * width, top, heads)
        store(state + (2 * width + heads), total, heads)
        store(state + (2 * width + 2 * heads), positive_total, heads)

    @inline
    def merge_tail(c: Value, first: int, last: int, state: Value) -> None:
        """Adds a long row's other pieces to its state, in fp64. Each piece's top becomes its factor."""
        tops = 2 * width
        own_top = top = load(state + tops, heads)
        for chunk in range(first, last):
            top = maximum(top, load(c.partial + (chunk * state_size + tops), heads))
        for chunk in range(first, last):
            piece_top = c.partial + (chunk * state_size + tops)
            store(piece_top, exp(load(piece_top, heads) - top), heads)
        store(state + tops, exp(own_top - top), heads)
        for cell in range(state_size):
            if (cell < width or (tilts and cell < tops)) or cell >= tops + heads:
                factor = tops + (cell // channels if cell < tops else cell) % heads
                total = np.float64(state[cell]) * state[factor]
                for chunk in range(first, last):
                    piece = c.partial + chunk * state_size
                    total += np.float64(piece[cell]) * piece[factor]
                state[cell] = total
        store(state + tops, top, heads)

    @inline
    def finish(c: Value, row: int, state: Value) -> None:
        top, total, positive_total = (state + 2 * width, state + (2 * width + heads), state + (2 * width + 2 * heads))
        totals = load(total, heads)
        inverse = full(totals, 1, span) / where(totals == 0, full(totals, np.inf, span), totals)
        if given(c.stats):
            store(c.stats + (row * STATS_FIELDS + TOP) * heads, load(top, heads), heads)
            store(c.stats + (row * STATS_FIELDS + INVERSE) * heads, inverse, heads)
        store(total, inverse, heads)
        for tile in range(tiles):
            scale = spread(total, tile)
            out = load_tile(state, tile) * scale
            if given(c.out):
                store_tile(c.out + row * width, tile, out)
            if tilts:
                tilt = load_tile(state + width, tile) - spread(positive_total, tile) * out
                store_tile(c.tilt + row * width, tile, tilt * (scale * (1 - c.slope)))
            if given(c.bias):
                out += load_tile(c.bias, tile)
            store_tile(c.result + row * width, tile, out)

    @inline
    def kernel(c: Value, task: int, worker: int) -> None:
        scratch = c.scratch + worker * c.scratch_size
        first, last = task_pieces(c, task)
        for piece in range(first, last):
            row, start, stop = find_piece(c, piece)
            if row >= 0:
                state = c.partial + piece * state_size if c.tails else scratch + block_size
                walk(c, row, start, stop, state, scratch)
                if not c.tails:
                    if stop < c.ptr[row + 1]:
                        first_chunk, last_chunk = tail_chunks(c, row, stop)
                        merge_tail(c, first_chunk, last_chunk, state)
                    finish(c, row, state)

    return kernel


def weigh(spec: Spec, bits: int) -> Any:
    heads, stats_size = spec.heads, STATS_FIELDS * spec.heads
    scoring = Scoring(spec, bits, False)
    span, step, wide = scoring.span, scoring.step, scoring.wide
    of_targets, drop = scoring.of_targets, scoring.drop
    score_rows, score, load_query = scoring.score_rows, scoring.score, scoring.load_query

    @inline
    def kernel(c: Value, task: int, worker: int) -> None:
        weights = c.scratch + worker * c.scratch_size
        first, last = task_pieces(c, task)
        for piece in range(first, last):
            row, start, stop = find_piece(c, piece)
            if row < 0:
                continue
            query = load_query(c, row)
            top = of_targets(c, c.stats + TOP * heads, stats_size, row, start)
            inverse = of_targets(c, c.stats + INVERSE * heads, stats_size, row, start)
            for block in range(start, stop, BLOCK):
                count = min(BLOCK, stop - block)
                score_rows(c, row, block, count, weights)
                for edge in range(0, count, step):
                    logit = score(c, row, block + edge, count - edge, query, weights + edge * span)[0]
                    store(weights + edge * span, drop(c, recompute_weight(logit, top, inverse), block + edge), wide)
                for edge in range(count):
                    position = c.entries[2 * (block + edge) + 1]
                    store(c.attention + position * heads, load(weights + edge * span, heads), heads)

    return kernel
