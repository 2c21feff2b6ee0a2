"""The fused CPU backend: an `interface.FusedBackend` for fp32 and fp64."""

import functools
from collections.abc import Callable
from typing import Any

from numba.core import types
from torch import Tensor

from gat_sparse.backends.interface import Buffers, Call, Grouping, Spec
from gat_sparse.backends.numba import backward, forward, threads
from gat_sparse.backends.numba.grouping import group, survey
from gat_sparse.backends.numba.jit import Kernel, address
from gat_sparse.backends.numba.memory import empty
from gat_sparse.backends.numba.pieces import ROW_COST, scratch_sizes
from gat_sparse.backends.numba.row_sums import sum_rows

__all__ = ["aggregate", "backpropagate", "empty", "group", "parts", "sum_rows", "summarise", "survey", "weigh"]

CHUNK = 4096  # rows with more edges are split between tasks
TASK_SIZE = 1 << 17  # about how many values a task gathers; it takes two to be worth a thread
MOST_TASKS = 512


@functools.cache
def _kernel(build: Callable[..., Any], spec: Spec, bits: int, *constants: bool) -> Kernel:
    reals, int64s = types.CPointer(types.Float(f"float{bits}")), types.CPointer(types.int64)
    fields = dict.fromkeys(Buffers._fields, reals) | {"seed": int64s}
    fields |= {"scratch": reals, "partial": reals, "ptr": int64s, "entries": types.CPointer(types.int32)}
    fields |= dict.fromkeys(["scratch_size", "rows", "chunk", "threshold"], types.int64)
    fields |= {"slope": types.float64, "kept_scale": types.float64, "tails": types.int64}
    return Kernel(build, (spec, bits, *constants), fields)


def _count_tasks(spec: Spec, rows: int, slots: int) -> int:
    work = (slots + ROW_COST * rows) * max(32, spec.heads * spec.channels)
    return min(MOST_TASKS, -(-work // TASK_SIZE))


def _run(build: Callable[..., Any], call: Call, rows: int, grouping: Grouping | None, *constants: bool) -> None:
    """Runs a kernel on every row, and before that on the tails of long rows if it walks edges."""
    spec, value, sums = call.spec, call.buffers.value, call.buffers.sums
    kernel = _kernel(build, spec, 8 * value.element_size(), *constants)
    slots = 0 if grouping is None else grouping.entries.size(0)
    tasks = _count_tasks(spec, rows // 4 if grouping is None else rows, slots) or 1
    if sums is not None:
        tasks = min(tasks, sums.size(0))
    workers, chunks = min(max(1, tasks // 2), threads.available()), -(-slots // CHUNK)

    block_size, state_size = scratch_sizes(spec)
    scratch_size = (block_size + state_size + 63) // 32 * 32  # workers share no cache line
    arguments = list(map(address, call.buffers))
    if grouping is None:
        arguments += (0, 0, 0, 0)
    else:
        scratch = value.new_empty(workers * scratch_size + chunks * state_size)
        partial = scratch.data_ptr() + workers * scratch_size * value.element_size()
        arguments += (scratch.data_ptr(), partial, grouping.ptr.data_ptr(), grouping.entries.data_ptr())
    settings = (scratch_size, rows, CHUNK, call.threshold, call.slope, call.kept_scale)
    if chunks > 1:
        kernel.run(min(tasks, chunks), workers, (*arguments, *settings, True))
    kernel.run(tasks, workers, (*arguments, *settings, False))


def parts(spec: Spec, value: Tensor, grad: Tensor, by_source: Grouping) -> int:
    return _count_tasks(spec, value.size(0), by_source.entries.size(0)) or 1


def aggregate(call: Call, by_target: Grouping) -> None:
    if call.spec.score == "additive" and call.buffers.att is not None:
        _run(forward.score_nodes, call, call.buffers.value.size(0), None)
    _run(forward.aggregate, call, by_target.rows, by_target, call.buffers.tilt is not None)


def weigh(call: Call, by_target: Grouping) -> None:
    _run(forward.weigh, call, by_target.rows, by_target)


def summarise(call: Call, targets: int) -> None:
    _run(backward.summarise, call, targets, None)


def backpropagate(call: Call, grouping: Grouping, by_source: bool) -> None:
    _run(backward.backpropagate, call, grouping.rows, grouping, by_source)
