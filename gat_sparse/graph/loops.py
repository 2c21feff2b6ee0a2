"""Self-loops: the given ones are dropped, and each of the first min(sources, targets) nodes gets one.

Per-edge tensors are kept by position: the input's edges, dropped ones included, then the new loops.
"""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from gat_sparse import backends
from gat_sparse.backends.interface import Grouping, dense
from gat_sparse.backends.scatter import widen
from gat_sparse.graph.edges import Edges

FillValue = float | Tensor | str | None
SUMS = ("add", "sum", "mean")
REDUCTIONS = (*SUMS, "min", "amin", "max", "amax", "mul", "any")


def check_fill_value(fill_value: FillValue) -> None:
    if not (fill_value is None or isinstance(fill_value, int | float | Tensor) or fill_value in REDUCTIONS):
        raise ValueError(f"fill_value must be a number, a tensor or one of {REDUCTIONS}, not {fill_value!r}")


def list_edges(edges: Edges, loops: bool, by_target: Grouping | None = None) -> tuple[Tensor, Tensor | None]:
    """The int64 sources and targets of the live edges, and their positions unless every position is live."""
    index = torch.stack([edges.source, edges.target])
    if not loops:
        return index.long(), None
    nodes = torch.arange(min(edges.size), device=index.device)
    index = torch.cat([index, nodes.expand(2, -1)], 1)
    if not may_drop(by_target):
        return index, None
    keep = edges.source != edges.target
    position = torch.cat([keep, keep.new_ones(min(edges.size))]).nonzero().squeeze(1)
    return index.gather(1, position.expand(2, -1)), position


def may_drop(by_target: Grouping | None) -> bool:
    """False if a grouping on the CPU shows that no self-loops were given."""
    return by_target is None or int(by_target.ptr[-1]) < by_target.entries.size(0)


def place_inputs(source: Tensor, target: Tensor, nodes: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each input edge, its number among the live edges and how many inputs share that number.

    Also counts each node's given loops. A given loop stands for its node's new loop, and several split it evenly.
    """
    is_loop, source = source == target, source.long()
    given_loops = torch.bincount(source[is_loop], minlength=nodes)
    number = torch.where(is_loop, (~is_loop).sum() + source, (~is_loop).cumsum(0) - 1)
    copies = torch.ones_like(number).masked_scatter(is_loop, given_loops[source[is_loop]])
    return number, copies, given_loops


def _reduce(values: Tensor, index: Tensor, size: int, reduction: str) -> Tensor:
    if not (values.is_cuda and reduction in SUMS):
        return scatter(values, index, 0, size, reduction)
    # Unlike scatter's atomics, an accumulating index_put adds in a fixed order on a GPU.
    total = values.new_zeros(size, values.size(1)).index_put((index,), values, accumulate=True)
    if reduction != "mean":
        return total
    return total / scatter(torch.ones_like(index), index, 0, size, "sum").clamp(min=1).unsqueeze(1)


class _SumIncoming(torch.autograd.Function):
    """On a CPU, torch's scatter would take as long as the whole attention."""

    @staticmethod
    def forward(ctx: Any, attr: Tensor, target: Tensor, by_target: Grouping) -> Tensor:
        ctx.target = target
        return backends.load("numba").sum_rows(dense(attr), by_target)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.target.long()), None, None


def with_loop_features(edges: Edges, attr: Tensor, fill_value: FillValue, by_target: Grouping | None) -> Tensor:
    """`attr`, of shape [edges, features], at every position. `by_target` is the Numba backend's, if it is at hand."""
    check_fill_value(fill_value)
    loops = min(edges.size)
    if may_drop(by_target):
        # A dropped loop's features must not reach a weight's gradient, even as 0 * NaN.
        attr = attr.masked_fill((edges.source == edges.target).unsqueeze(1), 0)
    if isinstance(fill_value, Tensor):
        filled = fill_value.to(attr)
        filled = filled.unsqueeze(1) if attr.size(1) == 1 and filled.dim() == 1 else filled
        filled = filled.expand(loops, attr.size(1))
    elif not isinstance(fill_value, str):
        filled = attr.new_full((loops, attr.size(1)), 1 if fill_value is None else fill_value)
    elif by_target is not None and edges.topology is not None and fill_value in SUMS and attr.element_size() > 1:
        # The kernel has no 8-bit floats. It gets the topology's targets, since the caller may change
        # `edge_index` before the backward pass.
        filled = _SumIncoming.apply(widen(attr), edges.topology.target, by_target)
        if fill_value == "mean":
            filled = filled / (by_target.ptr.diff() - 1).clamp_(min=1).unsqueeze(1)  # less the new loop
    else:
        # Given loops go to a spare row, so that no shape depends on the data.
        index = edges.target.long().masked_fill(edges.source == edges.target, edges.size[1])
        if edges.topology is None:  # compiled code checks the indices later, inside the fused operator
            index = index.clamp(0, edges.size[1])
        filled = _reduce(widen(attr), index, edges.size[1] + 1, fill_value)
    return torch.cat([attr, filled[:loops].to(attr.dtype)])
