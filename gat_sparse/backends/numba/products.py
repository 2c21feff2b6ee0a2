"""The matrix products of a projection: many nodes, few features.

torch's own run at half speed on AMD processors and write to fresh small pages, which made them most of a
step on sparse graphs. oneDNN is as fast as this, but spends half a millisecond on each new number of nodes.
"""

import functools
from typing import Any

from numba.core import types
from torch import Tensor

from gat_sparse.backends.numba import threads
from gat_sparse.backends.numba.jit import Kernel, inline
from gat_sparse.backends.numba.memory import empty
from gat_sparse.backends.numba.tiles import Tiling
from gat_sparse.backends.numba.vectors import Value, full, given

PANEL = 64  # nodes that are worked on together, so that their rows stay in the cache
TASK_SIZE = 1 << 21  # multiply-adds
MOST_TASKS = 32  # each task of `sum_outer` has its own copy of the result


def _build_product(width: int, over_nodes: bool) -> Any:
    """`out = start + left @ right`. Tasks split the nodes, which are the rows of `out` or else the sum's terms."""
    tiling = Tiling(1, width, 32)
    tiles, lanes, load_tile, store_tile = tiling.count, tiling.lanes, tiling.load, tiling.store

    @inline
    def multiply(c: Value, out: Value, first_row: int, last_row: int, first: int, last: int, adds: bool) -> None:
        row_stride, term_stride = (1, c.rows) if over_nodes else (c.terms, 1)
        for tile in range(tiles):
            for r0 in range(first_row, last_row, 4):
                # Past the end, the last row is repeated.
                r1, r2, r3 = min(r0 + 1, last_row - 1), min(r0 + 2, last_row - 1), min(r0 + 3, last_row - 1)
                s0 = s1 = s2 = s3 = load_tile(c.bias, tile) if given(c.bias) else full(out, 0, lanes)
                for term in range(first, last):
                    left, right = c.left + term * term_stride, load_tile(c.right + term * width, tile)
                    s0, s1 = s0 + right * left[r0 * row_stride], s1 + right * left[r1 * row_stride]
                    s2, s3 = s2 + right * left[r2 * row_stride], s3 + right * left[r3 * row_stride]
                if adds:
                    s0, s1 = s0 + load_tile(out + r0 * width, tile), s1 + load_tile(out + r1 * width, tile)
                    s2, s3 = s2 + load_tile(out + r2 * width, tile), s3 + load_tile(out + r3 * width, tile)
                store_tile(out + r0 * width, tile, s0)
                store_tile(out + r1 * width, tile, s1)
                store_tile(out + r2 * width, tile, s2)
                store_tile(out + r3 * width, tile, s3)

    @inline
    def product(c: Value, task: int, _worker: int) -> None:
        nodes = c.terms if over_nodes else c.rows
        start, stop = nodes * task // c.tasks, nodes * (task + 1) // c.tasks
        for first in range(start, stop, PANEL):
            last = min(first + PANEL, stop)
            if over_nodes:
                multiply(c, c.out + task * c.rows * width, 0, c.rows, first, last, first > start)
            else:
                multiply(c, c.out, first, last, 0, c.terms, c.adds > 0)

    return product


@functools.cache
def _kernel(width: int, over_nodes: bool) -> Kernel:
    pointers = dict.fromkeys(["left", "right", "bias", "out"], types.CPointer(types.float32))
    return Kernel(_build_product, (width, over_nodes), pointers | dict.fromkeys(["rows", "terms", "adds"], types.int64))


def count_tasks(nodes: int, work: int) -> int:
    return max(1, min(MOST_TASKS, nodes // PANEL, work // TASK_SIZE))


def multiply(left: Tensor, right: Tensor, bias: Tensor | None, onto: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, added to `onto` in place if that is given. All are contiguous fp32."""
    (nodes, terms), width = left.shape, right.size(1)
    out = empty(left, (nodes, width), left.dtype) if onto is None else onto
    pointers = left.data_ptr(), right.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr()
    tasks = count_tasks(nodes, nodes * terms * width)
    _kernel(width, False).run(tasks, threads.available(), (*pointers, nodes, terms, onto is not None))
    return out


def sum_outer(left: Tensor, right: Tensor) -> Tensor:
    """`left.t() @ right`, for contiguous fp32 with at least one node."""
    (nodes, rows), width = left.shape, right.size(1)
    tasks = count_tasks(nodes, nodes * rows * width // 2)
    shares = empty(left, (rows, width) if tasks == 1 else (tasks, rows, width), left.dtype)
    arguments = left.data_ptr(), right.data_ptr(), 0, shares.data_ptr(), rows, nodes, False
    _kernel(width, True).run(tasks, threads.available(), arguments)
    return shares if tasks == 1 else shares.sum(0)
