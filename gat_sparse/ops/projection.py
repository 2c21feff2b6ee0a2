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
    return all(
        type(tensor) in (Tensor, Parameter)
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and tensor.layout == torch.strided
        for tensor in (x, *weights, *biases)
        if tensor is not None
    )


class Project(torch.autograd.Function):
    """`apply(x, *weights, *biases)` gives `F.linear(x, weight, bias)` for each."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        from gat_sparse.backends.numba import products

        weights, biases = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
        ctx.save_for_backward(x, *weights)
        x = dense(x)
        return tuple(
            products.multiply(x, dense(weight.t()), dense(bias)) for weight, bias in zip(weights, biases, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        from gat_sparse.backends.numba import products

        (x, *weights), (x_needs_grad, *needs) = ctx.saved_tensors, ctx.needs_input_grad
        in_torch = needs_reference(grads)
        d_x = None
        d_weights: list[Tensor | None] = []
        d_biases: list[Tensor | None] = []
        for grad, weight, for_weight, for_bias in zip(grads, weights, needs, needs[len(weights) :], strict=False):
            grad = grad if in_torch else dense(grad)
            if x_needs_grad and in_torch:
                d_x = grad @ weight if d_x is None else d_x + grad @ weight
            elif x_needs_grad:
                d_x = products.multiply(grad, dense(weight), None, d_x)
            if not for_weight:
                d_weights.append(None)
            else:
                d_weights.append(grad.t() @ x if in_torch else products.sum_outer(grad, dense(x)))
            d_biases.append(grad.sum(0) if for_bias else None)
        return d_x, *d_weights, *d_biases
