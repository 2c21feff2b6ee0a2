"""The matrix products of a layer's projections: many nodes, few features, and weights of one shape.

torch's own write to fresh small pages, and on some AMD processors run at half speed, which made them most of
a step on sparse graphs. oneDNN is as fast as this, but spends half a millisecond on each new number of nodes.
All tensors are contiguous fp32.
"""

import functools
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from numba.core import types
from torch import Tensor

from gat_sparse.backends.numba import threads
from gat_sparse.backends.numba.jit import Kernel, address, inline
from gat_sparse.backends.numba.memory import empty
from gat_sparse.backends.numba.tiles import Tiling
from gat_sparse.backends.numba.vectors import Value, absent, full, given

PANEL = 64  # nodes that are worked on together, so that their rows stay in the cache
TASK_SIZE = 1 << 20  # multiply-adds
MOST_TASKS = 32  # in the backward pass, each task has its own share of the parameters' gradients

_REALS = types.CPointer(types.float32)
# `tensors` lists the weights, outputs and biases (forward), or the outputs' gradients and the weights (backward).
_FIELDS = {"tensors": types.CPointer(_REALS), "count": types.int64, "nodes": types.int64}
_FIELDS |= dict.fromkeys(["x", "transposed", "d_x", "d_weights", "d_biases"], _REALS)


def _multiplier(width: int, left_strides: tuple[int, int], right_stride: int) -> Any:
    """A function for `out = left @ right + bias`, which adds to `out` if asked to."""
    row_stride, term_stride = left_strides
    tiling = Tiling(1, width, 32)
    tiles, lanes, load_tile, store_tile = tiling.count, tiling.lanes, tiling.load, tiling.store

    @inline
    def multiply(out: Value, left: Value, right: Value, bias: Value, rows: int, terms: int, adds: bool) -> None:
        for tile in range(tiles):
            for r0 in range(0, rows, 4):
                # Past the end, the last row is repeated.
                r1, r2, r3 = min(r0 + 1, rows - 1), min(r0 + 2, rows - 1), min(r0 + 3, rows - 1)
                s0 = s1 = s2 = s3 = load_tile(bias, tile) if given(bias) else full(out, 0, lanes)
                for term in range(terms):
                    column, row = left + term * term_stride, load_tile(right + term * right_stride, tile)
                    s0, s1 = s0 + row * column[r0 * row_stride], s1 + row * column[r1 * row_stride]
                    s2, s3 = s2 + row * column[r2 * row_stride], s3 + row * column[r3 * row_stride]
                if adds:
                    s0, s1 = s0 + load_tile(out + r0 * width, tile), s1 + load_tile(out + r1 * width, tile)
                    s2, s3 = s2 + load_tile(out + r2 * width, tile), s3 + load_tile(out + r3 * width, tile)
                store_tile(out + r0 * width, tile, s0)
                store_tile(out + r1 * width, tile, s1)
                store_tile(out + r2 * width, tile, s2)
                store_tile(out + r3 * width, tile, s3)

    return multiply


def _transposed_stride(width: int) -> int:
    """An odd number of cache lines, so that the rows of a transposed weight spread over the cache's sets."""
    return (width + 15) // 16 * 16 | 16


def _transpose(width: int, features: int) -> Any:
    stride = _transposed_stride(width)

    @inline
    def kernel(c: Value, k: int, _worker: int) -> None:
        weight, transposed = c.tensors[k], c.transposed + k * features * stride
        for first in range(0, width, 16):
            for feature in range(features):
                for row in range(first, min(first + 16, width)):
                    transposed[feature * stride + row] = weight[row * features + feature]

    return kernel


def _project(width: int, features: int) -> Any:
    stride = _transposed_stride(width)
    multiply = _multiplier(width, (features, 1), stride)

    @inline
    def kernel(c: Value, task: int, _worker: int) -> None:
        stop = c.nodes * (task + 1) // c.tasks
        for first in range(c.nodes * task // c.tasks, stop, PANEL):
            for k in range(c.count):
                out, bias = c.tensors[c.count + k] + first * width, c.tensors[2 * c.count + k]
                weight = c.transposed + k * features * stride
                multiply(out, c.x + first * features, weight, bias, min(PANEL, stop - first), features, False)

    return kernel


def _unproject(width: int, features: int) -> Any:
    by_weight, by_x = _multiplier(features, (width, 1), features), _multiplier(features, (1, width), features)
    tiling = Tiling(1, width, 32)
    tiles, lanes, load_tile, store_tile = tiling.count, tiling.lanes, tiling.load, tiling.store

    @inline
    def add_up(out: Value, grad: Value, rows: int, adds: bool) -> None:
        for tile in range(tiles):
            total = full(out, 0, lanes)
            for row in range(rows):
                total += load_tile(grad + row * width, tile)
            store_tile(out, tile, total + load_tile(out, tile) if adds else total)

    @inline
    def kernel(c: Value, task: int, _worker: int) -> None:
        start, stop = c.nodes * task // c.tasks, c.nodes * (task + 1) // c.tasks
        for first in range(start, max(stop, start + 1), PANEL):  # no nodes give zeros
            rows = min(PANEL, stop - first)
            for k in range(c.count):
                grad, share = c.tensors[k] + first * width, (task * c.count + k) * width
                if given(c.d_x):
                    by_weight(c.d_x + first * features, grad, c.tensors[c.count + k], absent(grad), rows, width, k > 0)
                if given(c.d_weights):
                    x = c.x + first * features
                    by_x(c.d_weights + share * features, grad, x, absent(grad), width, rows, first > start)
                if given(c.d_biases):
                    add_up(c.d_biases + share, grad, rows, first > start)

    return kernel


@functools.cache
def _kernel(build: Callable[..., Any], width: int, features: int) -> Kernel:
    return Kernel(build, (width, features), _FIELDS)


def count_tasks(nodes: int, work: int) -> int:
    """A power of two, which threads share evenly."""
    return 1 << max(1, min(MOST_TASKS, nodes // (2 * PANEL), work // TASK_SIZE)).bit_length() - 1


def project(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor]:
    """`F.linear(x, weight, bias)` for each weight. `biases` has one for each, or none."""
    nodes, count, (width, features) = x.size(0), len(weights), weights[0].shape
    outs = [empty(x, (nodes, width), x.dtype) for _ in weights]
    transposed, no_biases = x.new_empty(count * features * _transposed_stride(width)), [None] * (count - len(biases))
    tensors = array("q", map(address, (*weights, *outs, *biases, *no_biases)))
    arguments = tensors.buffer_info()[0], count, nodes, x.data_ptr(), transposed.data_ptr(), 0, 0, 0
    tasks = count_tasks(nodes, nodes * count * width * features)
    workers = min(tasks, threads.available())
    _kernel(_transpose, width, features).run(count, workers, arguments)
    _kernel(_project, width, features).run(tasks, workers, arguments)
    return outs


def unproject(x: Tensor | None, weights: Sequence[Tensor], grads: Sequence[Tensor], biased: bool) -> list[Any]:
    """The gradients of `x` if `weights` are given, of the stacked weights if `x` is, and of the stacked biases."""
    grad, count = grads[0], len(grads)
    (nodes, width), features = grad.shape, weights[0].size(1) if weights else 1 if x is None else x.size(1)
    tasks = count_tasks(nodes, nodes * count * width * features)
    stacked = (count, width) if tasks == 1 else (tasks, count, width)
    d_x = empty(grad, (nodes, features), grad.dtype) if weights else None
    d_weights = None if x is None else empty(grad, (*stacked, features), grad.dtype)
    d_biases = empty(grad, stacked, grad.dtype) if biased else None
    tensors = array("q", map(address, (*grads, *weights)))
    arguments = tensors.buffer_info()[0], count, nodes, *map(address, (x, None, d_x, d_weights, d_biases))
    _kernel(_unproject, width, features).run(tasks, threads.available(), arguments)
    return [d_x, *(shares if shares is None or tasks == 1 else shares.sum(0) for shares in (d_weights, d_biases))]
