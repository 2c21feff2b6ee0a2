"""Vectors: memory, moving lanes, and `exp`. Nothing here checks bounds.

Every vector has a power of two of lanes, because LLVM takes any other apart into scalars. Loads pad with zeros.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir

from gat_sparse.backends.numba import processor
from gat_sparse.backends.numba.emit import (
    BYTE,
    INT32,
    INT64,
    Number,
    Pointer,
    Value,
    builder,
    constant,
    convert,
    integer,
    intrinsic,
    lane_list,
    loop,
    size_of,
    where,
)

CACHE_LINE = 64


def padded(lanes: int) -> int:
    return 1 << (lanes - 1).bit_length()


def register_lanes(element: Any) -> int:
    return processor.VECTOR_BYTES // size_of(element)


def full(element: Any, lanes: int, scalar: Number) -> Value:
    return Value(convert(scalar, ir.VectorType(element, lanes)))


def lane_numbers(numbers: Iterable[int]) -> Value:
    return Value(lane_list(tuple(numbers)))


def shuffle(first: Value, lanes: Iterable[int], second: Value | None = None) -> Value:
    """Picks lanes from `first`, followed by `second` (zeros by default)."""
    picks = tuple(lanes)
    if picks == tuple(range(first.type.count)):
        return first
    other = constant(first.type, 0) if second is None else second.ir
    return Value(builder().shuffle_vector(first.ir, other, lane_list(picks)))


def cycle(vector: Value, lanes: int) -> Value:
    """a b -> a b a b"""
    return shuffle(vector, (lane % vector.type.count for lane in range(lanes)))


def concatenate(vectors: Sequence[Value]) -> Value:
    """There must be a power of two of them."""
    if len(vectors) == 1:
        return vectors[0]
    left, right = concatenate(vectors[: len(vectors) // 2]), concatenate(vectors[len(vectors) // 2 :])
    return shuffle(left, range(2 * left.type.count), right)


def interleave(vectors: Sequence[Value]) -> Value:
    """(a b) (c d) -> a c b d"""
    if len(vectors) == 1:
        return vectors[0]
    even, odd = interleave(vectors[::2]), interleave(vectors[1::2])
    count = even.type.count
    return shuffle(even, (lane // 2 + lane % 2 * count for lane in range(2 * count)), odd)


def deinterleave(vector: Value, parts: int) -> list[Value]:
    """Undoes `interleave`."""
    if parts == 1:
        return [vector]
    even, odd = (deinterleave(shuffle(vector, range(k, vector.type.count, 2)), parts // 2) for k in range(2))
    return [part for pair in zip(even, odd, strict=True) for part in pair]


def sum_cycles(vector: Value, period: int) -> Value:
    """In each lane, the sum of the lanes that are a multiple of `period` away."""
    gap = vector.type.count // 2
    vector = Value(vector.ir)  # were a product fused here, the two halves would round differently
    while gap >= period:
        vector, gap = vector + shuffle(vector, (lane ^ gap for lane in range(vector.type.count))), gap // 2
    return vector


def bits_of(mask: Value) -> Value:
    """A bit for each lane."""
    bits = builder().bitcast(mask.ir, ir.IntType(mask.type.count))
    return Value(bits if mask.type.count == 64 else builder().zext(bits, INT64))


def trailing_zeros(bits: Value) -> Value:
    return Value(intrinsic("llvm.cttz.i64", INT64, [bits.ir, ir.IntType(1)(0)]))


def _parts(count: int) -> Iterator[tuple[int, int]]:
    """Powers of two that add up to `count`, with their offsets. Not every processor has masked loads."""
    done = 0
    while done < count:
        size = 1 << (count - done).bit_length() - 1
        yield done, size
        done += size


def load(pointer: Pointer, count: int, lanes: int | None = None) -> Value:
    """`count` elements, in a vector of `lanes`."""
    lanes, vector = lanes or padded(count), None
    for offset, size in _parts(count):
        address = (pointer + offset).of(ir.VectorType(pointer.element, size))
        part = Value(builder().load(address.ir, align=size_of(pointer.element)))
        part = shuffle(part, (min(lane, size) for lane in range(lanes)))
        picks = (lanes + lane - offset if offset <= lane < offset + size else lane for lane in range(lanes))
        vector = part if vector is None else shuffle(vector, picks, part)
    assert vector is not None
    return vector


def store(pointer: Pointer, vector: Value, count: int | None = None) -> None:
    for offset, size in _parts(count or vector.type.count):
        part = shuffle(vector, range(offset, offset + size))
        builder().store(part.ir, (pointer + offset).of(part.type).ir, align=size_of(pointer.element))


def spans(count: int, lanes: int) -> Iterator[tuple[Any, int]]:
    """The offset and the size of each vector that a run of `count` elements takes."""
    for offset in loop(0, count // lanes * lanes, lanes):
        yield offset, lanes
    if count % lanes:
        yield count // lanes * lanes, count % lanes


def clear(pointer: Pointer, count: Number) -> None:
    size = integer(count) * size_of(pointer.element)
    intrinsic("llvm.memset.p0i8.i64", ir.VoidType(), [pointer.of(BYTE).ir, BYTE(0), size.ir, ir.IntType(1)(0)])


def prefetch(pointer: Pointer, count: int) -> None:
    """Into the L2 cache, since with L1 as the goal a Zen 4 processor still waits for rows of large graphs."""
    size, start = count * size_of(pointer.element), pointer.of(BYTE)
    straddles = size % CACHE_LINE and CACHE_LINE % size
    size = min(size, 16 * CACHE_LINE)  # the processor's own prefetcher follows a longer row
    for offset in [*range(0, size, CACHE_LINE), *([size - 1] if straddles else [])]:
        intrinsic("llvm.prefetch.p0i8", ir.VoidType(), [(start + offset).ir, INT32(0), INT32(2), INT32(1)])


def exp(x: Value) -> Value:
    """exp of values up to 80, to within 2 eps. What would be subnormal becomes 0; NaN stays NaN."""
    bits = 8 * size_of(x.type.element)
    mantissa, degree, floor = (23, 7, -86.0) if bits == 32 else (52, 13, -707.0)
    ln2_high, ln2_low = 0.693145751953125, 1.4286068203094173e-06

    # Adding this leaves round(x / ln 2), plus the exponent's bias, in the low bits.
    magic = 1.5 * 2**mantissa + 2 ** (bits - mantissa - 2) - 1
    shifted = x * (1 / math.log(2)) + magic
    power = shifted - magic
    rest = x + power * -ln2_high + power * -ln2_low
    # The even and the odd terms make two short chains, which the processor works on at once.
    square, terms = rest * rest, [1 / math.factorial(k) for k in range(degree, -1, -1)]
    odd, even = (functools.reduce(lambda total, term: square * total + term, terms[k::2]) for k in (0, 1))
    exponent = Value(builder().bitcast(shifted.ir, ir.VectorType(ir.IntType(bits), x.type.count))) << mantissa
    return where(x < floor, 0.0, (odd * rest + even) * Value(builder().bitcast(exponent.ir, x.type)))


class Ops:
    """What a `Score` may call."""

    where = staticmethod(where)

    @staticmethod
    def leaky_relu(values: Value, slope: Value) -> Value:
        return where(values > 0, values, values * slope)
