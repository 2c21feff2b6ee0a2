"""What the three layers add to PyG's: a backend, and the reasons for which a call needs real messages."""

import functools
import operator
import warnings
from typing import Any, Optional, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch_geometric.nn.aggr import MultiAggregation, SumAggregation
from torch_geometric.typing import OptTensor

from gat_sparse.backends.scatter import sum_by
from gat_sparse.deferred.run import start
from gat_sparse.graph.loops import check_fill_value
from gat_sparse.nn.checks import Features
from gat_sparse.nn.shortcut import Shortcut
from gat_sparse.ops import routing
from gat_sparse.ops.attend import check_dropout
from gat_sparse.private import HAS_RESIDUAL, GeneralMessagePassing, has_hooks, has_step_hooks, is_observed, is_recording

OptInt = Optional[int]  # noqa: UP045  (PyG inspects the steps' signatures, and cannot read `int | None`)
Layer = TypeVar("Layer", bound=type["AttentionConv"])

_is_given = functools.partial(operator.is_not, None)
_STEPS = ("propagate", "edge_updater", "edge_update", "message", "aggregate", "update")


def stock_layer(cls: Layer) -> Layer:
    """Marks a class whose steps the kernels reproduce, and shows PyG's arguments as those of its constructor."""

    @functools.wraps(cls.__bases__[-1].__init__, assigned=("__name__", "__annotations__"))  # type: ignore[misc]
    def construct(self: Any, *arguments: Any, **options: Any) -> None:
        AttentionConv.__init__(self, *arguments, **options)

    cls.__init__, cls._stock_steps = construct, cls._steps()  # type: ignore[method-assign]
    return cls


def _plain_number(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


class AttentionConv(GeneralMessagePassing):
    """Comes before one of PyG's layers among a class's bases. That one brings the parameters and the `repr`."""

    _stock_steps: tuple[Any, ...]
    _returns_dropped = True  # whether the returned attention is after dropout
    _warned = False
    _shortcut: Shortcut | None = None
    _attention_log: list[tuple[Tensor, Tensor]] | None = None

    def __init__(self, *arguments: Any, backend: str = "auto", **options: Any) -> None:
        routing.check_backend(backend)
        if not HAS_RESIDUAL and options.pop("residual", False):
            raise ValueError("residual=True needs torch_geometric 2.6 or later")
        counts = dict(zip(("out_channels", "heads"), arguments[1:], strict=False)) | options
        for name in ("out_channels", "heads"):
            if counts.get(name, 1) < 1:
                raise ValueError(f"{name} must be at least 1, not {counts[name]}")
        super().__init__(*map(_plain_number, arguments), **{name: _plain_number(options[name]) for name in options})
        self.backend = backend
        check_dropout(self.dropout)
        check_fill_value(getattr(self, "fill_value", None))
        if isinstance(self.aggr_module, MultiAggregation) and self.aggr_module.mode == "cat":
            raise ValueError(f"aggr must give one value a channel, but {self.aggr} concatenates several")

    def choose_backend(self, x: Features) -> routing.Choice:
        """The backend that a call with `x` takes here and now, and the reason."""
        return routing.choose(self.backend, x if isinstance(x, Tensor) else x[0], self._needs_messages())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_shortcut"}

    def _repeat(self, x: Any, adjacency: Any, *options: Any) -> Tensor | None:
        """The output, if this call is like the last one and has none of the `options`."""
        if is_observed() or self._shortcut is None or any(map(_is_given, options)):
            return None
        return self._shortcut.take(self, x, adjacency)

    def _needs_messages(self) -> str | None:
        if self.explain:
            return "an explainer masks the messages"
        if has_step_hooks(self):
            return "a message-passing hook is registered"
        return self._override() if self._sums() else f"aggr is {self.aggr}, not a plain sum"

    @classmethod
    def _steps(cls) -> tuple[Any, ...]:
        return cls.propagate, cls.edge_updater, cls.edge_update, cls.message, cls.aggregate, cls.update

    def _override(self) -> str | None:
        steps, stocks = self._steps(), type(self)._stock_steps  # torch 2.4 cannot trace the quick test
        if torch.compiler.is_compiling() or steps != stocks or any(map(self.__dict__.__contains__, _STEPS)):
            for name, step, stock in zip(_STEPS, steps, stocks, strict=True):
                if step is not stock or name in self.__dict__:
                    return f"{name} is overridden"
        return None

    def _sums(self) -> bool:
        aggregation = self.aggr_module
        return type(aggregation) is SumAggregation and self.node_dim == 0 and not has_hooks(aggregation, False)

    def _unprojected_edge_attr(self) -> str | None:
        """Objects to `edge_attr` without `edge_dim`. Returns why that needs real messages, if it does."""
        raise NotImplementedError

    def _run_step(self, step: Any, edge_index: Any, **arguments: Any) -> Any:
        """`propagate` or `edge_updater`, on the kernels as far as the steps allow."""
        eager = self.backend == "auto" and not (torch.compiler.is_compiling() or is_recording())
        run = start(self, "auto", [edge_index]) if eager else None
        return step(edge_index, **arguments) if run is None else run.real(run.call(step, edge_index, **arguments))

    def _warn_once(self, message: str) -> None:
        if not torch.compiler.is_compiling() and not self._warned:
            self._warned = True
            warnings.warn(message, stacklevel=2)

    def aggregate(self, inputs: Tensor, index: Tensor, ptr: OptTensor = None, dim_size: OptInt = None) -> Tensor:
        if dim_size is not None and self._sums():
            return sum_by(inputs, index, dim_size)
        return super().aggregate(inputs, index, ptr, dim_size)
