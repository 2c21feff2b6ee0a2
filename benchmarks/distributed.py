"""Time, bytes sent and peak memory of a full-graph training step, by the number of one-thread ranks.

The peak counts all the tensors that a rank makes, from cutting its shard to the end of two steps: its graph with
both CSR forms, features, labels, the model, activations, workspaces, exchange buffers and gradients. It leaves out
Python, the libraries, and the whole graph from which the shard was cut. One rank is the plain model on a `Graph`.
"""

import argparse
import math
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.utils import to_undirected

import gat_sparse
from benchmarks.graphs import power_law
from benchmarks.ranks import run_on_ranks
from benchmarks.results import Results
from gat_sparse.backends.numba.memory import workspace
from gat_sparse.distributed import partition
from gat_sparse.measure import peak_bytes

CPU = torch.device("cpu")
RANKS, WIDTH, HEADS, LAYERS, CLASSES, STEPS = (1, 2, 3, 4), 64, 8, 3, 8, 21
GRAPHS = ("mesh", "power law")


def make_graph(name: str, toy: bool) -> tuple[Tensor, int]:
    torch.manual_seed(0)
    if name == "mesh":  # a triangulated square, numbered row by row
        side = 12 if toy else 500
        ids = torch.arange(side * side).view(side, side)
        pairs = (ids[:, :-1], ids[:, 1:]), (ids[:-1], ids[1:]), (ids[:-1, :-1], ids[1:, 1:])
        return to_undirected(torch.cat([torch.stack(pair).flatten(1) for pair in pairs], 1)), side * side
    nodes = 200 if toy else 80_000
    return power_law(nodes, 50 * nodes, 0.45, CPU), nodes  # the exponent of products-like


def _trainer(graph: Any, own: Tensor, nodes: int, group: Any) -> Callable[[], float]:
    """A step, which returns this rank's part of the loss."""
    torch.manual_seed(0)
    model: torch.nn.Module = gat_sparse.GAT(WIDTH, WIDTH, LAYERS, CLASSES, heads=HEADS)
    model = DistributedDataParallel(model, process_group=group) if group.size() > 1 else model
    x, y = torch.sin(own[:, None] * torch.linspace(1, 2, WIDTH)), own % CLASSES

    def step() -> float:
        model.zero_grad()
        loss = F.cross_entropy(model(x, graph), y, reduction="sum") / nodes
        (loss * group.size()).backward()
        return loss.item()

    return step


def _transfer_and_pause(*arguments: Any, transfer: Any = dist.all_to_all_single) -> None:
    """Lets gloo's thread drop the buffers first: the profiler does not see what that thread frees."""
    transfer(*arguments)
    time.sleep(0.02)


def _measure(edge_index: Tensor, nodes: int, group: Any) -> dict[str, float]:
    def prepare() -> tuple[Any, Callable[[], float]]:
        if group.size() == 1:
            graph = gat_sparse.Graph(edge_index, nodes)
            return None, _trainer(graph, torch.arange(nodes), nodes, group)
        shard = partition(edge_index, nodes, group)
        return shard, _trainer(shard, shard.nodes, nodes, group)

    def from_scratch() -> None:
        step = prepare()[1]
        step()
        step()  # the first step builds the CSR forms, which only the second holds throughout

    workspace.release()
    with mock.patch.object(dist, "all_to_all_single", _transfer_and_pause):
        peak = peak_bytes(from_scratch, CPU)
    shard, step = prepare()
    facts = {"peak": peak, "loss": step(), "sent": 0 if shard is None else shard.bytes_sent}
    times = []
    for _ in range(STEPS):
        dist.barrier(group)
        begin = time.perf_counter()
        step()
        times.append(time.perf_counter() - begin)
    return facts | {"seconds": statistics.median(times), "remote": 0 if shard is None else len(shard.remote_nodes)}


def measure_graph(name: str, toy: bool) -> dict[Any, Any]:
    """Runs on every rank. Those beyond a measurement's number sleep through it."""
    edge_index, nodes = make_graph(name, toy)
    found: dict[Any, Any] = {"nodes": nodes, "edges": edge_index.size(1)}
    for ranks in RANKS:
        group = dist.new_group(list(range(ranks)))
        if dist.get_rank() < ranks:
            found[ranks] = _measure(edge_index, nodes, group)
        dist.barrier()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distributed", description=__doc__)
    parser.add_argument("--out", type=Path, default="results/distributed.json", help="the JSON file for the results")
    parser.add_argument("--toy", action="store_true", help="use tiny graphs, to test the benchmark")
    arguments = parser.parse_args()
    results = Results(arguments.out, CPU)
    results.note(threads=os.cpu_count(), width=WIDTH, heads=HEADS, layers=LAYERS)
    for name in GRAPHS:
        found = run_on_ranks(max(RANKS), measure_graph, name, arguments.toy, seconds=600)
        if None in found:
            raise RuntimeError(f"a rank failed on the {name} graph")
        for ranks in RANKS:
            parts = [part[ranks] for part in found[:ranks]]
            loss, alone = sum(part["loss"] for part in parts), found[0][1]["loss"]
            if not math.isclose(loss, alone, rel_tol=1e-5):
                raise RuntimeError(f"{ranks} ranks give a loss of {loss} on the {name} graph, but one gives {alone}")
            most = {key: max(part[key] for part in parts) for key in parts[0]}
            row = {"graph": name, "nodes": found[0]["nodes"], "edges": found[0]["edges"], "ranks": ranks}
            row |= {"ms": 1e3 * most["seconds"], "sent_mb": most["sent"] / 1e6, "peak_mb": most["peak"] / 1e6}
            results.add(row := row | {"remote_nodes": most["remote"]})
            print(row, flush=True)


if __name__ == "__main__":
    main()
