"""What no CPU implementation can avoid: the dense projections, and a bare gather for each pass over the edges."""

from typing import Any

import torch
from gat_sparse.backends.numba.jit import inline
from gat_sparse.backends.numba.pieces import AHEAD, find_piece, task_pieces
from gat_sparse.backends.numba.tiles import Tiling
from torch_geometric.nn import Linear

from benchmarks.harness import Trial
from gat_sparse import Graph
from gat_sparse.backends import numba
from gat_sparse.backends.interface import Buffers, Call, Spec
from gat_sparse.backends.numba.vectors import Value, full
from gat_sparse.measure import Step

# How many feature rows a layer gathers for each edge: in inference, and in a training step.
GATHERS = {"GATConv": (1, 2), "GATv2Conv": (1, 4), "TransformerConv": (2, 6)}


def bare_gather(spec: Spec, bits: int) -> Any:
    """Sums each piece's rows with the kernels' own tiles and prefetching, and nothing else."""
    width, tiling = spec.channels, Tiling(1, spec.channels, bits)
    tiles, lanes, load_tile, store_tile, prefetch_tile = (
        tiling.count,
        tiling.lanes,
        tiling.load,
        tiling.store,
        tiling.prefetch,
    )

    @inline
    def kernel(c: Value, task: int, _worker: int) -> None:
        first, last = task_pieces(c, task)
        for piece in range(first, last):
            row, start, stop = find_piece(c, piece)
            for tile in range(tiles if row >= 0 else 0):
                total = full(c.value, 0, lanes)
                for slot in range(start, stop):
                    prefetch_tile(c.value + c.entries[2 * (slot + AHEAD)] * width, tile)
                    total += load_tile(c.value + c.entries[2 * slot] * width, tile)
                store_tile((c.partial if c.tails else c.result) + piece * width, tile, total)

    return kernel


def gather_step(trial: Trial, passes: int) -> Step:
    width = trial.case.heads * trial.case.channels
    topology = Graph(trial.edge_indices[0], trial.size)._forward
    grouping = topology.grouping("numba", False, trial.case.layer != "TransformerConv")
    value = numba.empty(trial.x, (trial.size[0], width), torch.float32).normal_()

    def run() -> None:
        for _ in range(passes):
            buffers = Buffers(value, result=numba.empty(value, (trial.size[1], width), value.dtype))
            numba._run(bare_gather, Call(Spec("", "none", 1, width, 0), buffers, 0, 0), grouping.rows, grouping)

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
