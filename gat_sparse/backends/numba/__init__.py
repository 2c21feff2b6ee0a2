from gat_sparse.backends.numba import pieces  # noqa: F401
