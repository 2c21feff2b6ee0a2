"""Checking and sorting edges on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gat_sparse.backends.interface import Grouping
from gat_sparse.backends.triton.launch import ceil_div, launch
from gat_sparse.backends.triton.tiles import Tile

BLOCK, RANKED_BLOCK, RANKED_STEP = 1024, 32, tl.constexpr(256)
# Up to this many slots and rows, comparing every pair in one launch beats the dozen launches of a sort.
MOST_RANKED = 12_000


@triton.jit
def _lanes(block: tl.constexpr) -> Tile:
    return tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)


@triton.jit(do_not_specialize=["source_stride", "target_stride", "edges", "sources", "targets"])
def _survey(
    tensors: Tile,
    source_stride: Tile,
    target_stride: Tile,
    edges: Tile,
    sources: Tile,
    targets: Tile,
    block: tl.constexpr,
    compare: tl.constexpr,
) -> None:
    source, target, copy, flags = tensors
    edge = _lanes(block)
    live = edge < edges
    tail = tl.load(source + edge * source_stride, live, other=0).to(tl.int64)
    head = tl.load(target + edge * target_stride, live, other=0).to(tl.int64)
    # Programs that race to a flag all write the same value.
    outside = live & ((tail < 0) | (tail >= sources) | (head < 0) | (head >= targets))
    tl.store(flags, 1, tl.max(outside.to(tl.int32)) > 0)
    if compare:
        changed = (tail != tl.load(copy + edge, live, 0)) | (head != tl.load(copy + edges + edge, live, 0))
        tl.store(flags + 1, 1, tl.max(changed.to(tl.int32)) > 0)
    else:
        tl.store(copy + edge, tail, live)
        tl.store(copy + edges + edge, head, live)


def survey(source: Tensor, target: Tensor, size: tuple[int, int], copy: Tensor, compare: bool) -> tuple[bool, bool]:
    edges, flags = source.size(0), copy.new_zeros(2)
    numbers = source.stride(0), target.stride(0), edges, *size
    launch(_survey, (ceil_div(edges, BLOCK), 1), (source, target, copy, flags), numbers, (BLOCK, compare))
    outside, changed = flags.tolist()
    return not outside, not changed


@triton.jit
def _row_of(key: Tile, other: Tile, position: Tile, edges: Tile, rows: Tile, loops: Tile) -> Tile:
    """Replaced self-loops, and positions past the end, get the row after the last."""
    given = position < edges
    row = tl.load(key + position, given, other=0)
    replaced = (row == tl.load(other + position, given, other=0)) & (loops > 0)
    loop = (position - edges).to(tl.int32)
    return tl.where(given, tl.where(replaced, rows, row), tl.where(position - edges < loops, loop, rows))


@triton.jit
def _store_entries(entries: Tile, slot: Tile, position: Tile, live: Tile, other: Tile, edges: Tile) -> None:
    node = tl.where(position < edges, tl.load(other + position, live & (position < edges), 0), position - edges)
    entry = tl.join(node.to(tl.int32), position.to(tl.int32))
    tl.store(entries + 2 * slot[:, None] + tl.arange(0, 2)[None, :], entry, live[:, None])


@triton.jit(do_not_specialize=["edges", "rows", "loops"])
def _rank(tensors: Tile, edges: Tile, rows: Tile, loops: Tile, block: tl.constexpr) -> None:
    """Places one block of positions, and fills one block of `ptr`, by counting what comes before each."""
    key, other, ptr, entries = tensors
    lane, slots = _lanes(block).to(tl.int32), edges + loops
    order = _row_of(key, other, lane, edges, rows, loops) * slots + lane
    before, earlier_rows = tl.zeros((block, RANKED_STEP), tl.int32), tl.zeros((block, RANKED_STEP), tl.int32)
    first = 0
    while first < slots:
        position = first + tl.arange(0, RANKED_STEP)
        row = _row_of(key, other, position, edges, rows, loops)
        before += ((row * slots + position)[None, :] < order[:, None]).to(tl.int32)
        earlier_rows += (row[None, :] < lane[:, None]).to(tl.int32)
        first += RANKED_STEP
    _store_entries(entries, tl.sum(before, 1), lane, lane < slots, other, edges)
    tl.store(ptr + lane, tl.sum(earlier_rows, 1), lane <= rows)


@triton.jit(do_not_specialize=["edges", "rows", "loops"])
def _sort_keys(tensors: Tile, edges: Tile, rows: Tile, loops: Tile, block: tl.constexpr) -> None:
    key, other, keys = tensors
    position = _lanes(block)
    tl.store(keys + position, _row_of(key, other, position, edges, rows, loops), position - edges < loops)


@triton.jit(do_not_specialize=["edges", "rows", "slots"])
def _place(tensors: Tile, edges: Tile, rows: Tile, slots: Tile, block: tl.constexpr) -> None:
    """Fills one block of `entries` and one block of `ptr` from the sorted keys."""
    keys, order, other, ptr, entries = tensors
    lane = _lanes(block)
    _store_entries(entries, lane, tl.load(order + lane, lane < slots, other=0), lane < slots, other, edges)
    if tl.program_id(0).to(tl.int64) * block <= rows:
        before = tl.zeros_like(lane)  # how many keys are below this lane's row
        span = slots.to(tl.int64) + 1
        while span > 1:
            half = span // 2
            before = tl.where(tl.load(keys + before + half - 1) < lane, before + half, before)
            span -= half
        tl.store(ptr + lane, before, lane <= rows)


def group(key: Tensor, other: Tensor, rows: int, loops: int) -> Grouping:
    edges = key.size(0)
    slots = edges + loops
    lanes = max(slots, rows + 1)

    def allocate() -> Grouping:
        return Grouping(key.new_empty(rows + 1, dtype=torch.int64), key.new_empty((slots, 2)))

    if lanes <= MOST_RANKED:
        grouping = allocate()
        grid = ceil_div(lanes, RANKED_BLOCK), 1
        launch(_rank, grid, (key, other, *grouping), (edges, rows, loops), (RANKED_BLOCK,), warps=8)
        return grouping
    keys = key.new_empty(slots)
    launch(_sort_keys, (ceil_div(slots, BLOCK), 1), (key, other, keys), (edges, rows, loops), (BLOCK,))
    keys, order = keys.sort(stable=True)
    grouping = allocate()  # once the sort has freed its scratch memory
    launch(_place, (ceil_div(lanes, BLOCK), 1), (keys, order, other, *grouping), (edges, rows, slots), (BLOCK,))
    return grouping
