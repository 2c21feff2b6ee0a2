"""The fused GPU backend: an `interface.FusedBackend`."""

from collections import namedtuple
from typing import Any

import torch
from torch import Tensor

from gat_sparse.backends.interface import Buffers, Call, Grouping, Spec
from gat_sparse.backends.triton import backward, forward
from gat_sparse.backends.triton import plan as planning
from gat_sparse.backends.triton.grouping import group, survey
from gat_sparse.backends.triton.launch import ceil_div, launch
from gat_sparse.backends.triton.pieces import PARTIAL_HEADS, PARTIAL_ROWS
from gat_sparse.backends.triton.plan import Plan

__all__ = ["aggregate", "backpropagate", "empty", "group", "parts", "sum_rows", "summarise", "survey", "weigh"]

_WalkBuffers = namedtuple("_WalkBuffers", (*Buffers._fields, *Grouping._fields, "partial"))  # type: ignore[misc]


def _plan(spec: Spec, value: Tensor, grad: Tensor | None) -> Plan:
    item_bytes = value.element_size() if grad is None else max(value.element_size(), grad.element_size())
    return planning.make_plan(spec, item_bytes, planning.TUNING)


def _grid(call: Call, plan: Plan, pieces: int) -> tuple[int, int]:
    blocks, sums = ceil_div(pieces, plan.tile_rows), call.buffers.sums
    return blocks if sums is None else min(blocks, sums.size(0)), plan.head_groups


def _walk(kernel: Any, call: Call, grouping: Grouping, *constants: bool) -> None:
    """Runs `kernel` on the tails of long rows, then on every row."""
    plan = _plan(call.spec, call.buffers.value, call.buffers.grad)
    rows, slots = grouping.rows, grouping.entries.size(0)
    chunks = ceil_div(slots, plan.chunk)
    piece_size = plan.heads * (PARTIAL_ROWS.value * plan.channels + PARTIAL_HEADS.value)
    partial = empty(call.buffers.value, (chunks * piece_size,), torch.float32)
    buffers = _WalkBuffers._make((*call.buffers, *grouping, partial))
    numbers = rows, slots, call.slope, call.threshold, call.kept_scale
    if chunks > 1:
        launch(kernel, _grid(call, plan, chunks), buffers, numbers, (plan, True, *constants), plan.warps)
    launch(kernel, _grid(call, plan, rows), buffers, numbers, (plan, False, *constants), plan.warps)


def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def sum_rows(values: Tensor, grouping: Grouping) -> Tensor:
    ordered = values.index_select(0, grouping.entries[:, 1]).double()
    return torch.segment_reduce(ordered, "sum", offsets=grouping.ptr, unsafe=True, initial=0).to(values.dtype)


def parts(spec: Spec, value: Tensor, grad: Tensor, by_source: Grouping) -> int:
    plan = _plan(spec, value, grad)
    pieces = max(1, value.size(0), ceil_div(by_source.entries.size(0), plan.chunk))
    return min(plan.programs, ceil_div(pieces, plan.tile_rows))


def aggregate(call: Call, by_target: Grouping) -> None:
    _walk(forward.aggregate, call, by_target)


def weigh(call: Call, by_target: Grouping) -> None:
    _walk(forward.weigh, call, by_target)


def summarise(call: Call, targets: int) -> None:
    plan = _plan(call.spec, call.buffers.value, call.buffers.grad)
    launch(backward.summarise, _grid(call, plan, targets), call.buffers, (targets,), (plan,), plan.warps)


def backpropagate(call: Call, grouping: Grouping, by_source: bool) -> None:
    d_edge = call.buffers.d_edge
    if by_source and d_edge is not None and call.spec.edge == "features":
        # Every head adds to an edge's features, and groups of heads run in different programs.
        groups = _plan(call.spec, call.buffers.value, call.buffers.grad).head_groups
        slabs = d_edge.new_zeros((groups, *d_edge.shape), dtype=torch.float32)
        _walk(backward.backpropagate, call._replace(buffers=call.buffers._replace(d_edge=slabs)), grouping, True)
        d_edge.copy_(slabs.sum(0))
    else:
        _walk(backward.backpropagate, call, grouping, by_source)
