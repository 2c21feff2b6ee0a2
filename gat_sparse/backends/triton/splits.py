"""Which edges a program walks.

A row's first split runs to the first multiple of `chunk` that is at least `chunk` slots in. The rest
of a long row, its tail, is cut at multiples of `chunk`, so slot // chunk names each split of a tail
and nothing has to be planned. One launch leaves the tails' partial results in `partial`. The
next, of the same kernel, walks the first splits and adds each row's partial results in order.
"""

import triton
import triton.language as tl

from gat_sparse.backends.triton.config import MARKED, SPLIT_ROWS
from gat_sparse.backends.triton.tiles import Tile, locate, row_lanes, unpack

_ROWS, _MARKED = tl.constexpr(SPLIT_ROWS), tl.constexpr(MARKED)


@triton.jit
def find_splits(tensors: Tile, block: Tile, rows: Tile, tails: Tile, config: tl.constexpr) -> Tile:
    """One block's splits: the row, whether the split exists, its first slot, its length, and the slots after it."""
    split, ptr, is_tail = row_lanes(block, config), tensors.ptr, tails != 0
    # No branch and no loop here: Triton 3.6 would leave the results in a layout that every step must convert.
    exists = tl.where(is_tail, split * config.chunk < tl.load(ptr + rows), split < rows)
    row = tl.load(tensors.order + tl.where(is_tail, rows + split * (config.chunk // _MARKED), split), exists, other=0)
    first, end = tl.load(ptr + row, exists, other=0), tl.load(ptr + row + 1, exists, other=0)
    start = tl.where(is_tail, (split * config.chunk).to(tl.int32), first)
    exists &= start - first >= tails * config.chunk
    left = tl.where(exists, end - start, 0)
    length = tl.minimum(left, config.chunk + (-start & (config.chunk - 1)))
    return row, exists, start, length, left - length


def _longest(lengths: Tile) -> Tile:
    return tl.max(lengths)


# A bound for `range`. Under NumPy 2.4, the interpreter of Triton 3.6 cannot take one from a tensor.
longest = (lambda lengths: int(lengths.handle.data.max())) if triton.knobs.runtime.interpret else triton.jit(_longest)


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
def tail_splits(start: Tile, tail: Tile, done: Tile, config: tl.constexpr) -> Tile:
    """For each of the next few splits of the tails that begin at `start`: its first slot and its mask."""
    splits = ()
    for k in tl.static_range(tl.constexpr(config.unroll)):
        splits += ((start + done + k * config.chunk, tail - done > k * config.chunk),)
    return splits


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
