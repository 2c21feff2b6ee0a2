"""Per-edge tensors that are described but not computed. They hold private copies, so no edit can reach them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gat_sparse.backends.interface import Spec
from gat_sparse.graph.edges import Edges, check_edges
from gat_sparse.ops.attend import attend
from gat_sparse.scores import Additive

NARROW = 16  # values an edge, up to which they are taken for scores by head


def width(value: Any) -> int:
    return math.prod(value.shape[1:])


@dataclass(eq=False)
class End:
    """A checked, private index. Where it is one end of checked `edges`, those come along."""

    index: Tensor
    backend: str
    edges: Edges | None = None

    @property
    def is_target(self) -> bool:
        return self.edges is not None and self.index is self.edges.target


class Expression:
    @property
    def shape(self) -> torch.Size:
        raise NotImplementedError

    @property
    def like(self) -> Tensor:
        """Any tensor of its dtype and device."""
        raise NotImplementedError

    def compute(self) -> Tensor:
        """A new tensor."""
        raise NotImplementedError

    def reshape(self, shape: torch.Size) -> "Expression":
        return self if shape == self.shape else Reshaped(self, shape)


@dataclass(eq=False)
class Rows(Expression):
    """`nodes[end.index]`"""

    nodes: Tensor
    end: End

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.end.index), *self.nodes.shape[1:]])

    @property
    def like(self) -> Tensor:
        return self.nodes

    def compute(self) -> Tensor:
        return self.nodes.index_select(0, self.end.index.long())

    def reshape(self, shape: torch.Size) -> Expression:
        return self if shape == self.shape else Rows(self.nodes.reshape(len(self.nodes), *shape[1:]), self.end)


@dataclass(eq=False)
class _OfRows(Expression):
    rows: Rows

    @property
    def shape(self) -> torch.Size:
        return self.rows.shape

    @property
    def like(self) -> Tensor:
        return self.rows.nodes


@dataclass(eq=False)
class Weighted(_OfRows):
    """`rows * weights`, with one weight for each edge, or for each edge and head."""

    weights: Tensor

    def compute(self) -> Tensor:
        return self.rows.compute() * self.weights


@dataclass(eq=False)
class _Pair(_OfRows):
    other: Rows

    def score(self, score: Any, heads: int, constant: float, softmax: bool = False, **tensors: Tensor) -> Tensor:
        """[edges, heads] from a kernel. The scores are symmetric, so either rows can be the key."""
        key, query = (self.other, self.rows) if self.rows.end.is_target else (self.rows, self.other)
        backend, edges = key.end.backend, key.end.edges
        if edges is None or edges is not query.end.edges or key.end is query.end:
            edges = Edges(key.end.index.long(), query.end.index.long(), (len(key.nodes), len(query.nodes)))
            check_edges(edges, backend, key.nodes.device)
        spec = Spec(
            backend, score, heads, width(self) // heads, constant, output="edges", softmax=softmax, falls_back=True
        )
        sides = {"key": key.nodes.reshape(edges.size[0], -1), "query": query.nodes.reshape(edges.size[1], -1)}
        return attend(spec, edges, sides | tensors)


@dataclass(eq=False)
class Product(_Pair):
    """`rows * other`"""

    def compute(self) -> Tensor:
        return self.rows.compute() * self.other.compute()


@dataclass(eq=False)
class Added(_Pair):
    """`leaky_relu(rows + other, slope) * att`"""

    slope: float = 1.0
    att: Tensor | None = None

    def compute(self) -> Tensor:
        if width(self) <= NARROW:
            out = self.score(Additive, width(self), self.slope).view(self.shape)
        else:
            out = self.rows.compute() + self.other.compute()
            out = out if self.slope == 1 else F.leaky_relu(out, self.slope)
        return out if self.att is None else out * self.att


@dataclass(eq=False)
class Joined(Expression):
    """`cat(parts, -1)`"""

    parts: list[Any]  # `Rows`, or narrow tensors

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.parts[0].shape[:-1], sum(part.shape[-1] for part in self.parts)])

    @property
    def like(self) -> Tensor:
        return next(part.nodes for part in self.parts if isinstance(part, Rows))

    def compute(self) -> Tensor:
        return torch.cat(list(map(computed, self.parts)), -1)


@dataclass(eq=False)
class Reshaped(Expression):
    inner: Expression
    new_shape: torch.Size

    @property
    def shape(self) -> torch.Size:
        return self.new_shape

    @property
    def like(self) -> Tensor:
        return self.inner.like

    def compute(self) -> Tensor:
        return self.inner.compute().reshape(self.new_shape)

    def reshape(self, shape: torch.Size) -> Expression:
        return self.inner.reshape(shape)


def computed(value: Any) -> Any:
    return value.compute() if isinstance(value, Expression) else value
