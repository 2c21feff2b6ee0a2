"""Projects edge features once for each target, and not for each edge.

With `W` a head's part of the weight, `q . (W e) = (W^T q) . e`, and `sum a (W e) = W (sum a e)`. So a target's
rows go to the features' side before a walk, and its sums of features come back after it.
"""

from gat_sparse.backends.numba import kernel, linear
from gat_sparse.backends.numba.emit import Pointer, Value
from gat_sparse.backends.numba.products import Matrix, multiply, rearrange, tiles
from gat_sparse.backends.numba.splits import MOST_TASKS
from gat_sparse.backends.numba.terms import Pass
from gat_sparse.backends.numba.vectors import clear


def count_tasks(call: Pass, most: int = MOST_TASKS) -> Value:
    work = call.given["targets"] * ((call.problem.features + 16) * call.layout.width)
    return kernel.count_tasks(work, linear.TASK_SIZE, most)


def unproject(call: Pass, rows: Matrix, out: Pointer) -> None:
    """`W^T row`, by head, for every target. A row's groups are evenly spaced."""
    layout, wide, features = call.layout, call.problem.feature_layout, call.problem.features
    size = layout.groups * layout.channels * wide.group_width
    transposed = Matrix(call.stages.temporary(layout.element, size), wide.group_width)
    places = [
        (head // layout.period * layout.channels + channel) * wide.group_width + head % layout.period
        for head in range(layout.heads)
        for channel in range(layout.channels)
    ]
    for _ in call.stages.serial():
        clear(transposed.pointer, size)
        rearrange(
            transposed.pointer, places, layout.period, Matrix(call.given["edge_weight"], features), features, False
        )

    for _, start, stop in call.stages.ranges(call.given["targets"], count_tasks(call)):
        for first, count in linear.panels(start, stop):
            for group in call.groups():
                left = rows.at(first, group * (rows.stride // layout.groups))
                for column, width in tiles(wide.group_width, layout.element):
                    result = Matrix(out, wide.width).at(first, group * wide.group_width + column)
                    right = transposed.at(group * layout.channels, column)
                    multiply(result, left, right, (count, layout.channels, width), period=layout.period)


def project(call: Pass, sums: Pointer, out: Pointer, first: Value, count: Value) -> None:
    """Adds `W sums`, by head, to a panel of rows."""
    layout, wide = call.layout, call.problem.feature_layout
    for group in call.groups():
        left = Matrix(sums, wide.width).at(first, group * wide.group_width)
        for column, width in tiles(layout.group_width, layout.element):
            result = Matrix(out, layout.width).at(first, group * layout.group_width + column)
            right = Matrix(call.arrays["edge_weight"], layout.width).at(0, group * layout.group_width + column)
            multiply(result, left, right, (count, wide.channels, width), period=layout.period, plus=result)


def add_weight_gradient(call: Pass, share: Pointer, sums: Pointer, rows: Matrix, first: Value, count: Value) -> None:
    """Adds the outer products of `sums` and `rows`, by head, over a panel."""
    layout, wide = call.layout, call.problem.feature_layout
    for group in call.groups():
        left = Matrix(sums, wide.width).at(first, group * wide.group_width)
        for column, width in tiles(layout.group_width, layout.element):
            result = Matrix(share, layout.width).at(0, group * layout.group_width + column)
            right = rows.at(first, group * (rows.stride // layout.groups) + column)
            shape = wide.channels, count, width
            multiply(result, left, right, shape, period=layout.period, plus=result, transposed=True)
