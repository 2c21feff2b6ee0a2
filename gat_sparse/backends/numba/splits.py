"""Which edges a task walks.

A long row is split: a first piece, then a tail cut at multiples of the chunk size, so `slot // chunk` names each
piece of a tail and nothing has to be planned. The tails are walked first and leave their sums in memory.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from gat_sparse.backends.numba.compiler import subroutine
from gat_sparse.backends.numba.emit import (
    FLOAT64,
    Number,
    Pointer,
    Value,
    Variable,
    integer,
    loop,
    maximum,
    minimum,
    repeat,
    when,
    where,
)
from gat_sparse.backends.numba.kernel import Stages, count_tasks
from gat_sparse.backends.numba.layout import Layout, Row
from gat_sparse.backends.numba.vectors import exp

CHUNK = 2048  # rows with more edges are split between tasks
TASK_SIZE = 1 << 17  # about how many values a task gathers
MOST_TASKS = 512
ROW_COST = 4  # the work of starting and finishing a row, in edges
AHEAD = 16  # how many edges ahead rows are prefetched


class CSR(NamedTuple):
    ptr: Pointer
    entries: Pointer
    rows: Value

    def last_row_before(self, limit: Value, row_cost: int) -> Value:
        """The last row, counting the one past the end, that has at most `limit` work before it."""
        row, span = Variable(0), Variable(self.rows + 1)
        for _ in repeat(lambda: span.value > 1):
            middle = row.value + span.value // 2
            row.value = where(self.ptr[middle] + middle * row_cost <= limit, middle, row.value)
            span.value -= span.value // 2
        return row.value

    def work(self) -> Value:
        return self.ptr[self.rows] + self.rows * ROW_COST

    def rows_of(self, task: Value, tasks: Value) -> tuple[Value, Value]:
        """A range with an even share of the work."""
        first, last = (self.last_row_before(self.work() * end // tasks, ROW_COST) for end in (task, task + 1))
        return first, last

    def entry(self, slot: Value) -> tuple[Value, Value]:
        """The node at the other end, and the edge id."""
        return self.entries[2 * slot], self.entries[2 * slot + 1]


class Piece(NamedTuple):
    row: Value
    start: Value
    stop: Value


class Walk:
    """One pass over a CSR, in which each piece has `cells` vectors of sums for each group of heads."""

    def __init__(
        self,
        stages: Stages,
        csr: CSR,
        layout: Layout,
        sizes: tuple[Value, Value],
        cells: int,
        most: Number = MOST_TASKS,
    ) -> None:
        self.stages, self.csr, self.layout, self.cells = stages, csr, layout, cells
        self.chunk, task_size = sizes
        self._row_tasks = count_tasks(csr.work() * max(32, layout.width), task_size, most)
        has_tails = csr.ptr[csr.rows + 1] > self.chunk
        self._chunks = where(has_tails, (csr.ptr[csr.rows] + self.chunk - 1) // self.chunk, 0)
        self.count = self._row_tasks + minimum(self._chunks, self._row_tasks)  # of all the tasks
        self._partial = stages.temporary(layout.element, self._chunks * (layout.groups * cells * layout.lanes))

    def tasks(self) -> Iterator[Value]:
        """Their numbers. `pieces` gives those of the current one."""
        for phase in loop(integer(0), 2):
            self._tails = phase == 0
            self._tasks = where(self._tails, self.count - self._row_tasks, self._row_tasks)
            for task in self.stages.parallel(self._tasks):
                self._task = task
                yield where(self._tails, task + self._row_tasks, task)

    def pieces(self) -> Iterator[Piece]:
        csr, chunk, tails = self.csr, self.chunk, self._tails
        rows = csr.rows_of(self._task, self._tasks)
        first, last = (where(tails, self._chunks * (self._task + k) // self._tasks, rows[k]) for k in range(2))
        for number in loop(first, last):
            row = Variable(number)
            with when(tails, likely=False):
                row.value = csr.last_row_before(number * chunk, 0)
            begin, end = csr.ptr[row.value], csr.ptr[row.value + 1]
            start, stop = where(tails, number * chunk, begin), Variable(end)
            with when(end - begin > chunk, likely=False):
                stop.value = minimum(end, where(tails, start + chunk, (start + 2 * chunk - 1) // chunk * chunk))
            self._end = end
            with when(~tails | (start >= begin + chunk), likely=True):
                yield Piece(row.value, start, stop.value)

    def edges(self, piece: Piece) -> Iterator[tuple[tuple[Value, Value], tuple[Value, Value]]]:
        """Each entry, and one further on to prefetch for."""
        for slot in loop(piece.start, piece.stop):
            yield self.csr.entry(slot), self.csr.entry(slot + AHEAD)

    def batches(self, piece: Piece, size: int) -> Iterator[list[tuple[tuple[Value, Value], tuple[Value, Value]]]]:
        """What `edges` gives, `size` at a time, and then the rest one by one."""
        rest = piece.stop - (piece.stop - piece.start) % size
        for slot in loop(piece.start, rest, size):
            yield [(self.csr.entry(slot + k), self.csr.entry(slot + (k + AHEAD))) for k in range(size)]
        for edge in self.edges(piece._replace(start=rest)) if size > 1 else ():
            yield [edge]

    @contextlib.contextmanager
    def first_pieces(self) -> Iterator[None]:
        with when(~self._tails, likely=True):
            yield

    @contextlib.contextmanager
    def whole_rows(self, piece: Piece, group: Number, sums: Sequence[Row], relative: bool = False) -> Iterator[None]:
        """A branch that is taken once for each row, with the `sums` of all its pieces.

        If they are `relative`, the first is a logit, and the others are in units of its `exp`.
        """
        lanes, size = self.layout.lanes, self.cells * self.layout.lanes
        stride = self.layout.groups * size
        with when(self._tails | (piece.stop < self._end), likely=False):
            own = self.stages.scratch(self.layout.element, size)
            stored = where(self._tails, self._partial + (piece.start // self.chunk * stride + group * size), own)
            self._copy(sums, stored, False)
            with when(~self._tails):
                first, count = piece.stop // self.chunk, (self._end - piece.stop + self.chunk - 1) // self.chunk
                tail = self._partial + (first * stride + group * size)
                _merge(lanes, relative, own, tail, count, integer(stride), integer(self.cells))
                self._copy(sums, own, True)
        with self.first_pieces():
            yield

    def _copy(self, sums: Sequence[Row], pointer: Pointer, back: bool) -> None:
        offset = 0
        for row in sums:
            stored = Row(pointer + offset * row.lanes, row.lanes, row.vectors)
            source, destination = (stored, row) if back else (row, stored)
            for vector in row.each():
                destination[vector] = source[vector]
            offset += row.vectors
        assert offset == self.cells


@subroutine
def _merge(
    lanes: int, relative: bool, first: Pointer, tail: Pointer, count: Value, stride: Value, cells: Value
) -> None:
    """Adds the sums of a tail's pieces to those of the first piece, in order and in fp64."""
    own, wide = Row(first, lanes, 0), ir.VectorType(FLOAT64, lanes)

    def pieces() -> Iterator[Row]:
        return (Row(tail + k * stride, lanes, 0) for k in loop(0, count))

    def scaled(piece: Row, cell: Value) -> Any:
        return piece[cell].to(wide) * piece[0].to(wide) if relative else piece[cell].to(wide)

    if relative:  # each piece's logit becomes its factor
        row_max = Variable(own[0])
        for piece in pieces():
            row_max.value = maximum(row_max.value, piece[0])
        own[0] = exp(own[0] - row_max.value)
        for piece in pieces():
            piece[0] = exp(piece[0] - row_max.value)
    for cell in loop(int(relative), cells):
        total = Variable(scaled(own, cell))
        for piece in pieces():
            total.value += scaled(piece, cell)
        own[cell] = total.value.to(own[0].type)
    if relative:
        own[0] = row_max.value
