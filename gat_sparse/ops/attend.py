"""The entry point that layers and public functions call, and its differentiation in eager code."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gat_sparse.backends.interface import Spec
from gat_sparse.graph.edges import Edges
from gat_sparse.graph.topology import Topology
from gat_sparse.ops import library, reference
from gat_sparse.ops.device_check import attempt
from gat_sparse.ops.plan import Plan, find_plan
from gat_sparse.private import ORDINARY, is_observed, readable, thin_apply, version_of

_requires_grad, _form_of = attrgetter("requires_grad"), attrgetter("dtype", "device", "shape")


def check_dropout(dropout: float) -> None:
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be between 0 and 1, not {dropout}")


def draw_seed(device: torch.device) -> Tensor:
    """A tensor from the device's generator, so that checkpointing and CUDA graphs replay it rightly."""
    return torch.randint(2**63 - 1, (1,), device=device)


def attend(spec: Spec, edges: Edges, tensors: dict[str, Tensor]) -> Tensor:
    """The operation of `backends.interface`, on checked edges. What no kernel can take goes to the reference."""
    if spec.backend == "scatter":
        return reference.attend(spec, edges, tensors)
    if spec.dropout:
        tensors = {**tensors, "seed": draw_seed(edges.source.device)}
    topology, values = edges.topology, tensors.values()
    if is_observed() or topology is None or not ORDINARY.issuperset(map(type, values)):
        return library.attend(spec, edges, tensors)

    needs = tuple(map(_requires_grad, values)) if torch.is_grad_enabled() else (False,) * len(tensors)
    plan = find_plan(spec, tensors, needs, topology.size, topology.index)
    if plan.misfit is not None:
        return reference.attend(spec, edges, tensors)
    run = _apply if plan.wanted else _infer
    out = attempt(spec.backend, spec.falls_back, topology.index.device, run, (plan, topology), values)
    return reference.attend(spec, edges, tensors) if out is None else out


def _infer(problem: tuple[Plan, Topology], values: Iterable[Tensor]) -> Tensor:
    plan, topology = problem
    return plan.kernels.forward(dict(zip(plan.names, readable(list(values)), strict=True)), topology)[0]


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, problem: tuple[Plan, Topology], *values: Tensor) -> Tensor:
        plan, topology = problem
        out, *saved = plan.kernels.forward(dict(zip(plan.names, readable(values), strict=True)), topology)
        pick = values.__getitem__
        unread, saved = list(map(pick, plan.unread)), [*map(pick, plan.read), *saved]
        ctx.save_for_backward(*saved)
        ctx.state = plan, topology, unread, list(map(_form_of, unread + saved)), list(map(version_of, unread))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, topology, unread, forms, versions = ctx.state
        held, names, spec = [*unread, *ctx.saved_tensors], plan.held, plan.spec
        if list(map(_form_of, held)) != forms:  # `module.half()` and `.data` go unnoticed by autograd
            raise RuntimeError("a parameter or input changed its dtype, device or shape since the forward pass")

        found = None
        if not reference.is_needed(grad) and ORDINARY.issuperset(map(type, held)):
            *held, grad = readable([*held, grad])
            tensors, saved = dict(zip(names, held, strict=False)), held[len(names) :]
            run = plan.kernels.backward
            found = attempt(spec.backend, spec.falls_back, grad.device, run, tensors, saved, grad, topology)
        if found is None:
            if list(map(version_of, unread)) != versions:
                raise RuntimeError("a parameter was modified in place since the forward pass")
            found = reference.gradients(spec, topology, dict(zip(names, held, strict=False)), plan.wanted, grad)
        return None, *map(found.get, plan.names)


_apply = thin_apply(Attend)
