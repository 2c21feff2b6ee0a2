"""Several linear maps of one set of node features, on the Numba backend's matrix products."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from gat_sparse.ops.attend import is_observed
from gat_sparse.ops.autograd import needs_reference
from gat_sparse.ops.passes import dense

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # the kernel needs its 32 wide registers
LEAST_WORK = 1 << 20  # multiply-adds; below this, torch's lower overhead wins
LARGEST_WEIGHT = 1 << 18  # a larger one does not stay in the cache


def available(x: Tensor) -> bool:
    return _HAS_AVX512 and x.is_cpu and not is_observed() and not torch.is_autocast_enabled("cpu")


def suits(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> bool:
    if x.size(0) * weights[0].numel() < LEAST_WORK:
        return False
    for weight, bias in zip(weights, biases, strict=True):
        if not 0 < weight.numel() <= LARGEST_WEIGHT or (bias is not None and bias.shape != weight.shape[:1]):
            return False
    if x.layout != torch.strided and (x.layout != torch.sparse_csr or x.dense_dim() or x.requires_grad):
        return False
    return all(
        type(tensor) in (Tensor, Parameter)
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and (tensor is x or tensor.layout == torch.strided)
        for tensor in (x, *weights, *biases)
        if tensor is not None
    )


def _prepare(x: Tensor) -> tuple[Any, Tensor]:
    """The module of products for the layout of `x`, and `x` as they read it."""
    from gat_sparse.backends.numba import products, sparse_products

    return (products, dense(x)) if x.layout == torch.strided else (sparse_products, x)


class Project(torch.autograd.Function):
    """`apply(x, *weights, *biases)` gives `F.linear(x, weight, bias)` for each."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
        ctx.save_for_backward(x, *weights)
        products, x = _prepare(x)
        pairs = zip(weights, biases, strict=True)
        return tuple(products.multiply(x, dense(weight.t()), dense(bias)) for weight, bias in pairs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), (x_needs_grad, *needs) = ctx.saved_tensors, ctx.needs_input_grad
        weight_needs, bias_needs, d_x = needs[: len(weights)], needs[len(weights) :], None
        if needs_reference(grads):
            d_weights = [grad.t() @ x if need else None for grad, need in zip(grads, weight_needs, strict=True)]
            for grad, weight in zip(grads, weights, strict=True) if x_needs_grad else ():
                d_x = grad @ weight if d_x is None else d_x + grad @ weight
        else:
            (products, x), grads = _prepare(x), tuple(map(dense, grads))
            d_weights = [
                products.sum_outer(g, x) if need else None for g, need in zip(grads, weight_needs, strict=True)
            ]
            for grad, weight in zip(grads, weights, strict=True) if x_needs_grad else ():
                d_x = products.multiply(grad, dense(weight), None, d_x)
        return d_x, *d_weights, *(grad.sum(0) if need else None for grad, need in zip(grads, bias_needs, strict=True))
