"""Products that skip the zeros of bag-of-words features, which usually arrive dense.

They are right at any density, as long as the other factor is finite.
"""

from gat_sparse.backends.numba.compiler import subroutine
from gat_sparse.backends.numba.emit import Pointer, Value, Variable, loop, repeat, where
from gat_sparse.backends.numba.products import tile_parts
from gat_sparse.backends.numba.vectors import bits_of, full, load, padded, spans, store, trailing_zeros

FEWEST_FEATURES = 128
DENSEST = 8  # a row is worth it with one nonzero in this many


@subroutine
def list_nonzeros(features: int, row: Pointer, columns: Pointer, masks: Pointer) -> Value:
    """Writes the columns of a row's nonzeros and returns their number. No branch depends on a single one.

    `masks` is scratch memory for `features // 32 + 4` integers.
    """
    blocks = Variable(0)
    for first, count in spans(features, 64):
        bits = bits_of(load(row + first, count) != 0)
        masks[2 * blocks.value], masks[2 * blocks.value + 1] = bits, first
        blocks.value += where(bits != 0, 1, 0)
    found, block, left = Variable(0), Variable(0), Variable(masks[0])
    for _ in repeat(lambda: block.value < blocks.value):
        columns[found.value] = masks[2 * block.value + 1] + trailing_zeros(left.value)
        rest = left.value & (left.value - 1)
        block.value += where(rest == 0, 1, 0)
        found.value, left.value = found.value + 1, where(rest == 0, masks[2 * block.value], rest)
    return found.value


@subroutine
def gather_rows(
    width: int, out: Pointer, plus: Pointer, row: Pointer, columns: Pointer, count: Value, right: Pointer, stride: Value
) -> None:
    """`out = row @ right + plus` for one tile."""
    parts = tile_parts(width, out.element)
    totals = [Variable(full(out.element, padded(size), 0)) for _, size in parts]
    for k in loop(0, count):
        column = columns[k]
        for total, (offset, size) in zip(totals, parts, strict=True):
            total.value += load(right + (column * stride + offset), size) * row[column]
    for total, (offset, size) in zip(totals, parts, strict=True):
        store(out + offset, total.value + load(plus + offset, size), size)


@subroutine
def scatter_rows(
    width: int, out: Pointer, stride: Value, row: Pointer, columns: Pointer, count: Value, right: Pointer
) -> None:
    """`out += outer(row, right)` for one tile."""
    parts = tile_parts(width, out.element)
    factors = [load(right + offset, size) for offset, size in parts]
    for k in loop(0, count):
        column = columns[k]
        scalar = row[column]
        for factor, (offset, size) in zip(factors, parts, strict=True):
            cell = out + (column * stride + offset)
            store(cell, load(cell, size) + factor * scalar, size)
