"""The fused GPU backend: an `interface.FusedBackend`. docs/gpu.md has the reasons for its design."""

from gat_sparse.backends.triton.dropping import dropout
from gat_sparse.backends.triton.grouping import group
from gat_sparse.backends.triton.passes import Passes as plan
from gat_sparse.backends.triton.validation import copy_edges

__all__ = ["copy_edges", "dropout", "group", "plan"]
