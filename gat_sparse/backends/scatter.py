"""The steps of attention in plain torch operations on per-edge tensors: the specification of the fused kernels."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import scatter

from gat_sparse.private import is_recording, is_transforming
from gat_sparse.scores import Score

try:
    import torch_scatter
except ImportError:
    torch_scatter = None


class _Ops:
    where, leaky_relu = staticmethod(torch.where), staticmethod(F.leaky_relu)


def _uses_torch_scatter(index: Tensor) -> bool:
    if torch_scatter is None or torch.compiler.is_compiling() or is_transforming() or is_recording():
        return False
    return type(index) is Tensor and index.dtype == torch.int64 and (index.is_cpu or index.is_cuda)


def widen(values: Tensor) -> Tensor:
    """Half types become fp32, since their sums stall at a few hundred or thousand terms."""
    return values.float() if values.dtype in (torch.float16, torch.bfloat16) else values


def broadcasts(part: torch.Size, whole: torch.Size) -> bool:
    pairs = zip(part[::-1], whole[::-1], strict=False)
    return len(part) <= len(whole) and all(size in (1, full) for size, full in pairs)


def autocasts(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def check_linear(x: Tensor, weight: Tensor, name: str) -> None:
    """Names what would make `F.linear(x, weight)` fail."""
    if x.device != weight.device:
        raise ValueError(f"{name} is on {x.device}, but the layer is on {weight.device}")
    if not x.is_floating_point():
        raise TypeError(f"{name} must be floating-point, not {x.dtype}")
    if x.dtype != weight.dtype and (not autocasts(x) or torch.float64 in (x.dtype, weight.dtype)):
        raise TypeError(f"{name} is {x.dtype}, but the layer is {weight.dtype}")
    if not torch.jit.is_tracing() and x.size(-1) != weight.size(-1):
        raise ValueError(f"{name} has {x.size(-1)} features, but the layer expects {weight.size(-1)}")


def sum_by(values: Tensor, index: Tensor, size: int) -> Tensor:
    if _uses_torch_scatter(index):
        return torch_scatter.scatter_sum(values, index, 0, dim_size=size)
    return scatter(values, index, 0, size, "sum")


def softmax_by(logits: Tensor, index: Tensor, size: int | None, masked: bool = False) -> Tensor:
    """The softmax over each target's edges. If all its logits are -inf, that is NaN, or zero if they are `masked`."""
    logits = widen(logits)
    if size is None:
        size = int(index.max()) + 1 if index.numel() else 0
    if _uses_torch_scatter(index):
        row_max = torch_scatter.scatter_max(logits.detach(), index, 0, dim_size=size)[0]
    else:
        row_max = scatter(logits.detach(), index, 0, size, "max")
    weights = (logits - row_max.masked_fill(row_max == -math.inf, 0).index_select(0, index)).exp()
    total = sum_by(weights, index, size)
    return weights / (total.masked_fill(total == 0, 1) if masked else total).index_select(0, index)


def node_scores(rows: Tensor, att: Tensor) -> Tensor:
    return (widen(rows) * att).sum(-1)


def logits_of(score: type[Score], key: Tensor, query: Any, att: Tensor | None, constant: float) -> Tensor:
    """`key` and `query` are [edges, heads], or [edges, heads, channels]."""
    terms = score.term(key, query, att, constant, _Ops)
    return score.logit(terms if score.per_head else terms.sum(-1), constant)
