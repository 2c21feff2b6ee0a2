"""The hash behind dropout, which `backends.interface` defines."""

import functools
from typing import Any

import torch
from torch import Tensor

from gat_sparse.backends.interface import DRAW_BITS, HEAD_STRIDE, MIX_FIRST, MIX_SECOND, dropout_constants, sum_dtype
from gat_sparse.backends.numba.emit import FLOAT32, FLOAT64, INT32, INT64, Value, loop, where
from gat_sparse.backends.numba.kernel import Kernel, Stages, count_tasks
from gat_sparse.backends.numba.memory import use_huge_pages
from gat_sparse.backends.numba.vectors import full, lane_numbers, load, padded, register_lanes, spans, store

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


def _drop(columns: int, stages: Stages, given: dict[str, Any]) -> None:
    element, rows, seed = given["out"].element, given["rows"], given["seed"][0]
    for _, first, last in stages.ranges(rows, count_tasks(rows * columns, TASK_SIZE, rows)):
        for row in loop(first, last):
            for column, count in spans(columns, register_lanes(element)):
                kept = factors(given, seed, row, lane_numbers(range(padded(count))) + column, element)
                cell = row * columns + column
                store(given["out"] + cell, load(given["values"] + cell, count) * kept, count)


@functools.cache
def _kernel(columns: int, dtype: torch.dtype) -> Kernel:
    element = FLOAT64 if dtype == torch.float64 else FLOAT32
    numbers = {"rows": INT64, "threshold": INT64, "kept_scale": FLOAT64}
    return Kernel(functools.partial(_drop, columns), {"values": element, "out": element, "seed": INT64}, numbers)


def dropout(values: Tensor, seed: Tensor, rate: float) -> Tensor:
    wide = values.to(sum_dtype(values.dtype))
    out, (rows, columns) = wide.new_empty(wide.shape), wide.shape
    use_huge_pages(out)
    _kernel(columns, wide.dtype)(wide.data_ptr(), out.data_ptr(), seed.data_ptr(), rows, *dropout_constants(rate))
    return out.to(values.dtype)
