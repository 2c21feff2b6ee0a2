"""Which edges a program walks.

A row's first split runs to the first multiple of `chunk` that is at least `chunk` slots in. The rest
of a long row, its tail, is cut at multiples of `chunk`, so slot // chunk names each split of a tail
and nothing has to be planned. One launch leaves the tails' partial results in `partial`. The
next, of the same kernel, walks the first splits and adds each row's partial results in order.
"""

import triton
import triton.language as tl

from gat_sparse.backends.triton.config import SPLIT_ROWS
from gat_sparse.backends.triton.tiles import Tile, locate, row_lanes, unpack

_ROWS = tl.constexpr(SPLIT_ROWS)


@triton.jit
def find_splits(tensors: Tile, block: Tile, rows: Tile, tails: Tile, config: tl.constexpr) -> Tile:
    """One block's splits: the row, whether the split exists, its first slot, its length, and the slots after it."""
    split, ptr = row_lanes(block, config), tensors.ptr
    if tails:
        start = tl.minimum(split * config.chunk, tl.load(ptr + rows)).to(tl.int32)
        row = tl.zeros_like(start)
        span = rows
        while span > 1:  # the last row that starts at or before `start`
            half = span // 2
            row = tl.where(tl.load(ptr + row + half) <= start, row + half, row)
            span -= half
        left = tl.load(ptr + row + 1) - start
        exists = (start - tl.load(ptr + row) >= config.chunk) & (left > 0)
        length = tl.where(exists, tl.minimum(left, config.chunk), 0)
    else:
        exists = split < rows
        row = tl.load(tensors.order + split, exists, other=0)
        start = tl.load(ptr + row, exists, other=0)
        left = tl.load(ptr + row + 1, exists, other=0) - start
        length = tl.minimum(left, config.chunk + (-start & (config.chunk - 1)))
    return row, exists, start, length, left - length


@triton.jit
def load_entries(tensors: Tile, start: Tile, length: Tile, step: Tile, config: tl.constexpr) -> Tile:
    """The splits' next few entries, still packed."""
    first, left, entries = tensors.entries.to(tl.pointer_type(tl.int64)) + start + step, length - step, ()
    for k in tl.static_range(tl.constexpr(config.unroll)):
        entries += (tl.load(first + k, left > k, other=0),)
    return entries


@triton.jit
def take_step(tensors: Tile, ahead: Tile, start: Tile, length: Tile, step: Tile, config: tl.constexpr) -> Tile:
    """For each edge of this step, its other end, its id and its mask. Also the next step's `ahead`."""
    if config.prefetch:
        entries, ahead = ahead, load_entries(tensors, start, length, step + config.unroll, config)
    else:
        entries = load_entries(tensors, start, length, step, config)
    edges = ()
    for k in tl.static_range(len(entries)):
        other, edge_id = unpack(entries[k], tl.int32)
        edges += ((other, edge_id, length - step > k),)
    return edges, ahead


@triton.jit
def _locate_partial(
    tensors: Tile, slot: Tile, live: Tile, field: tl.constexpr, channels: tl.constexpr, config: tl.constexpr
) -> Tile:
    before: tl.constexpr = config.heads * ((field if field < _ROWS else _ROWS) * (config.channels - 1) + field)
    start = (slot // config.chunk).to(tl.int64) * config.split_size + before
    return locate(tensors.partial, start, live, channels, channels, config)


@triton.jit
def load_partial(
    tensors: Tile, slot: Tile, live: Tile, field: tl.constexpr, channels: tl.constexpr, config: tl.constexpr
) -> Tile:
    address, mask = _locate_partial(tensors, slot, live, field, channels, config)
    return tl.load(address, mask, other=0)


@triton.jit
def store_partial(
    tensors: Tile,
    slot: Tile,
    live: Tile,
    values: Tile,
    field: tl.constexpr,
    channels: tl.constexpr,
    config: tl.constexpr,
) -> None:
    address, mask = _locate_partial(tensors, slot, live, field, channels, config)
    tl.store(address, values, mask)
