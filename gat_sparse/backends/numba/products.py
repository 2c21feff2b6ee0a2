"""Matrix products and sums of rows, each compiled once for all layers.

torch's own write to fresh small pages, and on some AMD processors run at half speed, which made them most of
a step on sparse graphs. oneDNN is as fast as this, but spends half a millisecond on each new number of nodes.
"""

import array
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gat_sparse.backends.numba import processor
from gat_sparse.backends.numba.compiler import subroutine
from gat_sparse.backends.numba.emit import (
    INT32,
    INT64,
    Number,
    Pointer,
    Value,
    Variable,
    integer,
    loop,
    minimum,
    repeat,
)
from gat_sparse.backends.numba.vectors import bits_of, cycle, full, load, padded, register_lanes, spans, store

_ZEROS = array.array("d", [0.0] * 128)


class Matrix(NamedTuple):
    """Element (r, c) is `pointer[r * stride + c]`."""

    pointer: Pointer
    stride: Number

    def at(self, row: Number, column: Number = 0) -> "Matrix":
        return Matrix(self.pointer + (row * self.stride + column), self.stride)


def tile_width(width: int, element: Any) -> int:
    """Cuts `width` columns into even tiles, each as wide as leaves registers for several rows of sums."""
    lanes = register_lanes(element)
    vectors, most = -(-width // lanes), processor.REGISTERS // 8
    tiles = 1 if vectors == most + 1 else -(-vectors // most)
    return min(width, -(-vectors // tiles) * lanes)


def tile_parts(width: int, element: Any) -> list[tuple[int, int]]:
    """The offset and size of each of a tile's vectors."""
    lanes = register_lanes(element)
    return [(offset, min(lanes, width - offset)) for offset in range(0, width, lanes)]


def tiles(width: int, element: Any) -> Iterator[tuple[Any, int]]:
    """The first column and the width of each tile."""
    return spans(width, tile_width(width, element))


def multiply(out: Matrix, left: Matrix, right: Matrix, shape: tuple[Number, Number, int], **options: Any) -> None:
    """`out = left @ right + plus` for one tile, of `shape` (rows, terms, width). `left` may be `transposed`.

    With a `period`, each element of `left` is that many values, which repeat along the columns of `right`.
    """
    (rows, terms, width), period = shape, options.get("period", 1)
    plus = options.get("plus") or zeros(out.pointer.element)
    steps = (period, left.stride) if options.get("transposed") else (left.stride, period)
    strides = map(integer, (out.stride, plus.stride, *steps, right.stride, rows, terms))
    _multiply(width, period, out.pointer, plus.pointer, left.pointer, right.pointer, *strides)


def zeros(element: Any) -> Matrix:
    return Matrix(Pointer(INT64(_ZEROS.buffer_info()[0]), element), 0)


@subroutine
def _multiply(
    width: int, period: int, out: Pointer, plus: Pointer, left: Pointer, right: Pointer, *numbers: Value
) -> None:
    out_stride, plus_stride, row_step, term_step, right_stride, rows, terms = numbers
    parts = tile_parts(width, out.element)
    spare = 1 if "fma" in processor.FEATURES or processor.REGISTERS > 16 else 2
    height = min(8, (processor.REGISTERS - spare - len(parts)) // len(parts))
    for first in loop(0, rows, height):
        block = [minimum(first + k, rows - 1) for k in range(height)]  # past the end, the last row is repeated
        lefts = [left + row * row_step for row in block]
        sums = [[Variable(full(out.element, padded(count), 0)) for _, count in parts] for _ in block]
        for term in loop(0, terms):
            factors = [load(right + (term * right_stride + offset), count) for offset, count in parts]
            for row_left, totals in zip(lefts, sums, strict=True):
                element = load(row_left + term * term_step, period)
                for total, factor in zip(totals, factors, strict=True):
                    total.value += factor * cycle(element, factor.type.count)
        results = [
            (out + (row * out_stride + offset), total.value + load(plus + (row * plus_stride + offset), count), count)
            for row, totals in zip(block, sums, strict=True)
            for total, (offset, count) in zip(totals, parts, strict=True)
        ]
        for result in results:
            store(*result)


def add_rows(out: Pointer, rows: Matrix, count: Number, width: Number) -> None:
    """Adds the sum of `count` rows to `out`."""
    _add_rows(out, rows.pointer, *map(integer, (rows.stride, count, width)))


@subroutine
def _add_rows(out: Pointer, rows: Pointer, stride: Value, count: Value, width: Value) -> None:
    start, lanes = integer(0), register_lanes(out.element)
    for size in (4 * lanes, min(4, lanes), 1):
        stop = width // size * size
        for column in loop(start, stop, size):
            total = Variable(full(out.element, size, 0))
            for row in loop(0, count):
                total.value += load(rows + (row * stride + column), size)
            store(out + column, load(out + column, size) + total.value)
        start = stop


@subroutine
def all_finite(values: Pointer, count: Value) -> Value:
    start, flaws = integer(0), Variable(0)
    for size in (2 * register_lanes(values.element), 1):
        stop = count // size * size
        for offset in loop(start, stop, size):
            vector = load(values + offset, size)
            flaws.value |= bits_of(vector - vector != 0)
        start = stop
    return flaws.value == 0


@subroutine
def all_zero(values: Pointer, count: Value) -> Value:
    """Stops at the first that is not."""
    offset, flaws = Variable(0), Variable(0)
    for size in (2 * register_lanes(values.element), 1):
        for _ in repeat(lambda size=size: (offset.value + size <= count) & (flaws.value == 0)):
            flaws.value = bits_of(load(values + offset.value, size) != 0)
            offset.value += size
    return flaws.value == 0


@functools.cache
def _table(places: tuple[int, ...]) -> "array.array[int]":
    return array.array("i", places)


def rearrange(packed: Pointer, places: Sequence[int], step: Number, given: Matrix, columns: Number, back: bool) -> None:
    """Copies element (r, c) of a caller's matrix to `packed[places[r] + c * step]`, or `back` from there."""
    table = Pointer(INT64(_table(tuple(places)).buffer_info()[0]), INT32)
    _rearrange(back, packed, table, given.pointer, *map(integer, (step, given.stride, len(places), columns)))


@subroutine
def _rearrange(back: bool, packed: Pointer, places: Pointer, given: Pointer, *numbers: Value) -> None:
    step, stride, rows, columns = numbers
    start = integer(0)
    for size in (16, 1):  # a cache line of each of the caller's rows at a time
        stop = columns // size * size
        for first in loop(start, stop, size):
            for row in loop(0, rows):
                here, there = given + (row * stride + first), packed + (places[row] + first * step)
                for column in range(size):
                    if back:
                        here[column] = there[column * step]
                    else:
                        there[column * step] = here[column]
        start = stop
