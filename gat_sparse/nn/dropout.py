"""Dropout on the kernels' hash: as fast as a copy, and with no mask to store."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gat_sparse import backends
from gat_sparse.ops import reference, routing
from gat_sparse.ops.attend import check_dropout, draw_seed
from gat_sparse.ops.device_check import attempt
from gat_sparse.private import ORDINARY, is_observed, outside_transforms, readable

COLUMNS = 256  # the hash takes a row and a column, so the elements are numbered as in a matrix this wide


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`torch.nn.functional.dropout`, with other masks for the same seed. It takes sparse COO and CSR tensors too."""
    check_dropout(p)
    if not training or p == 0:
        return input
    if input.layout != torch.strided:
        return _drop_entries(input, p, inplace)
    is_plain = type(input) in ORDINARY and input.is_floating_point() and input.element_size() > 1 and not is_observed()
    backend = routing.choose("auto", input).backend if is_plain and not input.is_nested else "scatter"
    out = None
    if backend != "scatter":
        out = attempt(backend, True, input.device, _Drop.apply, input, draw_seed(input.device), backend, float(p))
    if out is None:
        return F.dropout(input, p, True, inplace)
    return input.copy_(out) if inplace else out


def _drop_entries(x: Tensor, p: float, inplace: bool) -> Tensor:
    if x.layout not in (torch.sparse_coo, torch.sparse_csr):
        raise ValueError(f"a sparse input must be COO or CSR, not {x.layout}: pass input.to_sparse_csr()")
    if x.layout == torch.sparse_csr:
        values = dropout(x.values(), p)
        out = torch.sparse_csr_tensor(x.crow_indices(), x.col_indices(), values, x.shape, check_invariants=False)
    else:
        merged = x.coalesce()
        values = dropout(merged.values(), p)
        out = torch.sparse_coo_tensor(merged.indices(), values, x.shape, check_invariants=False, is_coalesced=True)
    return x.copy_(out) if inplace else out


def _drop(values: Tensor, seed: Tensor, backend: str, rate: float) -> Tensor:
    return backends.load(backend).dropout(readable([values])[0], seed, rate, COLUMNS)


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, seed: Tensor, backend: str, rate: float) -> Tensor:
        ctx.settings = seed, backend, rate
        return _drop(values, seed, backend, rate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        if not reference.is_needed(grad):
            return _drop(grad, *ctx.settings), None, None, None
        with outside_transforms():
            factors = _drop(ctx.settings[0].new_ones(grad.shape, dtype=grad.dtype), *ctx.settings)
        return grad * factors, None, None, None


class Dropout(torch.nn.Dropout):
    """`torch.nn.Dropout` on `gat_sparse.dropout`."""

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)


def adopt_dropout(model: Any, backend: str) -> None:
    """Puts the dropout between the layers of PyG's `GAT` model on our kernels."""
    if type(model.dropout) is torch.nn.Dropout and backend != "scatter":
        model.dropout.__class__ = Dropout
