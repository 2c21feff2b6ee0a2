"""Checking and sorting edges on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gat_sparse.backends.interface import Grouping
from gat_sparse.backends.triton.launch import ceil_div, launch
from gat_sparse.backends.triton.tiles import Tile

BLOCK = tl.constexpr(1024)


@triton.jit
def _block_lanes() -> Tile:
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit(do_not_specialize=["source_stride", "target_stride", "edges", "sources", "targets"])
def _survey(
    source: Tile,
    target: Tile,
    known: Tile,
    flags: Tile,
    source_stride: Tile,
    target_stride: Tile,
    edges: Tile,
    sources: Tile,
    targets: Tile,
) -> None:
    edge = _block_lanes()
    live = edge < edges
    tail = tl.load(source + edge * source_stride, live, other=0).to(tl.int64)
    head = tl.load(target + edge * target_stride, live, other=0).to(tl.int64)
    # Programs that race to a flag all write the same value.
    outside = live & ((tail < 0) | (tail >= sources) | (head < 0) | (head >= targets))
    tl.store(flags, 1, tl.max(outside.to(tl.int32)) > 0)
    if known is not None:
        known_tail, known_head = tl.load(known + edge, live, 0), tl.load(known + edges + edge, live, 0)
        tl.store(flags + 1, 1, tl.max(((tail != known_tail) | (head != known_head)).to(tl.int32)) > 0)


def survey(source: Tensor, target: Tensor, size: tuple[int, int], known: Tensor | None) -> tuple[bool, bool]:
    edges = source.size(0)
    flags = source.new_zeros(2, dtype=torch.int32)
    arguments = (source, target, known, flags, source.stride(0), target.stride(0), edges, *size)
    launch(_survey, (ceil_div(edges, BLOCK.value), 1), source, *arguments)
    outside, changed = flags.tolist()
    return not outside, known is not None and not changed


@triton.jit(do_not_specialize=["edges", "rows", "loops"])
def _sort_keys(key: Tile, other: Tile, keys: Tile, edges: Tile, rows: Tile, loops: Tile) -> None:
    position = _block_lanes()
    given = position < edges
    row = tl.load(key + position, given, other=0)
    replaced = (row == tl.load(other + position, given, other=0)) & (loops > 0)
    row = tl.where(given, tl.where(replaced, rows, row), (position - edges).to(tl.int32))
    tl.store(keys + position, row, position - edges < loops)


@triton.jit(do_not_specialize=["edges", "rows", "slots"])
def _place(
    keys: Tile, order: Tile, other: Tile, ptr: Tile, entries: Tile, edges: Tile, rows: Tile, slots: Tile
) -> None:
    """Fills one block of `entries` and one block of `ptr`."""
    lane = _block_lanes()
    live = lane < slots
    position = tl.load(order + lane, live, other=0)
    node = tl.where(position < edges, tl.load(other + position, live & (position < edges), 0), position - edges)
    entry = tl.join(node.to(tl.int32), position.to(tl.int32))
    tl.store(entries + 2 * lane[:, None] + tl.arange(0, 2)[None, :], entry, live[:, None])

    if tl.program_id(0).to(tl.int64) * BLOCK <= rows:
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
    keys = key.new_empty(slots)
    launch(_sort_keys, (ceil_div(slots, BLOCK.value), 1), key, key, other, keys, edges, rows, loops)
    keys, order = keys.sort(stable=True)
    ptr, entries = order.new_empty(rows + 1), key.new_empty((slots, 2))
    grid = (ceil_div(max(slots, rows + 1), BLOCK.value), 1)
    launch(_place, grid, key, keys, order, other, ptr, entries, edges, rows, slots)
    return Grouping(ptr, entries)
