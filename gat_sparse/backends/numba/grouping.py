"""Checking edges, and a stable counting sort of them."""

import ctypes
import functools
from typing import Any

import torch
from numba.core import types
from torch import Tensor

from gat_sparse.backends.interface import Grouping
from gat_sparse.backends.numba import threads
from gat_sparse.backends.numba.jit import Kernel, inline
from gat_sparse.backends.numba.memory import empty
from gat_sparse.backends.numba.pieces import OVERRUN
from gat_sparse.backends.numba.vectors import Value

EDGES_PER_TASK = 1 << 16
_COUNT, _OFFSETS, _PLACE = 1, 2, 4  # stages, which one part can take in one go
_INT32S, _INT64S = types.CPointer(types.int32), types.CPointer(types.int64)


def _build_survey(contiguous: bool) -> Any:
    @inline
    def survey(c: Value, task: int, _worker: int) -> None:
        source_stride, target_stride = (1, 1) if contiguous else (c.source_stride, c.target_stride)
        last_source, last_target, compare = c.sources - 1, c.targets - 1, c.compare > 0
        negative = changed = 0
        for edge in range(task * EDGES_PER_TASK, min((task + 1) * EDGES_PER_TASK, c.edges)):
            source, target = c.source[edge * source_stride], c.target[edge * target_stride]
            negative |= source | target | (last_source - source) | (last_target - target)
            if compare:
                changed |= (source ^ c.copy[edge]) | (target ^ c.copy[c.edges + edge])
            else:
                c.copy[edge], c.copy[c.edges + edge] = source, target
        if negative < 0:
            c.flags[0] = 1
        if changed:
            c.flags[1] = 1

    return survey


@functools.cache
def _survey_kernel(dtype: torch.dtype, contiguous: bool) -> Kernel:
    index = _INT64S if dtype == torch.int64 else _INT32S
    pointers = {"source": index, "target": index, "copy": _INT32S, "flags": _INT64S}
    numbers = dict.fromkeys(["source_stride", "target_stride", "edges", "sources", "targets", "compare"], types.int64)
    return Kernel(_build_survey, (contiguous,), pointers | numbers)


def survey(source: Tensor, target: Tensor, size: tuple[int, int], copy: Tensor, compare: bool) -> tuple[bool, bool]:
    edges, strides, flags = source.size(0), (source.stride(0), target.stride(0)), (ctypes.c_int64 * 2)()
    pointers = source.data_ptr(), target.data_ptr(), copy.data_ptr(), ctypes.addressof(flags)
    kernel = _survey_kernel(source.dtype, strides == (1, 1))
    kernel.run(-(-edges // EDGES_PER_TASK), threads.available(), (*pointers, *strides, edges, *size, compare))
    return not flags[0], not flags[1]


def _build_sort() -> Any:
    """Each part of the edges has its own counts, one per row and one for replaced self-loops."""

    @inline
    def row_of(c: Value, edge: int) -> int:
        return c.rows if c.loops > 0 and c.key[edge] == c.other[edge] else c.key[edge]

    @inline
    def sort(c: Value, part: int, _worker: int) -> None:
        counts = c.counts + part * (c.rows + 1)
        first, last = c.edges * part // c.parts, c.edges * (part + 1) // c.parts
        if c.stages & _COUNT:
            for row in range(c.rows + 1):
                counts[row] = 0
            for edge in range(first, last):
                counts[row_of(c, edge)] += 1
        if c.stages & _OFFSETS:
            slot = 0
            for row in range(c.rows + 1):
                c.ptr[row] = slot
                for cell in range(row, c.parts * (c.rows + 1), c.rows + 1):
                    c.counts[cell], slot = slot, slot + c.counts[cell]
                if row < c.loops:
                    c.entries[2 * slot], c.entries[2 * slot + 1] = row, c.edges + row
                    slot += 1
            for spare in range(2 * slot, 2 * (slot + OVERRUN)):
                c.entries[spare] = 0
        if c.stages & _PLACE:
            for edge in range(first, last):
                row, other = row_of(c, edge), c.other[edge]
                slot = counts[row]
                counts[row] = slot + 1
                c.entries[2 * slot], c.entries[2 * slot + 1] = other, edge

    return sort


@functools.cache
def _sort_kernel() -> Kernel:
    pointers = {"key": _INT32S, "other": _INT32S, "counts": _INT32S, "ptr": _INT64S, "entries": _INT32S}
    numbers = dict.fromkeys(["edges", "rows", "loops", "parts", "stages"], types.int64)
    return Kernel(_build_sort, (), pointers | numbers)


def group(key: Tensor, other: Tensor, rows: int, loops: int) -> Grouping:
    edges = key.size(0)
    parts = max(1, min(threads.available(), edges // max(EDGES_PER_TASK, rows)))
    counts, ptr = empty(key, (parts, rows + 1), torch.int32), empty(key, (rows + 1,), torch.int64)
    entries = empty(key, (edges + loops + OVERRUN, 2), torch.int32)
    arguments = *map(Tensor.data_ptr, (key, other, counts, ptr, entries)), edges, rows, loops, parts
    steps = [(_COUNT, parts), (_OFFSETS, 1), (_PLACE, parts)] if parts > 1 else [(_COUNT | _OFFSETS | _PLACE, 1)]
    for stages, tasks in steps:
        _sort_kernel().run(tasks, parts, (*arguments, stages))
    return Grouping(ptr, entries[: edges + loops])
