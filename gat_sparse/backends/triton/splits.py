"""Which edges a program walks.

A row's first piece runs to the first multiple of `chunk` that is at least `chunk` slots in. The rest
of a long row, its tail, is cut at multiples of `chunk`, so slot // chunk names each piece of a tail
and nothing has to be planned. One launch leaves the tails' partial results in a scratch buffer. The
next walks the first pieces and adds each row's partial results in order.
"""

import triton
import triton.language as tl

from gat_sparse.backends.triton.tiles import Tile, row_lanes

# A tail piece's partial result: this many feature rows, and this many per-head values.
PARTIAL_ROWS, PARTIAL_HEADS = tl.constexpr(2), tl.constexpr(3)


@triton.jit
def count_chunks(slots: Tile, plan: tl.constexpr) -> Tile:
    return (slots.to(tl.int64) + (plan.chunk - 1)) // plan.chunk


@triton.jit
def partial_heads(partial: Tile, slots: Tile, plan: tl.constexpr) -> Tile:
    """Where the per-head values start in the scratch buffer, after all the feature rows."""
    return partial + count_chunks(slots, plan) * (PARTIAL_ROWS * plan.heads * plan.channels)


@triton.jit
def find_pieces(ptr: Tile, block: Tile, rows: Tile, plan: tl.constexpr, tails: tl.constexpr) -> Tile:
    """The pieces of one block: row, whether the piece exists, slot range, and the row's tail pieces."""
    piece = row_lanes(block, plan)
    if tails:
        start = piece * plan.chunk
        row = tl.zeros_like(piece)
        span = rows
        while span > 1:  # the last row that starts at or before `start`
            half = span // 2
            row = tl.where(tl.load(ptr + row + half) <= start, row + half, row)
            span -= half
        end = tl.load(ptr + row + 1)
        exists = (start >= tl.load(ptr + row) + plan.chunk) & (start < end)
        stop = tl.where(exists, tl.minimum(start + plan.chunk, end), start)
        tail_pieces = tl.zeros_like(piece)
    else:
        row = piece
        exists = row < rows
        start = tl.load(ptr + row, exists, other=0)
        end = tl.load(ptr + row + 1, exists, other=0)
        stop = tl.minimum((count_chunks(start, plan) + 1) * plan.chunk, end)
        tail_pieces = count_chunks(end - stop, plan)
    return row, exists, start, (stop - start).to(tl.int32), tail_pieces.to(tl.int32)


@triton.jit
def load_entries(entries: Tile, start: Tile, length: Tile, step: Tile, plan: tl.constexpr) -> Tile:
    """For each of the pieces' next few edges: the node at the other end, the position, and the lane mask."""
    first, edges = entries + 2 * (start + step), ()
    for k in tl.static_range(tl.constexpr(plan.unroll)):
        live = step + k < length
        other, position = tl.load(first + 2 * k, live, other=0), tl.load(first + (2 * k + 1), live, other=0)
        edges += ((other.to(tl.int64), position.to(tl.int64), live),)
    return edges


@triton.jit
def tail_chunks(start: Tile, tail_pieces: Tile, step: Tile, plan: tl.constexpr) -> Tile:
    """For each of the next few pieces of the rows' tails: the chunk and the lane mask."""
    first, chunks = count_chunks(start, plan) + 1 + step, ()
    for k in tl.static_range(tl.constexpr(plan.unroll)):
        chunks += ((first + k, step + k < tail_pieces),)
    return chunks
