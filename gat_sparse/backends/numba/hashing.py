"""The hash behind dropout, which `backends.interface` defines."""

import functools
from typing import Any

import torch
from torch import Tensor

from gat_sparse.backends.interface import DRAW_BITS, HEAD_STRIDE, MIX_FIRST, MIX_SECOND, dropout_constants, sum_dtype
from gat_sparse.backends.numba.emit import FLOAT32, FLOAT64, INT32, INT64, Value, integer, loop, minimum, where
from gat_sparse.backends.numba.kernel import Kernel, Stages, count_tasks
from gat_sparse.backends.numba.memory import use_huge_pages
from gat_sparse.backends.numba.vectors import full, lane_numbers, load, register_lanes, store

TASK_SIZE = 1 << 15


def _mix(bits: Value) -> Value:
    bits = (bits ^ (bits >> 16)) * MIX_FIRST
    bits = (bits ^ (bits >> 15)) * MIX_SECOND
    return bits ^ (bits >> 15)


def factors(given: dict[str, Any], seed: Value, edge_id: Value, heads: Value, element: Any) -> Value:
    """For each lane of `heads`, 0 or the factor of what is kept."""
    stream = heads * HEAD_STRIDE + (seed * MIX_FIRST + (seed >> 32))
    draws = _mix(stream + _mix((edge_id ^ seed).to(INT32))) >> (32 - DRAW_BITS)
    return where(draws >= given["threshold"], full(element, heads.type.count, given["kept_scale"]), 0.0)


def _drop(stages: Stages, given: dict[str, Any]) -> None:
    element, count, columns, seed = given["out"].element, given["count"], given["columns"], given["seed"][0]
    rows = (count + columns - 1) // columns
    for _, first, last in stages.ranges(rows, count_tasks(count, TASK_SIZE, rows)):
        for row in loop(first, last):
            start, length = integer(0), minimum(count - row * columns, columns)
            for lanes in (register_lanes(element), 1):
                stop = length // lanes * lanes
                for column in loop(start, stop, lanes):
                    kept, cell = (
                        factors(given, seed, row, lane_numbers(range(lanes)) + column, element),
                        row * columns + column,
                    )
                    store(given["out"] + cell, load(given["values"] + cell, lanes) * kept)
                start = stop


@functools.cache
def _kernel(dtype: torch.dtype) -> Kernel:
    element = FLOAT64 if dtype == torch.float64 else FLOAT32
    numbers = {"count": INT64, "columns": INT64, "threshold": INT64, "kept_scale": FLOAT64}
    return Kernel(_drop, {"values": element, "out": element, "seed": INT64}, numbers)


def dropout(values: Tensor, seed: Tensor, rate: float, columns: int) -> Tensor:
    wide = values.to(sum_dtype(values.dtype))
    use_huge_pages(out := wide.new_empty(wide.shape))
    _kernel(wide.dtype)(
        wide.data_ptr(), out.data_ptr(), seed.data_ptr(), wide.numel(), columns, *dropout_constants(rate)
    )
    return out.to(values.dtype)
