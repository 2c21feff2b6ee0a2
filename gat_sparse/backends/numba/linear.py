"""A layer's projections of one `x`, written straight into the kernels' layout, and their gradients."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gat_sparse.backends.numba import nonzeros
from gat_sparse.backends.numba.emit import (
    INT32,
    INT64,
    Pointer,
    Value,
    Variable,
    integer,
    loop,
    maximum,
    minimum,
    repeat,
    when,
)
from gat_sparse.backends.numba.kernel import Stages, count_tasks
from gat_sparse.backends.numba.products import (
    Matrix,
    add_rows,
    all_finite,
    all_zero,
    multiply,
    rearrange,
    tile_parts,
    tile_width,
    tiles,
    zeros,
)
from gat_sparse.backends.numba.vectors import clear, load, store

PANEL = 96  # nodes that are worked on together, so that their rows stay in the cache
TASK_SIZE = 1 << 19  # multiply-adds
MOST_SHARES = 64  # ranges of nodes in the backward pass, each with its own share of the weights' gradients
SMALL_SHARES = 1 << 17  # elements that the shares may take, however few the nodes
BLOCK_SIZE = 1 << 16  # elements of a share that one task works on


class Linear(NamedTuple):
    """Output column c of `F.linear(x, weight, bias)` is column `positions[c]` of `rows`."""

    weight: Pointer
    bias: Pointer | None
    rows: Matrix  # the result, or its gradient
    positions: Sequence[int]
    d_weight: Pointer | None = None
    d_bias: Pointer | None = None

    @property
    def width(self) -> int:
        return self.rows.stride

    def by_tile(self, features: int) -> tuple[int, list[int]]:
        """The tile's width, and where each column starts in a transposed weight that is stored tile after tile."""
        tile = tile_width(self.width, self.weight.element)
        return tile, [place // tile * tile * features + place % tile for place in self.positions]

    def padded_width(self) -> int:
        tile = tile_width(self.width, self.weight.element)
        return -(-self.width // tile) * tile


def panels(start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
    """The first node and the number of nodes of each."""
    for first in loop(start, stop, PANEL):
        yield first, minimum(stop - first, PANEL)


def pack_vector(stages: Stages, given: Pointer, positions: Sequence[int], width: int, features: int = 1) -> Pointer:
    """A caller's [len(positions), features] as [features, width]."""
    packed = stages.temporary(given.element, features * width)
    for _ in stages.serial():
        clear(packed, features * width)
        rearrange(packed, positions, width, Matrix(given, features), features, False)
    return packed


class _Skipper:
    """Decides, panel by panel, whether to skip the zeros of `features` columns of `x`."""

    def __init__(self, stages: Stages, features: int) -> None:
        self.features, self.possible = features, features >= nonzeros.FEWEST_FEATURES
        if self.possible:
            self.columns, self._masks = stages.scratch(INT32, features), stages.scratch(INT64, features // 32 + 4)

    def list(self, row: Pointer) -> Value:
        return nonzeros.list_nonzeros(self.features, row, self.columns, self._masks)

    def routes(self, panel: Matrix, count: Value, is_safe: Any) -> Iterator[bool]:
        """Whether to skip, for each branch that it opens. Two rows stand for the panel."""
        if not self.possible:
            yield False
            return
        skips = Variable(
            self.list(panel.pointer) + self.list(panel.at(count // 2).pointer) < 2 * self.features // nonzeros.DENSEST
        )
        with when(skips.value):
            skips.value = is_safe()
        for route in (True, False):
            with when(skips.value if route else ~skips.value):
                yield route


class Projection:
    """The forward pass. Making one packs the weights."""

    def __init__(self, stages: Stages, x: Matrix, linears: Sequence[Linear]) -> None:
        self.stages, self.x, self.linears, features, element = stages, x, linears, x.stride, x.pointer.element
        self.work = features * sum(linear.width for linear in linears)  # a node's
        self.weights = [stages.temporary(element, features * linear.padded_width()) for linear in linears]
        self.biases = [
            zeros(element).pointer
            if linear.bias is None
            else pack_vector(stages, linear.bias, linear.positions, linear.width)
            for linear in linears
        ]
        self.flawed = stages.temporary(INT64, 1)
        for _ in stages.serial():
            self.flawed[0] = 0
            for linear, packed in zip(linears, self.weights, strict=True):
                if len(linear.positions) < linear.width:
                    clear(packed, features * linear.padded_width())
        block = features if self.work < 1 << 15 else 64
        for task in stages.parallel(-(-features // block), block < features):
            first, size = task * block, minimum(integer(features) - task * block, block)
            for linear, packed in zip(linears, self.weights, strict=True):
                tile, places = linear.by_tile(features)
                rearrange(packed + first * tile, places, tile, Matrix(linear.weight + first, features), size, False)
                if features >= nonzeros.FEWEST_FEATURES:
                    share = len(linear.positions)
                    with when(all_finite(linear.weight + first * share, size * share) == 0):
                        self.flawed[0] = 1

    def run(self, first: Value, count: Value) -> None:
        """For a panel of nodes."""
        features, x = self.x.stride, self.x.at(first)
        skipper = _Skipper(self.stages, features)
        for skips in skipper.routes(x, count, lambda: self.flawed[0] == 0):
            for node in loop(0, count) if skips else [0]:
                row = x.at(node).pointer
                found = skipper.list(row) if skips else None
                for linear, packed, bias in zip(self.linears, self.weights, self.biases, strict=True):
                    tile = tile_width(linear.width, row.element)
                    for column, width in tiles(linear.width, row.element):
                        out, right = linear.rows.at(first + node, column), Matrix(packed + column * features, tile)
                        plus = Matrix(bias if linear.bias is None else bias + column, 0)
                        if skips:
                            arguments = row, skipper.columns, found, right.pointer, integer(tile)
                            nonzeros.gather_rows(width, out.pointer, plus.pointer, *arguments)
                        else:
                            multiply(out, x, right, (count, features, width), plus=plus)


def _count_shares(nodes: Value, features: int, width: int, blocks: int) -> Value:
    """A power of two, which threads split evenly, and few enough to take less memory than the rows."""
    fitting = maximum(nodes * (features + width) // 8, SMALL_SHARES) // (features * width)
    most = minimum(minimum(nodes // PANEL, fitting), MOST_SHARES)
    wanted, shares = count_tasks(nodes * (features * width), blocks * TASK_SIZE, most), Variable(1)
    for _ in repeat(lambda: 2 * shares.value <= wanted):
        shares.value *= 2
    return shares.value


def linear_backward(stages: Stages, x: Matrix, nodes: Value, linears: Sequence[Linear], d_x: Pointer | None) -> None:
    """A task has a range of the nodes and a block of the features, for both `d_x` and the weights' gradients."""
    features, element = x.stride, x.pointer.element
    total_width, x_tile = sum(linear.width for linear in linears), tile_width(features, element)
    blocks = -(-features // max(x_tile, BLOCK_SIZE // total_width))
    block = min(features, -(-features // (blocks * x_tile)) * x_tile)
    blocks = -(-features // block)
    count = _count_shares(nodes, features, total_width, blocks)

    # A share has each transposed weight's gradient, tile after tile, then each bias's.
    starts, size = [], 0
    for linear in linears:
        starts.append((size, size + features * linear.padded_width()))
        size += (features + 1) * linear.padded_width()
    shares = Matrix(stages.temporary(element, count * size), size)
    weights = [_pack_by_features(stages, linear, features) for linear in linears if d_x is not None]

    for task in stages.parallel(count * blocks):
        share, first_feature = task // blocks, task % blocks * block
        mine, start, stop = shares.at(share).pointer, nodes * share // count, nodes * (share + 1) // count
        breadth = minimum(features - first_feature, block)
        for linear, (weight_start, bias_start) in zip(linears, starts, strict=True):
            tile = tile_width(linear.width, element)
            for column in loop(0, linear.width, tile):
                clear(mine + (weight_start + column * features + first_feature * tile), breadth * tile)
            with when(first_feature == 0):
                clear(mine + bias_start, linear.padded_width())

        for first, rows in _live_panels(x, linears, (start, stop), d_x, (first_feature, breadth)):
            for linear, (_, bias_start) in zip(linears, starts, strict=True):
                if linear.d_bias is not None:
                    with when(first_feature == 0):
                        add_rows(mine + bias_start, linear.rows.at(first), rows, linear.width)
            if d_x is not None:
                for column in loop(first_feature, first_feature + breadth, x_tile):
                    out = Matrix(d_x, features).at(first, column)
                    for width in _widths(features - column, x_tile, features):
                        for k, (linear, weight) in enumerate(zip(linears, weights, strict=True)):
                            right = Matrix(weight + column * linear.width, x_tile)
                            shape = rows, linear.width, width
                            multiply(out, linear.rows.at(first), right, shape, plus=out if k else None)
            learning = [
                (linear._replace(rows=linear.rows.at(first)), mine + weight_start)
                for linear, (weight_start, _) in zip(linears, starts, strict=True)
                if linear.d_weight is not None
            ]
            for width in _widths(breadth, block, features) if learning else ():
                _add_weight_gradients(stages, x.at(first, first_feature), (rows, first_feature, width), learning)

    _add_shares(stages, shares, count, features, list(zip(linears, starts, strict=True)))


def _live_panels(
    x: Matrix, linears: Sequence[Linear], nodes: tuple[Value, Value], d_x: Pointer | None, block: tuple[Value, Value]
) -> Iterator[tuple[Value, Value]]:
    """Leaves out panels whose gradient is zero, as it is for the outer hops of a sampled batch, unless inf * 0 is due.

    It clears their part of `d_x`, in a `block` of features given by its first and their number.
    """
    for first, rows in panels(*nodes):
        zero = sum(all_zero(linear.rows.at(first).pointer, rows * linear.width) for linear in linears)
        is_idle = Variable(zero == len(linears))
        with when(is_idle.value, likely=False):
            factors = [(x.at(first).pointer, rows * x.stride)]
            if d_x is not None:  # nothing else is a product with the weights
                factors += [(linear.weight, integer(len(linear.positions) * x.stride)) for linear in linears]
            is_idle.value = sum(all_finite(*factor) for factor in factors) == len(factors)
        if d_x is not None:
            with when(is_idle.value, likely=False):
                for row in loop(first, first + rows):
                    clear(Matrix(d_x, x.stride).at(row, block[0]).pointer, block[1])
        with when(~is_idle.value):
            yield first, rows


def _widths(left: Value, whole: int, total: int) -> Iterator[int]:
    """Branches on whether a piece of `total` is a `whole` one or the shorter last."""
    if total % whole == 0:
        yield whole
        return
    for width, applies in ((whole, left >= whole), (total % whole, left < whole)):
        with when(applies):
            yield width


def _pack_by_features(stages: Stages, linear: Linear, features: int) -> Pointer:
    """The weight as [width, tile] for each tile of features."""
    tile = tile_width(features, linear.weight.element)
    count = -(-features // tile)
    packed = stages.temporary(linear.weight.element, count * tile * linear.width)
    for task in stages.parallel(count, features * linear.width >= 1 << 15):
        part, first = packed + task * (tile * linear.width), task * tile
        if len(linear.positions) < linear.width:
            clear(part, tile * linear.width)
        places, size = [place * tile for place in linear.positions], minimum(integer(features) - first, tile)
        rearrange(part, places, 1, Matrix(linear.weight + first, features), size, False)
    return packed


def _add_weight_gradients(
    stages: Stages, x: Matrix, extent: tuple[Value, Value, int], learning: Sequence[tuple[Linear, Pointer]]
) -> None:
    """Adds `x.T @ rows` to each linear's share, for a panel of nodes and a block of features."""
    (rows, first_feature, breadth), element = extent, x.pointer.element
    skipper = _Skipper(stages, breadth)

    def is_safe() -> Any:
        return sum(all_finite(linear.rows.pointer, rows * linear.width) for linear, _ in learning) == len(learning)

    for skips in skipper.routes(x, rows, is_safe):
        for node in loop(0, rows) if skips else [0]:
            row = x.at(node).pointer
            found = skipper.list(row) if skips else None
            for linear, share in learning:
                tile = tile_width(linear.width, element)
                for column, width in tiles(linear.width, element):
                    out, right = Matrix(share + column * x.stride, tile).at(first_feature), linear.rows.at(node, column)
                    if skips:
                        arguments = integer(tile), row, skipper.columns, found, right.pointer
                        nonzeros.scatter_rows(width, out.pointer, *arguments)
                    else:
                        right = _compact(stages, right, rows, width) if linear.width > 2 * tile else right
                        multiply(out, x, right, (breadth, rows, width), plus=out, transposed=True)


def _compact(stages: Stages, matrix: Matrix, rows: Value, width: int) -> Matrix:
    """A copy of a tile of wide rows, which would all fall into a few sets of the cache."""
    copy = Matrix(stages.scratch(matrix.pointer.element, PANEL * width), width)
    for row in loop(0, rows):
        for offset, count in tile_parts(width, copy.pointer.element):
            store(copy.at(row, offset).pointer, load(matrix.at(row, offset).pointer, count), count)
    return copy


def _add_shares(
    stages: Stages, shares: Matrix, count: Value, features: int, placed: Sequence[tuple[Linear, tuple[int, int]]]
) -> None:
    """Adds the others to the first share, and writes that in the caller's form."""
    others, is_large = shares.at(1).pointer, shares.stride * count >= 1 << 16
    for task in stages.parallel(-(-features // 16), is_large):
        first = task * 16
        breadth = minimum(features - first, 16)
        for linear, (weight_start, bias_start) in placed:
            tile, places = linear.by_tile(features)
            if linear.d_weight is not None:
                for column in loop(0, linear.width, tile):
                    offset = weight_start + column * features + first * tile
                    add_rows(shares.pointer + offset, Matrix(others + offset, shares.stride), count - 1, breadth * tile)
                total = shares.pointer + (weight_start + first * tile)
                rearrange(total, places, tile, Matrix(linear.d_weight + first, features), breadth, True)
            if linear.d_bias is not None:
                with when(task == 0):
                    total = shares.pointer + bias_start
                    add_rows(total, Matrix(others + bias_start, shares.stride), count - 1, linear.width)
                    rearrange(total, linear.positions, 0, Matrix(linear.d_bias, 1), 1, True)
