"""What both passes know of a call, and of each edge: its key, its message, its logit and its dropout factor."""

from collections.abc import Iterator, Sequence
from typing import Any

from gat_sparse.backends.numba import hashing
from gat_sparse.backends.numba.emit import Number, Pointer, Value, loop, minimum, where
from gat_sparse.backends.numba.kernel import Stages, count_tasks
from gat_sparse.backends.numba.layout import Row
from gat_sparse.backends.numba.linear import pack_vector
from gat_sparse.backends.numba.problem import Problem
from gat_sparse.backends.numba.splits import CSR, MOST_TASKS, Piece, Walk
from gat_sparse.backends.numba.vectors import Ops, exp, lane_numbers, prefetch


class Pass:
    """`given` has the kernel's arguments, and `arrays` what is in the kernels' layout, both by name."""

    def __init__(self, problem: Problem, stages: Stages, given: dict[str, Any]) -> None:
        self.problem, self.stages, self.given, self.layout = problem, stages, given, problem.layout
        self.counts = {end: given[end] for end in ("sources", "targets")}
        self.counts["loops"] = minimum(given["sources"], given["targets"])
        self.constant = given["constant"].to(problem.element)
        self.seed = given["seed"][0] if "seed" in given else None

        self.arrays: dict[str, Pointer] = {
            name: given[name] for name in (*problem.origin, "loop_features") if name in given
        }
        saved = given.get("saved")
        for name, (end, width) in problem.buffers.items():
            if saved is None:
                self.arrays[name] = stages.temporary(problem.element, self.counts[end] * width)
            else:
                self.arrays[name], saved = saved, saved + self.counts[end] * width
        for role in problem.copied:
            self.arrays[role] = self._copy(role)
        self.arrays |= {role: self.arrays["value"] for role, origin in problem.origin.items() if origin == "value"}
        for name in {"att", "att_source", "att_target"}.intersection(given):
            self.arrays[name] = pack_vector(stages, given[name], self.layout.positions, self.layout.width)
        if problem.features:
            self.arrays["edge_weight"] = pack_vector(stages, given["edge_weight"], *problem.edge_weight_shape())

    def _copy(self, role: str) -> Pointer:
        """A caller's rows in the kernels' layout."""
        problem, layout, given = self.problem, self.layout, self.given[role]
        nodes, width = self.counts[problem.end(role)], problem.width(role)
        rows = self.stages.temporary(problem.element, nodes * width)
        for _, start, stop in self.stages.ranges(
            nodes, count_tasks(nodes * width, self.given["task_size"], MOST_TASKS)
        ):
            for node in loop(start, stop):
                for group in self.groups():
                    row = problem.row(role, rows, node, group)
                    if problem.is_per_head(role):
                        row[0] = layout.per_head(given, node, group)[0]
                    else:
                        layout.pack(layout.in_callers_rows(given, node, group), layout.channels, row)
        return rows

    def csr(self, by_source: bool) -> CSR:
        end = "source" if by_source else "target"
        return CSR(self.given[f"{end}_ptr"], self.given[f"{end}_entries"], self.given[f"{end}s"])

    def walk(self, by_source: bool, cells: int, most: Number = MOST_TASKS) -> Walk:
        sizes = self.given["chunk"], self.given["task_size"]
        return Walk(self.stages, self.csr(by_source), self.layout, sizes, cells, most)

    def groups(self) -> Iterator[Any]:
        return loop(0, self.layout.groups)

    def row(self, role: str, node: Number, group: Number) -> Row:
        return self.problem.row(role, self.arrays[role], node, group)

    def parameter(self, name: str, group: Number) -> Row:
        return self.layout.row(self.arrays[name], 0, group)

    def variables(self, vectors: int = 1, initial: float | None = 0.0) -> Row:
        return self.layout.variables(self.stages, vectors, initial)

    def statistics(self, target: Value, group: Number) -> tuple[Row, Row]:
        """A target's `row_max` and `inv_sum`."""
        period = self.layout.period
        start = self.arrays["statistics"] + (target * self.layout.groups + group) * (2 * period)
        return self.layout.padded_per_head(start), self.layout.padded_per_head(start + period)

    def features_in(self, edges: Pointer, loops: Pointer | None, edge_id: Value) -> Pointer:
        """An edge's place in arrays shaped like `edge_features` and `loop_features`."""
        count, features = self.given["edges"], self.problem.features
        own = edges + edge_id * features
        return own if loops is None else where(edge_id < count, own, loops + (edge_id - count) * features)

    def edges_into(self, walk: Walk, piece: Piece, group: Number, *prefetched: str) -> Iterator[list["Edge"]]:
        """A target's edges, a few at a time."""
        for batch in walk.batches(piece, self.problem.batch):
            for _, (source, edge_id) in batch:
                self.prefetch_source(source, group)
                self.prefetch_edge(edge_id, group, *prefetched)
            yield [Edge(self, group, source, piece.row, edge_id) for (source, edge_id), _ in batch]

    def exp_each(self, exponents: Sequence[Value]) -> list[Value]:
        return self.layout.split(exp(self.layout.join(exponents)), len(exponents))

    def attention(self, edges: Sequence["Edge"], statistics: Sequence[tuple[Row, Row]]) -> list[Value]:
        """Each edge's weight before dropout, from its target's `row_max` and `inv_sum`."""
        if not self.problem.spec.softmax:
            return [edge.logit() for edge in edges]
        pairs = list(zip(edges, statistics, strict=True))
        exps = self.exp_each([edge.logit() - row_max[0] for edge, (row_max, _) in pairs])
        return [value * inv_sum[0] for value, (_, inv_sum) in zip(exps, statistics, strict=True)]

    def prefetch_row(self, role: str, node: Value, group: Number) -> None:
        width = self.problem.width(role) // self.layout.groups
        prefetch(self.row(role, node, group).pointer, width)

    def prefetch_source(self, source: Value, group: Number) -> None:
        origin = self.problem.origin
        if self.problem.sums or origin.get("key") == "value":
            self.prefetch_row("value", source, group)
        if origin.get("key", "value") != "value":
            self.prefetch_row("key", source, group)

    def prefetch_edge(self, edge_id: Value, group: Number, *others: str) -> None:
        """An edge's own values lie in input order, so they are as scattered as the rows."""
        layout, given, problem = self.layout, self.given, self.problem
        for name in ("edge_logits", "edge", "edge_features", *others):
            if name not in given or (name == "grad" and problem.sums):
                continue
            if name.endswith("features"):
                prefetch(given[name] + edge_id * problem.features, problem.features)
            elif name == "edge" and not problem.per_head:
                prefetch(layout.in_callers_rows(given[name], edge_id, group), layout.group_heads * layout.channels)
            else:
                prefetch(layout.per_head(given[name], edge_id, group).pointer, layout.group_heads)


class Edge:
    """One edge, for one group of heads. LLVM drops whatever a kernel does not use."""

    def __init__(
        self, call: Pass, group: Number, source: Value, target: Value, edge_id: Value, query: Row | None = None
    ) -> None:
        self.call, self.group, self.id, problem = call, group, edge_id, call.problem
        self._value = call.row("value", source, group) if problem.sums else None
        self.target, self._own = target, self._read_own()
        if problem.features:
            self.features = call.features_in(call.given["edge_features"], call.arrays.get("loop_features"), edge_id)
            self._own = None if problem.feature_route == "by target" else self._project_features()
        if problem.score is not None:
            self._key, self._query = call.row("key", source, group), query or call.row("query", target, group)
            self._att = call.parameter("att", group) if problem.score.has_att else None

    def _read_own(self) -> Row | None:
        call, layout = self.call, self.call.layout
        if "edge" not in call.given:
            return None
        if call.problem.per_head:
            return layout.per_head(call.given["edge"], self.id, self.group)
        row = call.variables(layout.vectors, None)
        layout.pack(layout.in_callers_rows(call.given["edge"], self.id, self.group), layout.channels, row)
        return row

    def _project_features(self) -> Row:
        call, problem = self.call, self.call.problem
        row = call.variables(problem.vectors("key"))
        if problem.per_head:
            total = self.dot_features(call.arrays["edge_weight"], 0)
            row[0] = total + (total - total)  # the sum over channels that is folded into the weight makes inf NaN
        for feature in () if problem.per_head else self.each_feature():
            weight, scalar = call.layout.row(call.arrays["edge_weight"], feature, self.group), self.features[feature]
            for vector in row.each():
                row[vector] += weight[vector] * scalar
        return row

    def dot_features(self, rows: Pointer, node: Number) -> Value:
        layout = self.call.problem.feature_layout
        return layout.sum_shared(layout.row(rows, node, self.group), self.features)

    def each_feature(self) -> Any:
        problem = self.call.problem
        unrolled = problem.features * problem.layout.vectors <= 16
        return range(problem.features) if unrolled else loop(0, problem.features)

    def message(self, vector: Number) -> Value:
        assert self._value is not None
        if self._own is not None and self.call.problem.spec.edge_in_message:
            return self._value[vector] + self._own[vector]
        return self._value[vector]

    def dot_message(self, row: Row) -> Value:
        return self.call.layout.sum_channels(lambda vector: row[vector] * self.message(vector))

    def _operands(self, vector: Number) -> tuple[Any, ...]:
        key = self._key[vector] if self._own is None else self._key[vector] + self._own[vector]
        return key, self._query[vector], None if self._att is None else self._att[vector], self.call.constant, Ops

    def logit(self) -> Value:
        call, score = self.call, self.call.problem.score
        terms: list[Any] = []
        if score is not None:

            def term(vector: Number) -> Value:
                return score.term(*self._operands(vector))

            total = term(0) if score.per_head else call.layout.sum_channels(term)
            if "feature_query" in call.arrays:
                total += self.dot_features(call.arrays["feature_query"], self.target)
            terms.append(score.logit(total, call.constant))
        if "edge_logits" in call.given:
            terms.append(call.layout.per_head(call.given["edge_logits"], self.id, self.group)[0])
        return sum(terms[1:], terms[0])

    def derivative(self, d_logit: Value, vector: Number) -> tuple[Value, Value, Value]:
        """This edge's share of the gradients of the key, the query and `att`."""
        assert self.call.problem.score is not None
        return self.call.problem.score.derivative(d_logit, *self._operands(vector))

    def dropped(self, weight: Value) -> Value:
        call, layout = self.call, self.call.layout
        if call.seed is None:
            return weight
        heads = lane_numbers(lane % layout.period for lane in range(layout.lanes)) + self.group * layout.period
        return weight * hashing.factors(call.given, call.seed, self.id, heads, layout.element)
