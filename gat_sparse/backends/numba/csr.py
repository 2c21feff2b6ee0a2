"""Checking edges, and a stable counting sort of them.

A CSR is `ptr`, of shape [rows + 2], and `entries`, of shape [slots + OVERRUN, 2], both int32. Row r owns
`entries[ptr[r]:ptr[r + 1]]`, each a node at the other end and an edge id. The self-loops that new ones
replace come after the last row, and the last element of `ptr` is the length of the longest row.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from gat_sparse.backends.numba.emit import INT32, INT64, Value, Variable, loop, maximum, when, where
from gat_sparse.backends.numba.kernel import Kernel, Stages, count_tasks
from gat_sparse.backends.numba.memory import use_huge_pages
from gat_sparse.backends.numba.vectors import clear

EDGES_PER_TASK = 1 << 15
OVERRUN = 32  # kernels prefetch for this many entries past the last one, which are zeros


def _check(compare: bool, contiguous: bool, stages: Stages, given: dict[str, Any]) -> None:
    """Compares the edges with `copy`, or else writes them there. The status is 1 for a difference or a bad index."""
    edges, copy, flags = given["edges"], given["copy"], stages.status
    steps = (1, 1) if contiguous else (given["source_step"], given["target_step"])
    for _, first, last in stages.ranges(edges, count_tasks(edges, EDGES_PER_TASK, edges)):
        negative, changed = Variable(0), Variable(0)
        for edge in loop(first, last, vectorise=contiguous):
            source, target = given["source"][edge * steps[0]], given["target"][edge * steps[1]]
            negative.value |= source | target | (given["sources"] - 1 - source) | (given["targets"] - 1 - target)
            if compare:
                changed.value |= (source ^ copy[edge]) | (target ^ copy[edges + edge])
            else:
                copy[edge], copy[edges + edge] = source, target
        with when((negative.value < 0) | (changed.value != 0)):
            flags[0] = 1


@functools.cache
def _checker(compare: bool, dtype: torch.dtype, contiguous: bool) -> Kernel:
    index = INT64 if dtype == torch.int64 else INT32
    numbers = dict.fromkeys(["source_step", "target_step", "edges", "sources", "targets"], INT64)
    write = functools.partial(_check, compare, contiguous)
    return Kernel(write, {"source": index, "target": index, "copy": INT32}, numbers)


def copy_edges(source: Tensor, target: Tensor, size: tuple[int, int], earlier: Tensor | None) -> Tensor | None:
    ends, steps = (source.data_ptr(), target.data_ptr()), source.stride() + target.stride()
    numbers, kind = (*steps, source.size(0), *size), (source.dtype, steps == (1, 1))
    if earlier is not None and not _checker(True, *kind)(*ends, earlier.data_ptr(), *numbers):
        return earlier
    use_huge_pages(copy := source.new_empty((2, source.size(0)), dtype=torch.int32))
    return None if _checker(False, *kind)(*ends, copy.data_ptr(), *numbers) else copy


def _sort(stages: Stages, given: dict[str, Any]) -> None:
    """Each part of the edges has its own counts, one per row and one for replaced self-loops."""
    edges, rows, loops, ptr, entries = (given[name] for name in ("edges", "rows", "loops", "ptr", "entries"))
    keys, others = given["index"] + given["end"] * edges, given["index"] + (1 - given["end"]) * edges
    parts = count_tasks(edges, maximum(rows, EDGES_PER_TASK), stages.threads)
    all_counts = stages.temporary(INT32, parts * (rows + 1))

    def row_of(edge: Value) -> Value:
        return where((loops > 0) & (keys[edge] == others[edge]), rows, keys[edge])

    for part, first, last in stages.ranges(edges, parts):
        counts = all_counts + part * (rows + 1)
        clear(counts, rows + 1)
        for edge in loop(first, last):
            counts[row_of(edge)] += 1

    for _ in stages.serial():
        slot, longest = Variable(0), Variable(0)
        for row in loop(0, rows + 1):
            ptr[row] = start = slot.value
            for cell in loop(row, parts * (rows + 1), rows + 1):
                all_counts[cell], slot.value = slot.value, slot.value + all_counts[cell]
            with when(row < loops):
                entries[2 * slot.value], entries[2 * slot.value + 1] = row, edges + row
                slot.value += 1
            longest.value = maximum(longest.value, where(row < rows, slot.value - start, 0))
        ptr[rows + 1] = longest.value
        clear(entries + 2 * slot.value, 2 * OVERRUN)

    for part, first, last in stages.ranges(edges, parts):
        counts = all_counts + part * (rows + 1)
        for edge in loop(first, last):
            row, other = row_of(edge), others[edge]
            place = counts[row]
            counts[row] = place + 1
            entries[2 * place], entries[2 * place + 1] = other, edge


@functools.cache
def _sorter() -> Kernel:
    numbers = dict.fromkeys(["end", "edges", "rows", "loops"], INT64)
    return Kernel(_sort, dict.fromkeys(["index", "ptr", "entries"], INT32), numbers)


def group(index: Tensor, end: int, rows: int, loops: int) -> tuple[Tensor, Tensor]:
    edges, ptr = index.size(1), index.new_empty(rows + 2)
    use_huge_pages(entries := index.new_empty(edges + loops + OVERRUN, 2))
    _sorter()(index.data_ptr(), ptr.data_ptr(), entries.data_ptr(), end, edges, rows, loops)
    return ptr, entries
