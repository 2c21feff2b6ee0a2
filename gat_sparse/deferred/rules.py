"""What operations make of expressions. A rule takes its operation's arguments, and gives None where it is unsure."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gat_sparse.backends.scatter import broadcasts, logits_of
from gat_sparse.deferred.expressions import (
    NARROW,
    Added,
    End,
    Expression,
    Joined,
    Product,
    Rows,
    Weighted,
    computed,
    width,
)
from gat_sparse.private import ORDINARY
from gat_sparse.scores import Additive, Dot, GATv2


def is_plain(value: Any, like: Any = None) -> bool:
    """Whether it is an ordinary tensor in full precision, with the dtype and device of the expression `like`."""
    if type(value) not in ORDINARY or value.layout != torch.strided or value.is_nested or not value.numel():
        return False
    if like is None:
        return value.dtype in (torch.float32, torch.float64)
    return (value.dtype, value.device) == (like.like.dtype, like.like.device)


def is_finite(tensor: Tensor) -> bool:
    return math.isfinite(tensor.detach().sum())


def rows_of(nodes: Tensor, end: End) -> Rows | None:
    """Work that moves from edges to nodes would let a NaN on a node without edges reach the gradients."""
    return Rows(nodes, end) if is_finite(nodes) else None


def _is_shared(value: Any, whole: Expression) -> bool:
    """Whether it broadcasts to `whole`, and is the same for every edge."""
    if type(value) in (int, float):
        return True
    return (
        is_plain(value, whole)
        and broadcasts(value.shape, whole.shape)
        and (value.dim() < len(whole.shape) or len(value) == 1)
    )


def _are_alike(a: Any, b: Any) -> bool:
    return isinstance(a, Rows) and isinstance(b, Rows) and a.shape == b.shape and is_plain(b.nodes, a)


def _is_last(dim: Any, value: Any) -> bool:
    return type(dim) is int and len(value.shape) > 1 and dim in (-1, len(value.shape) - 1)


def add(a: Any, b: Any) -> Any:
    if not _are_alike(a, b):
        return None
    return rows_of(a.nodes + b.nodes, a.end) if a.end is b.end else Added(a, b)


def _scale(a: Expression, factor: Any) -> Any:
    factor = factor.clone() if isinstance(factor, Tensor) else factor
    if isinstance(a, Rows):
        return rows_of(a.nodes * factor, a.end)
    if isinstance(a, Product | Weighted):
        rows = _scale(a.rows, factor)
        return rows and replace(a, rows=rows)
    if isinstance(a, Added) and not isinstance(factor, Tensor) and factor > 0:  # it commutes with LeakyReLU
        rows, other = _scale(a.rows, factor), _scale(a.other, factor)
        return rows and other and replace(a, rows=rows, other=other)
    if isinstance(a, Added) and a.att is None and isinstance(factor, Tensor) and is_finite(factor):
        return replace(a, att=factor)
    if isinstance(a, Joined) and isinstance(factor, Tensor) and factor.shape[-1:] == a.shape[-1:]:
        pieces = zip(a.parts, factor.split([part.shape[-1] for part in a.parts], -1), strict=True)
        parts = [_scale(part, piece) if isinstance(part, Rows) else part * piece for part, piece in pieces]
        return None if any(part is None for part in parts) else Joined(parts)
    return None


def mul(a: Any, b: Any) -> Any:
    if _are_alike(a, b):
        return rows_of(a.nodes * b.nodes, a.end) if a.end is b.end else Product(a, b)
    a, b = (a, b) if isinstance(a, Expression) else (b, a)
    if _is_shared(b, a):
        return _scale(a, b)
    by_head = len(a.shape) > 1 and is_plain(b, a) and b.shape in ((*a.shape[:-1], 1), _by_edge(a))
    if by_head and isinstance(a, Rows):
        return Weighted(a, b.clone())
    if by_head and isinstance(a, Weighted):
        return Weighted(a.rows, a.weights * b.clone())
    return None


def _by_edge(value: Expression) -> tuple[int, ...]:
    return value.shape[0], *[1] * (len(value.shape) - 1)


def divide(a: Any, b: Any) -> Any:
    return _scale(a, 1 / b) if type(b) in (int, float) and b else None


def _total(parts: list[Any]) -> Any:
    if any(part is None for part in parts):
        return None
    total, *rest = parts
    for part in rest:
        total = add(total, part) or computed(total) + computed(part)
    return total


def sum_last(input: Any, dim: Any = None, keepdim: Any = False) -> Any:
    if not _is_last(dim, input) or type(keepdim) is not bool:
        return None
    if isinstance(input, Tensor):
        return input.sum(-1, keepdim)
    if isinstance(input, Rows):
        return rows_of(input.nodes.sum(-1, keepdim), input.end)
    if isinstance(input, Joined):
        return _total([sum_last(part, -1, keepdim) for part in input.parts])
    heads, shape = width(input) // input.shape[-1], (*input.shape[:-1], *[1] * keepdim)
    if isinstance(input, Product):
        return input.score(Dot, heads, 1.0).view(shape)
    if isinstance(input, Added) and input.att is not None:
        att = input.att.expand(1, *input.shape[1:]).reshape(1, heads, -1)
        return input.score(GATv2, heads, input.slope, att=att).view(shape)
    return None


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if not (isinstance(input, Rows | Joined) and len(input.shape) > 1 and is_plain(weight, input)):
        return None
    if weight.shape[1:] != input.shape[-1:] or not (bias is None or (is_plain(bias, input) and bias.dim() == 1)):
        return None
    if isinstance(input, Rows):
        return rows_of(F.linear(input.nodes, weight, bias), input.end)
    pieces = weight.split([part.shape[-1] for part in input.parts], 1)
    terms = zip(input.parts, pieces, [bias, *[None] * (len(pieces) - 1)], strict=True)
    return _total([(linear if isinstance(term[0], Rows) else F.linear)(*term) for term in terms])


def matmul(input: Any, other: Any) -> Any:
    if not (isinstance(input, Expression) and is_plain(other, input)):
        return None
    if other.dim() == 2:
        return linear(input, other.t())
    scaled = mul(input, other) if len(input.shape) > 1 and other.shape == input.shape[-1:] else None
    return scaled and sum_last(scaled, -1)


def cat(tensors: Any, dim: Any = 0) -> Any:
    first = next((part for part in tensors if isinstance(part, Rows)), None) if type(tensors) is list else None
    if first is None or not _is_last(dim, first):
        return None
    for part in tensors:
        fits = is_plain(part.nodes if isinstance(part, Rows) else part, first) and part.shape[:-1] == first.shape[:-1]
        if not fits or not (isinstance(part, Rows) or part.shape[-1] <= first.shape[-1]):
            return None
    return Joined([part if isinstance(part, Rows) else part.clone() for part in tensors])


def leaky_relu(input: Any, negative_slope: Any = 0.01, inplace: Any = False) -> Any:
    if inplace or type(negative_slope) not in (int, float) or not 0 <= negative_slope <= 1:
        return None
    if isinstance(input, Rows):
        return Rows(F.leaky_relu(input.nodes, negative_slope), input.end)
    is_sum = isinstance(input, Added) and input.slope == 1 and input.att is None
    return replace(input, slope=float(negative_slope)) if is_sum else None


def _logits_of(score: Any, key: Any, query: Any, att: Any, constant: float) -> Any:
    if not _are_alike(key, query):
        return None
    if score is Dot:
        return Product(key, query).score(Dot, key.shape[1], constant)
    added = leaky_relu(Added(key, query), constant)
    if score is Additive or added is None:
        return added
    scaled = mul(added, att) if score is GATv2 else None
    return scaled and sum_last(scaled, -1)


_OPERATIONS: dict[Callable[..., Any], list[Any]] = {
    add: [operator.add, torch.add],
    mul: [operator.mul, torch.mul, Tensor.mul],
    divide: [operator.truediv],
    sum_last: [torch.sum, Tensor.sum],
    linear: [F.linear],
    matmul: [operator.matmul, torch.matmul, Tensor.matmul],
    cat: [torch.cat],
    leaky_relu: [F.leaky_relu],
    _logits_of: [logits_of],
}
# By the id of the operation, since a callee need not be hashable.
RULES = {id(operation): rule for rule, operations in _OPERATIONS.items() for operation in operations}
VIEWS = frozenset(map(id, [Tensor.view, Tensor.reshape, Tensor.unsqueeze, Tensor.squeeze, Tensor.flatten]))


def is_additive_score(value: Any) -> bool:
    return isinstance(value, Added) and value.att is None and width(value) <= NARROW
