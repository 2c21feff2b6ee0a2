"""Several linear maps of one set of node features, on the Numba backend's matrix products."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from gat_sparse.ops.attend import is_observed
from gat_sparse.ops.autograd import needs_reference
from gat_sparse.ops.passes import dense

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # the kernel needs its 32 wide registers
LARGEST_WEIGHT = 1 << 18  # a larger one does not stay in the cache


def available(x: Tensor) -> bool:
    if not (_HAS_AVX512 and x.is_cpu) or torch.is_autocast_enabled("cpu"):
        return False
    return x.layout == torch.strided if torch.compiler.is_compiling() else not is_observed()


def suits(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> bool:
    """The weights must have one shape. `biases` has one for each, or none."""
    if not (weights[0].dim() == 2 and 0 < weights[0].numel() <= LARGEST_WEIGHT):
        return False
    if x.layout != torch.strided and (x.layout != torch.sparse_csr or x.dense_dim() or x.requires_grad):
        return False
    for tensor in (x, *weights, *biases):
        if not (
            type(tensor) in (Tensor, Parameter)
            and tensor.is_cpu
            and tensor.dtype == torch.float32
            and (tensor is x or tensor.layout == torch.strided)
        ):
            return False
    return all(bias.shape == (weights[0].size(0),) for bias in biases)


def project(x: Tensor, weights: list[Tensor], biases: list[Tensor]) -> Sequence[Tensor]:
    """`F.linear(x, weight, bias)` for each pair, where `available` and `suits` hold."""
    if torch.compiler.is_compiling():
        return torch.ops.gat_sparse.project(x, weights, biases)
    return (
        _Project.apply(len(weights), x, *weights, *biases) if torch.is_grad_enabled() else _project(x, weights, biases)
    )


@functools.cache
def _products(layout: torch.layout) -> Any:
    from gat_sparse.backends.numba import products, sparse_products

    return products if layout == torch.strided else sparse_products


def _project(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> list[Tensor]:
    x = dense(x) if x.layout == torch.strided else x
    return _products(x.layout).project(x, list(map(dense, weights)), list(map(dense, biases)))


def _unproject(x: Tensor, weights: Sequence[Tensor], grads: Sequence[Tensor], wanted: Sequence[bool]) -> list[Any]:
    x = dense(x) if x.layout == torch.strided else x
    return _products(x.layout).unproject(x, list(map(dense, weights)), list(map(dense, grads)), wanted)


def _gradients(ctx: Any, grads: Sequence[Tensor], needs: Sequence[bool], unproject: Callable[..., Any]) -> list[Any]:
    """Those of `x`, the weights and the biases, in one list like `needs`."""
    (x, *weights), count = ctx.saved_tensors, len(grads)
    weight_needs, bias_needs = needs[1 : 1 + count], needs[1 + count :]
    wanted = needs[0], any(weight_needs), any(bias_needs)
    if needs_reference(grads):
        d_x = sum(grad @ weight for grad, weight in zip(grads, weights, strict=True)) if wanted[0] else None
        d_weights, d_biases = [grad.t() @ x for grad in grads if wanted[1]], [grad.sum(0) for grad in grads]
    else:
        d_x, d_weights, d_biases = unproject(x, weights, grads, wanted)
    return [
        d_x if wanted[0] else None,
        *(d_weights[k] if need else None for k, need in enumerate(weight_needs)),
        *(d_biases[k] if need else None for k, need in enumerate(bias_needs)),
    ]


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: int, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        weights, biases = parameters[:count], parameters[count:]
        ctx.save_for_backward(x, *weights)
        return tuple(_project(x, weights, biases))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, grads, ctx.needs_input_grad[1:], _unproject)


# The same as registered operators, for torch.compile. A gradient that is not wanted is an empty tensor.

torch.library.define("gat_sparse::project", "(Tensor x, Tensor[] weights, Tensor[] biases) -> Tensor[]")
torch.library.define("gat_sparse::unproject", "(Tensor x, Tensor[] weights, Tensor[] grads, bool[] wanted) -> Tensor[]")
torch.library.impl("gat_sparse::project", "CPU", _project)


@torch.library.register_fake("gat_sparse::project")
def _project_shapes(x: Tensor, weights: list[Tensor], _biases: Any) -> list[Tensor]:
    return [x.new_empty((x.size(0), weight.size(0))) for weight in weights]


@torch.library.impl("gat_sparse::unproject", "CPU")
def _unproject_filled(x: Tensor, *arguments: Any) -> list[Tensor]:
    return [x.new_empty(0) if found is None else found for found in _unproject(x, *arguments)]


@torch.library.register_fake("gat_sparse::unproject")
def _unproject_shapes(x: Tensor, weights: list[Tensor], _grads: Any, wanted: list[bool]) -> list[Tensor]:
    stacked = len(weights), *weights[0].shape
    shapes = x.shape, stacked, stacked[:2]
    return [x.new_empty(shape if need else 0) for shape, need in zip(shapes, wanted, strict=True)]


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(inputs[0], *inputs[1])


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    x_needs, weight_needs, bias_needs = ctx.needs_input_grad
    d_x, *found = _gradients(ctx, grads, [x_needs, *weight_needs, *bias_needs], torch.ops.gat_sparse.unproject)
    return d_x, found[: len(grads)], found[len(grads) :]


torch.library.register_autograd("gat_sparse::project", _differentiate, setup_context=_save)
