"""One form for every kind of adjacency, and the way back for returned attention."""

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.typing import SparseTensor

from gat_sparse.graph.graph import Graph, check_edge_index
from gat_sparse.graph.topology import Topology

Adjacency: TypeAlias = Tensor | Graph | SparseTensor


class Edges(NamedTuple):
    """Messages flow from `source` to `target`. `topology` is set once the indices have been checked."""

    source: Tensor
    target: Tensor
    size: tuple[int, int]
    attr: Tensor | None
    topology: Topology | None = None


def is_matrix(adjacency: Adjacency) -> bool:
    return isinstance(adjacency, SparseTensor) or (isinstance(adjacency, Tensor) and adjacency.layout != torch.strided)


def _read_matrix(matrix: Any) -> Edges:
    """A matrix is transposed, as in PyG: its rows are targets."""
    if isinstance(matrix, SparseTensor):
        target, source, values = matrix.coo()
    elif matrix.layout not in (torch.sparse_coo, torch.sparse_csr) or matrix.dim() - matrix.dense_dim() != 2:
        raise ValueError(
            f"a sparse adjacency must be a COO or CSR matrix, not {matrix.layout} of shape "
            f"{list(matrix.shape)}: pass adj_t.to_sparse_csr()"
        )
    elif matrix.layout == torch.sparse_coo:
        matrix = matrix.coalesce()
        (target, source), values = matrix.indices(), matrix.values()
    else:
        source, values = matrix.col_indices(), matrix.values()
        ptr = matrix.crow_indices()
        if ptr.size(0) != matrix.size(0) + 1 or not (
            (ptr.diff() >= 0).all() & (ptr[0] == 0) & (ptr[-1] == len(source))
        ):
            raise ValueError("the adjacency's crow_indices must rise from 0 to its number of entries, one step a row")
        target = torch._convert_indices_from_csr_to_coo(ptr, source, out_int32=source.dtype == torch.int32)[0]
    if values is not None and values.dim() == 1:  # only vectors are features
        values = None
    return Edges(source, target, (matrix.size(1), matrix.size(0)), values)


def read_edges(
    adjacency: Adjacency, attr: Tensor | None, sources: int, targets: int | None, reverse: bool = False
) -> Edges:
    """Checks all but the indices. Without `targets`, the adjacency gives their number, or else `sources` does."""
    if isinstance(adjacency, Graph):
        topology = adjacency._reversed if reverse else adjacency._forward
        edges = Edges(topology.source, topology.target, topology.size, attr, topology)
    elif is_matrix(adjacency):
        if reverse:
            raise ValueError('flow="target_to_source" does not apply to a sparse adjacency: pass adj_t.t()')
        if attr is not None:
            raise ValueError("edge_attr has no defined order beside a sparse adjacency: store it as the values")
        edges = _read_matrix(adjacency)
    elif isinstance(adjacency, Tensor):
        if isinstance(adjacency, EdgeIndex):  # its sort order is a claim that we do not rely on
            if targets is None:
                targets = adjacency.sparse_size()[0 if reverse else 1]
            adjacency = adjacency.as_tensor()
        check_edge_index(adjacency)
        first, second = adjacency.unbind()
        source, target = (second, first) if reverse else (first, second)
        edges = Edges(source, target, (sources, sources if targets is None else targets), attr)
    else:
        raise TypeError(f"edge_index must be a tensor, a Graph or a SparseTensor, not {type(adjacency).__name__}")

    if edges.size[0] != sources or (targets is not None and edges.size[1] != targets):
        raise ValueError(
            f"the adjacency has {edges.size[0]} source and {edges.size[1]} target nodes, "
            f"but the features have {sources} and {edges.size[1] if targets is None else targets}"
        )
    return edges


def attention_like(adjacency: Adjacency, index: Tensor, attention: Tensor, as_values: bool) -> Any:
    """Returned attention, in the form that PyG gives for this kind of adjacency.

    `index` holds the edges that `attention` belongs to. With `as_values`, a torch matrix is rebuilt around it.
    """
    if isinstance(adjacency, EdgeIndex):
        return EdgeIndex(index, sparse_size=adjacency.sparse_size()), attention
    if not is_matrix(adjacency):
        return index, attention
    matrix: Any = adjacency
    if isinstance(matrix, Tensor) and not as_values:
        return matrix, attention

    size = matrix.size(0), matrix.size(1)
    order = (index[1].long() * size[1] + index[0]).argsort(stable=True)
    (source, target), attention = index[:, order], attention[order]
    if isinstance(matrix, SparseTensor):
        return SparseTensor(row=target, col=source, value=attention, sparse_sizes=size, is_sorted=True)
    shape = (*size, attention.size(1))
    if matrix.layout == torch.sparse_coo:
        entries = torch.stack([target, source])
        return torch.sparse_coo_tensor(entries, attention, shape, check_invariants=False).coalesce(), attention
    ptr = torch._convert_indices_from_coo_to_csr(target, size[0], out_int32=source.dtype == torch.int32)
    return torch.sparse_csr_tensor(ptr, source, attention, shape, check_invariants=False), attention
