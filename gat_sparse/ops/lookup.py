"""Checks a call's indices and finds their topology, as far as the backend and torch's mode allow."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from gat_sparse.backends.interface import Grouping
from gat_sparse.graph import cache
from gat_sparse.graph.edges import Edges
from gat_sparse.graph.topology import check_indices
from gat_sparse.modes import ORDINARY, is_observed, is_recording


def checked(edges: Edges, backend: str, device: torch.device) -> Edges:
    """Raises `IndexError` for an index out of range. Call it before any operation that uses the indices.

    Traced code has no values to check. There the fused operator checks them, and torch's own do too.
    """
    if edges.source.device != device:
        raise ValueError(f"edge_index is on {edges.source.device}, but the features are on {device}")
    if torch.compiler.is_compiling():
        return edges
    if edges.topology is not None:
        edges.topology.claim()
        return edges
    source, target = edges.source, edges.target
    if backend == "scatter":
        symbolic = source.is_meta or is_fake(source) or is_recording() or is_observed()
        if not (symbolic or torch._C._functorch.is_batchedtensor(source)):
            check_indices(source, target, edges.size)
    elif not is_observed() and type(source) is Tensor:
        return edges._replace(topology=cache.look_up(backend, source, target, edges.size))
    return edges


def cpu_grouping(edges: Edges, attr: Tensor | None, backend: str) -> Grouping | None:
    """The grouping by target with self-loops, if Python can read it, and a kernel `attr`, right now."""
    if backend != "numba" or is_observed() or edges.topology is None or type(attr) not in ORDINARY:
        return None
    return edges.topology.grouping(backend, False, True)
