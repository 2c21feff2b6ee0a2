"""What the models train on. Everything is made on the CPU, so that a seed gives the same on every device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.utils import cumsum, degree

from benchmarks import graphs

CPU = torch.device("cpu")
BATCHES = 8
RELATIONS = [
    ("order", "by", "customer"),
    ("order", "of", "product"),
    ("customer", "made", "order"),
    ("product", "in", "order"),
]


class Source(NamedTuple):
    root: str
    toy: bool = False

    def scaled(self, count: int) -> int:
        return max(2, count // 100) if self.toy else count


class Batch(NamedTuple):
    inputs: dict[str, Any]  # the model's arguments
    target: Tensor
    rows: Tensor | None = None  # of the output, if only some have a target


class Dataset(NamedTuple):
    """With several batches, every step gets a new copy of the next one's edges."""

    name: str
    batches: list[Batch]


def _real_or_like(name: str, source: Source, features: int, classes: int) -> tuple[str, Data]:
    if not source.toy and (graph := graphs.read(name, source.root)) is not None:
        return name, graph
    name = "toy" if source.toy else f"{name}-like"
    nodes, edge_index = graphs.POWER_LAWS[name][0], graphs.power_law(*graphs.POWER_LAWS[name], CPU)
    return name, Data(torch.randn(nodes, features), edge_index, y=torch.randint(classes, (nodes,)))


def _full_batch(name: str, graph: Data, labelled: int) -> Dataset:
    rows = torch.randperm(graph.num_nodes)[:labelled]
    return Dataset(name, [Batch({"x": graph.x, "edge_index": graph.edge_index}, graph.y[rows], rows)])


def cora(source: Source) -> Dataset:
    """Row-normalised bags of words, dense as PyG's loader gives them."""
    name, graph = _real_or_like("Cora", source, 1433, 7)
    words = graph.x if name == "Cora" else (torch.rand_like(graph.x) < 0.0127).float()  # Cora's density
    graph.x = words / words.sum(1, keepdim=True).clamp(min=1)
    return _full_batch(name, graph, 140)


def minesweeper(source: Source) -> Dataset:
    name, graph = _real_or_like("minesweeper", source, 7, 2)
    return _full_batch(name, graph, graph.num_nodes // 2)


def tolokers(source: Source) -> Dataset:
    """The subgraph of a random half of the nodes: on the whole, PyG's step takes seconds."""
    name, graph = _real_or_like("tolokers", source, 10, 2)
    graph = graph.subgraph(torch.randperm(graph.num_nodes)[: graph.num_nodes // 2].sort().values)
    return _full_batch(f"half of {name}", graph, graph.num_nodes // 2)


def proteins(source: Source) -> Dataset:
    """Graphs of about a third of PPI's mean size, with its degree, features and labels."""
    nodes = source.scaled(800)

    def batch() -> Batch:
        inputs = {"x": torch.randn(nodes, 50), "edge_index": graphs.power_law(nodes, 28 * nodes, 0.5, CPU)}
        return Batch(inputs, (torch.rand(nodes, 121) < 0.3).float())

    return Dataset("small PPI-like graphs", [batch() for _ in range(BATCHES)])


def molecules(source: Source, count: int, features: int, edge_features: int) -> Dataset:
    count = source.scaled(count)

    def batch() -> Batch:
        edge_index = graphs.molecules(count)
        inputs = {
            "x": torch.randn(count * graphs.ATOMS, features),
            "edge_index": edge_index,
            "edge_attr": torch.randn(edge_index.size(1), edge_features),
            "batch": torch.arange(count).repeat_interleave(graphs.ATOMS),
        }
        return Batch(inputs, torch.randn(count, 1))

    return Dataset(f"molecules-{count}", [batch() for _ in range(graphs.MOLECULE_BATCHES)])


def sample_neighbours(edge_index: Tensor, nodes: int, seeds: Tensor, fan_outs: list[int]) -> tuple[Tensor, int]:
    """A batch's edges and number of nodes. As in `NeighborLoader`, nodes are numbered hop by hop, seeds first."""
    local, frontier, count, hops = torch.full((nodes,), -1), seeds, len(seeds), []
    local[seeds] = torch.arange(count)
    for fan_out in fan_outs:
        edges = edge_index[:, torch.isin(edge_index[1], frontier)]
        edges = edges[:, torch.randperm(edges.size(1))]
        edges = edges[:, local[edges[1]].argsort(stable=True)]
        targets = local[edges[1]]
        rank = torch.arange(len(targets)) - cumsum(degree(targets, count, torch.long))[targets]
        edges = edges[:, rank < fan_out]
        frontier = edges[0, local[edges[0]] < 0].unique()
        local[frontier] = count + torch.arange(len(frontier))
        count += len(frontier)
        hops.append(local[edges])
    return torch.cat(hops, 1), count


def sampled(source: Source) -> Dataset:
    """Three hops with a fan-out of 10, from 128 seeds."""
    name, seeds = "toy" if source.toy else "arxiv-like", source.scaled(128)
    nodes, whole = graphs.POWER_LAWS[name][0], graphs.power_law(*graphs.POWER_LAWS[name], CPU)

    def batch() -> Batch:
        edge_index, count = sample_neighbours(whole, nodes, torch.randperm(nodes)[:seeds], [10, 10, 10])
        inputs = {"x": torch.randn(count, 128), "edge_index": edge_index}
        return Batch(inputs, torch.randint(40, (seeds,)), torch.arange(seeds))

    return Dataset(f"samples of {name}", [batch() for _ in range(BATCHES)])


def orders(source: Source) -> Dataset:
    """Three tables of a shop. Each order has the keys of one customer and one product."""
    counts = {"customer": source.scaled(1000), "product": source.scaled(4000), "order": source.scaled(16_000)}

    def batch() -> Batch:
        order = torch.arange(counts["order"])
        keys = [torch.stack([order, torch.randint_like(order, counts[table])]) for table in ("customer", "product")]
        inputs = {
            "x": {table: torch.randn(count, 128) for table, count in counts.items()},
            "edge_index": dict(zip(RELATIONS, [*keys, *(key.flip(0) for key in keys)], strict=True)),
        }
        return Batch(inputs, torch.randn(counts["customer"], 1))

    return Dataset("generated orders", [batch() for _ in range(BATCHES)])


def interactions(source: Source) -> Dataset:
    """Each node with its last dozen interactions, which have 100 features each."""
    nodes = source.scaled(4000)
    targets = torch.arange(nodes).repeat_interleave(12)

    def batch() -> Batch:
        inputs = {
            "x": torch.randn(nodes, 100),
            "edge_index": torch.stack([torch.randint_like(targets, nodes), targets]),
            "edge_attr": torch.randn(len(targets), 100),
        }
        return Batch(inputs, torch.randint(2, (nodes,)))

    return Dataset("generated interactions", [batch() for _ in range(BATCHES)])


def traffic(source: Source) -> Dataset:
    """50 copies of a graph of 228 sensors, each tied to its 20 nearest: 12 past speeds in, 9 to predict."""
    copies, sensors, near = source.scaled(50), 228, 20
    places = torch.rand(sensors, 2)
    nearest = torch.cdist(places, places).topk(near, largest=False).indices
    roads = torch.stack([nearest.flatten(), torch.arange(sensors).repeat_interleave(near)])
    edge_index = torch.cat([roads + sensors * copy for copy in range(copies)], 1)

    def batch() -> Batch:
        inputs = {"x": torch.randn(copies * sensors, 12), "edge_index": edge_index}
        return Batch(inputs, torch.randn(copies, sensors * 9))

    return Dataset("generated roads", [batch() for _ in range(BATCHES)])
