"""Checks of a layer's arguments. Those of the edges are in `graph`."""

import operator

import torch
from torch import Tensor
from torch.nn import Module

from gat_sparse.nn.linear import LINEARS

Features = Tensor | tuple[Tensor, Tensor | None]
Size = tuple[int | None, int | None] | None


def split_features(x: Features) -> tuple[Tensor, Tensor | None]:
    """The features of the sources and of the targets."""
    pair = (x, x) if isinstance(x, Tensor) else x
    if not (isinstance(pair, (tuple, list)) and len(pair) == 2 and isinstance(pair[0], Tensor)):
        raise TypeError(f"x must be a tensor or a pair of tensors, not {type(x).__name__}")
    x_src, x_dst = pair
    if x_src.dim() != 2 and (x_src.dim() != 3 or x_src.size(0) == 0):
        raise ValueError(
            f"x must have shape [nodes, features] or [batch > 0, nodes, features], not {list(x_src.shape)}"
        )
    if x_dst is not None and x_dst is not x_src:
        if not isinstance(x_dst, Tensor):
            raise TypeError(f"x[1] must be a tensor or None, not {type(x_dst).__name__}")
        if x_dst.dim() != x_src.dim() or x_dst.shape[:-2] != x_src.shape[:-2]:
            raise ValueError(f"the two parts of x have different batches: {list(x_src.shape)} and {list(x_dst.shape)}")
    return x_src, x_dst


def count_targets(sources: int, targets: int | None, size: tuple[int | None, int | None]) -> int | None:
    """`size` must agree with the features, and counts the targets if they have none."""
    counts = [count if count is None or torch.compiler.is_compiling() else operator.index(count) for count in size]
    found = sources, targets
    if len(size) != 2 or any(a is not None and b is not None and a != b for a, b in zip(counts, found, strict=True)):
        raise ValueError(f"size is {tuple(counts)}, but x has {found} nodes")
    if counts[1] is not None and counts[1] < 0:
        raise ValueError(f"size must not be negative, but it is {tuple(counts)}")
    return counts[1] if targets is None else targets


def edge_features(attr: Tensor, edges: int, device: torch.device, linear: Module | None) -> Tensor:
    """`attr` as a dense tensor with a row for each edge, in a form that `linear` takes."""
    if not isinstance(attr, Tensor):
        raise TypeError(f"edge_attr must be a tensor, not {type(attr).__name__}")
    if attr.dim() == 0 or (not torch.jit.is_tracing() and attr.size(0) != edges):
        raise ValueError(f"edge_attr has {attr.size(0) if attr.dim() else 'no'} rows, but there are {edges} edges")
    if attr.device != device:
        raise ValueError(f"edge_attr is on {attr.device}, but x is on {device}")
    attr = attr if attr.layout == torch.strided else attr.to_dense()
    if isinstance(linear, LINEARS) and not (attr.is_floating_point() or attr.is_complex()):
        attr = attr.to(linear.weight.dtype)  # molecule loaders give bond types as integers
    return attr.unsqueeze(1) if attr.dim() == 1 and isinstance(linear, LINEARS) else attr
