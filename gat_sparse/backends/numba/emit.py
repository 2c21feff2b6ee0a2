"""Lets ordinary Python write a kernel: operators and loops here emit LLVM instructions instead of computing.

Python's own `if` and `for` run once, while the kernel is written, and `when` and `loop` run in the kernel.
Numba's front end would spend seconds on typing what this emits in milliseconds.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

BYTE, INT32, INT64, FLOAT32, FLOAT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType(), ir.DoubleType()
ADDRESS = BYTE.as_pointer()
Number = Any  # a `Value`, or a Python number


def size_of(element: Any) -> int:
    return {BYTE: 1, INT32: 4, FLOAT32: 4}.get(element, 8)


class Scope:
    """A function that is being written. A value of an enclosing scope reaches it through its first argument."""

    stack: list["Scope"] = []  # noqa: RUF012  (`jit` holds a lock while it is in use)

    def __init__(self, function: Any, reserved: int = 0) -> None:
        self.function, self.reserved = function, reserved
        self.entry, self.builder = (ir.IRBuilder(function.append_basic_block()) for _ in range(2))
        self.entry.position_before(self.entry.branch(self.builder.block))
        self.captured: dict[int, tuple[Value, Any]] = {}

    def __enter__(self) -> "Scope":
        Scope.stack.append(self)
        return self

    def __exit__(self, *_: Any) -> None:
        Scope.stack.pop()

    def capture(self, value: "Value") -> Any:
        if id(value) not in self.captured:
            address = field(self.entry, self.function.args[0], self.reserved + len(self.captured), value.type)
            self.captured[id(value)] = value, self.entry.load(address)
        return self.captured[id(value)][1]


def field(emitter: Any, block: Any, index: int, kind: Any) -> Any:
    """The address of one of a block's 8-byte fields."""
    return emitter.bitcast(emitter.gep(emitter.bitcast(block, ADDRESS), [INT64(8 * index)]), kind.as_pointer())


def builder() -> Any:
    return Scope.stack[-1].builder


def intrinsic(name: str, result: Any, arguments: Sequence[Any]) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder().call(cgutils.get_or_insert_function(builder().module, signature, name), arguments)


def element_of(kind: Any) -> Any:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def suffix_of(kind: Any) -> str:
    return (f"v{kind.count}" if isinstance(kind, ir.VectorType) else "") + element_of(kind).intrinsic_name


@functools.cache
def constant(kind: Any, number: float) -> Any:
    """Kept, since llvmlite takes long to format a vector."""
    return kind([kind.element(number)] * kind.count if isinstance(kind, ir.VectorType) else number)


@functools.cache
def lane_list(numbers: tuple[int, ...]) -> Any:
    return ir.Constant(ir.VectorType(INT32, len(numbers)), list(numbers))


def convert(value: Number, kind: Any) -> Any:
    """`value` as an LLVM value of `kind`. A scalar fills every lane."""
    if not isinstance(value, Value):
        return constant(kind, value)
    held, emitter = value.ir, builder()
    if held.type == kind:
        return held
    if isinstance(kind, ir.VectorType) and not isinstance(held.type, ir.VectorType):
        single = emitter.insert_element(
            constant(ir.VectorType(kind.element, 1), 0), convert(value, kind.element), INT32(0)
        )
        return emitter.shuffle_vector(single, single, lane_list((0,) * kind.count))
    old, new = element_of(held.type), element_of(kind)
    if isinstance(old, ir.IntType) and isinstance(new, ir.IntType):
        return (emitter.trunc if old.width > new.width else emitter.zext if old.width == 1 else emitter.sext)(
            held, kind
        )
    if isinstance(old, ir.IntType):
        return emitter.sitofp(held, kind)
    return (emitter.fpext if new == FLOAT64 else emitter.fptrunc)(held, kind)


def common_type(*values: Number) -> Any:
    """A vector's if there is one, else a float's, else the first value's."""
    kinds = [value.type for value in values if isinstance(value, Value)] or [INT64]
    return max(kinds, key=lambda kind: (isinstance(kind, ir.VectorType), not isinstance(kind, ir.IntType)))


def _operator(on_integers: str, on_floats: str | None = None, reflected: bool = False) -> Any:
    def apply(*operands: Number) -> "Value":
        kind = common_type(*operands)
        left, right = (convert(operand, kind) for operand in operands[:: -1 if reflected else 1])
        is_float = not isinstance(element_of(kind), ir.IntType)
        if on_integers in ("<", "<=", ">", ">=", "==", "!="):
            compare = builder().fcmp_unordered if on_integers == "!=" else builder().fcmp_ordered
            return Value((compare if is_float else builder().icmp_signed)(on_integers, left, right))
        result = Value(getattr(builder(), str(on_floats) if is_float else on_integers)(left, right))
        result.factors = (left, right) if is_float and on_floats == "fmul" else None
        return result

    return apply


class Value:
    """A scalar or a vector. `//`, `%` and `>>` take their operands as unsigned.

    Only a product that is added is fused, so that every kernel rounds one formula in the same way.
    """

    factors: tuple[Any, Any] | None = None

    def __init__(self, held: Any) -> None:
        self._held, self._scope, self.type = held, Scope.stack[-1], held.type

    @property
    def ir(self) -> Any:
        scope = Scope.stack[-1]
        return self._held if scope is self._scope else scope.capture(self)

    def to(self, kind: Any) -> "Value":
        return Value(convert(self, kind))

    def __add__(self, other: Number) -> "Value":
        for product, term in ((other, self), (self, other)):
            fresh = isinstance(product, Value) and product._scope is Scope.stack[-1]
            if fresh and product.factors and product.type == common_type(self, other):
                arguments = [*product.factors, convert(term, product.type)]
                return Value(intrinsic(f"llvm.fmuladd.{suffix_of(product.type)}", product.type, arguments))
        return self._add(other)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is written: use `when` or `where`")

    def __invert__(self) -> "Value":
        return Value(builder().not_(self.ir))

    _add, __radd__ = _operator("add", "fadd"), __add__
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", True)
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operator, ("<", "<=", ">", ">=", "==", "!="))


def integer(number: Number) -> Value:
    return Value(convert(number, INT64))


def where(condition: Value, chosen: Number, otherwise: Number) -> Any:
    if isinstance(chosen, Pointer):
        return Pointer(builder().select(condition.ir, chosen.ir, otherwise.ir), chosen.element)
    kind = common_type(chosen, otherwise)
    return Value(builder().select(condition.ir, convert(chosen, kind), convert(otherwise, kind)))


def maximum(first: Number, second: Number) -> Value:
    """A NaN in `second` is passed over."""
    return where(second > first, second, first)


def minimum(first: Number, second: Number) -> Value:
    return where(second < first, second, first)


class Pointer(Value):
    """Indexing reads and writes scalars. Integers are read as int64."""

    def __init__(self, held: Any, element: Any) -> None:
        cast = builder().inttoptr if isinstance(held.type, ir.IntType) else builder().bitcast
        super().__init__(cast(held, element.as_pointer()))
        self.element = element

    def __add__(self, offset: Number) -> "Pointer":
        if isinstance(offset, int) and offset == 0:
            return self
        return Pointer(builder().gep(self.ir, [convert(offset, INT64)]), self.element)

    def __getitem__(self, index: Number) -> Value:
        value = Value(builder().load((self + index).ir))
        return value.to(INT64) if isinstance(self.element, ir.IntType) else value

    def __setitem__(self, index: Number, value: Number) -> None:
        builder().store(convert(value, self.element), (self + index).ir)

    def of(self, element: Any) -> "Pointer":
        return Pointer(self.ir, element)

    def take_next(self) -> Value:
        """Adds one, atomically, and gives the earlier count."""
        return Value(builder().atomic_rmw("add", self.ir, INT64(1), "monotonic"))


def on_stack(element: Any, count: int, align: int = 8) -> Pointer:
    slot = Scope.stack[-1].entry.alloca(ir.ArrayType(element, count))
    slot.align = align
    return Pointer(slot, element)


class Variable:
    """A value that loops and branches can change."""

    def __init__(self, initial: Number) -> None:
        self._kind = common_type(initial)
        self._slot = Scope.stack[-1].entry.alloca(self._kind)
        self.value = initial

    @property
    def value(self) -> Any:
        return Value(builder().load(self._slot))

    @value.setter
    def value(self, value: Number) -> None:
        builder().store(convert(value, self._kind), self._slot)


def call(address: Number, result: Any, *arguments: Value) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder().inttoptr(convert(address, INT64), signature.as_pointer())
    return Value(builder().call(function, [argument.ir for argument in arguments]))


@contextlib.contextmanager
def when(condition: Value, likely: bool | None = None) -> Iterator[None]:
    with builder().if_then(condition.ir, likely):
        yield


def _keep_rolled(branch: Any) -> None:
    """Kernels unroll and vectorise by hand. LLVM's own attempts would triple the time to compile."""
    module = builder().module
    hints = [
        module.add_metadata(["llvm.loop.unroll.disable"]),
        module.add_metadata(["llvm.loop.isvectorized", INT32(1)]),
    ]
    node = ir.MDValue(module, hints, name=str(len(module.metadata)))
    node.operands = (node, *hints)
    branch.set_metadata("llvm.loop", node)


def repeat(condition: Any, vectorise: bool = False) -> Iterator[None]:
    """A loop that runs while `condition()` holds."""
    emitter = builder()
    head, body, end = (emitter.append_basic_block() for _ in range(3))
    emitter.branch(head)
    emitter.position_at_end(head)
    emitter.cbranch(condition().ir, body, end)
    emitter.position_at_end(body)
    yield
    branch = emitter.branch(head)
    if not vectorise:
        _keep_rolled(branch)
    emitter.position_at_end(end)


def loop(start: Number, stop: Number, step: Number = 1, vectorise: bool = False) -> Iterator[Any]:
    """`range`, in the kernel. Its body is written once, so it cannot `break` or `continue`."""
    if all(isinstance(bound, int) for bound in (start, stop, step)) and stop - start <= step:
        yield from range(start, stop, step)
        return
    index = Variable(start)
    for _ in repeat(lambda: index.value < stop, vectorise):
        yield index.value
        index.value += step
