"""Layers that are not ours, and GNNExplainer, before and after `convert`: python -m benchmarks.layers"""

import copy
from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, Parameter
from torch_geometric import nn as pyg
from torch_geometric.explain import Explainer, GNNExplainer
from torch_geometric.nn.models.attentive_fp import GATEConv
from torch_geometric.utils import add_self_loops, remove_self_loops, softmax

import gat_sparse
from benchmarks import agreement
from benchmarks.options import add_timing_options
from benchmarks.results import Results
from gat_sparse.measure import peak_bytes, time_in_turns

WIDTH, HEADS, EDGE_FEATURES, EXPLAINER_EPOCHS = 64, 4, 8, 3
GRAPHS = {"large": (25_000, 500_000), "small": (500, 2_000)}  # nodes and edges
TOY_GRAPHS = {"toy": (400, 9_000)}
RELATION = ("node", "to", "node")
CPU = torch.device("cpu")


class TemperedGAT(pyg.GATConv):
    """A subclass with its own `edge_update`."""

    def edge_update(self, alpha_j, alpha_i, edge_attr, index, ptr, dim_size):  # type: ignore[no-untyped-def]
        return softmax(F.leaky_relu(alpha_j + alpha_i, self.negative_slope) / 2, index, ptr, dim_size)


class ConcatGAT(pyg.MessagePassing):
    """GAT as its paper writes it."""

    def __init__(self, features: int, channels: int, heads: int) -> None:
        super().__init__(aggr="add", node_dim=0)
        self.lin = torch.nn.Linear(features, heads * channels, bias=False)
        self.att = Parameter(torch.randn(1, heads, 2 * channels) / channels**0.5)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        edge_index = add_self_loops(remove_self_loops(edge_index)[0], num_nodes=len(x))[0]
        return self.propagate(edge_index, x=self.lin(x).view(len(x), self.att.size(1), -1)).flatten(1)

    def message(self, x_i: Tensor, x_j: Tensor, index: Tensor, size_i: int) -> Tensor:
        logits = F.leaky_relu((torch.cat([x_i, x_j], dim=-1) * self.att).sum(dim=-1), 0.2)
        return x_j * softmax(logits, index, num_nodes=size_i).unsqueeze(-1)


class Inputs(NamedTuple):
    x: Tensor
    edge_index: Tensor
    edge_attr: Tensor
    negatives: Tensor


def _train(call: Callable[[Any, Inputs], Tensor]) -> Callable[[Module, Inputs], agreement.Outcome]:
    def step(layer: Module, inputs: Inputs) -> agreement.Outcome:
        out = call(layer, inputs)
        return agreement.backpropagate(out, out.square().mean(), {"x": inputs.x, **dict(layer.named_parameters())})

    return step


def _explain(model: Module, inputs: Inputs) -> agreement.Outcome:
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(model, GNNExplainer(EXPLAINER_EPOCHS), "model", config, edge_mask_type="object")
    return agreement.Outcome(explainer(inputs.x.detach(), inputs.edge_index, index=0).edge_mask, {})


def _supergat(layer: Any, inputs: Inputs) -> Tensor:
    return layer(inputs.x, inputs.edge_index, inputs.negatives) + layer.get_attention_loss()


_plain = _train(lambda layer, inputs: layer(inputs.x, inputs.edge_index))
_typed = _train(lambda layer, inputs: layer({"node": inputs.x}, {RELATION: inputs.edge_index})["node"])
CASES: dict[str, tuple[Callable[[], Module], Callable[[Module, Inputs], agreement.Outcome]]] = {
    "HGTConv": (lambda: pyg.HGTConv(WIDTH, WIDTH, (["node"], [RELATION]), HEADS), _typed),
    "HANConv": (lambda: pyg.HANConv(WIDTH, WIDTH, (["node"], [RELATION]), HEADS), _typed),
    "AGNNConv": (pyg.AGNNConv, _plain),
    # By default it samples negative edges on every step, which no kernel helps.
    "SuperGATConv, negatives given": (lambda: pyg.SuperGATConv(WIDTH, WIDTH // HEADS, HEADS), _train(_supergat)),
    "GATEConv": (lambda: GATEConv(WIDTH, WIDTH, EDGE_FEATURES), _train(lambda layer, inputs: layer(*inputs[:3]))),
    "GATConv subclass": (lambda: TemperedGAT(WIDTH, WIDTH // HEADS, HEADS), _plain),
    "GAT by cat": (lambda: ConcatGAT(WIDTH, WIDTH // HEADS, HEADS), _plain),
    "GNNExplainer": (lambda: pyg.GAT(WIDTH, WIDTH, 2, heads=HEADS), _explain),
}


def make_inputs(nodes: int, edges: int) -> Inputs:
    """A random graph without self-loops, on which PyG's explainer masks land on the right edges."""
    source = torch.randint(nodes, (edges,))
    edge_index = torch.stack([source, (source + torch.randint(1, nodes, (edges,))) % nodes])
    x, negatives = torch.randn(nodes, WIDTH, requires_grad=True), torch.randint(nodes, (2, edges // 2))
    return Inputs(x, edge_index, torch.randn(edges, EDGE_FEATURES), negatives)


def measure(case: str, inputs: Inputs, seconds: float) -> dict[str, Any]:
    make, run = CASES[case]
    before = make()
    models = {"before": before, "after": gat_sparse.convert(copy.deepcopy(before))}
    steps: dict[str, Any] = {name: lambda model=model: run(model, inputs) for name, model in models.items()}
    outcomes = {}
    for name, step in steps.items():
        torch.manual_seed(0)
        outcomes[name] = step()
    row: dict[str, Any] = agreement.check(outcomes["after"], outcomes["before"])
    milliseconds = time_in_turns(steps, CPU, seconds)
    for name, step in steps.items():
        row[name] = {"milliseconds": milliseconds[name], "peak_bytes": peak_bytes(step, CPU)}
    memory = row["after"]["peak_bytes"] / row["before"]["peak_bytes"]
    return row | {"speedup": milliseconds["before"] / milliseconds["after"], "memory_share": memory}


def main(arguments: list[str] | None = None) -> None:
    parser = ArgumentParser(description=__doc__)
    add_timing_options(parser, "results/layers.json", 1.0)
    parser.add_argument("--toy", action="store_true", help="one tiny graph, to try the benchmark itself")
    options = parser.parse_args(arguments)
    results = Results(options.out, CPU)
    for graph, (nodes, edges) in (TOY_GRAPHS if options.toy else GRAPHS).items():
        for case in (case for case in CASES if options.only in f"{case} {graph}"):
            torch.manual_seed(0)
            row = measure(case, make_inputs(nodes, edges), options.seconds)
            results.add({"case": case, "graph": graph, "nodes": nodes, "edges": edges, **row})
            print(f"{case}, {graph}: {row['speedup']:.2f}x as fast, in {row['memory_share']:.0%} of the memory")


if __name__ == "__main__":
    main()
