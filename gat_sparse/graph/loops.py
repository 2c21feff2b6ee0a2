"""Self-loops: the given ones are dropped, and each of the first min(sources, targets) nodes gets one.

Kernels do that as they walk. This module does it for the paths that need every edge listed, as PyG lists them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.utils import scatter

from gat_sparse.backends.scatter import widen
from gat_sparse.graph.edges import Edges
from gat_sparse.graph.topology import Topology, check_counts, snapshot
from gat_sparse.private import is_observed, is_recording, is_transforming

FillValue = float | Tensor | str | None
SUMS = {"add": "add", "sum": "add", "mean": "mean"}
REDUCTIONS = (*SUMS, "min", "amin", "max", "amax", "mul", "any")


def check_fill_value(fill_value: FillValue) -> None:
    if not (fill_value is None or isinstance(fill_value, (float, int, np.number, Tensor)) or fill_value in REDUCTIONS):
        raise ValueError(f"fill_value must be a number, a tensor or one of {REDUCTIONS}, not {fill_value!r}")


def _derive(edges: Edges, key: Any, make: Callable[[], tuple[Edges, Any]]) -> tuple[Edges, Any]:
    """Edges made from checked ones need no check, and are kept with them."""
    if is_observed() or edges.topology is None or is_transforming() or is_recording():
        return make()

    def make_topology() -> tuple[Topology, Any]:
        made, extra = make()
        check_counts(made.source.size(0), made.size)
        return Topology(snapshot(made.source, made.target), made.size), extra

    topology, extra = edges.topology.derive(key, make_topology)
    source, target = topology.ends()
    return Edges(source, target, topology.size, topology), extra


def list_edges(edges: Edges, loops: bool, sort: bool = False) -> tuple[Edges, Tensor | None]:
    """The live edges, and their ids unless those count from 0. `sort` orders them as a sparse matrix does."""

    def make() -> tuple[Edges, Tensor]:
        index = edges.edge_index()
        keep = index[0] != index[1] if loops else torch.ones_like(index[0], dtype=torch.bool)
        nodes = torch.arange(min(edges.size) if loops else 0, device=index.device)
        edge_id = torch.cat([keep, torch.ones_like(nodes, dtype=torch.bool)]).nonzero().squeeze(1)
        index = torch.cat([index, nodes.expand(2, -1)], 1)
        if sort:
            edge_id = edge_id[(index[1] * edges.size[0] + index[0])[edge_id].argsort(stable=True)]
        source, target = index.gather(1, edge_id.expand(2, -1)).unbind()
        return Edges(source, target, edges.size), edge_id

    return _derive(edges, ("listed", loops, sort), make) if loops or sort else (edges, None)


def repeat_edges(edges: Edges, copies: int) -> Edges:
    """That many separate copies of the graph."""

    def make() -> tuple[Edges, None]:
        copy = torch.arange(copies, device=edges.source.device).unsqueeze(1)
        source, target = (
            (copy * edges.size[0] + edges.source).flatten(),
            (copy * edges.size[1] + edges.target).flatten(),
        )
        return Edges(source, target, (copies * edges.size[0], copies * edges.size[1])), None

    return _derive(edges, ("repeated", copies), make)[0]


def split_targets(edges: Edges, parts: int) -> Edges:
    """Each target becomes that many, and each edge that many in a row, one to each."""

    def make() -> tuple[Edges, None]:
        target = edges.target.long().unsqueeze(1) * parts + torch.arange(parts, device=edges.target.device)
        return Edges(
            edges.source.repeat_interleave(parts), target.flatten(), (edges.size[0], edges.size[1] * parts)
        ), None

    return edges if parts == 1 else _derive(edges, ("split", parts), make)[0]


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
    total = values.new_zeros(size, *values.shape[1:]).index_put((index,), values, accumulate=True)
    if reduction != "mean":
        return total
    return total / scatter(torch.ones_like(index), index, 0, size).clamp(min=1).view(-1, *[1] * (values.dim() - 1))


def loop_features(edges: Edges, attr: Tensor, fill_value: Any) -> Tensor:
    """The features of the new loops, given those of the edges."""
    check_fill_value(fill_value)
    shape = min(edges.size), *attr.shape[1:]
    if isinstance(fill_value, Tensor):
        is_column = fill_value.dim() == 1 and attr.shape[1:] == (1,)
        return (fill_value.unsqueeze(1) if is_column else fill_value).to(attr).expand(shape)
    if not isinstance(fill_value, str):
        return attr.new_full(shape, 1 if fill_value is None else fill_value)
    # Given loops go to a spare row, so that no shape depends on the data.
    index = edges.target.long().masked_fill(edges.source == edges.target, edges.size[1])
    if edges.topology is None:  # compiled code checks the indices later, inside the fused operator
        index = index.clamp(0, edges.size[1])
    filled = _reduce(widen(attr), index, edges.size[1] + 1, fill_value)[: shape[0]]
    return filled.to(attr.dtype) if attr.is_floating_point() else filled
