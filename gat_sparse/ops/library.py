"""The fused passes as registered operators, which `torch.compile` treats as opaque.

The edges are checked and looked up inside the forward operator. It returns a ticket that keeps their
topology alive, and the backward operator trades the ticket for it. An absent output is an empty tensor.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gat_sparse.backends.interface import EDGE_WEIGHT_SUM, sum_dtype
from gat_sparse.graph import cache
from gat_sparse.graph.topology import Topology
from gat_sparse.ops import autograd, passes
from gat_sparse.ops.autograd import EDGE, INPUTS
from gat_sparse.ops.problem import Inputs, Settings

_COMMON = (
    "Tensor value, Tensor? key, Tensor? query, Tensor? att, Tensor? att_target, Tensor? edge, "
    "Tensor? edge_weight, Tensor? bias, Tensor? seed, str backend, str score, str edge_kind, int heads, "
    "float slope, float dropout, bool loops, str attention, ScalarType dtype, "
    "Tensor source, Tensor target, SymInt sources, SymInt targets"
)
_SETTINGS_END = INPUTS + 1 + len(Settings._fields)
_TAGS = (torch.Tag.cudagraph_unsafe,)  # the look-up waits for the device

torch.library.define(
    "gat_sparse::attend",
    f"({_COMMON}, bool training) -> ({', '.join(['Tensor'] * (len(passes.Outputs._fields) + 1))})",
    tags=_TAGS,
)
torch.library.define(
    "gat_sparse::attend_backward",
    f"({_COMMON}, Tensor ticket, Tensor[] saved, Tensor grad, Tensor? attention_grad, bool edge_needs_grad) "
    f"-> ({', '.join(['Tensor'] * len(passes.Gradients._fields))})",
    tags=_TAGS,
)

_tickets: weakref.WeakKeyDictionary[torch.UntypedStorage, Topology] = weakref.WeakKeyDictionary()


def _find(backend: str, source: Tensor, target: Tensor, size: tuple[int, int]) -> Topology:
    return cache.find_registered(source, target, size) or cache.look_up(backend, source, target, size)


def _redeem(ticket: Tensor, backend: str, source: Tensor, target: Tensor, size: tuple[int, int]) -> Topology:
    """An unknown ticket is a copy made by a saved-tensor hook, which copied the edges at the same moment."""
    return _tickets.get(ticket.untyped_storage()) or _find(backend, source, target, size)


def _split(arguments: Sequence[Any]) -> tuple[Inputs, Tensor | None, Settings, Sequence[Any]]:
    settings = Settings._make(arguments[INPUTS + 1 : _SETTINGS_END])
    return Inputs._make(arguments[:INPUTS]), arguments[INPUTS], settings, arguments[_SETTINGS_END:]


def fill(like: Tensor, tensors: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if tensor is None else tensor for tensor in tensors)


def _unfill(tensors: Sequence[Tensor]) -> list[Any]:
    return [None if tensor.dim() == 1 else tensor for tensor in tensors]


@torch.library.impl("gat_sparse::attend", "CompositeExplicitAutograd")
def _attend(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, seed, settings, (source, target, sources, targets, training) = _split(arguments)
    topology, ticket = (_find(settings.backend, source, target, (sources, targets)), torch.zeros((), device="cpu"))
    _tickets[ticket.untyped_storage()] = topology
    outputs = passes.forward(inputs, seed, topology, settings, training)
    return *fill(inputs.value, outputs), ticket


@torch.library.register_fake("gat_sparse::attend")
def _attend_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, _, settings, (source, _, sources, targets, training) = _split(arguments)
    outputs = passes.allocate_outputs(
        inputs,
        settings,
        source.size(0),
        (sources, targets),
        training,
        lambda like, shape, dtype: like.new_empty(shape, dtype=dtype),
    )
    return *fill(inputs.value, outputs), torch.zeros((), device="cpu")


@torch.library.impl("gat_sparse::attend_backward", "CompositeExplicitAutograd")
def _attend_backward(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, seed, settings, (source, target, sources, targets, ticket, saved, *grads, edge_needs_grad) = _split(
        arguments
    )
    topology = _redeem(ticket, settings.backend, source, target, (sources, targets))
    gradients = passes.backward(inputs, seed, _unfill(saved), grads[0], grads[1], topology, settings, edge_needs_grad)
    return fill(inputs.value, gradients)


@torch.library.register_fake("gat_sparse::attend_backward")
def _attend_backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, *_ = _split(arguments)
    value, edge_needs_grad = inputs.value, arguments[-1]
    like = value, inputs.key, inputs.query, inputs.edge if edge_needs_grad else None
    rows = EDGE_WEIGHT_SUM + (0 if inputs.edge_weight is None else inputs.edge_weight.size(0))
    sums = value.new_empty((rows, value.size(1)), dtype=sum_dtype(value.dtype))
    return *fill(value, [None if tensor is None else tensor.new_empty(tensor.shape) for tensor in like]), sums


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _, _, ctx.settings, (source, target, *ctx.size, _) = _split(inputs)
    ctx.arguments = len(inputs)
    ctx.save_for_backward(*inputs[: INPUTS + 1], source, target, *output[1:])
    ctx.mark_non_differentiable(*output[1 if ctx.settings.attention == "none" else 2 :])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, attention_grad: Tensor | None, *_: Any) -> tuple[Any, ...]:
    tensors, settings, needed = ctx.saved_tensors, ctx.settings, ctx.needs_input_grad[:INPUTS]
    inputs, (seed, source, target, *saved, ticket) = Inputs._make(tensors[:INPUTS]), tensors[INPUTS:]
    grads = grad, None if settings.attention == "none" else attention_grad
    found: Sequence[Tensor | None]
    if type(ticket) is Tensor and autograd.needs_reference(grads):
        topology = _redeem(ticket, settings.backend, source, target, tuple(ctx.size))
        found = autograd.reference_gradients(inputs, seed, grads, topology, settings, needed)
    else:
        if grad is None:
            grad = torch.zeros_like(saved[1], dtype=settings.dtype)
        gradients = torch.ops.gat_sparse.attend_backward(
            *inputs, seed, *settings, source, target, *ctx.size, ticket, saved, grad, grads[1], needed[EDGE]
        )
        found = passes.Gradients._make(_unfill(gradients)).for_inputs(inputs)
    return *found, *[None] * (ctx.arguments - INPUTS)


torch.library.register_autograd("gat_sparse::attend", _differentiate, setup_context=_save)
