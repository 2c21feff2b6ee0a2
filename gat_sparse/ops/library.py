"""The fused passes as a registered operator and its gradient, which `torch.compile` treats as opaque.

The edges are checked and looked up inside the forward operator. It returns a ticket that keeps their
topology alive, and the backward operator trades the ticket for it. Neither trusts its caller.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gat_sparse.backends.interface import Spec
from gat_sparse.graph import cache
from gat_sparse.graph.edges import Edges, check_edges
from gat_sparse.graph.topology import Topology
from gat_sparse.ops import operands, reference, routing
from gat_sparse.ops.device_check import attempt
from gat_sparse.ops.plan import Plan, find_plan
from gat_sparse.private import WAITS_FOR_DEVICE, readable
from gat_sparse.scores import Score

_ARGUMENTS = (
    "Tensor[] values, str names, str wanted, Tensor source, Tensor target, SymInt sources, SymInt targets, "
    "str backend, str? score, int heads, int channels, float constant, float dropout, bool loops, str? fill, "
    "str output, bool edge_in_message, ScalarType? dtype, bool softmax, bool falls_back"
)
torch.library.define("gat_sparse::attend", f"({_ARGUMENTS}) -> Tensor[]", tags=WAITS_FOR_DEVICE)
torch.library.define(
    "gat_sparse::attend_backward",
    f"(Tensor grad, Tensor[] saved, Tensor ticket, {_ARGUMENTS}) -> Tensor[]",
    tags=WAITS_FOR_DEVICE,
)

_tickets: weakref.WeakKeyDictionary[torch.UntypedStorage, Topology] = weakref.WeakKeyDictionary()


def attend(spec: Spec, edges: Edges, tensors: dict[str, Tensor]) -> Tensor:
    if operands.misfit(spec, tensors, edges.source.device) is not None:
        return reference.attend(spec, check_edges(edges, "scatter", edges.source.device), tensors)
    wanted = [name for name, tensor in tensors.items() if tensor.requires_grad and torch.is_grad_enabled()]
    named = list(tensors.values()), " ".join(tensors), " ".join(wanted)
    score = None if spec.score is None else spec.score.__name__
    settings = spec.backend, score, int(spec.heads), int(spec.channels), *spec[4:]
    return torch.ops.gat_sparse.attend(*named, edges.source, edges.target, *edges.size, *settings)[0]


class _Problem(NamedTuple):
    spec: Spec
    tensors: dict[str, Tensor]
    wanted: list[str]
    source: Tensor
    target: Tensor
    size: tuple[int, int]

    @classmethod
    def read(cls, arguments: Sequence[Any]) -> "_Problem":
        values, names, wanted, source, target, sources, targets, backend, score, *settings = arguments
        spec = Spec(backend, score and Score.named[score], *settings)
        tensors = dict(zip(names.split(), values, strict=True))
        wanted = [name for name in tensors if name in wanted.split()]
        return cls(spec, tensors, wanted, source, target, (sources, targets))

    @property
    def needs(self) -> tuple[bool, ...]:
        return tuple(name in self.wanted for name in self.tensors)

    def checked_plan(self) -> Plan:
        routing.check_kernels(self.spec.backend, self.source)
        plan = find_plan(self.spec, self.tensors, self.needs, self.size, self.source)
        if plan.misfit is not None:
            raise ValueError(f"gat_sparse::attend cannot take its operands: {plan.misfit}")
        return plan

    def topology(self, ticket: Tensor | None = None) -> Topology:
        """An unknown ticket is a copy made by a saved-tensor hook, which copied the edges at the same moment."""
        source, target, size = self.source, self.target, self.size
        forms = {(end.shape, end.dtype, end.device) for end in (source, target)}
        if len(forms) > 1 or source.dim() != 1 or source.dtype not in (torch.int32, torch.int64) or min(size) < 0:
            raise ValueError("source and target must be int32 or int64 vectors of one kind, on 0 or more nodes")
        held = None if ticket is None else _tickets.get(ticket.untyped_storage())
        if held is not None and (held.size, held.edges, held.index.device) == (size, len(source), source.device):
            return held
        return cache.find_registered(source, target, size) or cache.look_up(self.spec.backend, source, target, size)

    def attempt(self, *call: Any) -> Any:
        return attempt(self.spec.backend, self.spec.falls_back, self.source.device, *call)

    def readable(self) -> dict[str, Tensor]:
        return dict(zip(self.tensors, readable(list(self.tensors.values())), strict=True))


@torch.library.impl("gat_sparse::attend", "CompositeExplicitAutograd")
def _attend(*arguments: Any) -> list[Tensor]:
    problem, ticket = _Problem.read(arguments), torch.zeros((), device="cpu")
    plan = problem.checked_plan()
    topology = _tickets[ticket.untyped_storage()] = problem.topology()
    outputs = problem.attempt(plan.kernels.forward, problem.readable(), topology)
    if outputs is None:  # then the backward pass falls back too, and reads nothing that is saved
        outputs = [tensor.zero_() for tensor in plan.kernels.allocate(topology.index, *problem.size, topology.edges)]
        kept = reference.dropout_factors(plan.spec, topology, problem.tensors)
        outputs[0].copy_(reference.attend(plan.spec, Edges(*topology.ends(), problem.size), problem.tensors, kept))
    return [*outputs, ticket]


@torch.library.register_fake("gat_sparse::attend")
def _attend_shapes(*arguments: Any) -> list[Tensor]:
    problem = _Problem.read(arguments)
    kernels = Plan(problem.spec, problem.tensors, problem.needs, problem.source.device).kernels
    return [*kernels.allocate(problem.source, *problem.size, problem.source.size(0)), torch.zeros((), device="cpu")]


@torch.library.impl("gat_sparse::attend_backward", "CompositeExplicitAutograd")
def _attend_backward(grad: Tensor, saved: list[Tensor], ticket: Tensor, *arguments: Any) -> list[Tensor]:
    problem = _Problem.read(arguments)
    plan, topology = problem.checked_plan(), problem.topology(ticket)
    expected = plan.kernels.allocate(grad.new_empty(0, device="meta"), *problem.size, topology.edges)
    forms = [(tensor.shape, tensor.dtype, tensor.device) for tensor in (grad, *saved)]
    if forms != [(tensor.shape, tensor.dtype, topology.index.device) for tensor in expected]:
        raise ValueError("the gradient and the saved tensors are not those of a forward pass with these operands")
    grad, *saved = readable([grad, *saved])
    if not problem.wanted:
        return []
    found = problem.attempt(plan.kernels.backward, problem.readable(), saved, grad, topology)
    if found is None:
        found = reference.gradients(plan.spec, topology, problem.readable(), problem.wanted, grad)
    # The parameters' gradients may be views of one tensor, which an operator's outputs must not be.
    return [found[name].contiguous() if name in operands.ROWS else found[name].clone() for name in problem.wanted]


@torch.library.register_fake("gat_sparse::attend_backward")
def _attend_backward_shapes(_grad: Tensor, _saved: list[Tensor], _ticket: Tensor, *arguments: Any) -> list[Tensor]:
    problem = _Problem.read(arguments)
    return [problem.tensors[name].new_empty(problem.tensors[name].shape) for name in problem.wanted]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    values, ctx.names, ctx.wanted, source, target, *ctx.settings = inputs
    ctx.save_for_backward(source, target, *values, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: Sequence[Tensor]) -> tuple[Any, ...]:
    (source, target, *held, ticket), names, grad = ctx.saved_tensors, ctx.names.split(), grads[0]
    arguments = held[: len(names)], ctx.names, ctx.wanted, source, target, *ctx.settings
    problem, found = _Problem.read(arguments), {}
    if grad is not None and type(ticket) is Tensor and reference.is_needed(grad):
        spec = problem.spec._replace(dtype=grad.dtype)
        found = reference.gradients(spec, problem.topology(ticket), problem.tensors, problem.wanted, grad)
    elif grad is not None:
        gradients = torch.ops.gat_sparse.attend_backward(grad, held[len(names) :], ticket, *arguments)
        found = dict(zip(problem.wanted, gradients, strict=True))
    return [found.get(name) for name in names], *[None] * (len(arguments) - 1)


torch.library.register_autograd("gat_sparse::attend", _differentiate, setup_context=_save)
