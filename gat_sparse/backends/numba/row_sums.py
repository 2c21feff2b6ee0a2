"""Sums per-edge values over the rows of a grouping."""

import functools
from typing import Any

import torch
from numba.core import types
from torch import Tensor

from gat_sparse.backends.interface import Grouping
from gat_sparse.backends.numba import threads
from gat_sparse.backends.numba.jit import Kernel, inline
from gat_sparse.backends.numba.pieces import AHEAD, task_rows
from gat_sparse.backends.numba.vectors import Value, prefetch

EDGES_PER_TASK = 1 << 14


def _build_sum_rows(width: int) -> Any:
    @inline
    def kernel(c: Value, task: int, _worker: int) -> None:
        first, last = task_rows(c, task)
        for row in range(first, last):
            for slot in range(c.ptr[row], c.ptr[row + 1]):
                prefetch(c.values + c.entries[2 * (slot + AHEAD) + 1] * width, width)
                position = c.entries[2 * slot + 1]
                if position < c.positions:
                    for column in range(width):
                        c.totals[row * width + column] += c.values[position * width + column]

    return kernel


@functools.cache
def _kernel(width: int, bits: int) -> Kernel:
    items = {"values": types.Float(f"float{bits}"), "totals": types.float64, "ptr": types.int64, "entries": types.int32}
    pointers = {name: types.CPointer(item) for name, item in items.items()}
    return Kernel(_build_sum_rows, (width,), pointers | {"rows": types.int64, "positions": types.int64})


def sum_rows(values: Tensor, grouping: Grouping) -> Tensor:
    """`values` may stop before the new self-loops, which then count as zero."""
    positions, width = values.shape
    totals = values.new_zeros((grouping.rows, width), dtype=torch.float64)
    arguments = *(tensor.data_ptr() for tensor in (values, totals, *grouping)), grouping.rows, positions
    _kernel(width, 8 * values.element_size()).run(-(-positions // EDGES_PER_TASK), threads.available(), arguments)
    return totals.to(values.dtype)
