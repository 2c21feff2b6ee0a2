"""The forward pass: the nodes' rows, the loops' features, then a walk over each target's edges."""

import functools
from typing import Any

import numpy as np

from gat_sparse.backends.numba import features, linear
from gat_sparse.backends.numba.emit import Number, Value, loop, maximum, minimum, when, where
from gat_sparse.backends.numba.kernel import Stages, count_tasks
from gat_sparse.backends.numba.layout import Row
from gat_sparse.backends.numba.loops import fill_loops
from gat_sparse.backends.numba.problem import Problem
from gat_sparse.backends.numba.products import Matrix
from gat_sparse.backends.numba.splits import MOST_TASKS
from gat_sparse.backends.numba.terms import Edge, Pass
from gat_sparse.backends.numba.vectors import bits_of, exp, load, store

MARGIN = 6.0  # how far a logit may pass `row_max` before the sums are rescaled, so that this is rare


def forward(problem: Problem, stages: Stages, given: dict[str, Any]) -> None:
    call = Pass(problem, stages, given)
    for x, end in (("x_source", "sources"), ("x_target", "targets")):
        _prepare_nodes(call, x, end)
    if "loop_features" in problem.buffers:
        fill_loops(call)
    if "feature_query" in problem.buffers:
        features.unproject(call, Matrix(call.arrays["query"], call.layout.width), call.arrays["feature_query"])
    if problem.sums or problem.spec.softmax:
        _aggregate(call)
    if problem.sums_features:
        _add_summed_features(call)
    if not problem.sums:
        _attention_weights(call)


def _prepare_nodes(call: Pass, x: str, end: str) -> None:
    """Fills the buffers of one end's roles, a panel of nodes at a time."""
    problem, given, layout = call.problem, call.given, call.layout
    linears = [
        linear.Linear(
            given[f"{role}_weight"],
            given.get(f"{role}_bias"),
            Matrix(given["out"], problem.out_width)
            if role == "root"
            else Matrix(call.arrays[role], problem.width(role)),
            problem.positions(role),
        )
        for role in problem.projected(x)
    ]
    derived = [role for role, origin in problem.origin.items() if origin == "derived" and end == "sources"]
    if not (linears or derived):
        return
    projection = (
        linear.Projection(call.stages, Matrix(given[x], problem.operands[x].width), linears) if linears else None
    )
    nodes, work = given[end], (projection.work if projection else 0) + 16 * layout.width

    for _, start, stop in call.stages.ranges(
        nodes, count_tasks(nodes * work, linear.TASK_SIZE, minimum(nodes // 24, MOST_TASKS))
    ):
        for first, count in linear.panels(start, stop):
            if projection is not None:
                projection.run(first, count)
            for node in loop(first, first + count) if derived else ():
                for group in call.groups():
                    for role in derived:
                        value, att = call.row("value", node, group), call.parameter(problem.att_of(role), group)
                        call.row(role, node, group)[0] = layout.sum_products(value, att)


def _aggregate(call: Pass) -> None:
    """A running softmax: every sum is in units of `exp(row_max)`, which is within `MARGIN` of the largest logit."""
    problem, layout, softmax = call.problem, call.layout, call.problem.spec.softmax
    sizes = {"row_max": 1, "total": 1} if softmax else {}
    sizes |= {"sum": layout.vectors} if problem.sums else {}
    sizes |= {"sloped_total": 1, "sloped_sum": layout.vectors} if problem.sums_dout_dscore else {}
    sizes |= {"feature_sum": problem.feature_layout.vectors} if problem.sums_features else {}
    lowest = float(np.finfo(str(problem.dtype).removeprefix("torch.")).min)  # finite, so that -inf gets a weight of 0
    walk = call.walk(False, sum(sizes.values()))

    for _ in walk.tasks():
        for piece in walk.pieces():
            for group in call.groups():
                state = {
                    name: call.variables(size, lowest if name == "row_max" else 0.0) for name, size in sizes.items()
                }
                for edges in call.edges_into(walk, piece, group):
                    weights = [edge.logit() for edge in edges]
                    for edge, weight in zip(
                        edges, _exponentiate(call, weights, state) if softmax else weights, strict=True
                    ):
                        _absorb(call, edge, weight, state)
                with walk.whole_rows(piece, group, list(state.values()), softmax):
                    _finish(call, piece.row, group, state, piece.start == piece.stop)


def _exponentiate(call: Pass, logits: list[Value], state: dict[str, Row]) -> list[Value]:
    """First raises `row_max`, and rescales the sums, if a logit is too far above it."""
    (row_max, *sums), joined = state.values(), call.layout.join(logits)
    with when(bits_of(joined - row_max[0] > MARGIN) != 0):
        raised = functools.reduce(maximum, call.layout.split(joined, len(logits)), row_max[0])
        fade, row_max[0] = exp(row_max[0] - raised), raised
        for row in sums:
            for vector in row.each():
                row[vector] *= fade
    return call.layout.split(exp(joined - row_max[0]), len(logits))


def _absorb(call: Pass, edge: Edge, weight: Value, state: dict[str, Row]) -> None:
    if "total" in state:
        state["total"][0] += weight
    dropped = edge.dropped(weight)
    factors = {"sum": dropped} if "sum" in state else {}
    if "sloped_sum" in state:  # the same sums, with each edge's term times its logit's derivative by the query
        state["sloped_total"][0] += edge.derivative(weight, 0)[1]
        factors["sloped_sum"] = edge.derivative(dropped, 0)[1]
    for vector in call.layout.each() if factors else ():
        message = edge.message(vector)
        for name, factor in factors.items():
            state[name][vector] += factor * message
    if "feature_sum" in state:
        for vector, _, _, values in call.problem.feature_layout.shared(edge.features):
            state["feature_sum"][vector] += dropped * values


def _finish(call: Pass, target: Value, group: Number, state: dict[str, Row], is_empty: Value) -> None:
    layout, arrays, inv_sum = call.layout, call.arrays, call.layout.full(1)
    if "total" in state:
        total = state["total"][0]
        # Unless the caller masked them, a row of -inf logits is NaN, as in PyG.
        inv_sum = where(total == 0 if "edge_logits" in call.given else is_empty, 0.0, 1 / total)
    if "statistics" in arrays:
        for stored, value in zip(call.statistics(target, group), (state["row_max"][0], inv_sum), strict=True):
            stored[0] = value
    for vector in layout.each() if "sum" in state else ():
        state["sum"][vector] = mean = state["sum"][vector] * inv_sum
        if "sum" in arrays:
            layout.row(arrays["sum"], target, group)[vector] = mean
        if "dout_dscore" in arrays:
            centred = state["sloped_sum"][vector] - state["sloped_total"][0] * mean
            layout.row(arrays["dout_dscore"], target, group)[vector] = centred * inv_sum
    if "feature_sum" in state:
        stored = call.problem.feature_layout.row(arrays["feature_sum"], target, group)
        for vector in stored.each():
            stored[vector] = state["feature_sum"][vector] * inv_sum
    elif "sum" in state:
        _write_output(call, target, group, state["sum"])


def _add_summed_features(call: Pass) -> None:
    for _, start, stop in call.stages.ranges(call.given["targets"], features.count_tasks(call)):
        for first, count in linear.panels(start, stop):
            features.project(call, call.arrays["feature_sum"], call.arrays["sum"], first, count)
            for target in loop(first, first + count):
                for group in call.groups():
                    _write_output(call, target, group, call.layout.row(call.arrays["sum"], target, group))


def _write_output(call: Pass, target: Value, group: Number, row: Row) -> None:
    """The root's projection is already in the output, and so are the earlier groups of averaged heads."""
    problem, layout = call.problem, call.layout
    out, bias, has_root = (
        call.given["out"] + target * problem.out_width,
        call.given.get("bias"),
        "root_weight" in call.given,
    )
    for channel, count, heads in layout.unpack(row):
        if problem.spec.output == "mean":
            parts = [(channel, functools.reduce(Value.__add__, heads) * (1 / layout.heads))]
        else:
            parts = [(channel + (group * layout.period + k) * layout.channels, part) for k, part in enumerate(heads)]
        for column, part in parts:
            terms = [
                load(start + column, count, part.type.count)
                for start in (out,) * has_root + (bias,)
                if start is not None
            ]
            total = sum(terms, part)
            if problem.spec.output == "mean" and layout.groups > 1:
                total = where(group == 0, total, part + load(out + column, count, part.type.count))
            store(out + column, total, count)


def _attention_weights(call: Pass) -> None:
    walk = call.walk(False, 0)
    for _ in walk.tasks():
        for piece in walk.pieces():
            for group in call.groups():
                for edges in call.edges_into(walk, piece, group, "out"):
                    statistics = [call.statistics(piece.row, group) for _ in edges if call.problem.spec.softmax]
                    for edge, weight in zip(edges, call.attention(edges, statistics), strict=True):
                        call.layout.per_head(call.given["out"], edge.id, group)[0] = edge.dropped(weight)
