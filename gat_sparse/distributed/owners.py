"""Choosing a rank for each node."""

import operator

import torch
from torch import Tensor
from torch_geometric.utils import remove_self_loops, to_undirected

from gat_sparse.graph.graph import read_edge_index
from gat_sparse.graph.topology import check_indices

SLACK = 1.1  # how many times its fair share of the edges a rank may get


def checked_edges(edge_index: Tensor, num_nodes: int) -> Tensor:
    if not isinstance(edge_index, Tensor) or edge_index.layout != torch.strided:
        raise TypeError("a graph is split by a dense edge_index of shape [2, edges]")
    if operator.index(num_nodes) < 0:
        raise ValueError(f"num_nodes must not be negative, but it is {num_nodes}")
    edge_index = read_edge_index(edge_index)
    check_indices(edge_index[0], edge_index[1], (num_nodes, num_nodes))
    return edge_index


def _in_degrees(edge_index: Tensor, num_nodes: int, ranks: int) -> Tensor:
    if operator.index(ranks) < 1:
        raise ValueError(f"ranks must be at least 1, not {ranks}")
    return torch.bincount(checked_edges(edge_index, num_nodes)[1], minlength=num_nodes)


def balanced_owners(edge_index: Tensor, num_nodes: int, ranks: int) -> Tensor:
    """Gives ranks equal shares of the nodes and of the incoming edges, in runs of ids that are as long as can be.

    Long runs cut few edges where neighbours have nearby ids, as in most meshes.
    """
    degrees = _in_degrees(edge_index, num_nodes, ranks)
    ids = torch.arange(num_nodes, device=degrees.device)
    owner, runs = ids * ranks // max(num_nodes, 1), ranks
    while runs < num_nodes and not _is_balanced(owner, degrees, ranks):
        runs = min(2 * runs, num_nodes)
        run = ids * runs // num_nodes
        place = _totals(run, degrees, runs).argsort(descending=True, stable=True).argsort() % (2 * ranks)
        owner = torch.minimum(place, 2 * ranks - 1 - place)[run]  # dealt there and back, heaviest first
    return owner


def _totals(part: Tensor, degrees: Tensor, parts: int) -> Tensor:
    return degrees.new_zeros(parts).index_add_(0, part, degrees)


def _is_balanced(owner: Tensor, degrees: Tensor, ranks: int) -> bool:
    fair = max(int(degrees.sum()) / ranks, int(degrees.max()))
    return int(_totals(owner, degrees, ranks).max()) <= SLACK * fair


def metis_owners(edge_index: Tensor, num_nodes: int, ranks: int) -> Tensor:
    """Cuts few edges however the nodes are numbered, and balances the sum of a rank's shares of nodes and edges."""
    try:
        import pymetis
    except ImportError as error:
        raise ImportError('METIS needs pymetis: pip install "gat_sparse[metis]"') from error
    degrees = _in_degrees(edge_index, num_nodes, ranks).cpu()
    if ranks == 1 or num_nodes <= ranks or not degrees.any():  # nothing to choose, and METIS complains
        return balanced_owners(edge_index, num_nodes, ranks)
    row, column = to_undirected(remove_self_loops(read_edge_index(edge_index).cpu().long())[0], num_nodes=num_nodes)
    starts = torch.searchsorted(row, torch.arange(num_nodes + 1))
    weights = degrees + max(int(degrees.sum()) // num_nodes, 1)
    parts = pymetis.part_graph(ranks, pymetis.CSRAdjacency(starts.numpy(), column.numpy()), vweights=weights.numpy())
    return torch.tensor(parts.vertex_part, dtype=torch.int64, device=edge_index.device)
