"""Differentiation of the fused passes in eager code."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gat_sparse.backends.interface import sum_dtype
from gat_sparse.graph.edges import Edges
from gat_sparse.graph.topology import Topology
from gat_sparse.modes import ORDINARY, is_transforming
from gat_sparse.ops import passes, reference
from gat_sparse.ops.problem import Inputs, Settings

INPUTS = len(Inputs._fields)
EDGE = Inputs._fields.index("edge")


def needs_reference(grads: Sequence[Tensor | None]) -> bool:
    """Whether this backward pass is itself differentiated, batched or on a subclass, which kernels cannot follow."""
    if torch.is_grad_enabled() or is_transforming():
        return True
    return any(
        grad is not None and (type(grad) not in ORDINARY or torch._C._functorch.is_legacy_batchedtensor(grad))
        for grad in grads
    )


def _dropout_factors(like: Tensor, seed: Tensor, topology: Topology, settings: Settings) -> Tensor:
    """The kernels' mask, read off the attention that they give to equal scores."""
    wide = sum_dtype(like.dtype)
    with torch._C._DisableFuncTorch():
        key, query = (seed.new_zeros((nodes, settings.heads), dtype=wide) for nodes in topology.size)
        plain = settings._replace(score="additive", edge_kind="none", attention="dropped", dtype=wide)
        attention = passes.forward(Inputs(key, key, query), seed, topology, plain, False).attention
    assert attention is not None
    return (attention > 0).to(wide) / (1 - settings.dropout or 1)


def reference_gradients(
    inputs: Inputs,
    seed: Tensor | None,
    grads: Sequence[Tensor | None],
    topology: Topology,
    settings: Settings,
    needed: Sequence[bool],
) -> list[Tensor | None]:
    topology.claim()
    kept = None if seed is None else _dropout_factors(inputs.value, seed, topology, settings)
    edges = Edges(topology.source, topology.target, topology.size, None)

    def run(*wanted: Tensor) -> tuple[Tensor, ...]:
        fresh = iter(wanted)
        merged = Inputs._make(next(fresh) if need else tensor for tensor, need in zip(inputs, needed, strict=True))
        outputs = reference.attend(merged, edges, settings, kept)
        return tuple(output for output, grad in zip(outputs, grads, strict=True) if grad is not None)

    # vjp gives each input its own partial derivative, even where one was computed from another.
    with torch.autocast(inputs.value.device.type, enabled=False):
        pull_back = torch.func.vjp(run, *(tensor for tensor, need in zip(inputs, needed, strict=True) if need))[1]
        found = iter(pull_back(tuple(grad for grad in grads if grad is not None)))
    return [next(found) if need else None for need in needed]


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        inputs, (seed, ctx.topology, ctx.settings) = Inputs._make(arguments[:INPUTS]), arguments[INPUTS:]
        outputs = passes.forward(inputs, seed, ctx.topology, ctx.settings, True)
        ctx.save_for_backward(*inputs, seed, *outputs[1:])
        ctx.set_materialize_grads(False)
        return outputs.result, outputs.attention

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, topology, settings = ctx.saved_tensors, ctx.topology, ctx.settings
        inputs, seed, saved = Inputs._make(tensors[:INPUTS]), tensors[INPUTS], tensors[INPUTS + 1 :]
        grad, attention_grad = grads
        needed = ctx.needs_input_grad[:INPUTS]
        if grad is None and attention_grad is None:
            return (None,) * (INPUTS + 3)
        if needs_reference(grads):
            return *reference_gradients(inputs, seed, grads, topology, settings, needed), None, None, None
        if grad is None:
            grad = inputs.value.new_zeros((topology.size[1], inputs.value.size(1)), dtype=settings.dtype)
        gradients = passes.backward(inputs, seed, saved, grad, attention_grad, topology, settings, needed[EDGE])
        return *gradients.for_inputs(inputs), None, None, None
