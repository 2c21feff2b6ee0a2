"""The features of new self-loops, as the sum or the mean of each node's incoming ones, and their gradient."""

from gat_sparse.backends.numba.emit import Pointer, Value, loop, maximum, when
from gat_sparse.backends.numba.kernel import count_tasks
from gat_sparse.backends.numba.splits import AHEAD, MOST_TASKS
from gat_sparse.backends.numba.terms import Pass
from gat_sparse.backends.numba.vectors import clear, load, prefetch, register_lanes, spans, store


def _incoming(call: Pass, node: Value) -> tuple[Value, Value]:
    """The slots of a node's edges but for its new loop, which is the last."""
    ptr = call.csr(False).ptr
    return ptr[node], ptr[node + 1] - 1


def _add(call: Pass, out: Pointer, features: Pointer, node: Value) -> None:
    start, stop = _incoming(call, node)
    share = 1 / maximum(stop - start, 1).to(out.element) if call.problem.spec.fill == "mean" else 1.0
    for offset, count in spans(call.problem.features, register_lanes(out.element)):
        store(out + offset, load(out + offset, count) + load(features + offset, count) * share, count)


def _count_tasks(call: Pass) -> Value:
    return count_tasks(call.csr(False).work() * max(16, call.problem.features), call.given["task_size"], MOST_TASKS)


def fill_loops(call: Pass) -> None:
    csr, width, tasks = call.csr(False), call.problem.features, _count_tasks(call)
    features, filled = call.given["edge_features"], call.arrays["loop_features"]
    for task in call.stages.parallel(tasks):
        for node in loop(*csr.rows_of(task, tasks)):
            with when(node < call.counts["loops"]):
                clear(filled + node * width, width)
                for slot in loop(*_incoming(call, node)):
                    prefetch(features + csr.entry(slot + AHEAD)[1] * width, width)
                    _add(call, filled + node * width, features + csr.entry(slot)[1] * width, node)


def fill_loops_backward(call: Pass, d_loop_features: Pointer) -> None:
    csr, width, tasks = call.csr(False), call.problem.features, _count_tasks(call)
    d_features = call.given["d_edge_features"]
    for task in call.stages.parallel(tasks):
        for node in loop(*csr.rows_of(task, tasks)):
            with when(node < call.counts["loops"]):
                for slot in loop(*_incoming(call, node)):
                    prefetch(d_features + csr.entry(slot + AHEAD)[1] * width, width)
                    _add(call, d_features + csr.entry(slot)[1] * width, d_loop_features + node * width, node)
