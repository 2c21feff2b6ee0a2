"""Sorts edges into CSR form on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gat_sparse.backends.triton.config import MARKED
from gat_sparse.backends.triton.launch import ceil_div, launch
from gat_sparse.backends.triton.tiles import Tile

BLOCK, RANKED_BLOCK, RANKED_STEP = 1024, 32, tl.constexpr(256)
# Up to this many slots and rows, comparing every pair in one launch beats the dozen launches of a sort.
MOST_RANKED = 12_000
_MARKED = tl.constexpr(MARKED)
WINDOW = 128  # rows are ordered by length only among this many neighbours, which keeps the graph's locality


class CSR(tuple[Tensor, Tensor, Tensor]):
    """`ptr`, `entries` and `order`, all int32. The last has the rows as programs take them, then each marked slot's."""

    _walks = 0
    _longest: Tensor | None = None

    def bound_on_rows(self) -> int:
        """No row is longer. Once a graph proves to be reused, the exact length is sent for, and never waited for."""
        ptr, entries, _ = self
        if self._longest is None:
            self._walks += 1
            if self._walks == 1 or ptr.size(0) == 1 or (ptr.is_cuda and torch.cuda.is_current_stream_capturing()):
                return entries.size(0)
            longest = torch.full((), entries.size(0), dtype=ptr.dtype, device="cpu", pin_memory=ptr.is_cuda)
            self._longest = longest.copy_(ptr.diff().max(), non_blocking=True)
        return int(self._longest)


@triton.jit
def _lanes(block: tl.constexpr) -> Tile:
    return tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)


@triton.jit
def _row_of(index: Tile, end: Tile, edge_id: Tile, edges: Tile, rows: Tile, loops: Tile) -> Tile:
    """Replaced self-loops, and ids past the end, get the row after the last."""
    given = edge_id < edges
    row = tl.load(index + end * edges + edge_id, given, other=0)
    replaced = (row == tl.load(index + (1 - end) * edges + edge_id, given, other=0)) & (loops > 0)
    loop = (edge_id - edges).to(tl.int32)
    return tl.where(given, tl.where(replaced, rows, row), tl.where(edge_id - edges < loops, loop, rows))


@triton.jit
def _store_entries(entries: Tile, slot: Tile, edge_id: Tile, live: Tile, index: Tile, end: Tile, edges: Tile) -> None:
    other = tl.load(index + (1 - end) * edges + edge_id, live & (edge_id < edges), 0)
    entry = tl.join(tl.where(edge_id < edges, other, edge_id - edges).to(tl.int32), edge_id.to(tl.int32))
    tl.store(entries + 2 * slot[:, None] + tl.arange(0, 2)[None, :], entry, live[:, None])


@triton.jit
def _mark(order: Tile, rows: Tile, slot: Tile, row: Tile, live: Tile) -> None:
    tl.store(order + rows + slot // _MARKED, row, live & (slot % _MARKED == 0))


@triton.jit(do_not_specialize=["index", "end", "edges", "rows", "loops"])
def rank(
    index: Tile,
    ptr: Tile,
    entries: Tile,
    order: Tile,
    end: Tile,
    edges: Tile,
    rows: Tile,
    loops: Tile,
    block: tl.constexpr,
) -> None:
    """Places one block of edges, and fills one block of `ptr`, by counting what comes before each."""
    lane, slots = _lanes(block).to(tl.int32), edges + loops
    own = _row_of(index, end, lane, edges, rows, loops)
    key = own * slots + lane
    before, earlier_rows = tl.zeros((block, RANKED_STEP), tl.int32), tl.zeros((block, RANKED_STEP), tl.int32)
    first = 0
    while first < slots:
        edge_id = first + tl.arange(0, RANKED_STEP)
        row = _row_of(index, end, edge_id, edges, rows, loops)
        before += ((row * slots + edge_id)[None, :] < key[:, None]).to(tl.int32)
        earlier_rows += (row[None, :] < lane[:, None]).to(tl.int32)
        first += RANKED_STEP
    slot = tl.sum(before, 1)
    _store_entries(entries, slot, lane, lane < slots, index, end, edges)
    _mark(order, rows, slot, own, lane < slots)
    tl.store(ptr + lane, tl.sum(earlier_rows, 1), lane <= rows)
    tl.store(order + lane, lane, lane < rows)


@triton.jit(do_not_specialize=["index", "end", "edges", "rows", "loops"])
def sort_keys(index: Tile, keys: Tile, end: Tile, edges: Tile, rows: Tile, loops: Tile, block: tl.constexpr) -> None:
    edge_id = _lanes(block)
    tl.store(keys + edge_id, _row_of(index, end, edge_id, edges, rows, loops), edge_id - edges < loops)


@triton.jit(do_not_specialize=["index", "end", "edges", "rows", "slots"])
def place(
    index: Tile,
    keys: Tile,
    edge_ids: Tile,
    ptr: Tile,
    entries: Tile,
    order: Tile,
    end: Tile,
    edges: Tile,
    rows: Tile,
    slots: Tile,
    block: tl.constexpr,
) -> None:
    """Fills one block of `entries` and one block of `ptr` from the sorted keys."""
    lane = _lanes(block)
    _store_entries(entries, lane, tl.load(edge_ids + lane, lane < slots, other=0), lane < slots, index, end, edges)
    _mark(order, rows, lane, tl.load(keys + lane, lane < slots), lane < slots)
    if tl.program_id(0).to(tl.int64) * block <= rows:
        before = tl.zeros_like(lane)  # how many keys are below this lane's row
        span = slots.to(tl.int64) + 1
        while span > 1:
            half = span // 2
            before = tl.where(tl.load(keys + before + half - 1) < lane, before + half, before)
            span -= half
        tl.store(ptr + lane, before, lane <= rows)


@triton.jit(do_not_specialize=["rows"])
def order_rows(ptr: Tile, order: Tile, rows: Tile, window: tl.constexpr) -> None:
    """Puts a window's longest rows first. The rows of a tile take as many steps as the longest of them."""
    row, lane = _lanes(window), tl.arange(0, window)
    length = tl.load(ptr + row + 1, row < rows, other=0) - tl.load(ptr + row, row < rows, other=0)
    key = lane - tl.minimum(length, 1 << 16) * window
    before = tl.sum((key[None, :] < key[:, None]).to(tl.int32), 1)
    tl.store(order + (row - lane) + before, row, row < rows)


def group(index: Tensor, end: int, rows: int, loops: int) -> CSR:
    edges = index.size(1)
    slots = edges + loops
    lanes = max(slots, rows + 1)

    def allocate() -> CSR:
        return CSR(
            (index.new_empty(rows + 1), index.new_empty((slots, 2)), index.new_empty(rows + ceil_div(slots, MARKED)))
        )

    if lanes <= MOST_RANKED:
        csr, grid = allocate(), (ceil_div(lanes, RANKED_BLOCK), 1)
        launch(rank, grid, (index, *csr), (end, edges, rows, loops), (RANKED_BLOCK,), warps=8)
        return csr
    keys = index.new_empty(slots)
    launch(sort_keys, (ceil_div(slots, BLOCK), 1), (index, keys), (end, edges, rows, loops), (BLOCK,))
    keys, edge_ids = keys.sort(stable=True)
    ptr, _, order = csr = allocate()  # once the sort has freed its scratch memory
    tensors = index, keys, edge_ids, *csr
    launch(place, (ceil_div(lanes, BLOCK), 1), tensors, (end, edges, rows, slots), (BLOCK,))
    launch(order_rows, (ceil_div(rows, WINDOW), 1), (ptr, order), (rows,), (WINDOW,))
    return csr
