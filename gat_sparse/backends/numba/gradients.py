"""Where the backward pass keeps its gradients, and what it keeps of each target."""

from collections.abc import Sequence
from typing import Any

from gat_sparse.backends.numba.emit import Number, Pointer, Value
from gat_sparse.backends.numba.kernel import Stages, count_tasks
from gat_sparse.backends.numba.layout import Row
from gat_sparse.backends.numba.problem import Problem
from gat_sparse.backends.numba.products import Matrix, add_rows, rearrange
from gat_sparse.backends.numba.splits import MOST_TASKS
from gat_sparse.backends.numba.terms import Edge, Pass
from gat_sparse.backends.numba.vectors import clear

SHARES_SIZE = 1 << 20  # the most elements that all the shares of a wide weight may take


def most_shares(size: int) -> int:
    return max(8, min(SHARES_SIZE // size, MOST_TASKS))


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


class Gradients(Pass):
    """`gradients` has an array for each role that needs one: the caller's own, or else in the kernels' layout."""

    def __init__(self, problem: Problem, stages: Stages, given: dict[str, Any]) -> None:
        super().__init__(problem, stages, given)
        layout, self.slots = self.layout, given["edges"] + self.counts["loops"] * int(problem.spec.loops)
        self.gradients: dict[str, Pointer] = {}
        for role, origin in problem.origin.items():
            if problem.needs_grad(role) and origin == "given":
                self.gradients[role] = given[f"d_{role}"]
            elif problem.needs_grad(role) and (origin == "projected" or role == "query"):
                self.gradients[role] = stages.temporary(problem.element, given[problem.end(role)] * problem.width(role))

        self._clear_edge_gradients()

        # A target's record has the gradient's row, unless the caller's will do, and then per-head values.
        self.fields = ["row_max", "inv_sum", "delta", *["query"] * problem.per_head] if problem.spec.softmax else []
        self.copies_grad = problem.sums and not (layout.is_plain and problem.spec.output == "concat")
        self.grad_width = layout.group_width * self.copies_grad
        self.record_width = self.grad_width + -(-len(self.fields) * layout.period // layout.lanes) * layout.lanes
        self.records = stages.temporary(problem.element, given["targets"] * (layout.groups * self.record_width))

    def record(self, target: Value, group: Number) -> dict[str, Row]:
        layout = self.layout
        start = self.records + (target * layout.groups + group) * self.record_width
        found = {
            name: layout.padded_per_head(start + (self.grad_width + k * layout.period))
            for k, name in enumerate(self.fields)
        }
        grad = (
            Row(start, layout.lanes, layout.vectors)
            if self.copies_grad
            else layout.row(self.given["grad"], target, group)
        )
        return found | {"grad": grad}

    def d_weight(self, edge: Edge) -> Value:
        """The gradient of an edge's weight after dropout."""
        if self.problem.sums:
            return edge.dot_message(self.record(edge.target, edge.group)["grad"])
        return self.layout.per_head(self.given["grad"], edge.id, edge.group)[0]

    def grad_rows(self) -> Matrix:
        """The output's gradient in the kernels' layout."""
        layout = self.layout
        return (
            Matrix(self.records, layout.groups * self.record_width)
            if self.copies_grad
            else Matrix(self.given["grad"], layout.width)
        )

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

    def _clear_edge_gradients(self) -> None:
        """Replaced self-loops are not visited, and every group of heads adds to the features' gradient."""
        problem, given = self.problem, self.given
        counts = {}
        if problem.spec.loops:
            counts = {
                f"d_{name}": self.slots * problem.operands[name].width
                for name in ("edge", "edge_logits")
                if name in problem.wanted
            }
        arrays = {name: given[name] for name in counts}
        self.d_features: Any = None
        self.d_loop_features: Any = None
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
