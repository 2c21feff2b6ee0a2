"""The backward pass: a record for each target, a walk by target for the query, and one by source for the rest.

Attention is recomputed edge by edge, and each task has its own share of the parameters' gradients.
"""

from collections.abc import Sequence
from typing import Any

from gat_sparse.backends.numba import linear
from gat_sparse.backends.numba.emit import Number, Pointer, Value, loop, minimum, where
from gat_sparse.backends.numba.kernel import Stages, count_tasks
from gat_sparse.backends.numba.layout import Row
from gat_sparse.backends.numba.loops import fill_loops_backward
from gat_sparse.backends.numba.problem import Problem
from gat_sparse.backends.numba.products import Matrix, add_rows, rearrange
from gat_sparse.backends.numba.splits import MOST_TASKS
from gat_sparse.backends.numba.terms import Edge, Pass
from gat_sparse.backends.numba.vectors import clear, exp, prefetch

SHARES_SIZE = 1 << 20  # the most elements that all the shares of a walk may take


def backward(problem: Problem, stages: Stages, given: dict[str, Any]) -> None:
    call = Backward(problem, stages, given)
    if problem.sums:
        call.preprocess()
    elif problem.spec.softmax:
        call.preprocess_weights()
    if "query" in call.gradients and not (problem.per_head and problem.spec.softmax):
        call.walk_by_target()
    if walks_by_source(problem):
        call.walk_by_source()
    if "loop_features" in problem.buffers and "d_edge_features" in given:
        fill_loops_backward(call, call.d_loop_features)
    for x, end in (("x_source", "sources"), ("x_target", "targets")):
        call.linear_backward(x, end)


def walks_by_source(problem: Problem) -> bool:
    at_targets = ("query", "x_target", "query_weight", "query_bias", "root_weight", "root_bias", "bias")
    return any(name not in at_targets for name in problem.wanted)


class Shares:
    """A parameter's gradient, as a [features, width] for each task."""

    def __init__(
        self, stages: Stages, out: Pointer, tasks: Value, positions: Sequence[int], width: int, features: int = 1
    ):
        self.stages, self.out, self.tasks, self.shape = stages, out, tasks, (positions, width, features)
        self.all = Matrix(stages.temporary(out.element, tasks * (features * width)), features * width)

    def begin(self, task: Value) -> None:
        self.mine = self.all.at(task).pointer
        clear(self.mine, self.all.stride)

    def finish(self) -> None:
        positions, width, features = self.shape
        for _ in self.stages.serial():
            add_rows(self.all.pointer, self.all.at(1), self.tasks - 1, self.all.stride)
            rearrange(self.all.pointer, positions, width, Matrix(self.out, features), features, True)


class Backward(Pass):
    """`gradients` has an array for each role that needs one: the caller's own, or else in the kernels' layout."""

    def __init__(self, problem: Problem, stages: Stages, given: dict[str, Any]) -> None:
        super().__init__(problem, stages, given)
        layout = self.layout
        self.gradients: dict[str, Pointer] = {}
        for role, origin in problem.origin.items():
            if problem.needs_grad(role) and origin == "given":
                self.gradients[role] = given[f"d_{role}"]
            elif problem.needs_grad(role) and (origin == "projected" or role == "query"):
                self.gradients[role] = stages.temporary(problem.element, given[problem.end(role)] * problem.width(role))

        # All that an edge reads of its target lies together: the gradient's row, then per-head values.
        self.fields = ["row_max", "inv_sum", "delta", *["query"] * problem.per_head] if problem.spec.softmax else []
        self.grad_width = layout.group_width * problem.sums
        self.record_width = self.grad_width + -(-len(self.fields) * layout.period // layout.lanes) * layout.lanes
        self.records = stages.temporary(problem.element, given["targets"] * (layout.groups * self.record_width))

    def record(self, target: Value, group: Number) -> dict[str, Row]:
        layout = self.layout
        start = self.records + (target * layout.groups + group) * self.record_width
        found = {
            name: layout.padded_per_head(start + (self.grad_width + k * layout.period))
            for k, name in enumerate(self.fields)
        }
        return found | {"grad": Row(start, layout.lanes, layout.vectors)}

    def write_gradient(self, role: str, node: Value, group: Number, row: Any) -> None:
        problem, layout, rows = self.problem, self.layout, self.gradients[role]
        if problem.origin[role] != "given":
            destination = problem.row(role, rows, node, group)
            for vector in destination.each():
                destination[vector] = row[vector]
        elif problem.is_per_head(role):
            layout.per_head(rows, node, group)[0] = row[0]
        else:
            layout.write(row, layout.in_callers_rows(rows, node, group))

    # The targets.

    def _fill_record(self, target: Value, group: Number, delta: Value) -> None:
        record, (row_max, inv_sum) = self.record(target, group), self.statistics(target, group)
        record["row_max"][0], record["inv_sum"][0], record["delta"][0] = row_max[0], inv_sum[0], delta
        if "query" in record:
            record["query"][0] = self.row("query", target, group)[0]

    def preprocess(self) -> None:
        problem, given, layout = self.problem, self.given, self.layout
        grads, targets = Matrix(given["grad"], problem.out_width), given["targets"]
        tasks = count_tasks(targets * (2 * layout.width), given["task_size"], MOST_TASKS)
        d_bias = (
            Shares(self.stages, given["d_bias"], tasks, range(grads.stride), grads.stride)
            if "d_bias" in given
            else None
        )
        for task, start, stop in self.stages.ranges(targets, tasks):
            if d_bias is not None:
                d_bias.begin(task)
            for first in loop(start, stop, linear.PANEL):
                last = minimum(first + linear.PANEL, stop)
                for target in loop(first, last):
                    for group in self.groups():
                        self._preprocess_row(target, group, grads.at(target).pointer)
                if d_bias is not None:
                    add_rows(d_bias.mine, grads.at(first), last - first, grads.stride)
        if d_bias is not None:
            d_bias.finish()

    def _preprocess_row(self, target: Value, group: Number, given_grad: Pointer) -> None:
        problem, layout = self.problem, self.layout
        grad = self.record(target, group)["grad"]
        if problem.spec.output == "mean":
            layout.pack(given_grad, 0, grad)
            for vector in grad.each():
                grad[vector] *= 1 / layout.heads
        else:
            layout.pack(layout.in_callers_rows(given_grad, 0, group), layout.channels, grad)
        if problem.spec.softmax:
            self._fill_record(target, group, layout.sum_products(grad, layout.row(self.arrays["sum"], target, group)))
        if problem.sums_dout_dscore:
            d_query = layout.sum_products(grad, layout.row(self.arrays["dout_dscore"], target, group))
            # A target without edges passes on no gradient, not even as inf * 0.
            self.write_gradient(
                "query", target, group, [where(self.statistics(target, group)[1][0] == 0, 0.0, d_query)]
            )

    def preprocess_weights(self) -> None:
        """When the weights are the output, `delta` takes a walk, and a per-head query's gradient comes with it."""
        has_d_query = self.problem.per_head and "query" in self.gradients
        walk = self.walk(False, 3 if has_d_query else 1)
        for _ in walk.tasks():
            for piece in walk.pieces():
                for group in self.groups():
                    delta, *sloped = sums = [self.variables() for _ in range(walk.cells)]
                    row_max, inv_sum = self.statistics(piece.row, group)
                    for (source, edge_id), (next_source, next_id) in walk.edges(piece):
                        self.prefetch_source(next_source, group)
                        self.prefetch_edge(next_id, group, "grad")
                        edge = Edge(self, group, source, piece.row, edge_id)
                        weight = exp(edge.logit() - row_max[0]) * inv_sum[0]
                        term = edge.dropped(weight) * self.layout.per_head(self.given["grad"], edge_id, group)[0]
                        delta[0] += term
                        for total, factor in zip(sloped, (term, weight), strict=False):
                            total[0] += edge.derivative(factor, 0)[1]
                    with walk.whole_rows(piece, group, sums):
                        self._fill_record(piece.row, group, delta[0])
                        if has_d_query:
                            self.write_gradient("query", piece.row, group, [sloped[0][0] - delta[0] * sloped[1][0]])

    # The edges.

    def _recompute(self, group: Number, source: Value, target: Value, edge_id: Value) -> tuple[Edge, Row, Value, Value]:
        """The edge, its target's gradient, its weight after dropout, and its logit's gradient."""
        record, layout = self.record(target, group), self.layout
        edge, grad = Edge(self, group, source, target, edge_id, record.get("query")), record["grad"]
        if self.problem.sums:
            d_weight = layout.sum_channels(lambda vector: grad[vector] * edge.message(vector))
        else:
            d_weight = layout.per_head(self.given["grad"], edge_id, group)[0]
        if not self.problem.spec.softmax:
            return edge, grad, edge.dropped(edge.logit()), edge.dropped(d_weight)
        weight = exp(edge.logit() - record["row_max"][0]) * record["inv_sum"][0]
        return edge, grad, edge.dropped(weight), weight * (edge.dropped(d_weight) - record["delta"][0])

    def walk_by_target(self) -> None:
        walk = self.walk(False, self.problem.vectors("query"))
        for _ in walk.tasks():
            for piece in walk.pieces():
                for group in self.groups():
                    d_query = self.variables(walk.cells)
                    for (source, edge_id), (next_source, next_id) in walk.edges(piece):
                        self.prefetch_source(next_source, group)
                        self.prefetch_edge(next_id, group, *["grad"] * (not self.problem.sums))
                        edge, _, _, d_logit = self._recompute(group, source, piece.row, edge_id)
                        for vector in d_query.each():
                            d_query[vector] += edge.derivative(d_logit, vector)[1]
                    with walk.whole_rows(piece, group, [d_query]):
                        self.write_gradient("query", piece.row, group, d_query)

    def walk_by_source(self) -> None:
        problem, given, layout = self.problem, self.given, self.layout
        self._clear_edge_gradients()
        sizes = {"value": layout.vectors} if "value" in self.gradients else {}
        if problem.needs_grad("key") and problem.origin["key"] != "value":
            sizes["key"] = problem.vectors("key")
        shapes = dict.fromkeys(("att", "att_source", "att_target"), (layout.positions, layout.width))
        shapes["edge_weight"] = problem.positions("key"), problem.width("key"), problem.features
        most = SHARES_SIZE // (problem.features * problem.width("key") + 1) if "d_edge_weight" in given else MOST_TASKS
        walk = self.walk(True, sum(sizes.values()), max(8, min(most, MOST_TASKS)))
        self.shares = {
            name: Shares(self.stages, given[f"d_{name}"], walk.count, *shape)
            for name, shape in shapes.items()
            if name in problem.wanted
        }

        for task in walk.tasks():
            for shares in self.shares.values():
                shares.begin(task)
            for piece in walk.pieces():
                for group in self.groups():
                    sums = {role: self.variables(size) for role, size in sizes.items()}
                    d_att = self.variables(layout.vectors) if "att" in self.shares else None
                    for (target, edge_id), (next_target, next_id) in walk.edges(piece):
                        self._prefetch_target(next_target, next_id, group)
                        self._add_edge(*self._recompute(group, piece.row, target, edge_id), sums, d_att)
                    for vector in layout.each() if d_att is not None else ():
                        layout.row(self.shares["att"].mine, 0, group)[vector] += d_att[vector]
                    with walk.whole_rows(piece, group, list(sums.values())):
                        self._finish_source(piece.row, group, sums)
        for shares in self.shares.values():
            shares.finish()

    def _prefetch_target(self, target: Value, edge_id: Value, group: Number) -> None:
        if self.record_width:
            prefetch(self.record(target, group)["grad"].pointer, self.record_width)
        if self.problem.score is not None and "query" not in self.fields:
            self.prefetch_row("query", target, group)
        self.prefetch_edge(edge_id, group, "d_edge_logits", *["grad"] * (not self.problem.sums))

    def _clear_edge_gradients(self) -> None:
        """Replaced self-loops are not visited, and every group of heads adds to the features' gradient."""
        problem, given = self.problem, self.given
        counts = {}
        if problem.spec.loops:
            slots = given["edges"] + self.counts["loops"]
            counts = {
                f"d_{name}": slots * problem.operands[name].width
                for name in ("edge", "edge_logits")
                if name in problem.wanted
            }
        arrays = {name: given[name] for name in counts}
        self.d_features = self.d_loop_features = None
        if "d_edge_features" in given or "d_loop_features" in given:
            for name, rows in (("d_edge_features", given["edges"]), ("d_loop_features", self.counts["loops"])):
                if problem.spec.loops or name == "d_edge_features":
                    counts[name] = rows * problem.features
                    arrays[name] = (
                        given[name] if name in given else self.stages.temporary(problem.element, counts[name])
                    )
            self.d_features, self.d_loop_features = arrays["d_edge_features"], arrays.get("d_loop_features")
        if counts:
            tasks = count_tasks(sum(counts.values()), 1 << 19, MOST_TASKS)
            for task in self.stages.parallel(tasks):
                for name, count in counts.items():
                    start = count * task // tasks
                    clear(arrays[name] + start, count * (task + 1) // tasks - start)

    def _add_edge(
        self, edge: Edge, grad: Row, weight: Value, d_logit: Value, sums: dict[str, Row], d_att: Row | None
    ) -> None:
        problem, given, layout = self.problem, self.given, self.layout
        if "d_edge_logits" in given:
            layout.per_head(given["d_edge_logits"], edge.id, edge.group)[0] = d_logit
        has_d_edge = "d_edge" in given or "d_edge_weight" in given or self.d_features is not None
        d_edge = self.variables(problem.vectors("key")) if has_d_edge else None

        for vector in layout.each() if problem.sums else ():
            if "value" in sums:
                sums["value"][vector] += weight * grad[vector]
            if d_edge is not None and problem.spec.edge_in_message:
                d_edge[vector] = weight * grad[vector]
        if problem.score is not None:
            d_keys = sums.get("value" if problem.origin["key"] == "value" else "key")
            for vector in range(1) if problem.per_head else layout.each():
                d_key, _, att_term = edge.derivative(d_logit, vector)
                for total, term in ((d_keys, d_key), (d_edge, d_key), (d_att, att_term)):
                    if total is not None:
                        total[vector] += term
        if d_edge is not None:
            self._send_to_edge(edge, d_edge)

    def _send_to_edge(self, edge: Edge, d_edge: Row) -> None:
        problem, given, layout, group = self.problem, self.given, self.layout, edge.group
        if "d_edge" in given and problem.per_head:
            layout.per_head(given["d_edge"], edge.id, group)[0] = d_edge[0]
        elif "d_edge" in given:
            layout.write(d_edge, layout.in_callers_rows(given["d_edge"], edge.id, group))
        for feature in edge.each_feature() if problem.features else ():
            if "edge_weight" in self.shares:
                share, scalar = (
                    problem.row("key", self.shares["edge_weight"].mine, feature, group),
                    edge.features[feature],
                )
                for vector in d_edge.each():
                    share[vector] += d_edge[vector] * scalar
            if self.d_features is not None:
                weight = problem.row("key", self.arrays["edge_weight"], feature, group)
                by_head = d_edge[0] * weight[0] if problem.per_head else layout.sum_products(d_edge, weight)
                self.features_in(self.d_features, self.d_loop_features, edge.id)[feature] += layout.sum_heads(by_head)

    def _finish_source(self, source: Value, group: Number, sums: dict[str, Row]) -> None:
        """Passes the gradients of a key and a query that come from the value on to it."""
        problem, layout = self.problem, self.layout
        for role in ("key", "query"):
            origin = problem.origin.get(role) if problem.needs_grad(role) else None
            if origin not in ("derived", "value") or (role, origin) == ("key", "value"):
                continue
            d_role = sums["key"] if role == "key" else problem.row(role, self.gradients[role], source, group)
            name, d_score = problem.att_of(role), d_role[0]
            for vector in layout.each():
                if "value" in sums:
                    term = d_role[vector] if origin == "value" else d_score * self.parameter(name, group)[vector]
                    sums["value"][vector] += term
                if name in self.shares:
                    layout.row(self.shares[name].mine, 0, group)[vector] += (
                        d_score * self.row("value", source, group)[vector]
                    )
        for role, row in sums.items():
            if role in self.gradients:
                self.write_gradient(role, source, group, row)

    # The projections.

    def linear_backward(self, x: str, end: str) -> None:
        problem, given, linears = self.problem, self.given, []
        for role in problem.projected(x):
            wanted = [given.get(f"d_{role}_{part}") for part in ("weight", "bias")]
            if f"d_{x}" in given or any(gradient is not None for gradient in wanted):
                rows = (
                    Matrix(given["grad"], problem.out_width)
                    if role == "root"
                    else Matrix(self.gradients[role], problem.width(role))
                )
                linears.append(linear.Linear(given[f"{role}_weight"], None, rows, problem.positions(role), *wanted))
        if linears:
            linear.linear_backward(
                self.stages, Matrix(given[x], problem.operands[x].width), given[end], linears, given.get(f"d_{x}")
            )
