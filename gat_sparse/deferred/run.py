"""One call of a layer's rewritten code: decides what each of its operations does with deferred values."""

import builtins
import contextvars
import functools
import inspect
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import utils

from gat_sparse.backends import scatter
from gat_sparse.deferred import rules
from gat_sparse.deferred.expressions import NARROW, End, Expression, Rows, width
from gat_sparse.deferred.rewrite import ESCAPES, LONGEST_LITERAL, OPERAND, RETURNED, RUN, rewrite
from gat_sparse.deferred.steps import Steps, is_plain_sum, obstacle
from gat_sparse.deferred.value import Deferred
from gat_sparse.nn.linear import plain_parameters
from gat_sparse.ops import routing
from gat_sparse.private import has_hooks, is_observed, is_plumbing, is_transforming, standalone

# Below these, the fixed costs of the kernels and of checking the edges outweigh what they save.
FEWEST_EDGES = {"cpu": 8192, "cuda": 131072}
DEEPEST_CALL = 16  # of the methods through which a value is traced, since they may recurse

_STEP_RULES = {
    id(utils.softmax): "softmax",
    id(utils.scatter): "scatter",
    id(scatter.softmax_by): "softmax_by",
    id(scatter.sum_by): "sum_by",
}


@dataclass
class Report:
    """What a layer's calls did."""

    kernels: int = 0
    reasons: list[str] = field(default_factory=list)  # for which rows were gathered


reports: contextvars.ContextVar[dict[int, Report] | None] = contextvars.ContextVar("reports", default=None)  # by id


def _report_of(layer: Any) -> Report:
    wanted = reports.get()
    return Report() if wanted is None else wanted.setdefault(id(layer), Report())


def _is_large(index: Any, dims: int) -> bool:
    if type(index) is not Tensor or index.dtype not in (torch.int64, torch.int32) or index.layout != torch.strided:
        return False
    return index.dim() == dims and index.size(-1) >= FEWEST_EDGES.get(index.device.type, torch.inf)


def _is_undisturbed(tensor: Tensor) -> bool:
    return not (is_observed() or is_transforming() or scatter.autocasts(tensor))


def start(layer: Any, backend: str, arguments: Iterable[Any]) -> "Run | None":
    """A run for a call with these arguments, unless it is better left as it is."""
    reason = "the graph is small, or is not a plain edge_index"
    for argument in arguments:
        for index in argument.values() if isinstance(argument, dict) else (argument,):
            if _is_large(index, 2) and index.size(0) == 2:
                try:
                    backend, reason = routing.choose(backend, index)
                except RuntimeError as error:
                    backend, reason = "scatter", str(error)
                if backend != "scatter" and _is_undisturbed(index):
                    return Run(layer, backend, index)
                reason = reason if backend == "scatter" else "autocast or a dispatch mode is on"
                _report_of(layer).reasons.append(reason)
                return None
    if reports.get() is not None:
        _report_of(layer).reasons.append(reason)
    return None


class _Method(NamedTuple):
    function: Any
    receiver: Deferred


def _each(convert: Callable[[Deferred], Any], value: Any) -> Any:
    """Converts an argument. A list that holds a `Deferred` is a literal, so nobody minds a copy."""
    if type(value) in (list, tuple) and len(value) <= LONGEST_LITERAL and Deferred in map(type, value):
        return type(value)(_each(convert, part) for part in value)
    return convert(value) if type(value) is Deferred else value


_signature = functools.cache(inspect.signature)


class Run:
    def __init__(self, layer: Any, backend: str, like: Tensor) -> None:
        self.layer, self.backend, self._like, self._report = layer, backend, like, _report_of(layer)
        self._steps: Steps | None = None
        self._frames: list[FunctionType] = []  # the functions being followed

    def note(self, reason: str) -> None:
        self._report.reasons.append(reason)

    def defer_rows(self, nodes: Tensor, end: End) -> Deferred | None:
        if 2 * len(nodes) > len(end.index) or nodes.device != end.index.device or not rules.is_finite(nodes):
            return None
        return Deferred.of(Rows(nodes.clone(memory_format=torch.contiguous_format), end), self.note)

    # What rewritten code calls.

    def real(self, value: Any, reason: str = "the rows are used in a way that no rule covers") -> Any:
        return _each(lambda deferred: deferred.real(reason), value)

    def bind(self, value: Any, uses: Iterable[Any]) -> Any:
        """The value for a variable that will have these uses."""
        return self._bind(value, uses, self._frames[-1]) if type(value) is Deferred else value

    def method(self, receiver: Any, name: str) -> Any:
        return _Method(getattr(Tensor, name), receiver) if type(receiver) is Deferred else getattr(receiver, name)

    def operate(self, name: str, left: Any, right: Any) -> Any:
        rows = self._index(left, right) if name == "getitem" else None
        return self.call(getattr(operator, name), left, right) if rows is None else rows

    def call(self, callee: Any, /, *arguments: Any, **options: Any) -> Any:
        if type(callee) is _Method:
            callee, arguments = callee.function, (callee.receiver, *arguments)
        if type(callee) is MethodType and callee.__self__ is self.layer and type(callee.__func__) is FunctionType:
            if is_plumbing(callee.__func__):
                return self._pass_messages(callee, self._reals(callee, arguments, options))
            return self._follow(callee, arguments, options)
        out = self._apply_rule(callee, arguments, options)
        if out is not None:
            return out
        arguments, options = self._reals(callee, arguments, options)
        return callee(*arguments, **options)

    # Calls.

    def _reals(self, callee: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any]:
        def real(value: Deferred) -> Tensor:
            return value.real(f"no rule covers this use of {getattr(callee, '__name__', type(callee).__name__)}")

        return [_each(real, value) for value in arguments], {name: _each(real, options[name]) for name in options}

    def _pass_messages(self, method: MethodType, given: tuple[Any, Any]) -> Any:
        (arguments, options), layer = given, self.layer
        index = arguments[0] if arguments else options.get("edge_index")
        if reason := obstacle(layer):
            self.note(reason)
        elif method.__name__ in ("propagate", "edge_updater"):
            if _is_large(index, 2) and len(index) == 2 and index.device == self._like.device and _is_undisturbed(index):
                outer, self._steps = self._steps, Steps(self, index)
                try:
                    return method.__func__(self._steps, *arguments, **options)
                finally:
                    self._steps = outer
            self.note("some of its edges are few, or are not a plain edge_index")
        return method(*arguments, **options)

    def _follow(self, method: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        function = method.__func__
        rewritten = None if str(function.__module__).startswith("torch.") else rewrite(function.__code__)
        if rewritten is None:
            if not self._frames:
                self.note(f"the source of {function.__name__} is missing, changed or inspects its frame")
            arguments, options = self._reals(method, arguments, options)
            return method(*arguments, **options)

        def bind(value: Any, place: int | str) -> Any:
            if type(value) is not Deferred:
                return self.real(value)
            return self._bind(value, _parameter_uses(function, place), function)

        arguments = tuple(bind(value, place) for place, value in enumerate(arguments))
        options = {name: bind(value, name) for name, value in options.items()}
        made = FunctionType(rewritten.code, function.__globals__, None, function.__defaults__, function.__closure__)
        made.__kwdefaults__ = function.__kwdefaults__
        self._frames.append(function)
        try:
            return made(self.layer, *arguments, **options, **{RUN: self})
        finally:
            self._frames.pop()

    def _rule_for(self, callee: Any) -> Any:
        if id(callee) in rules.RULES:
            return rules.RULES[id(callee)]
        if id(callee) in _STEP_RULES:
            return self._steps and getattr(self._steps, _STEP_RULES[id(callee)])
        if not isinstance(callee, torch.nn.Module):
            return None
        if is_plain_sum(callee):
            return self._steps and self._steps.sum_module
        if type(callee) is torch.nn.LeakyReLU and not (has_hooks(callee) or callee.inplace):
            return functools.partial(rules.leaky_relu, negative_slope=callee.negative_slope)
        plain = plain_parameters(callee)
        return plain and functools.partial(rules.linear, weight=plain[0], bias=plain[1])

    def _apply_rule(self, callee: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if id(callee) in rules.VIEWS and arguments and type(arguments[0]) is Deferred:
            return self._view(callee, arguments, options)
        rule = self._rule_for(callee)
        if not rule or not _is_undisturbed(self._like):
            return None
        operands = [_each(Deferred.operand, value) for value in arguments]
        named = {name: _each(Deferred.operand, value) for name, value in options.items()}
        if callee is torch.cat and operands and type(operands[0]) is tuple:
            operands[0] = list(operands[0])
        has_expression = any(isinstance(value, Expression) for value in (*operands, *named.values()))
        if not (has_expression or callee is torch.cat or id(callee) in _STEP_RULES):
            return None
        try:
            _signature(getattr(rule, "__func__", getattr(rule, "func", rule))).bind(
                *[None] * isinstance(rule, MethodType), *operands, **getattr(rule, "keywords", {}), **named
            )
        except TypeError:  # a form of the operation that the rule does not have
            return None
        out = rule(*operands, **named)
        if not isinstance(out, Tensor):
            return out and Deferred.of(out, self.note)
        if width(out) > NARROW and not isinstance(rule, MethodType):  # a step's rule gives a row for each node
            self.note("it computes a wide row for each edge")
        else:
            self._report.kernels += 1
        return standalone(out)

    def _view(self, callee: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Deferred | None:
        deferred, (rest, options) = arguments[0], self._reals(callee, arguments[1:], options)
        if any(isinstance(value, torch.dtype) for value in (*rest, *options.values())):
            return None
        shape = callee(torch.empty(deferred.shape, device="meta"), *rest, **options).shape
        return deferred.view_as_shape(shape) if shape[:1] == deferred.shape[:1] else None

    def _index(self, nodes: Any, index: Any) -> Deferred | None:
        """`nodes[index]`, written out by the layer."""
        if not (type(index) is Tensor and rules.is_plain(nodes) and width(nodes) > NARROW and _is_large(index, 1)):
            return None
        if nodes.device != self._like.device or not (nodes.is_contiguous() and _is_undisturbed(nodes)):
            return None
        least, most = index.aminmax()
        return self.defer_rows(nodes, End(index.clone(), self.backend)) if least >= 0 and most < len(nodes) else None

    # Whether a variable may stay deferred. Were a rule to use it, and other code to get the real tensor afterwards,
    # that tensor's hooks and gradient would miss the rule's share.

    def _bind(self, value: Deferred, uses: Iterable[Any], function: FunctionType) -> Any:
        uses = set(uses)
        if uses == {RETURNED} or self._are_covered(uses, function, len(self._frames)):
            return value
        return value.real(f"{function.__name__} keeps the rows, or gives them to an operation that has no rule")

    def _are_covered(self, uses: Iterable[Any], function: FunctionType, depth: int) -> bool:
        for use in uses:
            if use == OPERAND:
                continue
            if use in (ESCAPES, RETURNED) or depth > DEEPEST_CALL:
                return False
            callee = self._resolve(use[0], function)
            if type(callee) is MethodType and callee.__self__ is self.layer and type(callee.__func__) is FunctionType:
                inner: Any = callee.__func__
                if is_plumbing(inner) or not self._are_covered(_parameter_uses(inner, use[1]), inner, depth + 1):
                    return False
            elif not self._rule_for(callee):
                return False
        return True

    def _resolve(self, path: tuple[str, ...], function: FunctionType) -> Any:
        """What a dotted name in the function stands for, or None if that depends on its variables."""
        code, (head, *rest) = function.__code__, path
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if head == "super" and "__class__" in cells:
            found: Any = super(cells["__class__"].cell_contents, self.layer)
        elif (head,) == code.co_varnames[:1]:
            found = self.layer
        elif head in (*code.co_varnames, *code.co_cellvars, *cells):
            return None
        else:
            found = function.__globals__.get(head, getattr(builtins, head, None))
        for name in rest:
            found = getattr(found, name, None)
        return found


def _parameter_uses(function: FunctionType, place: int | str) -> Iterable[Any]:
    """Those of a method's argument, by its position after `self` or by its keyword."""
    code, rewritten = function.__code__, rewrite(function.__code__)
    if isinstance(place, int):
        names = code.co_varnames[1 : code.co_argcount][place : place + 1]
    else:
        keywords = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
        names = (place,) if place in keywords else ()
    return rewritten.uses.get(names[0], ()) if rewritten and names else (ESCAPES,)
