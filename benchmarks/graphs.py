"""The graphs that are timed. Generated stand-ins for real ones are called "-like"."""

import contextlib
import functools
import os
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.datasets import HeterophilousGraphDataset, Planetoid
from torch_geometric.utils import to_undirected

# nodes, directed edges, and the exponent of the rank by which both ends are drawn
POWER_LAWS = {
    "toy": (24, 100, 0.6),
    "arxiv-like": (169_343, 2_332_486, 0.6),
    "reddit-like": (232_965, 115_000_000, 0.33),
    "reddit-like/10": (23_296, 11_500_000, 0.2),
    "products-like": (2_449_029, 124_000_000, 0.45),
    "social-like": (40_000, 900_000, 0.8),
    "Cora-like": (2708, 10_556, 0.5),
    "CiteSeer-like": (3327, 9104, 0.45),
    "tolokers-like": (11_758, 1_038_000, 0.35),
    "minesweeper-like": (10_000, 78_804, 0.0),
}
DATASETS = {
    "Cora": Planetoid,
    "CiteSeer": Planetoid,
    "tolokers": HeterophilousGraphDataset,
    "minesweeper": HeterophilousGraphDataset,
}
OFFLINE = "GAT_SPARSE_OFFLINE"  # with this variable set to 1, nothing is downloaded
ATOMS, MOLECULE_BATCHES = 25, 64


class Workload(NamedTuple):
    """With several edge lists, every call gets a new copy of the next."""

    name: str
    edge_indices: list[Tensor]
    sources: int
    targets: int


def power_law(nodes: int, edges: int, exponent: float, device: torch.device) -> Tensor:
    weights = torch.arange(1, nodes + 1, device=device, dtype=torch.float64).pow(-exponent).cumsum(0)
    draws = torch.rand(2, edges // 2, device=device, dtype=torch.float64).mul_(weights[-1])
    ranks = torch.searchsorted(weights[:-1], draws)
    del draws
    return to_undirected(torch.randperm(nodes, device=device)[ranks], num_nodes=nodes)


def molecules(count: int) -> Tensor:
    """Each is a tree, in which an atom binds to one of the three before it, with two rings closed."""
    atom = torch.arange(1, ATOMS).expand(count, -1)
    ring = torch.randint(ATOMS - 5, (count, 2))
    bonds = torch.stack(
        [torch.cat([atom, ring], 1), torch.cat([(atom - torch.randint_like(atom, 1, 4)).clamp(min=0), ring + 5], 1)]
    )
    return to_undirected((bonds + ATOMS * torch.arange(count)[:, None]).flatten(1))


def read(name: str, root: str) -> Data | None:
    """A real dataset, or None, with a printed reason, if it cannot be had."""
    offline, dataset = os.environ.get(OFFLINE) == "1", DATASETS[name]
    missing = FileNotFoundError(f"it is not in {root}")
    try:
        if offline and not Path(root, name).exists():  # PyG would leave empty folders behind
            raise missing
        with mock.patch.object(dataset, "download", side_effect=missing) if offline else contextlib.nullcontext():
            return dataset(root, name)[0]
    except Exception as error:
        print(f"{name}-like stands in for {name}: {error}", flush=True)
        return None


def _generate(name: str, root: str, device: torch.device) -> Workload:
    if name in POWER_LAWS:
        nodes = POWER_LAWS[name][0]
        return Workload(name, [power_law(*POWER_LAWS[name], device)], nodes, nodes)
    if name.startswith("molecules-"):
        count = int(name.removeprefix("molecules-"))
        return Workload(name, [molecules(count) for _ in range(MOLECULE_BATCHES)], count * ATOMS, count * ATOMS)
    if name == "blocks":  # as a neighbour sampler makes: 2,048 targets, listed first, with 15 neighbours each
        targets = torch.arange(2048).repeat_interleave(15)
        return Workload(
            name, [torch.stack([torch.randint_like(targets, 24_000), targets]) for _ in range(8)], 24_000, 2048
        )
    if name == "star":
        rim = torch.arange(1, 300_000)
        return Workload(name, [to_undirected(torch.stack([rim, torch.zeros_like(rim)]))], len(rim) + 1, len(rim) + 1)
    if (graph := read(name, root)) is None:
        return _generate(f"{name}-like", root, device)
    return Workload(name, [graph.edge_index], graph.num_nodes, graph.num_nodes)


@functools.lru_cache(maxsize=1)
def load(name: str, root: str, device: torch.device) -> Workload:
    torch.manual_seed(0)
    workload = _generate(name, root, device)
    return workload._replace(edge_indices=[index.to(device).contiguous() for index in workload.edge_indices])
