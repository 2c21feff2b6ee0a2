"""A fixed-width vector type for Numba. LLVM splits it into whatever registers the CPU has.

Arithmetic and comparisons take two vectors, or a vector and then a scalar. Arguments called `lanes`,
`times` and `width` must be compile-time constants. Nothing here checks bounds.

Every vector has a power of two of lanes, because LLVM takes any other apart into scalars. Loads pad with zeros.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from gat_sparse.backends.numba.llvm import (
    I32,
    I64,
    Value,
    broadcast,
    concatenate,
    load_lanes,
    padded,
    prefetch_bytes,
    shuffle,
    store_lanes,
)

FUSED = ("contract",)  # the one fast-math flag that leaves NaN and inf alone

primitive = intrinsic(prefer_literal=True)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager[vector.dtype].get_value_type(), vector.lanes))


def _as_vector(context: Any, builder: Any, value: Value, kind: Any, vector: Vector) -> Value:
    if isinstance(kind, Vector):
        return value
    return broadcast(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)


# Operators.


def _define_operator(function: Any, on_floats: Any, on_integers: Any, compares: bool) -> None:
    @type_callable(function)
    def _type(_context: Any) -> Any:
        def result(left: Value, right: Value) -> Value:
            if isinstance(left, Vector) and (right == left or isinstance(right, types.Number)):
                return Vector(types.boolean, left.lanes) if compares else left
            return None

        return result

    @lower_builtin(function, Vector, types.Any)
    def _lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        vector, other = signature.args
        emit = on_floats if isinstance(vector.dtype, types.Float) else on_integers
        return emit(builder, arguments[0], _as_vector(context, builder, arguments[1], other, vector))


_B = ir.IRBuilder
for _functions, _on_floats, _on_integers in [
    ((operator.add, operator.iadd), _B.fadd, _B.add),
    ((operator.sub,), _B.fsub, _B.sub),
    ((operator.mul, operator.imul), _B.fmul, _B.mul),
    ((operator.truediv,), _B.fdiv, None),
    ((operator.xor,), None, _B.xor),
    ((operator.rshift,), None, _B.lshr),
]:
    for _function in _functions:
        _define_operator(_function, _on_floats and functools.partial(_on_floats, flags=FUSED), _on_integers, False)

for _function, _symbol in [(operator.gt, ">"), (operator.ge, ">="), (operator.eq, "==")]:
    _define_operator(
        _function,
        lambda builder, left, right, symbol=_symbol: builder.fcmp_ordered(symbol, left, right),
        lambda builder, left, right, symbol=_symbol: builder.icmp_signed(symbol, left, right),
        True,
    )


@type_callable(operator.add)
def _type_offset(_context: Any) -> Any:
    def result(pointer: Value, offset: Value) -> Value:
        return pointer if isinstance(pointer, types.CPointer) and isinstance(offset, types.Integer) else None

    return result


@lower_builtin(operator.add, types.CPointer, types.Integer)
def _lower_offset(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
    return builder.gep(arguments[0], [context.cast(builder, arguments[1], signature.args[1], types.int64)])


# Memory.


@primitive
def given(_typing: Any, pointer: Value) -> Value:
    """Whether an optional buffer is present."""
    return types.boolean(pointer), lambda _c, builder, _s, arguments: cgutils.is_not_null(builder, arguments[0])


@primitive
def absent(_typing: Any, like: Value) -> Value:
    return like(like), lambda context, *_: context.get_constant_null(like)


@primitive
def load(_typing: Any, pointer: Value, lanes: Value) -> Value:
    vector = Vector(pointer.dtype, padded(lanes.literal_value))

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Value:
        return load_lanes(builder, arguments[0], context.get_value_type(vector), lanes.literal_value)

    return vector(pointer, lanes), emit


@primitive
def store(_typing: Any, pointer: Value, vector: Value, lanes: Value) -> Value:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        store_lanes(builder, arguments[0], arguments[1], lanes.literal_value)

    return types.void(pointer, vector, lanes), emit


@primitive
def prefetch(_typing: Any, pointer: Value, lanes: Value) -> Value:
    size = lanes.literal_value * pointer.dtype.bitwidth // 8
    return types.void(pointer, lanes), lambda _c, builder, _s, arguments: prefetch_bytes(builder, arguments[0], size)


@primitive
def gather(_typing: Any, pointer: Value, stride: Value, entries: Value, times: Value, lanes: Value) -> Value:
    """Joins `load(pointer + entries[2 * k] * stride, lanes)`, for k below `times`."""
    part = Vector(pointer.dtype, padded(lanes.literal_value))

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Value:
        base, step, first = arguments[:3]
        kind, parts = context.get_value_type(part), []
        for k in range(times.literal_value):
            index = builder.sext(builder.load(builder.gep(first, [I64(2 * k)])), I64)
            address = builder.gep(base, [builder.mul(index, step)])
            parts.append(load_lanes(builder, address, kind, lanes.literal_value))
        return concatenate(builder, parts)

    result = Vector(pointer.dtype, times.literal_value * part.lanes)
    return result(pointer, types.int64, entries, times, lanes), emit


# Moving lanes.


@primitive
def full(_typing: Any, like: Value, scalar: Value, lanes: Value) -> Value:
    """`scalar` in every lane, in the element type of the pointer or vector `like`."""
    vector = Vector(like.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Value:
        return _as_vector(context, builder, arguments[1], scalar, vector)

    return vector(like, scalar, lanes), emit


def _rearrangement(pick: Callable[[int, int], list[int]]) -> Value:
    @primitive
    def rearrange(_typing: Any, vector: Value, times: Value) -> Value:
        picks = pick(vector.lanes, times.literal_value)
        result = Vector(vector.dtype, len(picks))
        return result(vector, times), lambda _c, builder, _s, arguments: shuffle(builder, arguments[0], picks)

    return rearrange


cycle = _rearrangement(lambda lanes, times: list(range(lanes)) * times)  # a b -> a b a b
stretch = _rearrangement(lambda lanes, times: [k // times for k in range(lanes * times)])  # a b -> a a b b
every = _rearrangement(lambda lanes, times: list(range(0, lanes, times)))  # a b c d -> a c


@primitive
def lane_numbers(_typing: Any, lanes: Value) -> Value:
    numbers = ir.Constant(ir.VectorType(I32, lanes.literal_value), list(range(lanes.literal_value)))
    return Vector(types.int32, lanes.literal_value)(lanes), lambda *_: numbers


@primitive
def where(_typing: Any, mask: Value, chosen: Value, otherwise: Value) -> Value:
    """`chosen` is a vector; `otherwise` may be a scalar."""

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Value:
        return builder.select(*arguments[:2], _as_vector(context, builder, arguments[2], otherwise, chosen))

    return chosen(mask, chosen, otherwise), emit


# Reductions and functions.


def _larger(builder: Any, left: Value, right: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", right, left), right, left)


def _add(builder: Any, left: Value, right: Value) -> Value:
    return builder.fadd(left, right)


@primitive
def maximum(_typing: Any, left: Value, right: Value) -> Value:
    """A NaN in `right` is passed over."""
    return left(left, right), lambda _c, builder, _s, arguments: _larger(builder, *arguments)


def _halve(builder: Any, value: Value, lanes: int, combine: Callable[..., Value]) -> Value:
    while (count := value.type.count) > lanes:
        halves = range(count // 2), range(count // 2, count)
        value = combine(builder, *(shuffle(builder, value, half) for half in halves))
    return value


def _fold(combine: Callable[..., Value]) -> Value:
    @primitive
    def fold(_typing: Any, vector: Value, lanes: Value) -> Value:
        """Halves a vector until it has `lanes` lanes: undoes `cycle` by a power of two."""
        count = lanes.literal_value
        result = Vector(vector.dtype, count)
        return result(vector, lanes), lambda _c, builder, _s, arguments: _halve(builder, arguments[0], count, combine)

    return fold


fold_max, fold_sum = _fold(_larger), _fold(_add)


@primitive
def sum_runs(_typing: Any, vector: Value, width: Value) -> Value:
    """The sum of each run of `width` lanes, a power of two. Shuffles within 128 bits are the cheap ones."""
    runs, register, quarter = vector.lanes // width.literal_value, *(n // vector.dtype.bitwidth for n in (512, 128))

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Value:
        value, owners = arguments[0], [lane // width.literal_value for lane in range(vector.lanes)]
        while (count := len(owners)) > max(runs, register):
            if count // runs > register:  # add a run's registers
                low, gap = [lane for lane in range(count) if lane // register % 2 == 0], register
            elif owners[0] == owners[1]:  # add neighbours, interleaving two registers
                low = sorted(range(0, count, 2), key=lambda lane: (lane // (2 * register), lane % register // quarter))
                gap = 1
            else:
                break
            value = builder.fadd(shuffle(builder, value, low), shuffle(builder, value, [lane + gap for lane in low]))
            owners = [owners[lane] for lane in low]
        in_turns = sorted(range(len(owners)), key=lambda lane: (owners[:lane].count(owners[lane]), owners[lane]))
        return _halve(builder, shuffle(builder, value, in_turns), runs, _add)

    return Vector(vector.dtype, runs)(vector, width), emit


@primitive
def sum_lanes(_typing: Any, vector: Value) -> Value:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Value:
        return builder.extract_element(_halve(builder, arguments[0], 1, _add), I32(0))

    return vector.dtype(vector), emit


@primitive
def exp(_typing: Any, vector: Value) -> Value:
    """exp of values up to 0, to within 2 eps. What would be subnormal becomes 0; NaN stays NaN."""
    bits = vector.dtype.bitwidth
    mantissa, degree, floor = (23, 7, -86.0) if bits == 32 else (52, 13, -707.0)
    ln2_high, ln2_low = 0.693145751953125, 1.4286068203094173e-06

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Value:
        x, floats, integers = arguments[0], arguments[0].type, ir.VectorType(ir.IntType(bits), vector.lanes)

        def constant(value: float, kind: Any = floats) -> Value:
            return ir.Constant(kind, [value] * vector.lanes)

        def multiply_add(left: Value, right: Value, term: Value) -> Value:
            return builder.fadd(builder.fmul(left, right, flags=FUSED), term, flags=FUSED)

        # Adding this leaves round(x / ln 2), plus the exponent's bias, in the low bits.
        magic = constant(1.5 * 2**mantissa + 2 ** (bits - mantissa - 2) - 1)
        shifted = multiply_add(x, constant(1 / math.log(2)), magic)
        power = builder.fsub(shifted, magic)
        rest = multiply_add(power, constant(-ln2_low), multiply_add(power, constant(-ln2_high), x))
        # The even and the odd terms make two short chains, which the processor works on at once.
        square, terms = builder.fmul(rest, rest), [constant(1 / math.factorial(k)) for k in range(degree, -1, -1)]
        odd, even = (functools.reduce(lambda a, b: multiply_add(a, square, b), terms[k::2]) for k in (0, 1))
        series = multiply_add(odd, rest, even)
        scale = builder.shl(builder.bitcast(shifted, integers), constant(mantissa, integers))
        result = builder.fmul(series, builder.bitcast(scale, floats))
        return builder.select(builder.fcmp_ordered("<", x, constant(floor)), constant(0.0), result)

    return vector(vector), emit
