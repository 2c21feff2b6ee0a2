"""Attention in plain torch operations on per-edge tensors: the specification of the fused kernels.

The layers' `MessagePassing` steps call these functions, and so do second derivatives of the fused path.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.utils import scatter

from gat_sparse.modes import is_recording, is_transforming

try:
    import torch_scatter
except ImportError:
    torch_scatter = None


def _uses_torch_scatter(index: Tensor) -> bool:
    if torch_scatter is None or torch.compiler.is_compiling() or is_transforming() or is_recording():
        return False
    return type(index) is Tensor and index.dtype == torch.int64 and (index.is_cpu or index.is_cuda)


def widen(values: Tensor) -> Tensor:
    """Half types become fp32, since their sums stall at a few hundred or thousand terms."""
    return values.float() if values.dtype in (torch.float16, torch.bfloat16) else values


def sum_by(values: Tensor, index: Tensor, size: int) -> Tensor:
    if _uses_torch_scatter(index):
        return torch_scatter.scatter_sum(values, index, 0, dim_size=size)
    return scatter(values, index, 0, size, "sum")


def softmax_by(logits: Tensor, index: Tensor, size: int) -> Tensor:
    """The softmax over each target's edges. A target whose every logit is -inf gets zeros."""
    logits = widen(logits)
    if _uses_torch_scatter(index):
        top = torch_scatter.scatter_max(logits.detach(), index, 0, dim_size=size)[0]
    else:
        top = scatter(logits.detach(), index, 0, size, "max")
    weights = (logits - top.masked_fill(top == -math.inf, 0).index_select(0, index)).exp()
    total = sum_by(weights, index, size)
    return weights / total.masked_fill(total == 0, 1).index_select(0, index)


def node_scores(rows: Tensor, att: Tensor) -> Tensor:
    return (widen(rows) * att).sum(-1)


def additive_logits(key: Tensor, query: Tensor | None, edge: Tensor | None, slope: float) -> Tensor:
    inner = key if edge is None else key + edge
    return F.leaky_relu(inner if query is None else inner + query, slope)


def gatv2_logits(key: Tensor, query: Tensor, edge: Tensor | None, att: Tensor, slope: float) -> Tensor:
    return node_scores(additive_logits(key, query, edge, slope), att)


def dot_logits(key: Tensor, query: Tensor, edge: Tensor | None) -> Tensor:
    return (query * (key if edge is None else key + edge)).sum(-1) / math.sqrt(query.size(-1))
