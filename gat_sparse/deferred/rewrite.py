"""Recompiles a function so that its operations go through a `Run`, and finds what becomes of each value."""

import ast
import functools
import inspect
import linecache
import threading
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

RUN = "_run_"  # the keyword argument that a rewritten function gains
LONGEST_LITERAL = 8  # of the lists that may hold deferred values

# A use is one of these, or (the dotted name of a callee, the argument's position or keyword).
ESCAPES, OPERAND, RETURNED = "escapes", "operand", "returned"
Uses = frozenset[Any]
_NONE: Uses = frozenset()
_ESCAPES, _OPERAND, _RETURNED = (frozenset([use]) for use in (ESCAPES, OPERAND, RETURNED))

QUERIES = frozenset(["shape", "ndim", "dtype", "device", "size", "dim"])
METHODS = frozenset(["view", "reshape", "unsqueeze", "squeeze", "flatten", "sum", "mul", "matmul"])
_OPERATORS = {ast.Add: "add", ast.Mult: "mul", ast.Div: "truediv", ast.MatMult: "matmul"}
_READS_FRAMES = frozenset(["locals", "vars", "dir", "eval", "exec", "globals", "breakpoint", "set_trace", "f_locals"])
_compiling = threading.Lock()  # neither `catch_warnings` nor the parser is safe among threads
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp, ast.NamedExpr)
_FOLLOWED = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return, ast.If, ast.Assert, ast.Raise)


class Rewritten(NamedTuple):
    code: CodeType
    uses: dict[str, Uses]  # of each parameter that has any


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _path(node: ast.expr) -> tuple[str, ...] | None:
    if isinstance(node, ast.Attribute):
        head = _path(node.value)
        return head and (*head, node.attr)
    if isinstance(node, ast.Call) and _path(node.func) == ("super",) and not node.args:
        return ("super",)
    return (node.id,) if isinstance(node, ast.Name) else None


def _ask(method: str, *arguments: Any, at: ast.AST, keywords: Any = ()) -> Any:
    values = [value if isinstance(value, ast.AST) else ast.Constant(value) for value in arguments]
    function = ast.Attribute(ast.Name(RUN, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(function, values, list(keywords)), at)  # type: ignore[arg-type]


class _Rewriter:
    """Walks backwards, so that at each assignment `later` holds every use that the value can still have."""

    def __init__(self, function: ast.FunctionDef) -> None:
        self.later: dict[str, Uses] = {}
        self.pinned: set[str] = set()  # never deferred: loops, closures and the like are not analysed
        for node in (node for statement in function.body for node in ast.walk(statement)):
            if isinstance(node, _SCOPES) or (isinstance(node, ast.stmt) and not isinstance(node, _FOLLOWED)):
                self.pinned |= _names(node)
            if isinstance(node, ast.Global | ast.Nonlocal):
                self.pinned |= set(node.names)

    def note(self, name: str, uses: Uses) -> None:
        self.later[name] = self.later.get(name, _NONE) | uses

    def merge(self, branch: dict[str, Uses]) -> None:
        for name, uses in branch.items():
            self.note(name, uses)

    def block(self, statements: list[ast.stmt]) -> None:
        for statement in reversed(statements):
            self.statement(statement)

    def statement(self, node: Any) -> None:
        targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
        name = targets[0].id if len(targets) == 1 and isinstance(targets[0], ast.Name) else None
        if isinstance(node, ast.If):
            after = dict(self.later)
            self.block(node.body)
            taken, self.later = self.later, after
            self.block(node.orelse)
            self.merge(taken)
            node.test = self.real(node.test)
        elif isinstance(node, ast.For):
            after = dict(self.later)
            self.block(node.body)
            self.merge(after)
        elif isinstance(node, ast.Return) and node.value is not None:
            self.later = {}
            node.value = self.value(node.value, _RETURNED)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value and name and name not in self.pinned:
            uses = self.later.pop(name, _NONE)
            node.value = _ask("bind", self.value(node.value, uses), tuple(uses), at=node.value)
        elif isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Mult | ast.Add) and name:
            node.value = self.real(node.value)  # a `Deferred` does these itself
        elif isinstance(node, _FOLLOWED):
            for variable in {variable for target in filter(None, targets) for variable in _names(target)}:
                self.note(variable, _ESCAPES)
            for field in ("value", "test", "msg", "exc", "cause"):
                if getattr(node, field, None) is not None:
                    setattr(node, field, self.real(getattr(node, field)))

    def real(self, node: Any) -> Any:
        """An expression that never gives a `Deferred`."""
        found = self.value(node, _ESCAPES)
        return _ask("real", found, at=node) if isinstance(found, ast.Call | ast.IfExp) else found

    def value(self, node: Any, uses: Uses) -> Any:
        """An expression that may give a `Deferred`, which will have these uses."""
        if isinstance(node, ast.Name):
            self.note(node.id, uses)
        elif isinstance(node, ast.IfExp):
            node.body, node.orelse = self.value(node.body, uses), self.value(node.orelse, uses)
            node.test = self.real(node.test)
        elif isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            operands = self.value(node.left, _OPERAND), self.value(node.right, _OPERAND)
            return _ask("operate", _OPERATORS[type(node.op)], *operands, at=node)
        elif isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Name | ast.Subscript):
            return _ask("operate", "getitem", self.real(node.value), self.real(node.slice), at=node)
        elif isinstance(node, ast.Attribute) and node.attr in QUERIES:
            node.value = self.value(node.value, _NONE)  # a `Deferred` answers these itself
        elif isinstance(node, ast.Compare) and _is_none_test(node):
            node.left = self.value(node.left, _NONE)
        elif isinstance(node, ast.Call) and _path(node.func) != ("super",):
            return self.call(node, uses)
        elif not isinstance(node, _SCOPES):
            for field, child in ast.iter_fields(node):
                if isinstance(child, list):
                    setattr(node, field, [self.real(part) if isinstance(part, ast.expr) else part for part in child])
                elif isinstance(child, ast.expr):
                    setattr(node, field, self.real(child))
        return node

    def call(self, node: ast.Call, result_uses: Uses) -> Any:
        path, function = _path(node.func), node.func
        if isinstance(function, ast.Attribute) and function.attr in METHODS:
            own_uses = result_uses if function.attr == "flatten" else _OPERAND  # it can return the tensor itself
            function = _ask("method", self.value(function.value, own_uses), function.attr, at=function)
        else:
            function = self.real(function)
        if any(isinstance(argument, ast.Starred) for argument in node.args):
            path = None  # positions are unknown

        def argument(value: Any, place: int | str | None) -> Any:
            if path is None or place is None:
                return self.real(value)
            uses = frozenset([(path, place)])
            if path[-1] == "cat" and isinstance(value, ast.List | ast.Tuple) and len(value.elts) <= LONGEST_LITERAL:
                value.elts = [self.value(part, uses) for part in value.elts]
                return value
            return self.value(value, uses)

        for keyword in node.keywords:
            keyword.value = argument(keyword.value, keyword.arg)
        arguments = [argument(value, place) for place, value in enumerate(node.args)]
        return _ask("call", function, *arguments, at=node, keywords=node.keywords)


def _is_none_test(node: ast.Compare) -> bool:
    compared = node.comparators[0]
    is_none = isinstance(compared, ast.Constant) and compared.value is None
    return is_none and len(node.ops) == 1 and isinstance(node.ops[0], ast.Is | ast.IsNot)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _compile(statements: list[ast.stmt], like: CodeType) -> CodeType | None:
    module = compile(ast.fix_missing_locations(ast.Module(statements, [])), like.co_filename, "exec", dont_inherit=True)
    place = like.co_name, like.co_firstlineno
    return next((code for code in _nested(module) if (code.co_name, code.co_firstlineno) == place), None)


def _first_line(node: Any) -> int:
    return min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])


@functools.lru_cache(maxsize=1024)
def rewrite(code: CodeType) -> Rewritten | None:
    """None unless the function's source is at hand and compiles to exactly this code."""
    if code.co_flags & _SUSPENDS or any(_READS_FRAMES.intersection(part.co_names) for part in _nested(code)):
        return None
    line = code.co_firstlineno
    with _compiling, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the file gave its warnings when it was imported
        try:
            whole = ast.parse("".join(linecache.getlines(code.co_filename))).body
            alone = [node for node in whole if _first_line(node) <= line <= (node.end_lineno or 0)]
            # A notebook compiles a cell one statement at a time, which can give other bytecode.
            statements = next((body for body in (whole, alone) if _compile(body, code) == code), [])
        except (SyntaxError, ValueError):
            return None
        for node in (node for statement in statements for node in ast.walk(statement)):
            if isinstance(node, ast.FunctionDef) and (node.name, _first_line(node)) == (code.co_name, line):
                rewriter = _Rewriter(node)
                rewriter.block(node.body)
                node.args.kwonlyargs.append(ast.arg(RUN))
                node.args.kw_defaults.append(None)
                made = _compile(statements, code)
                uses = rewriter.later | dict.fromkeys(rewriter.pinned, _ESCAPES)
                return Rewritten(made, uses) if made is not None and made.co_freevars == code.co_freevars else None
    return None
