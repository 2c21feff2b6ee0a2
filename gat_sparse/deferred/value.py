"""What a rewritten function's variable holds in place of a tensor."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gat_sparse.deferred import rules
from gat_sparse.deferred.expressions import NARROW, Expression, Rows, width
from gat_sparse.private import is_view, standalone


@dataclass
class _Storage:
    """Shared by views, so that an edit of one shows in all."""

    expression: Expression
    shape: torch.Size
    on_gather: Callable[[str], None]
    grad_mode: bool
    tensor: Tensor | None = None


class Deferred:
    """Has the identity of one tensor. Once that is computed, no rule applies to it any more."""

    def __init__(self, storage: _Storage, shape: torch.Size, is_a_view: bool) -> None:
        like = storage.expression.like
        self._storage, self.shape, self.ndim, self.dtype, self.device = (
            storage,
            shape,
            len(shape),
            like.dtype,
            like.device,
        )
        self._is_view = is_a_view
        self._tensor: Tensor | None = None

    @classmethod
    def of(cls, expression: Expression, on_gather: Callable[[str], None]) -> "Deferred":
        storage = _Storage(expression, expression.shape, on_gather, torch.is_grad_enabled())
        # An operation that gives a view of something on the nodes would have given one on the edges.
        return cls(storage, expression.shape, isinstance(expression, Rows) and is_view(expression.nodes))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def view_as_shape(self, shape: torch.Size) -> "Deferred":
        return Deferred(self._storage, shape, is_a_view=True)

    def operand(self) -> Expression | Tensor:
        """What a rule is given."""
        storage = self._storage
        if storage.tensor is None and storage.grad_mode == torch.is_grad_enabled():
            return storage.expression.reshape(self.shape)
        return self.real("the gradient mode changes")

    def real(self, reason: str) -> Tensor:
        storage = self._storage
        if self._tensor is None:
            with torch.set_grad_enabled(storage.grad_mode), torch.autocast(self.device.type, enabled=False):
                if storage.tensor is None:
                    storage.tensor = standalone(storage.expression.reshape(storage.shape).compute().contiguous())
                    if width(self) > NARROW:
                        storage.on_gather(reason)
                self._tensor = storage.tensor.view(self.shape) if self._is_view else storage.tensor
        return self._tensor

    def __iadd__(self, term: Any) -> Any:
        return operator.iadd(self.real("no rule covers +="), term)

    def __imul__(self, factor: Any) -> Any:
        operand = self.operand()
        product = rules.mul(operand, factor) if isinstance(operand, Expression) else None
        if product is not None:
            self._storage.expression = product
            return self
        return operator.imul(self.real("no rule covers this *="), factor)
