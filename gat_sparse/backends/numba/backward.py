"""Kernels of the backward pass. Each task owns one share of `sums`."""

import math
from typing import Any

import numpy as np

from gat_sparse.backends.interface import (
    ATT_SUM,
    ATT_TARGET_SUM,
    BIAS_SUM,
    DELTA,
    EDGE_WEIGHT_SUM,
    INVERSE,
    STATS_FIELDS,
    SUMMARY_FIELDS,
    TARGET_SCORE,
    TOP,
    Spec,
)
from gat_sparse.backends.numba.jit import inline
from gat_sparse.backends.numba.pieces import AHEAD, BLOCK, find_piece, scratch_sizes, tail_chunks, task_pieces
from gat_sparse.backends.numba.scores import Scoring, leaky_relu, recompute_weight
from gat_sparse.backends.numba.tiles import Tiling
from gat_sparse.backends.numba.vectors import Value, fold_sum, full, given, load, prefetch, store, sum_lanes, where


def summarise(spec: Spec, bits: int) -> Any:
    heads, width, additive = spec.heads, spec.heads * spec.channels, spec.score == "additive"
    sums_size = (EDGE_WEIGHT_SUM + spec.edge_dim) * width
    tiling = Tiling(heads, spec.channels, bits)
    tiles, load_tile, add_tile, collect = tiling.count, tiling.load, tiling.add, tiling.collect

    @inline
    def kernel(c: Value, task: int, _worker: int) -> None:
        for row in range(c.rows * task // c.tasks, c.rows * (task + 1) // c.tasks):
            summary, stats = c.summary + row * SUMMARY_FIELDS * heads, c.stats + row * STATS_FIELDS * heads
            delta = summary + DELTA * heads
            for tile in range(tiles):
                grad = load_tile(c.grad + row * width, tile)
                collect(delta, tile, grad * load_tile(c.out + row * width, tile))
                if given(c.tilt):
                    collect(c.d_query + row * heads, tile, grad * load_tile(c.tilt + row * width, tile))
                add_tile(c.sums + (task * sums_size + BIAS_SUM * width), tile, grad)
            inverse = load(stats + INVERSE * heads, heads)
            if given(c.tilt):  # a target without edges passes on no gradient, not even as inf * 0
                d_query = c.d_query + row * heads
                store(d_query, where(inverse == 0, inverse, load(d_query, heads)), heads)
            if given(c.pull_total):
                store(delta, load(delta, heads) + load(c.pull_total + row * heads, heads), heads)
            if additive:
                store(summary + TARGET_SCORE * heads, load(c.query + row * heads, heads), heads)
            store(summary + TOP * heads, load(stats + TOP * heads, heads), heads)
            store(summary + INVERSE * heads, inverse, heads)

    return kernel


def backpropagate(spec: Spec, bits: int, by_source: bool) -> Any:
    """A piece's state is the gradient of its row's value, then that of its own key or query."""
    heads, width, edge_dim = spec.heads, spec.heads * spec.channels, spec.edge_dim
    additive, gatv2, dot = (spec.score == name for name in ("additive", "gatv2", "dot"))
    edge_logit, edge_rows, edge_features = (spec.edge == name for name in ("logit", "rows", "features"))
    writes_edge_heads = by_source and spec.edge in ("score", "logit")
    writes_edge_rows = by_source and (edge_rows or edge_features)
    has_own_rows = dot or (gatv2 and not by_source)
    walks_rows = by_source or not additive
    dot_scale = 1 / math.sqrt(spec.channels)
    (block_size, state_size), summary_size = scratch_sizes(spec), SUMMARY_FIELDS * heads
    state_cells = (0 if by_source else width), width + (heads if additive else width if has_own_rows else 0)
    sums_size = (EDGE_WEIGHT_SUM + edge_dim) * width
    scoring = Scoring(spec, bits, by_source)
    span, step, wide, tiling, ends = scoring.span, scoring.step, scoring.wide, scoring.tiling, scoring.ends
    of_targets, of_edges, live_lanes = scoring.of_targets, scoring.of_edges, scoring.live_lanes
    score_rows, score, drop = scoring.score_rows, scoring.score, scoring.drop
    message_tile, key_tile, prefetch_edge = scoring.message_tile, scoring.key_tile, scoring.prefetch_edge
    tiles, lanes, spread, collect = tiling.count, tiling.lanes, tiling.spread, tiling.collect
    load_tile, store_tile, add_tile, prefetch_tile = tiling.load, tiling.store, tiling.add, tiling.prefetch
    read_tile = tiling.read

    @inline
    def weigh_block(c: Value, row: int, block: int, count: int, kept: Value, d_logits: Value) -> Value:
        """Fills in each edge's weight after dropout and its logit's gradient.

        For the additive score, returns the gradient of the row's own key or query.
        """
        score_rows(c, row, block, count, kept)
        for tile in range(tiles):
            for edge in range(count):
                slot = block + edge
                ahead = c.entries[2 * (slot + AHEAD)]
                prefetch_tile((c.grad if by_source else c.value) + ahead * width, tile)
                if additive:
                    prefetch_edge(c, slot + AHEAD, tile)
                if by_source:
                    prefetch(c.summary + ahead * summary_size, summary_size)
                source, target = ends(c, row, slot)
                grad = read_tile(c.grad + target * width, tile)
                collect(d_logits + edge * span, tile, grad * message_tile(c, source, slot, tile))

        d_own = full(kept, 0, wide)
        for edge in range(0, count, step):
            slot = block + edge
            query = d_own
            if additive:
                query = of_targets(c, c.summary + TARGET_SCORE * heads, summary_size, row, slot)
            top = of_targets(c, c.summary + TOP * heads, summary_size, row, slot)
            inverse = of_targets(c, c.summary + INVERSE * heads, summary_size, row, slot)
            delta = of_targets(c, c.summary + DELTA * heads, summary_size, row, slot)
            logit, inner = score(c, row, slot, count - edge, query, kept + edge * span)
            weight = recompute_weight(logit, top, inverse)
            dropped = drop(c, weight, slot)
            d_logit = dropped * load(d_logits + edge * span, wide) - weight * delta
            if given(c.pull):
                d_logit += of_edges(c, c.pull, slot)
            if additive:
                d_inner = where(live_lanes(count - edge), where(inner > 0, d_logit, d_logit * c.slope), 0)
                d_own += d_inner
                if not edge_logit:
                    d_logit = d_inner
            store(kept + edge * span, dropped, wide)
            store(d_logits + edge * span, d_logit * dot_scale if dot else d_logit, wide)

        if writes_edge_heads:
            for edge in range(count if given(c.d_edge) else 0):
                position = c.entries[2 * (block + edge) + 1]
                store(c.d_edge + position * heads, load(d_logits + edge * span, heads), heads)
        return fold_sum(d_own, span)

    @inline
    def send_to_edge(c: Value, slot: int, tile: int, d_edge: Value, sums: Value) -> None:
        position = c.entries[2 * slot + 1]
        if edge_features:
            for feature in range(edge_dim):
                cell = position * edge_dim + feature
                add_tile(sums + (EDGE_WEIGHT_SUM + feature) * width, tile, d_edge * c.edge[cell])
                if given(c.d_edge):
                    c.d_edge[cell] += sum_lanes(d_edge * read_tile(c.edge_weight + feature * width, tile))
        elif given(c.d_edge):
            store_tile(c.d_edge + position * width, tile, d_edge)

    @inline
    def walk(c: Value, row: int, start: int, stop: int, state: Value, scratch: Value, sums: Value) -> None:
        kept, d_logits = scratch, scratch + BLOCK * span
        d_score = full(scratch, 0, span)
        for block in range(start, max(stop, start + 1), BLOCK):
            count = min(BLOCK, stop - block)
            d_score += weigh_block(c, row, block, count, kept, d_logits)
            for tile in range(tiles if walks_rows else 0):
                d_value = d_own = d_att = full(scratch, 0, lanes)
                for edge in range(count):
                    slot = block + edge
                    source, target = ends(c, row, slot)
                    d_message = spread(kept + edge * span, tile) * read_tile(c.grad + target * width, tile)
                    d_value += d_message
                    if not additive:
                        d_logit = spread(d_logits + edge * span, tile)
                        query, key = (read_tile(c.query + target * width, tile), key_tile(c, source, slot, tile))
                        if gatv2:
                            inner = query + key
                            d_att += d_logit * leaky_relu(inner, c.slope)
                            d_edge = where(inner > 0, d_logit, d_logit * c.slope) * read_tile(c.att, tile)
                            d_own += d_edge
                        else:
                            d_own += d_logit * (query if by_source else key)
                            d_edge = d_logit * query + d_message
                        if writes_edge_rows:
                            send_to_edge(c, slot, tile, d_edge, sums)
                if by_source:
                    if gatv2:
                        d_value += d_own
                        add_tile(sums + ATT_SUM * width, tile, d_att)
                    store_tile(state, tile, d_value + load_tile(state, tile) if block > start else d_value)
                if has_own_rows:
                    store_tile(state + width, tile, d_own + load_tile(state + width, tile) if block > start else d_own)
        if additive:
            store(state + width, d_score, heads)

    @inline
    def finish(c: Value, row: int, state: Value, sums: Value) -> None:
        d_own = c.d_key if by_source else c.d_query
        if additive:
            if given(d_own):
                store(d_own + row * heads, load(state + width, heads), heads)
        for tile in range(tiles):
            if has_own_rows:
                store_tile(d_own + row * width, tile, load_tile(state + width, tile))
            if by_source:
                d_value, value = load_tile(state, tile), read_tile(c.value + row * width, tile)
                if additive:
                    if given(c.att):
                        d_score = spread(state + width, tile)
                        d_value += d_score * read_tile(c.att, tile)
                        add_tile(sums + ATT_SUM * width, tile, d_score * value)
                    if given(c.att_target):
                        d_score = spread(c.d_query + row * heads, tile)
                        d_value += d_score * read_tile(c.att_target, tile)
                        add_tile(sums + ATT_TARGET_SUM * width, tile, d_score * value)
                store_tile(c.d_value + row * width, tile, d_value)

    @inline
    def kernel(c: Value, task: int, worker: int) -> None:
        scratch, sums = c.scratch + worker * c.scratch_size, c.sums + task * sums_size
        first, last = task_pieces(c, task)
        for piece in range(first, last):
            row, start, stop = find_piece(c, piece)
            if row >= 0:
                state = c.partial + piece * state_size if c.tails else scratch + block_size
                walk(c, row, start, stop, state, scratch, sums)
                if not c.tails:
                    if stop < c.ptr[row + 1]:
                        first_chunk, last_chunk = tail_chunks(c, row, stop)
                        for cell in range(state_cells[0], state_cells[1]):
                            total = np.float64(state[cell])
                            for chunk in range(first_chunk, last_chunk):
                                total += c.partial[chunk * state_size + cell]
                            state[cell] = total
                    finish(c, row, state, sums)

    return kernel
