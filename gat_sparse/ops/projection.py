"""Several linear maps of one set of node features, on the Numba backend's matrix products."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gat_sparse.backends.interface import dense
from gat_sparse.modes import ORDINARY, is_observed
from gat_sparse.ops.autograd import needs_reference
from gat_sparse.ops.library import fill

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # the kernel needs its 32 wide registers
LARGEST_WEIGHT = 1 << 18  # a larger one does not stay in the cache


def available(x: Tensor) -> bool:
    if not (_HAS_AVX512 and x.is_cpu) or torch.is_autocast_enabled("cpu"):
        return False
    if torch.compiler.is_compiling():
        return x.layout == torch.strided
    readable = x.layout == torch.strided or (x.layout == torch.sparse_csr and not (x.dense_dim() or x.requires_grad))
    return readable and not is_observed()


def _suits(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> bool:
    if not (weights[0].dim() == 2 and 0 < weights[0].numel() <= LARGEST_WEIGHT):
        return False
    for tensor in (x, *weights, *biases):
        if not (
            type(tensor) in ORDINARY
            and tensor.is_cpu
            and tensor.dtype == torch.float32
            and (tensor is x or tensor.layout == torch.strided)
        ):
            return False
    return all(bias.shape == (weights[0].size(0),) for bias in biases)


def project(x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> Sequence[Tensor]:
    """`F.linear(x, weight, bias)` for each weight, where `available` holds.

    The weights must have one shape, which fits `x`. `biases` has one for each, or none.
    """
    if not _suits(x, weights, biases):
        return [F.linear(x, weight, biases[k] if biases else None) for k, weight in enumerate(weights)]
    if torch.compiler.is_compiling():
        return torch.ops.gat_sparse.project(x, weights, biases)
    if not torch.is_grad_enabled():
        return _project(x, weights, biases)
    return _Project.apply(len(weights), x, *weights, *biases)


@functools.cache
def _products(sparse: bool) -> Any:
    from gat_sparse.backends.numba import products, sparse_products

    return sparse_products if sparse else products


def _project(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor]:
    sparse = x.is_sparse_csr
    return _products(sparse).project(x if sparse else dense(x), list(map(dense, weights)), list(map(dense, biases)))


def _unproject(x: Tensor | None, weights: Sequence[Tensor], grads: Sequence[Tensor], biased: bool) -> list[Any]:
    """The gradients of `x` if `weights` are given, of the weights if `x` is, and of the biases if `biased`."""
    sparse = x is not None and x.is_sparse_csr
    ready = x if sparse else dense(x), list(map(dense, weights)), list(map(dense, grads))
    return _products(sparse).unproject(*ready, biased)


def _unproject_in_torch(x: Tensor | None, weights: Sequence[Tensor], grads: Sequence[Tensor], _: bool) -> list[Any]:
    d_x = sum(grad @ weight for grad, weight in zip(grads, weights, strict=False))
    return [d_x, [grad.t() @ x for grad in grads if x is not None], [grad.sum(0) for grad in grads]]


def _save(ctx: Any, x: Tensor, weights: Sequence[Tensor]) -> None:
    """Only what the backward pass reads, since the caller may change the rest in place."""
    learns = any(weight.requires_grad for weight in weights)
    ctx.save_for_backward(x if learns else None, *(weights if x.requires_grad else ()))


def _gradients(ctx: Any, grads: Sequence[Tensor], needs: Sequence[bool], unproject: Callable[..., Any]) -> list[Any]:
    """Those of `x`, the weights and the biases, in one list like `needs`."""
    x, *weights = ctx.saved_tensors
    weight_needs, bias_needs = needs[1 : 1 + len(grads)], needs[1 + len(grads) :]
    d_x, d_weights, d_biases = unproject(x, weights, grads, any(bias_needs))
    return [
        d_x if needs[0] else None,
        *(d_weights[k] if need else None for k, need in enumerate(weight_needs)),
        *(d_biases[k] if need else None for k, need in enumerate(bias_needs)),
    ]


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: int, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        _save(ctx, x, parameters[:count])
        return tuple(_project(x, parameters[:count], parameters[count:]))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        unproject = _unproject_in_torch if needs_reference(grads) else _unproject
        return None, *_gradients(ctx, grads, ctx.needs_input_grad[1:], unproject)


# The same as registered operators, for torch.compile. An absent gradient is an empty tensor.

torch.library.define("gat_sparse::project", "(Tensor x, Tensor[] weights, Tensor[] biases) -> Tensor[]")
torch.library.define("gat_sparse::unproject", "(Tensor? x, Tensor[] weights, Tensor[] grads, bool biased) -> Tensor[]")
torch.library.impl("gat_sparse::project", "CPU", _project)


@torch.library.register_fake("gat_sparse::project")
def _project_shapes(x: Tensor, weights: list[Tensor], _biases: list[Tensor]) -> list[Tensor]:
    return [x.new_empty((x.size(0), weight.size(0))) for weight in weights]


@torch.library.impl("gat_sparse::unproject", "CPU")
def _unproject_filled(x: Tensor | None, weights: list[Tensor], grads: list[Tensor], biased: bool) -> list[Tensor]:
    return list(fill(grads[0], _unproject(x, weights, grads, biased)))


@torch.library.register_fake("gat_sparse::unproject")
def _unproject_shapes(x: Tensor | None, weights: list[Tensor], grads: list[Tensor], biased: bool) -> list[Tensor]:
    (nodes, width), empty = grads[0].shape, grads[0].new_empty
    return [
        empty((nodes, weights[0].size(1)) if weights else 0),
        empty(0 if x is None else (len(grads), width, x.size(1))),
        empty((len(grads), width) if biased else 0),
    ]


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    x_needs, weight_needs, bias_needs = ctx.needs_input_grad
    untraced = type(grads[0]) is Tensor
    unproject = _unproject_in_torch if untraced and needs_reference(grads) else torch.ops.gat_sparse.unproject
    d_x, *found = _gradients(ctx, grads, [x_needs, *weight_needs, *bias_needs], unproject)
    return d_x, found[: len(grads)], found[len(grads) :]


torch.library.register_autograd(
    "gat_sparse::project", _differentiate, setup_context=lambda ctx, inputs, output: _save(ctx, *inputs[:2])
)
