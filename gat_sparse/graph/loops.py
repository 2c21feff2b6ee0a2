"""Self-loops: the given ones are dropped, and each of the first min(sources, targets) nodes gets one.

Per-edge tensors are kept by position: the input's edges, dropped ones included, then the new loops.
"""

import torch
from torch import Tensor
from torch_geometric.utils import scatter

from gat_sparse.backends.scatter import widen
from gat_sparse.graph.edges import Edges

FillValue = float | Tensor | str | None
REDUCTIONS = ("add", "sum", "mean", "min", "amin", "max", "amax", "mul", "any")


def check_fill_value(fill_value: FillValue) -> None:
    if not (fill_value is None or isinstance(fill_value, int | float | Tensor) or fill_value in REDUCTIONS):
        raise ValueError(f"fill_value must be a number, a tensor or one of {REDUCTIONS}, not {fill_value!r}")


def looped_ends(edges: Edges) -> Tensor:
    """Sources and targets at every position."""
    nodes = torch.arange(min(edges.size), device=edges.source.device)
    return torch.stack([torch.cat([edges.source, nodes]), torch.cat([edges.target, nodes])])


def live_positions(edges: Edges) -> Tensor:
    """The positions that are not dropped, in order."""
    keep = edges.source != edges.target
    return torch.cat([keep, keep.new_ones(min(edges.size))]).nonzero().squeeze(1)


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
    if not (values.is_cuda and reduction in ("add", "sum", "mean")):
        return scatter(values, index, 0, size, reduction)
    # Unlike scatter's atomics, an accumulating index_put adds in a fixed order on a GPU.
    total = values.new_zeros(size, values.size(1)).index_put((index,), values, accumulate=True)
    if reduction != "mean":
        return total
    return total / scatter(torch.ones_like(index), index, 0, size, "sum").clamp(min=1).unsqueeze(1)


def with_loop_features(edges: Edges, attr: Tensor, fill_value: FillValue) -> Tensor:
    """`attr`, of shape [edges, features], at every position."""
    check_fill_value(fill_value)
    loops, given_loop = min(edges.size), edges.source == edges.target
    if isinstance(fill_value, str):
        # Given loops go to a spare row, so that no shape depends on the data.
        index = edges.target.long().masked_fill(given_loop, edges.size[1])
        if edges.topology is None:  # compiled code checks the indices later, inside the fused operator
            index = index.clamp(0, edges.size[1])
        filled = _reduce(widen(attr), index, edges.size[1] + 1, fill_value)[:loops].to(attr.dtype)
    elif isinstance(fill_value, Tensor):
        filled = fill_value.to(attr)
        filled = filled.unsqueeze(1) if attr.size(1) == 1 and filled.dim() == 1 else filled
        filled = filled.expand(loops, attr.size(1))
    else:
        filled = attr.new_full((loops, attr.size(1)), 1 if fill_value is None else fill_value)
    # A dropped loop's features must not reach a weight's gradient, even as 0 * NaN.
    return torch.cat([attr.masked_fill(given_loop.unsqueeze(1), 0), filled])
