"""What no CPU implementation can avoid: the dense projections, and a bare gather for each pass over the edges."""

import functools
from typing import Any

import torch
from torch_geometric.nn import Linear

from benchmarks.harness import Trial
from gat_sparse import Graph
from gat_sparse.backends.numba import splits
from gat_sparse.backends.numba.emit import FLOAT32, INT32, INT64, integer, loop
from gat_sparse.backends.numba.kernel import Kernel, Stages
from gat_sparse.backends.numba.layout import Layout
from gat_sparse.backends.numba.memory import use_huge_pages
from gat_sparse.backends.numba.vectors import prefetch
from gat_sparse.measure import Step

# How many feature rows a layer gathers for each edge: in inference, and in a training step.
GATHERS = {"GATConv": (1, 2), "GATv2Conv": (1, 4), "TransformerConv": (2, 6)}


def bare_gather(layout: Layout, stages: Stages, given: dict[str, Any]) -> None:
    """Sums each target's rows with the kernels' own layout, splits and prefetching, and nothing else."""
    csr, sizes = splits.CSR(given["ptr"], given["entries"], given["rows"]), (splits.CHUNK, splits.TASK_SIZE)
    walk = splits.Walk(stages, csr, layout, (integer(sizes[0]), integer(sizes[1])), layout.vectors)
    for _ in walk.tasks():
        for piece in walk.pieces():
            for group in loop(0, layout.groups):
                total = layout.variables(stages, layout.vectors)
                for (source, _), (next_source, _) in walk.edges(piece):
                    prefetch(layout.row(given["value"], next_source, group).pointer, layout.group_width)
                    for vector in total.each():
                        total[vector] += layout.row(given["value"], source, group)[vector]
                with walk.whole_rows(piece, group, [total]):
                    for vector in total.each():
                        layout.row(given["out"], piece.row, group)[vector] = total[vector]


def gather_step(trial: Trial, passes: int) -> Step:
    layout, (sources, targets) = Layout(trial.case.heads, trial.case.channels, FLOAT32), trial.size
    csr = Graph(trial.edge_indices[0], trial.size)._forward.csr("numba", False, trial.case.layer != "TransformerConv")
    pointers = {"value": FLOAT32, "out": FLOAT32, "ptr": INT32, "entries": INT32}
    kernel = Kernel(functools.partial(bare_gather, layout), pointers, {"rows": INT64})
    use_huge_pages(value := torch.empty(sources, layout.width))
    value.normal_()

    def run() -> None:
        for _ in range(passes):
            use_huge_pages(out := torch.empty(targets, layout.width))
            kernel(*(tensor.data_ptr() for tensor in (value, out, *csr)), targets)

    return run


def projection_step(trial: Trial) -> Step:
    """The layer's projections of the nodes as PyG runs them, with their gradients when training."""
    linears: list[Any] = [
        module for name, module in trial.reference.named_children() if type(module) is Linear and name != "lin_edge"
    ]
    grads = [torch.randn(*trial.x.shape[:-1], linear.out_channels) for linear in linears]
    leaves = [trial.x, *(parameter for linear in linears for parameter in linear.parameters())]

    def run() -> None:
        with trial.mode():
            outs = [linear(trial.x) for linear in linears]
        if not trial.case.inference:
            torch.autograd.grad(outs, leaves, grads)

    return run


def floor_steps(trial: Trial) -> dict[str, Step]:
    case = trial.case
    if trial.device.type != "cpu" or case.layer not in GATHERS:
        return {}
    passes = GATHERS[case.layer][not case.inference] * max(1, case.batch)
    steps = {"projection": projection_step(trial), "gather": gather_step(trial, passes)}
    for step in steps.values():
        step()
    return steps
