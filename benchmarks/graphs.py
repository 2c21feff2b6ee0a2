"""The graphs that are timed. Generated stand-ins for real ones are called "-like"."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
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
}
ATOMS, MOLECULE_BATCHES = 25, 64


class Workload(NamedTuple):
    """With several edge lists, every call gets a new copy of the next."""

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


def _generate(name: str, root: str, device: torch.device) -> Workload:
    if name in POWER_LAWS:
        nodes = POWER_LAWS[name][0]
        return Workload([power_law(*POWER_LAWS[name], device)], nodes, nodes)
    if name.startswith("molecules-"):
        count = int(name.removeprefix("molecules-"))
        return Workload([molecules(count) for _ in range(MOLECULE_BATCHES)], count * ATOMS, count * ATOMS)
    if name == "blocks":  # as a neighbour sampler makes: 2,048 targets, listed first, with 15 neighbours each
        targets = torch.arange(2048).repeat_interleave(15)
        return Workload([torch.stack([torch.randint_like(targets, 24_000), targets]) for _ in range(8)], 24_000, 2048)
    if name == "star":
        rim = torch.arange(1, 300_000)
        return Workload([to_undirected(torch.stack([rim, torch.zeros_like(rim)]))], len(rim) + 1, len(rim) + 1)
    dataset = Planetoid(root, name) if name in ("Cora", "CiteSeer") else HeterophilousGraphDataset(root, name)
    return Workload([dataset[0].edge_index], dataset[0].num_nodes, dataset[0].num_nodes)


@functools.lru_cache(maxsize=1)
def load(name: str, root: str, device: torch.device) -> Workload:
    torch.manual_seed(0)
    workload = _generate(name, root, device)
    return workload._replace(edge_indices=[index.to(device).contiguous() for index in workload.edge_indices])
