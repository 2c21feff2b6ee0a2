"""Several linear maps of one set of node features, on the Numba backend's matrix products."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from gat_sparse.ops.attend import is_observed
from gat_sparse.ops.autograd import needs_reference
from gat_sparse.ops.passes import dense

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # the kernel needs its 32 wide registers
LEAST_WORK = 1 << 20  # multiply-adds; below this, torch's lower overhead wins unless it needs several calls
LARGEST_WEIGHT = 1 << 18  # a larger one does not stay in the cache


def available(x: Tensor) -> bool:
    return _HAS_AVX512 and x.is_cpu and not is_observed() and not torch.is_autocast_enabled("cpu")


def suits(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> bool:
    """The weights must have one shape."""
    size = weights[0].numel() if weights[0].dim() == 2 else 0
    if not 0 < size <= LARGEST_WEIGHT or x.size(0) * size < (LEAST_WORK if len(weights) < 2 else 1):
        return False
    if x.layout != torch.strided and (x.layout != torch.sparse_csr or x.dense_dim() or x.requires_grad):
        return False
    for tensor in (x, *weights, *biases):
        if tensor is not None and not (
            type(tensor) in (Tensor, Parameter)
            and tensor.is_cpu
            and tensor.dtype == torch.float32
            and (tensor is x or tensor.layout == torch.strided)
        ):
            return False
    return all(bias is None or bias.shape == (weights[0].size(0),) for bias in biases)


@functools.cache
def _products(layout: torch.layout) -> Any:
    from gat_sparse.backends.numba import products, sparse_products

    return products if layout == torch.strided else sparse_products


def _readable(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [dense(tensor) if tensor is not None and tensor.layout == torch.strided else tensor for tensor in tensors]


def _multiply(x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
    x, *ready = _readable((x, *parameters))
    return tuple(_products(x.layout).project(x, ready[: len(ready) // 2], ready[len(ready) // 2 :]))


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, *parameters[: len(parameters) // 2])
        return _multiply(x, *parameters)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), needs, count = ctx.saved_tensors, ctx.needs_input_grad, len(grads)
        wanted = needs[0], any(needs[1 : 1 + count]), any(needs[1 + count :])
        if needs_reference(grads):
            d_x = sum(grad @ weight for grad, weight in zip(grads, weights, strict=True)) if wanted[0] else None
            d_weights = [grad.t() @ x for grad in grads] if wanted[1] else None
            d_biases = [grad.sum(0) for grad in grads]
        else:
            x, *ready = _readable((x, *weights, *grads))
            d_x, d_weights, d_biases = _products(x.layout).unproject(x, ready[:count], ready[count:], wanted)
        found = d_x, *(d_weights if wanted[1] else [None] * count), *(d_biases if wanted[2] else [None] * count)
        return tuple(gradient if need else None for gradient, need in zip(found, needs, strict=True))


def project(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """`F.linear(x, weight, bias)` for each pair, where `suits` holds."""
    return (_Project.apply if torch.is_grad_enabled() else _multiply)(x, *weights, *biases)
