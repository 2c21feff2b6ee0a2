"""Checks of a layer's arguments. Those of the edges are in `graph`."""

import torch
from torch import Tensor

from gat_sparse.graph.edges import Edges

Features = Tensor | tuple[Tensor, Tensor | None]
Size = tuple[int | None, int | None] | None


def split_features(x: Features) -> tuple[Tensor, Tensor | None]:
    """The features of the sources and of the targets."""
    pair = (x, x) if isinstance(x, Tensor) else x
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], Tensor)):
        raise TypeError(f"x must be a tensor or a pair of tensors, not {type(x).__name__}")
    x_src, x_dst = pair
    for part in (x_src,) if x_dst is None or x_dst is x_src else pair:
        if not isinstance(part, Tensor) or not part.is_floating_point():
            raise TypeError(f"x must be floating-point, not {getattr(part, 'dtype', type(part).__name__)}")
        if part.dim() != 2 and (part.dim() != 3 or part.size(0) == 0):
            shapes = "[nodes, features] or [batch > 0, nodes, features]"
            raise ValueError(f"x must have shape {shapes}, not {list(part.shape)}")
    if x_dst is not None and x_dst is not x_src and x_dst.shape[:-2] != x_src.shape[:-2]:
        raise ValueError(f"the two parts of x have different batches: {list(x_src.shape)} and {list(x_dst.shape)}")
    return x_src, x_dst


def count_targets(x_src: Tensor, x_dst: Tensor | None, size: Size) -> int | None:
    targets = None if x_dst is None else x_dst.size(-2)
    if size is None:
        return targets
    found = x_src.size(-2), targets
    if len(size) != 2 or any(a is not None and b is not None and a != b for a, b in zip(size, found, strict=True)):
        raise ValueError(f"size is {tuple(size)}, but x has {found} nodes")
    if size[1] is not None and size[1] < 0:
        raise ValueError(f"size must not be negative, but it is {tuple(size)}")
    return size[1] if targets is None else targets


def edge_features(attr: Tensor, edges: Edges, device: torch.device) -> Tensor:
    """`attr` as a dense [edges, features]."""
    if attr.dim() not in (1, 2):
        raise ValueError(f"edge_attr must have shape [edges, edge_dim], not {list(attr.shape)}")
    if not torch.jit.is_tracing() and attr.size(0) != edges.source.size(0):
        raise ValueError(f"edge_attr has {attr.size(0)} rows, but there are {edges.source.size(0)} edges")
    if attr.device != device:
        raise ValueError(f"edge_attr is on {attr.device}, but x is on {device}")
    if not attr.is_floating_point():
        raise TypeError(f"edge_attr must be floating-point, not {attr.dtype}")
    attr = attr if attr.layout == torch.strided else attr.to_dense()
    return attr.unsqueeze(1) if attr.dim() == 1 else attr
