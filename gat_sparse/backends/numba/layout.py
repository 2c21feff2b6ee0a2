"""How kernels keep feature rows in vectors.

A vector holds a few channels of a group of heads, with the head changing fastest. A vector of per-head values,
repeated to fill its lanes, then fits every vector of the row, and sums over channels are mostly plain additions.
Rows are padded with zeros to whole vectors, so edge loops need no masks.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gat_sparse.backends.numba import processor
from gat_sparse.backends.numba.emit import FLOAT64, Number, Pointer, Value, Variable, loop, on_stack, size_of
from gat_sparse.backends.numba.kernel import Stages
from gat_sparse.backends.numba.vectors import (
    concatenate,
    cycle,
    deinterleave,
    full,
    interleave,
    load,
    padded,
    register_lanes,
    shuffle,
    store,
    sum_cycles,
)

MOST_UNROLLED = 12  # a group with more vectors is walked in a loop, with its sums in memory


class Row:
    """A group's vectors in memory, indexed by number."""

    def __init__(self, pointer: Pointer, lanes: int, vectors: int) -> None:
        self.pointer, self.lanes, self.vectors = pointer, lanes, vectors

    def __getitem__(self, vector: Number) -> Value:
        return load(self.pointer + vector * self.lanes, self.lanes)

    def __setitem__(self, vector: Number, value: Value) -> None:
        store(self.pointer + vector * self.lanes, value)

    def each(self) -> Iterator[Any]:
        return each(self.vectors)


class HeadRow(Row):
    """`count` per-head values in memory, as one vector in which they repeat every `period` lanes."""

    def __init__(self, pointer: Pointer, lanes: int, period: int, count: int) -> None:
        super().__init__(pointer, lanes, 1)
        self.period, self.count = period, count

    def __getitem__(self, _: Number) -> Value:
        return cycle(load(self.pointer, self.count, self.period), self.lanes)

    def __setitem__(self, _: Number, value: Value) -> None:
        store(self.pointer, value, self.count)


def each(vectors: int) -> Iterator[Any]:
    """The numbers of a row's vectors."""
    looped = 0 if vectors <= MOST_UNROLLED else vectors // 4 * 4
    for first in loop(0, looped, 4):
        yield from (first + k for k in range(4))
    yield from range(looped, vectors)


def _cost(heads: int, channels: int, lanes: int, period: int) -> float:
    """Roughly the cycles an edge takes: each group pays for its softmax, and more for sums that leave the registers."""
    vectors = -(-channels * period // lanes)
    spilled = max(0, vectors - processor.REGISTERS // 4)
    return -(-heads // period) * (5 + (lanes // period).bit_length() / 2 + vectors + spilled / 2)


class Layout:
    """Rows of `heads` x `channels`, as `groups` groups of `period` heads, with `vectors` vectors each."""

    lanes: int
    period: int

    def __init__(self, heads: int, channels: int, element: Any, like: "Layout | None" = None) -> None:
        """Per-head vectors of the layout that it is `like` fit this one too."""
        self.heads, self.channels, self.element = heads, channels, element
        lanes = self.lanes = like.lanes if like else min(register_lanes(element), padded(heads) * padded(channels))
        periods = [1 << k for k in range(lanes.bit_length()) if heads % (1 << k) == 0 or 1 << k == padded(heads)]
        period = self.period = (
            like.period if like else min(periods, key=functools.partial(_cost, heads, channels, lanes))
        )
        self.groups, self.vectors = -(-heads // period), -(-channels * period // lanes)
        self.group_heads, self.group_width = min(heads, period), self.vectors * lanes
        self.width = self.groups * self.group_width
        self.positions = tuple(
            head // period * self.group_width + channel * period + head % period
            for head in range(heads)
            for channel in range(channels)
        )
        self.is_plain = self.positions == tuple(range(self.width))  # whether the caller's rows will do

    def each(self) -> Iterator[Any]:
        return each(self.vectors)

    def full(self, scalar: Number) -> Value:
        return full(self.element, self.lanes, scalar)

    def row(self, rows: Pointer, node: Number, group: Number) -> Row:
        return Row(rows + (node * self.width + group * self.group_width), self.lanes, self.vectors)

    def per_head(self, values: Pointer, index: Number, group: Number) -> Row:
        """Of a caller's [count, heads]."""
        return HeadRow(values + (index * self.heads + group * self.period), self.lanes, self.period, self.group_heads)

    def padded_per_head(self, values: Pointer) -> Row:
        return HeadRow(values, self.lanes, self.period, self.period)

    def variables(self, stages: Stages, vectors: int, initial: float | None = 0.0) -> Row:
        """A row that LLVM can keep in registers if it is short."""
        count = vectors * self.lanes
        if vectors <= MOST_UNROLLED:
            row = Row(on_stack(self.element, count, self.lanes * size_of(self.element)), self.lanes, vectors)
        else:
            row = Row(stages.scratch(self.element, count), self.lanes, vectors)
        for vector in row.each() if initial is not None else ():
            row[vector] = self.full(initial)
        return row

    def sum_channels(self, term: Callable[[Any], Value]) -> Value:
        """By head, over all the vectors `term(k)`."""
        return self._sum(map(term, self.each()))

    def _sum(self, terms: Iterator[Value]) -> Value:
        """Several chains of additions overlap, and lose less to rounding."""
        chains = 1 if self.vectors <= 4 else 2 if self.vectors <= MOST_UNROLLED else 4
        totals = [Variable(self.full(0)) for _ in range(chains)]
        for k, term in enumerate(terms):
            totals[k % chains].value += term
        return sum_cycles(functools.reduce(Value.__add__, (total.value for total in totals)), self.period)

    def sum_products(self, first: Row, second: Row) -> Value:
        return self.sum_channels(lambda vector: first[vector] * second[vector])

    def sum_products_exactly(self, first: Row, second: Row) -> Value:
        """In fp64 if the rows are long: for a sum that all of a target's edges subtract, whose error adds up."""
        if self.vectors <= MOST_UNROLLED:
            return self.sum_products(first, second)
        total = Variable(zeros := full(FLOAT64, self.lanes, 0))
        for vector in self.each():
            total.value += first[vector].to(zeros.type) * second[vector].to(zeros.type)
        return sum_cycles(total.value, self.period).to(self.full(0).type)

    def join(self, per_head: Sequence[Value]) -> Value:
        """One vector with several edges' per-head values, so that one `exp` serves them all."""
        joined, lanes = per_head[0], range(self.lanes)
        for k, values in enumerate(per_head[1:], 1):
            joined = shuffle(joined, (lane + self.lanes * (lane // self.period == k) for lane in lanes), values)
        return joined

    def split(self, joined: Value, count: int) -> list[Value]:
        """Undoes `join`."""
        if count == 1:
            return [joined]
        return [
            shuffle(joined, (k * self.period + lane % self.period for lane in range(self.lanes))) for k in range(count)
        ]

    def sum_heads(self, vector: Value) -> Value:
        """By channel."""
        for _ in range(self.period.bit_length() - 1):
            vector = functools.reduce(Value.__add__, deinterleave(vector, 2))
        return vector

    def shared(self, channels: Pointer) -> Iterator[tuple[Any, Any, int, Value]]:
        """Vectors of a row that all heads share: each one's number, first channel, count of channels and value."""
        run = self.lanes // self.period
        whole, rest = divmod(self.channels, run)
        for vector, count in itertools.chain(((k, run) for k in each(whole)), [(whole, rest)] * (rest > 0)):
            values = load(channels + vector * run, count, run)
            yield vector, vector * run, count, shuffle(values, (lane // self.period for lane in range(self.lanes)))

    def sum_shared(self, row: Row, channels: Pointer) -> Value:
        """By head, `row` times a row that all heads share."""
        return self._sum(row[vector] * values for vector, _, _, values in self.shared(channels))

    def _blocks(self) -> Iterator[tuple[Any, int, int]]:
        """Runs of channels that fill a vector for each head: the first channel, their number, and their vectors."""
        whole = self.channels // self.lanes
        for block in range(whole) if self.vectors <= MOST_UNROLLED else loop(0, whole):
            yield block * self.lanes, self.lanes, self.period
        if self.channels % self.lanes:
            yield whole * self.lanes, self.channels % self.lanes, self.vectors - whole * self.period

    def pack(self, source: Pointer, head_step: int, row: Row) -> None:
        """Fills `row` from the caller's form, in which the group's heads are `head_step` apart."""
        for channel, count, vectors in self._blocks():
            lanes = max(padded(count), self.lanes // self.period)
            heads = [load(source + (channel + head * head_step), count, lanes) for head in range(self.group_heads)]
            mixed = interleave(heads + [full(self.element, lanes, 0)] * (self.period - self.group_heads))
            for k in range(vectors):
                row[channel // self.lanes * self.period + k] = shuffle(
                    mixed, range(k * self.lanes, (k + 1) * self.lanes)
                )

    def unpack(self, row: Row) -> Iterator[tuple[Any, int, list[Value]]]:
        """Runs of channels in the caller's form: the first channel, their number, and a vector for each head."""
        for channel, count, vectors in self._blocks():
            parts = [row[channel // self.lanes * self.period + k] for k in range(vectors)]
            mixed = concatenate(parts + [self.full(0)] * (padded(vectors) - vectors))
            yield channel, count, deinterleave(mixed, self.period)[: self.group_heads]

    def in_callers_rows(self, rows: Pointer, node: Number, group: Number) -> Pointer:
        return rows + (node * self.heads + group * self.period) * self.channels

    def write(self, row: Row, destination: Pointer) -> None:
        for channel, count, heads in self.unpack(row):
            for head, values in enumerate(heads):
                store(destination + (channel + head * self.channels), values, count)
