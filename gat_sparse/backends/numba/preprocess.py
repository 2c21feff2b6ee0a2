"""The first stage of the backward pass fills each target's record."""

from gat_sparse.backends.numba import linear
from gat_sparse.backends.numba.emit import Number, Pointer, Value, loop, where
from gat_sparse.backends.numba.gradients import Gradients, Shares
from gat_sparse.backends.numba.kernel import count_tasks
from gat_sparse.backends.numba.products import Matrix, add_rows
from gat_sparse.backends.numba.splits import MOST_TASKS


def _fill_record(call: Gradients, target: Value, group: Number, delta: Value) -> None:
    record, (row_max, inv_sum) = call.record(target, group), call.statistics(target, group)
    record["row_max"][0], record["inv_sum"][0], record["delta"][0] = row_max[0], inv_sum[0], delta
    if "query" in record:
        record["query"][0] = call.row("query", target, group)[0]


def preprocess_sums(call: Gradients) -> None:
    problem, given, layout = call.problem, call.given, call.layout
    grads, targets = Matrix(given["grad"], problem.out_width), given["targets"]
    tasks = count_tasks(targets * (2 * layout.width), given["task_size"], MOST_TASKS)
    d_bias = (
        Shares(call.stages, given["d_bias"], tasks, range(grads.stride), grads.stride) if "d_bias" in given else None
    )
    for task, start, stop in call.stages.ranges(targets, tasks):
        if d_bias is not None:
            d_bias.begin(task)
        for first, count in linear.panels(start, stop):
            for target in loop(first, first + count):
                for group in call.groups():
                    _preprocess_row(call, target, group, grads.at(target).pointer)
            if d_bias is not None:
                add_rows(d_bias.mine, grads.at(first), count, grads.stride)
    if d_bias is not None:
        d_bias.finish()


def _preprocess_row(call: Gradients, target: Value, group: Number, given_grad: Pointer) -> None:
    problem, layout = call.problem, call.layout
    grad = call.record(target, group)["grad"]
    if problem.spec.output == "mean":
        layout.pack(given_grad, 0, grad)
        for vector in grad.each():
            grad[vector] *= 1 / layout.heads
    elif call.copies_grad:
        layout.pack(layout.in_callers_rows(given_grad, 0, group), layout.channels, grad)
    if problem.saves_sum:
        delta = layout.sum_products_exactly(grad, layout.row(call.arrays["sum"], target, group))
        _fill_record(call, target, group, delta)
    if problem.sums_dout_dscore:
        d_query = layout.sum_products(grad, layout.row(call.arrays["dout_dscore"], target, group))
        # A target without edges passes on no gradient, not even as inf * 0.
        call.write_gradient("query", target, group, [where(call.statistics(target, group)[1][0] == 0, 0.0, d_query)])


def preprocess_by_walk(call: Gradients) -> None:
    """Without a saved sum, `delta` takes a walk, and a per-head query's gradient comes with it."""
    has_d_query = call.problem.per_head and "query" in call.gradients
    walk = call.walk(False, 3 if has_d_query else 1)
    for _ in walk.tasks():
        for piece in walk.pieces():
            for group in call.groups():
                delta, *sloped = sums = [call.variables() for _ in range(walk.cells)]
                statistics = call.statistics(piece.row, group)
                for edges in call.edges_into(walk, piece, group, "grad"):
                    for edge, weight in zip(edges, call.attention(edges, [statistics] * len(edges)), strict=True):
                        term = edge.dropped(weight) * call.d_weight(edge)
                        delta[0] += term
                        for total, factor in zip(sloped, (term, weight), strict=False):
                            total[0] += edge.derivative(factor, 0)[1]
                with walk.whole_rows(piece, group, sums):
                    _fill_record(call, piece.row, group, delta[0])
                    if has_d_query:
                        call.write_gradient("query", piece.row, group, [sloped[0][0] - delta[0] * sloped[1][0]])
