"""The part that differs between layers: an edge's logit and its derivative. Also its dropout factor.

Feature rows are handled a tile at a time. Per-head values are handled in wide vectors that hold all
the heads of a few edges, so that layers with few heads fill the CPU's lanes too.
"""

import functools
import math

import numpy as np

from gat_sparse.backends.interface import DRAW_BITS, HEAD_STRIDE, MIX_FIRST, MIX_SECOND, Spec
from gat_sparse.backends.numba.jit import inline
from gat_sparse.backends.numba.llvm import padded
from gat_sparse.backends.numba.pieces import AHEAD
from gat_sparse.backends.numba.tiles import Tiling
from gat_sparse.backends.numba.vectors import (
    Value,
    cycle,
    every,
    exp,
    full,
    gather,
    given,
    lane_numbers,
    load,
    prefetch,
    stretch,
    where,
)

WIDE_BYTES, MOST_EDGES = 128, 8


@inline
def leaky_relu(values: Value, slope: float) -> Value:
    return where(values > 0, values, values * slope)


@inline
def recompute_weight(logit: Value, top: Value, inverse: Value) -> Value:
    # Another kernel may round the logit differently, which must not overflow when logits are huge.
    return exp(where(logit > top, top, logit) - top) * inverse


@inline
def _mix(bits: Value) -> Value:
    bits = (bits ^ (bits >> 16)) * MIX_FIRST
    bits = (bits ^ (bits >> 15)) * MIX_SECOND
    return bits ^ (bits >> 15)


@functools.cache
class Scoring:
    """Kernel functions for walking the edges of one row, which is a source if `by_source`."""

    def __init__(self, spec: Spec, bits: int, by_source: bool) -> None:
        heads, width, edge_dim = spec.heads, spec.heads * spec.channels, spec.edge_dim
        additive, gatv2, dot = (spec.score == name for name in ("additive", "gatv2", "dot"))
        edge_score, edge_logit, edge_rows, edge_features = (
            spec.edge == name for name in ("score", "logit", "rows", "features")
        )
        has_edge_rows = edge_rows or edge_features
        has_edge, edge_size = spec.edge != "none", edge_dim or heads
        edge_in_message = dot and has_edge_rows
        dot_scale = 1 / math.sqrt(spec.channels)
        tiling = self.tiling = Tiling(heads, spec.channels, bits)
        tiles, lanes = tiling.count, tiling.lanes
        read_tile, prefetch_tile, collect = tiling.read, tiling.prefetch, tiling.collect
        span = self.span = padded(heads)  # the lanes that an edge has, in wide vectors and in scratch memory
        step = self.step = min(MOST_EDGES, max(1, WIDE_BYTES * 8 // bits // span))  # edges in a wide vector
        wide = self.wide = step * span
        step_words = 2 * step

        @inline
        def ends(c: Value, row: int, slot: int) -> tuple[int, int]:
            other = c.entries[2 * slot]
            return (row, other) if by_source else (other, row)

        @inline
        def of_others(c: Value, values: Value, stride: int, _row: int, slot: int) -> Value:
            return gather(values, stride, c.entries + 2 * slot, step, heads)

        @inline
        def of_row(_c: Value, values: Value, stride: int, row: int, _slot: int) -> Value:
            return cycle(load(values + row * stride, heads), step)

        of_sources, of_targets = (of_row, of_others) if by_source else (of_others, of_row)

        @inline
        def of_edges(c: Value, values: Value, slot: int) -> Value:
            return gather(values, heads, c.entries + (2 * slot + 1), step, heads)

        @inline
        def edge_tile(c: Value, slot: int, tile: int) -> Value:
            position = c.entries[2 * slot + 1]
            if edge_rows:
                return read_tile(c.edge + position * width, tile)
            projected = full(c.edge, 0, lanes)
            for feature in range(edge_dim):
                weight = read_tile(c.edge_weight + feature * width, tile)
                projected += weight * c.edge[position * edge_dim + feature]
            return projected

        @inline
        def prefetch_edge(c: Value, slot: int, tile: int) -> None:
            """An edge's own values lie in input order, so they are as scattered as the rows."""
            position = c.entries[2 * slot + 1]
            if edge_rows:
                prefetch_tile(c.edge + position * width, tile)
            elif has_edge:
                prefetch(c.edge + position * edge_size, edge_size)

        @inline
        def message_tile(c: Value, source: int, slot: int, tile: int) -> Value:
            message = read_tile(c.value + source * width, tile)
            if edge_in_message:
                message += edge_tile(c, slot, tile)
            return message

        @inline
        def key_tile(c: Value, source: int, slot: int, tile: int) -> Value:
            key = read_tile((c.value if gatv2 else c.key) + source * width, tile)
            if has_edge_rows:
                key += edge_tile(c, slot, tile)
            return key

        @inline
        def score_rows(c: Value, row: int, start: int, count: int, logits: Value) -> None:
            """Fills `logits` for the scores that need whole rows; `score` then reads them."""
            if not additive:
                others = c.query if by_source else c.value if gatv2 else c.key
                for tile in range(tiles):
                    for edge in range(count):
                        slot = start + edge
                        prefetch_tile(others + c.entries[2 * (slot + AHEAD)] * width, tile)
                        prefetch_edge(c, slot + AHEAD, tile)
                        source, target = ends(c, row, slot)
                        query, key = (read_tile(c.query + target * width, tile), key_tile(c, source, slot, tile))
                        if gatv2:
                            terms = read_tile(c.att, tile) * leaky_relu(query + key, c.slope)
                        else:
                            terms = query * key
                        collect(logits + edge * span, tile, terms)

        @inline
        def live_lanes(count: int) -> Value:
            return full(lane_numbers(wide), count * span, wide) > lane_numbers(wide)

        @inline
        def score(c: Value, row: int, slot: int, count: int, query: Value, logits: Value) -> tuple[Value, Value]:
            """The logits of the edges from `slot`, -inf beyond `count`, and the LeakyReLU's input."""
            if additive:
                inner = of_sources(c, c.key, heads, row, slot)
                if edge_score:
                    inner += of_edges(c, c.edge, slot)
                inner += query
                logit = leaky_relu(inner, c.slope)
                if edge_logit:
                    logit += of_edges(c, c.edge, slot)
            else:
                inner = load(logits, wide)
                logit = inner * dot_scale if dot else inner
            return where(live_lanes(count), logit, -np.inf), inner

        @inline
        def load_query(c: Value, row: int) -> Value:
            """The additive score of a target row. Other scores ignore the result."""
            return of_row(c, c.query, heads, row, 0) if additive else full(c.query, 0, wide)

        @inline
        def drop(c: Value, weight: Value, slot: int) -> Value:
            if not given(c.seed):
                return weight
            position = every(load(c.entries + (2 * slot + 1), step_words), 2)
            stream = cycle(lane_numbers(span), step) * HEAD_STRIDE + (c.seed[0] * MIX_FIRST + (c.seed[0] >> 32))
            draw = _mix(stretch(_mix(position ^ c.seed[0]), span) + stream) >> (32 - DRAW_BITS)
            return weight * where(draw >= c.threshold, full(weight, c.kept_scale, wide), 0)

        self.ends, self.of_targets, self.of_edges, self.live_lanes = ends, of_targets, of_edges, live_lanes
        self.message_tile, self.key_tile, self.prefetch_edge = message_tile, key_tile, prefetch_edge
        self.score_rows, self.score, self.load_query, self.drop = score_rows, score, load_query, drop
