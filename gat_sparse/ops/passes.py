"""The fused forward and backward passes: which buffers exist and which kernels run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gat_sparse import backends
from gat_sparse.backends import interface
from gat_sparse.backends.interface import Buffers, Call, Spec, dense, sum_dtype
from gat_sparse.graph.topology import Topology
from gat_sparse.ops.problem import Inputs, Settings


class Outputs(NamedTuple):
    """The result and the attention, then what only the backward pass reads."""

    result: Tensor
    attention: Tensor | None
    out: Tensor | None
    tilt: Tensor | None
    stats: Tensor | None
    derived_key: Tensor | None
    derived_query: Tensor | None


class Gradients(NamedTuple):
    """`sums` holds the parameters' gradients, one a row."""

    value: Tensor
    key: Tensor | None
    query: Tensor | None
    edge: Tensor | None
    sums: Tensor

    def for_inputs(self, inputs: Inputs) -> tuple[Tensor | None, ...]:
        bias, att, att_target = self.sums.unbind()[: interface.EDGE_WEIGHT_SUM]
        return (
            self.value,
            self.key,
            self.query,
            None if inputs.att is None else att.view(inputs.att.shape),
            None if inputs.att_target is None else att_target.view(inputs.att_target.shape),
            self.edge,
            None if inputs.edge_weight is None else self.sums[interface.EDGE_WEIGHT_SUM :],
            None if inputs.bias is None else bias,
        )


def _spec(inputs: Inputs, settings: Settings) -> Spec:
    edge_dim = 0 if inputs.edge_weight is None else inputs.edge_weight.size(0)
    return Spec(settings.score, settings.edge_kind, settings.heads, inputs.value.size(1) // settings.heads, edge_dim)


def allocate_outputs(
    inputs: Inputs, settings: Settings, edges: int, size: tuple[int, int], training: bool, empty: interface.Empty
) -> Outputs:
    value, heads, (sources, targets) = inputs.value, settings.heads, size
    rows, wide = (targets, value.size(1)), sum_dtype(value.dtype)
    additive, weighs = settings.score == "additive", settings.attention != "none"
    keeps_keys = additive and inputs.att is not None and settings.backend == "numba"  # a GPU recomputes them
    slots = edges + torch.sym_min(sources, targets) if weighs and settings.loops else edges
    return Outputs(
        empty(value, rows, settings.dtype),
        empty(value, (slots, heads), wide).zero_() if weighs else None,
        empty(value, rows, wide) if training else None,
        empty(value, rows, wide) if training and additive else None,
        empty(value, (targets, interface.STATS_FIELDS, heads), wide) if training or weighs else None,
        empty(value, (sources, heads), wide) if keeps_keys else None,
        empty(value, (targets, heads), wide) if inputs.att_target is not None else None,
    )


def _given(inputs: Inputs, seed: Tensor | None, outputs: Sequence[Tensor | None]) -> list[Any]:
    """The first fields of `Buffers`."""
    value, key, query, *rest = map(dense, inputs)
    derived_key, derived_query = outputs[-2:]
    key, query = key if derived_key is None else derived_key, query if derived_query is None else derived_query
    return [value, key, query, *rest, seed]


def forward(inputs: Inputs, seed: Tensor | None, topology: Topology, settings: Settings, training: bool) -> Outputs:
    backend = backends.load(settings.backend)
    by_target = topology.grouping(settings.backend, False, settings.loops)
    if training:  # sorting needs scratch memory, and less is in use now than during the backward pass
        topology.grouping(settings.backend, True, settings.loops)
    outputs = allocate_outputs(inputs, settings, topology.source.size(0), topology.size, training, backend.empty)
    buffers = Buffers(*_given(inputs, seed, outputs) + list(outputs[:5]))
    call = Call(_spec(inputs, settings), buffers, settings.slope, settings.dropout)
    backend.aggregate(call, by_target)
    if settings.attention == "dropped":
        backend.weigh(call, by_target)
    elif settings.attention == "undropped":
        backend.weigh(call._replace(buffers=buffers._replace(seed=None)), by_target)
    return outputs


def backward(
    inputs: Inputs,
    seed: Tensor | None,
    saved: Sequence[Tensor | None],
    grad: Tensor,
    attention_grad: Tensor | None,
    topology: Topology,
    settings: Settings,
    edge_needs_grad: bool,
) -> Gradients:
    """`saved` is the forward pass's `Outputs` after `result`."""
    backend, spec = backends.load(settings.backend), _spec(inputs, settings)
    attention, out, tilt, stats, _, derived_query = saved = [dense(tensor) for tensor in saved]
    value, targets, wide = inputs.value, topology.size[1], sum_dtype(inputs.value.dtype)
    by_source = topology.grouping(settings.backend, True, settings.loops)

    def like(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else backend.empty(value, tensor.shape, tensor.dtype)

    pull = pull_total = None
    if attention is not None and attention_grad is not None:
        pull = dense(attention * attention_grad)
        pull_total = backend.sum_rows(pull, topology.grouping(settings.backend, False, settings.loops))
        tilt = None  # it covers only the gradient that comes through the result
    d_value, d_key = backend.empty(value, value.shape, value.dtype), like(inputs.key)
    d_query = like(inputs.query if derived_query is None else derived_query)
    d_edge = like(inputs.edge) if edge_needs_grad else None
    if d_edge is not None:
        d_edge.zero_()  # dropped self-loops are not visited
    summary = backend.empty(value, (targets, interface.SUMMARY_FIELDS, spec.heads), wide)
    parts = backend.parts(spec, value, grad, by_source)
    sums = value.new_zeros((parts, interface.EDGE_WEIGHT_SUM + spec.edge_dim, value.size(1)), dtype=wide)

    read = [*_given(inputs, seed, saved), None, None, out, tilt, stats, dense(grad), pull, pull_total]
    buffers = Buffers._make([*read, summary, d_value, d_key, d_query, d_edge, sums])
    call = Call(spec, buffers, settings.slope, settings.dropout)
    backend.summarise(call, targets)
    if tilt is None:
        backend.backpropagate(call, topology.grouping(settings.backend, False, settings.loops), False)
    backend.backpropagate(call, by_source, True)
    unread = inputs.att is None and inputs.edge_weight is None and inputs.bias is None
    total = sums[0] if parts == 1 or unread else sums.sum(0)  # a sum is a noticeable part of a small step
    return Gradients(d_value, d_key, d_query if derived_query is None else None, d_edge, total)
