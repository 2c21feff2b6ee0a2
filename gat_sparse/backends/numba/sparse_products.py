"""The products of `products.py` for CSR features, whose transpose torch would sort on every backward pass."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from numba.core import types
from torch import Tensor

from gat_sparse.backends.numba import threads
from gat_sparse.backends.numba.jit import Kernel, inline
from gat_sparse.backends.numba.products import count_tasks
from gat_sparse.backends.numba.tiles import Tiling
from gat_sparse.backends.numba.vectors import Value, full


def _build_sparse_product(width: int, over_nodes: bool) -> Any:
    tiling = Tiling(1, width, 32)
    tiles, lanes, load_tile, store_tile, add_tile = tiling.count, tiling.lanes, tiling.load, tiling.store, tiling.add

    @inline
    def is_valid(c: Value, start: int, stop: int) -> bool:
        """torch does not check a sparse tensor's indices, so we do before using them."""
        if not 0 <= start <= stop <= c.entries:
            return False
        negative = 0
        for entry in range(start, stop):
            negative |= c.columns[entry] | (c.features - 1 - c.columns[entry])
        return negative >= 0

    @inline
    def product(c: Value, task: int, _worker: int) -> None:
        for node in range(c.nodes * task // c.tasks, c.nodes * (task + 1) // c.tasks):
            start, stop = c.ptr[node], c.ptr[node + 1]
            if not is_valid(c, start, stop):
                c.broken[0] = 1
                return
            for tile in range(tiles):
                if over_nodes:
                    row, share = load_tile(c.dense + node * width, tile), c.out + task * c.features * width
                    for entry in range(start, stop):
                        add_tile(share + c.columns[entry] * width, tile, row * c.values[entry])
                else:
                    total = full(c.out, 0, lanes)
                    for entry in range(start, stop):
                        total += load_tile(c.dense + c.columns[entry] * width, tile) * c.values[entry]
                    store_tile(c.out + node * width, tile, total)

    return product


@functools.cache
def _kernel(width: int, over_nodes: bool) -> Kernel:
    fields = dict.fromkeys(["ptr", "columns", "broken"], types.CPointer(types.int64))
    fields |= dict.fromkeys(["values", "dense", "out"], types.CPointer(types.float32))
    fields |= dict.fromkeys(["nodes", "features", "entries"], types.int64)
    return Kernel(_build_sparse_product, (width, over_nodes), fields)


def _run(x: Tensor, dense: Tensor, out: Tensor, tasks: int, over_nodes: bool) -> Tensor:
    ptr, columns = x.crow_indices().long().contiguous(), x.col_indices().long().contiguous()
    values, broken = x.values().contiguous(), ctypes.c_int64(len(ptr) != len(x) + 1 or len(columns) != x._nnz())
    pointers = ptr.data_ptr(), columns.data_ptr(), ctypes.addressof(broken), values.data_ptr(), dense.data_ptr()
    if not broken.value:
        arguments = (*pointers, out.data_ptr(), *x.shape, len(values))
        _kernel(dense.size(1), over_nodes).run(tasks, threads.available(), arguments)
    if broken.value:
        raise IndexError(f"the indices of the sparse x do not fit its shape, {list(x.shape)}")
    return out


def project(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor]:
    width = weights[0].size(0)
    tasks = count_tasks(len(x), 2 * x._nnz() * width)
    outs = [_run(x, weight.t().contiguous(), weight.new_empty((len(x), width)), tasks, False) for weight in weights]
    return [out.add_(bias) for out, bias in zip(outs, biases, strict=True)] if biases else outs


def unproject(x: Tensor, _weights: Sequence[Tensor], grads: Sequence[Tensor], biased: bool) -> list[Any]:
    """A sparse `x` gets no gradient."""
    width = grads[0].size(1)
    tasks = count_tasks(len(x), x._nnz() * width)
    shares = (_run(x, grad, grad.new_zeros((tasks, x.size(1), width)), tasks, True) for grad in grads)
    return [None, [share.sum(0).t() for share in shares], [grad.sum(0) for grad in grads if biased]]
