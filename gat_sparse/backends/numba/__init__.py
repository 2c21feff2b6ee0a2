"""The fused CPU backend: an `interface.FusedBackend`."""

from gat_sparse.backends.numba.csr import copy_edges, group
from gat_sparse.backends.numba.hashing import dropout
from gat_sparse.backends.numba.passes import Kernels as plan

__all__ = ["copy_edges", "dropout", "group", "plan"]
