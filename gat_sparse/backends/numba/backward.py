"""The backward pass: a record for each target, a walk by target for the query, and one by source for the rest.

Attention is recomputed edge by edge, and each task has its own share of the parameters' gradients.
"""

from typing import Any

from gat_sparse.backends.numba import features, linear
from gat_sparse.backends.numba.emit import Number, Pointer, Value, loop
from gat_sparse.backends.numba.gradients import Gradients, Shares, most_shares
from gat_sparse.backends.numba.kernel import Stages
from gat_sparse.backends.numba.layout import Row
from gat_sparse.backends.numba.loops import fill_loops_backward
from gat_sparse.backends.numba.preprocess import preprocess_by_walk, preprocess_sums
from gat_sparse.backends.numba.problem import Problem
from gat_sparse.backends.numba.products import Matrix
from gat_sparse.backends.numba.splits import MOST_TASKS
from gat_sparse.backends.numba.terms import Edge
from gat_sparse.backends.numba.vectors import Ops, load, prefetch, shuffle, store


def backward(problem: Problem, stages: Stages, given: dict[str, Any]) -> None:
    call, kept = Gradients(problem, stages, given), None
    if problem.sums:
        preprocess_sums(call)
    if problem.spec.softmax and not problem.saves_sum:
        preprocess_by_walk(call)
    if problem.feature_route == "by target":
        kept = _walk_features(call)
    elif "query" in call.gradients and not (problem.per_head and problem.spec.softmax):
        _walk_by_target(call)
    if walks_by_source(problem):
        _walk_by_source(call, kept)
    if "loop_features" in problem.buffers and "d_edge_features" in given:
        fill_loops_backward(call, call.d_loop_features)
    for x, end in (("x_source", "sources"), ("x_target", "targets")):
        _linear_backward(call, x, end)


def walks_by_source(problem: Problem) -> bool:
    at_targets = ("query", "x_target", "query_weight", "query_bias", "root_weight", "root_bias", "bias")
    return any(name not in at_targets for name in problem.wanted)


def _recompute(call: Gradients, edges: list[Edge], d_weight: Value | None = None) -> list[tuple[Value, Value]]:
    """Each edge's weight after dropout, and its logit's gradient. `d_weight` is a part of the weight's gradient."""
    records, softmax, found = [call.record(edge.target, edge.group) for edge in edges], call.problem.spec.softmax, []
    weights = call.attention(edges, [(record["row_max"], record["inv_sum"]) for record in records if softmax])
    for edge, record, weight in zip(edges, records, weights, strict=True):
        own = call.d_weight(edge)
        total = edge.dropped(own if d_weight is None else own + d_weight)
        found.append((edge.dropped(weight), weight * (total - record["delta"][0]) if softmax else total))
    return found


def _walk_by_target(call: Gradients) -> None:
    walk = call.walk(False, call.problem.vectors("query"))
    for _ in walk.tasks():
        for piece in walk.pieces():
            for group in call.groups():
                d_query = call.variables(walk.cells)
                for edges in call.edges_into(walk, piece, group, "grad"):
                    for edge, (_, d_logit) in zip(edges, _recompute(call, edges), strict=True):
                        for vector in d_query.each():
                            d_query[vector] += edge.derivative(d_logit, vector)[1]
                with walk.whole_rows(piece, group, [d_query]):
                    call.write_gradient("query", piece.row, group, d_query)


def _kept(call: Gradients, kept: Any, edge_id: Value, group: Number) -> list[Row]:
    period = call.layout.period
    start = kept + (edge_id * call.layout.groups + group) * (2 * period)
    return [call.layout.padded_per_head(start), call.layout.padded_per_head(start + period)]


def _walk_features(call: Gradients) -> Pointer:
    """The walk by target when edge features are projected by target.

    It keeps each edge's weight and logit gradient, which by source would take the target's rows of features.
    """
    problem, layout, wide, arrays = call.problem, call.layout, call.problem.feature_layout, call.arrays
    targets, has_score = call.given["targets"], problem.score is not None
    kept = call.stages.temporary(layout.element, call.slots * (2 * problem.head_width))
    d_queries, d_feature_queries, feature_grads = (
        call.stages.temporary(layout.element, targets * (width * is_used))
        for width, is_used in ((layout.width, has_score), (wide.width, has_score), (wide.width, problem.sums_features))
    )
    grads = call.grad_rows()
    if problem.sums_features:
        features.unproject(call, grads, feature_grads)

    walk = call.walk(False, (layout.vectors + wide.vectors) * has_score)
    for _ in walk.tasks():
        for piece in walk.pieces():
            for group in call.groups():
                sums = [call.variables(layout.vectors), call.variables(wide.vectors)] if has_score else []
                for (source, edge_id), (next_source, next_id) in walk.edges(piece):
                    call.prefetch_source(next_source, group)
                    call.prefetch_edge(next_id, group, "grad", "d_edge_features")
                    prefetch(_kept(call, kept, next_id, group)[0].pointer, 2 * layout.period)
                    edge = Edge(call, group, source, piece.row, edge_id)
                    d_weight = edge.dot_features(feature_grads, piece.row) if problem.sums_features else None
                    weight, d_logit = found = _recompute(call, [edge], d_weight)[0]
                    for place, value in zip(_kept(call, kept, edge_id, group), found, strict=True):
                        place[0] = value
                    for vector in layout.each() if has_score else ():
                        sums[0][vector] += edge.derivative(d_logit, vector)[1]
                    for vector, offset, size, values in wide.shared(edge.features):
                        terms = (
                            [weight * wide.row(feature_grads, piece.row, group)[vector]]
                            if problem.sums_features
                            else []
                        )
                        if problem.score is not None:
                            query = wide.row(arrays["feature_query"], piece.row, group)[vector]
                            d_values, d_query, _ = problem.score.derivative(
                                d_logit, values, query, None, call.constant, Ops
                            )
                            sums[1][vector] += d_query
                            terms.append(d_values)
                        _add_to_features(call, edge, offset, size, wide.sum_heads(sum(terms[1:], terms[0])))
                with walk.whole_rows(piece, group, sums):
                    for total, shape, rows in zip(sums, (layout, wide), (d_queries, d_feature_queries), strict=False):
                        for vector in total.each():
                            shape.row(rows, piece.row, group)[vector] = total[vector]

    tasks = features.count_tasks(call, most_shares(problem.features * layout.width))
    wants_weight = "d_edge_weight" in call.given
    shares = (
        Shares(call.stages, call.given["d_edge_weight"], tasks, *problem.edge_weight_shape()) if wants_weight else None
    )
    for task, start, stop in call.stages.ranges(targets, tasks):
        if shares is not None:
            shares.begin(task)
        for first, count in linear.panels(start, stop):
            if shares is not None and problem.sums_features:
                features.add_weight_gradient(call, shares.mine, arrays["feature_sum"], grads, first, count)
            if shares is not None and has_score:
                queries = Matrix(arrays["query"], layout.width)
                features.add_weight_gradient(call, shares.mine, d_feature_queries, queries, first, count)
            if "query" in call.gradients:
                features.project(call, d_feature_queries, d_queries, first, count)
                for target in loop(first, first + count):
                    for group in call.groups():
                        call.write_gradient("query", target, group, layout.row(d_queries, target, group))
    if shares is not None:
        shares.finish()
    return kept


def _add_to_features(call: Gradients, edge: Edge, offset: Number, count: int, gradient: Value) -> None:
    if call.d_features is not None:
        place = call.features_in(call.d_features, call.d_loop_features, edge.id) + offset
        store(place, load(place, count, gradient.type.count) + gradient, count)


def _walk_by_source(call: Gradients, kept: Pointer | None) -> None:
    problem, layout = call.problem, call.layout
    sizes = {"value": layout.vectors} if "value" in call.gradients else {}
    if problem.needs_grad("key") and problem.origin["key"] != "value":
        sizes["key"] = problem.vectors("key")
    shapes: dict[str, Any] = dict.fromkeys(("att", "att_source", "att_target"), (layout.positions, layout.width, 1))
    shapes |= {"edge_weight": problem.edge_weight_shape()} if kept is None else {}
    shapes = {name: shape for name, shape in shapes.items() if name in problem.wanted}
    most = most_shares(sum(width * rows for _, width, rows in shapes.values())) if shapes else MOST_TASKS
    walk = call.walk(True, sum(sizes.values()), most)
    shares = {name: Shares(call.stages, call.given[f"d_{name}"], walk.count, *shape) for name, shape in shapes.items()}

    for task in walk.tasks():
        for share in shares.values():
            share.begin(task)
        for piece in walk.pieces():
            for group in call.groups():
                sums = {role: call.variables(size) for role, size in sizes.items()}
                d_att = call.variables(layout.vectors) if "att" in shares else None
                for batch in walk.batches(piece, problem.batch):
                    edges = []
                    for (target, edge_id), ahead in batch:
                        _prefetch_target(call, *ahead, group, kept)
                        edges.append(
                            Edge(call, group, piece.row, target, edge_id, call.record(target, group).get("query"))
                        )
                    for k, recomputed in enumerate(_recompute(call, edges) if kept is None else [None] * len(edges)):
                        edge, grad = edges[k], call.record(edges[k].target, group)["grad"]
                        weight, d_logit = recomputed or (place[0] for place in _kept(call, kept, edge.id, group))
                        d_edge = _add_edge(call, edge, grad, (weight, d_logit), sums | {"att": d_att})
                        if d_edge is not None:
                            _send_to_edge(call, edge, d_edge, shares.get("edge_weight"))
                if d_att is not None:
                    for vector in layout.each():
                        layout.row(shares["att"].mine, 0, group)[vector] += d_att[vector]
                with walk.whole_rows(piece, group, list(sums.values())):
                    _finish_source(call, piece.row, group, sums, shares)
    for share in shares.values():
        share.finish()


def _prefetch_target(call: Gradients, target: Value, edge_id: Value, group: Number, kept: Pointer | None) -> None:
    record = call.record(target, group)
    if call.record_width:
        prefetch(record["grad" if call.copies_grad else "row_max"].pointer, call.record_width)
    if call.problem.sums and not call.copies_grad:
        prefetch(record["grad"].pointer, call.layout.group_width)
    if call.problem.score is not None and "query" not in call.fields:
        call.prefetch_row("query", target, group)
    if kept is None:
        call.prefetch_edge(edge_id, group, "grad", "d_edge_logits", "d_edge_features")
    else:
        prefetch(_kept(call, kept, edge_id, group)[0].pointer, 2 * call.layout.period)


def _add_edge(
    call: Gradients, edge: Edge, grad: Row, recomputed: tuple[Value, Value], sums: dict[str, Any]
) -> Row | None:
    """Adds to its source's `sums`. Returns the gradient of the edge's own term, if anything needs it."""
    (weight, d_logit), problem, layout = recomputed, call.problem, call.layout
    if "d_edge_logits" in call.given:
        layout.per_head(call.given["d_edge_logits"], edge.id, edge.group)[0] = d_logit
    is_needed = {"edge", "edge_weight", "edge_features", "loop_features"}.intersection(problem.wanted)
    d_edge = call.variables(problem.vectors("key")) if is_needed and problem.feature_route != "by target" else None

    for vector in layout.each() if problem.sums else ():
        if "value" in sums:
            sums["value"][vector] += weight * grad[vector]
        if d_edge is not None and problem.spec.edge_in_message:
            d_edge[vector] = weight * grad[vector]
    if problem.score is not None:
        d_keys = sums.get("value" if problem.origin["key"] == "value" else "key")
        for vector in range(1) if problem.per_head else layout.each():
            d_key, _, d_att = edge.derivative(d_logit, vector)
            for total, term in ((d_keys, d_key), (d_edge, d_key), (sums["att"], d_att)):
                if total is not None:
                    total[vector] += term
    return d_edge


def _send_to_edge(call: Gradients, edge: Edge, d_edge: Row, d_weight: Shares | None) -> None:
    problem, given, layout, group = call.problem, call.given, call.layout, edge.group
    if "d_edge" in given and problem.per_head:
        layout.per_head(given["d_edge"], edge.id, group)[0] = d_edge[0]
    elif "d_edge" in given:
        layout.write(d_edge, layout.in_callers_rows(given["d_edge"], edge.id, group))
    elif problem.per_head:
        wide = problem.feature_layout
        for vector, offset, count, values in wide.shared(edge.features):
            if d_weight is not None:
                wide.row(d_weight.mine, 0, group)[vector] += d_edge[0] * values
            weight = wide.row(call.arrays["edge_weight"], 0, group)[vector]
            _add_to_features(call, edge, offset, count, wide.sum_heads(d_edge[0] * weight))
    else:
        for feature in edge.each_feature():
            if d_weight is not None:
                share, scalar = layout.row(d_weight.mine, feature, group), edge.features[feature]
                for vector in d_edge.each():
                    share[vector] += d_edge[vector] * scalar
            if call.d_features is not None:
                by_head = layout.sum_products(d_edge, layout.row(call.arrays["edge_weight"], feature, group))
                _add_to_features(call, edge, feature, 1, shuffle(layout.sum_heads(by_head), [0]))


def _finish_source(
    call: Gradients, source: Value, group: Number, sums: dict[str, Row], shares: dict[str, Shares]
) -> None:
    """Passes the gradients of a key and a query that come from the value on to it."""
    problem, layout = call.problem, call.layout
    for role in ("key", "query"):
        origin = problem.origin.get(role) if problem.needs_grad(role) else None
        if origin not in ("derived", "value") or (role, origin) == ("key", "value"):
            continue
        d_role = sums["key"] if role == "key" else problem.row(role, call.gradients[role], source, group)
        name, d_score = problem.att_of(role), d_role[0]
        for vector in layout.each():
            if "value" in sums:
                term = d_role[vector] if origin == "value" else d_score * call.parameter(name, group)[vector]
                sums["value"][vector] += term
            if name in shares:
                layout.row(shares[name].mine, 0, group)[vector] += d_score * call.row("value", source, group)[vector]
    for role, row in sums.items():
        if role in call.gradients:
            call.write_gradient(role, source, group, row)


def _linear_backward(call: Gradients, x: str, end: str) -> None:
    problem, given, linears = call.problem, call.given, []
    for role in problem.projected(x):
        wanted = [given.get(f"d_{role}_{part}") for part in ("weight", "bias")]
        if f"d_{x}" in given or any(gradient is not None for gradient in wanted):
            rows = (
                Matrix(given["grad"], problem.out_width)
                if role == "root"
                else Matrix(call.gradients[role], problem.width(role))
            )
            linears.append(linear.Linear(given[f"{role}_weight"], None, rows, problem.positions(role), *wanted))
    if linears:
        linear.linear_backward(
            call.stages, Matrix(given[x], problem.operands[x].width), given[end], linears, given.get(f"d_{x}")
        )
