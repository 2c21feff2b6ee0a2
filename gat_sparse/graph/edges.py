"""One form for every kind of adjacency, and the check of its indices."""

from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.typing import SparseTensor

from gat_sparse.graph import cache, streams
from gat_sparse.graph.graph import Graph, read_edge_index
from gat_sparse.graph.topology import Topology, check_indices, is_too_large
from gat_sparse.private import expand_ptr, has_values, is_observed, is_recording, stored_indices

Adjacency: TypeAlias = Tensor | Graph | SparseTensor


class Edges:
    """Messages flow from `source` to `target`. `topology` is set once a fused backend has checked the indices."""

    def __init__(self, source: Tensor, target: Tensor, size: tuple[int, int], topology: Topology | None = None):
        self.source, self.target, self.size, self.topology = source, target, size, topology

    def edge_index(self) -> Tensor:
        """A new int64 [2, edges]."""
        return torch.stack([self.source, self.target]).long()


def is_matrix(adjacency: Adjacency) -> bool:
    return isinstance(adjacency, SparseTensor) or (isinstance(adjacency, Tensor) and adjacency.layout != torch.strided)


def read_matrix(matrix: Any, as_stored: bool = False) -> tuple[Edges, Tensor | None]:
    """The edges and values of a matrix whose rows are targets. `as_stored` keeps a COO matrix's order."""
    values: Tensor | None
    if isinstance(matrix, SparseTensor):
        target, source, values = matrix.coo()
    elif matrix.layout not in (torch.sparse_coo, torch.sparse_csr) or matrix.dim() - matrix.dense_dim() != 2:
        raise ValueError(
            f"a sparse adjacency must be a COO or CSR matrix, not {matrix.layout} of shape "
            f"{list(matrix.shape)}: pass adj_t.to_sparse_csr()"
        )
    elif matrix.layout == torch.sparse_coo and as_stored:
        (target, source), values = stored_indices(matrix), None
    elif matrix.layout == torch.sparse_coo:
        matrix = matrix.coalesce()
        (target, source), values = matrix.indices(), matrix.values()
    else:
        ptr, source, values = matrix.crow_indices(), matrix.col_indices(), matrix.values()
        if ptr.size(0) != matrix.size(0) + 1 or not (
            (ptr.diff() >= 0).all() & (ptr[0] == 0) & (ptr[-1] == len(source))
        ):
            raise ValueError("a CSR matrix's crow_indices must rise from 0 to its number of entries, one step a row")
        target = expand_ptr(ptr, source).to(source.dtype)
    return Edges(source, target, (matrix.size(1), matrix.size(0))), values


def read_edges(
    adjacency: Adjacency, sources: int | None, targets: int | None, reverse: bool = False, as_stored: bool = False
) -> tuple[Edges, Tensor | None]:
    """The edges, checked but for their indices, and a matrix's values.

    Without `targets`, the adjacency gives their number, or else `sources` does.
    """
    values = None
    if isinstance(adjacency, Tensor) and adjacency.layout == torch.strided:
        if targets is None and isinstance(adjacency, EdgeIndex):
            targets = adjacency.sparse_size()[0 if reverse else 1]
        if sources is None:
            raise ValueError("the number of nodes is needed with a plain edge_index")
        first, second = read_edge_index(adjacency).unbind()
        size = sources, sources if targets is None else targets
        return Edges(second, first, size) if reverse else Edges(first, second, size), None

    if isinstance(adjacency, Graph):
        (first, second), topology = adjacency._ends, adjacency._reversed if reverse else adjacency._forward
        edges = Edges(*((second, first) if reverse else (first, second)), topology.size, topology)
    elif not is_matrix(adjacency):
        raise TypeError(f"edge_index must be a tensor, a Graph or a SparseTensor, not {type(adjacency).__name__}")
    elif reverse:
        raise ValueError('flow="target_to_source" does not apply to a sparse adjacency: pass adj_t.t()')
    else:
        edges, values = read_matrix(adjacency, as_stored)
    if (sources is not None and edges.size[0] != sources) or (targets is not None and edges.size[1] != targets):
        raise ValueError(
            f"the adjacency has {edges.size[0]} source and {edges.size[1]} target nodes, "
            f"but the features have {sources} and {edges.size[1] if targets is None else targets}"
        )
    return edges, values


def edges_obstacle(edges: Edges) -> str | None:
    """Why no kernel can walk these edges, if none can."""
    if edges.topology is not None or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return None
    if streams.is_capturing(edges.source):
        return "a CUDA graph cannot check edge_index on each replay, but a gat_sparse.Graph needs no check"
    return "the graph is too large for 32-bit indices" if is_too_large(edges.source.size(0), edges.size) else None


def check_edges(edges: Edges, backend: str, device: torch.device) -> Edges:
    """Raises `IndexError` for an index out of range. Call it before any operation that uses the indices.

    Traced code has no values to check. There the fused operator checks them, and torch's own do too.
    """
    source, target = edges.source, edges.target
    if source.device != device:
        raise ValueError(f"edge_index is on {source.device}, but the features are on {device}")
    if is_observed():
        return edges
    if edges.topology is not None:
        edges.topology.record_stream()
    elif backend != "scatter" and type(source) is Tensor:
        edges.topology = cache.look_up(backend, source, target, edges.size)
    elif has_values(source) and not (is_recording() or streams.is_capturing(source)):
        check_indices(source, target, edges.size)
    return edges


def with_attention(adjacency: Adjacency, edges: Edges, attention: Tensor) -> Any:
    """A matrix like `adjacency` on `edges`, which are sorted by target and source, whose values are the attention."""
    (source, target), size = edges.edge_index(), edges.size[::-1]
    if isinstance(adjacency, SparseTensor):
        return SparseTensor(row=target, col=source, value=attention, sparse_sizes=size, is_sorted=True)
    shape = (*size, attention.size(1))
    if isinstance(adjacency, Tensor) and adjacency.layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(
            torch.stack([target, source]), attention, shape, check_invariants=False
        ).coalesce()
    ptr = torch.searchsorted(target, torch.arange(size[0] + 1, device=target.device))
    return torch.sparse_csr_tensor(ptr, source, attention, shape, check_invariants=False)
