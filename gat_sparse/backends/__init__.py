"""The ways to compute attention. The fused ones are imported on first use."""

import functools
import importlib

from gat_sparse.backends.interface import FusedBackend


@functools.cache
def load(name: str) -> FusedBackend:
    """The fused backend called "numba" or "triton"."""
    return importlib.import_module(f"{__name__}.{name}")
