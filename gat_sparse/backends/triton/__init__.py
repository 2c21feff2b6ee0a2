"""The fused GPU backend: an `interface.FusedBackend`."""

from typing import Any

import torch
from torch import Tensor

from gat_sparse.backends.interface import Call, Grouping, Spec
from gat_sparse.backends.triton import backward, forward
from gat_sparse.backends.triton import plan as planning
from gat_sparse.backends.triton.grouping import group, survey
from gat_sparse.backends.triton.launch import ceil_div, launch
from gat_sparse.backends.triton.pieces import PARTIAL_HEADS, PARTIAL_ROWS
from gat_sparse.backends.triton.plan import Plan

__all__ = ["aggregate", "backpropagate", "empty", "group", "parts", "score_nodes", "summarise", "survey", "weigh"]


def _plan(spec: Spec, value: Tensor) -> Plan:
    return planning.make_plan(spec, value.element_size(), planning.TUNING)


def _start(kernel: Any, call: Call, plan: Plan, pieces: int, *arguments: Any) -> None:
    blocks = ceil_div(pieces, plan.tile_rows)
    if call.buffers.sums is not None:
        blocks = min(blocks, call.buffers.sums.size(0))
    # With one channel a thread, a fused multiply-add would round a head's logit differently in each.
    options = {"num_warps": plan.warps, "enable_fp_fusion": plan.score == "additive" or plan.channels % 2 == 0}
    launch(kernel, (blocks, plan.head_groups), call.buffers.value, call.buffers, *arguments, **options)


def _walk(kernel: Any, call: Call, grouping: Grouping, *constants: bool) -> None:
    """Runs `kernel` on the tails of long rows, then on every row."""
    plan = _plan(call.spec, call.buffers.value)
    rows, slots = grouping.rows, grouping.entries.size(0)
    chunks = ceil_div(slots, plan.chunk)
    piece_size = plan.heads * (PARTIAL_ROWS.value * plan.channels + PARTIAL_HEADS.value)
    partial = empty(call.buffers.value, (chunks * piece_size,), torch.float32)
    arguments = (*grouping, partial, rows, slots, call.slope, call.threshold, call.kept_scale, plan)
    if chunks > 1:
        _start(kernel, call, plan, chunks, *arguments, True, *constants)
    _start(kernel, call, plan, rows, *arguments, False, *constants)


def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def parts(spec: Spec, value: Tensor, by_source: Grouping) -> int:
    plan = _plan(spec, value)
    pieces = max(1, value.size(0), ceil_div(by_source.entries.size(0), plan.chunk))
    return min(plan.programs, ceil_div(pieces, plan.tile_rows))


def score_nodes(call: Call) -> None:
    plan, nodes = _plan(call.spec, call.buffers.value), call.buffers.value.size(0)
    _start(forward.score_nodes, call, plan, nodes, nodes, plan)


def aggregate(call: Call, by_target: Grouping) -> None:
    _walk(forward.aggregate, call, by_target)


def weigh(call: Call, by_target: Grouping) -> None:
    _walk(forward.weigh, call, by_target)


def summarise(call: Call, targets: int) -> None:
    plan = _plan(call.spec, call.buffers.value)
    _start(backward.summarise, call, plan, targets, targets, plan)


def backpropagate(call: Call, grouping: Grouping, by_source: bool) -> None:
    d_edge = call.buffers.d_edge
    if by_source and d_edge is not None and call.spec.edge == "features":
        # Every head adds to an edge's features, and groups of heads run in different programs.
        groups = _plan(call.spec, call.buffers.value).head_groups
        slabs = d_edge.new_zeros((groups, *d_edge.shape), dtype=torch.float32)
        _walk(backward.backpropagate, call._replace(buffers=call.buffers._replace(d_edge=slabs)), grouping, True)
        d_edge.copy_(slabs.sum(0))
    else:
        _walk(backward.backpropagate, call, grouping, by_source)
