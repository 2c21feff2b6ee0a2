"""Trains the GAT paper's models, and prints the test scores beside the published ones."""

import argparse
import copy
import functools
import statistics
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch_geometric import nn as pyg
from torch_geometric.data import Data
from torch_geometric.datasets import PPI, Planetoid
from torch_geometric.transforms import NormalizeFeatures
from tqdm import tqdm

import gat_sparse
from benchmarks.options import add_data_option
from benchmarks.recipes import DROPOUT, Inductive, Transductive
from benchmarks.results import Results
from gat_sparse.measure import time_in_turns

NAMES = {"cora": "Cora", "citeseer": "CiteSeer", "pubmed": "PubMed", "ppi": "PPI"}
PUBLISHED = {"cora": "83.0 ± 0.7", "citeseer": "72.5 ± 0.7", "pubmed": "79.0 ± 0.3", "ppi": "0.973"}
LAYERS = {"gat_sparse": gat_sparse.GATConv, "pyg": pyg.GATConv}


def load_citations(dataset: str, root: str, device: torch.device) -> Data:
    """The features are row-normalised, and sparse since 99% of them are zero."""
    graph = Planetoid(root, NAMES[dataset], transform=NormalizeFeatures())[0].to(device)
    graph.x = graph.x.to_sparse_csr()
    return graph


def time_epochs(graph: Data, dataset: str, device: torch.device) -> dict[str, float]:
    """Milliseconds for a training step and a validation pass."""
    dense = copy.copy(graph)
    dense.x = graph.x.to_dense()
    epochs = {
        "gat_sparse": Transductive(gat_sparse.GATConv, graph, dataset).epoch,
        "PyG, the same sparse features": Transductive(pyg.GATConv, graph, dataset).epoch,
        "PyG, dense features": Transductive(
            pyg.GATConv, dense, dataset, dropout=functools.partial(F.dropout, p=DROPOUT)
        ).epoch,
    }
    for epoch in epochs.values():
        epoch()
    return time_in_turns(epochs, device, seconds=3)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paper", description=__doc__)
    parser.add_argument("--dataset", choices=NAMES, default="cora")
    parser.add_argument("--seeds", type=int, default=20, help="how many, counting from 0")
    parser.add_argument("--layer", choices=LAYERS, default="gat_sparse")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--epochs", type=int, default=100_000, help="at most; early stopping comes first")
    parser.add_argument("--time", action="store_true", help="time an epoch beside PyG's instead of training")
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    add_data_option(parser)
    arguments = parser.parse_args()
    if arguments.seeds < 1 or (arguments.time and arguments.dataset == "ppi"):
        parser.error("--seeds must be at least 1, and --time needs a citation graph")

    dataset, conv, device = arguments.dataset, LAYERS[arguments.layer], arguments.device
    recipe: Any
    if dataset == "ppi":
        splits = [PPI(str(Path(arguments.data, "PPI")), split) for split in ("train", "val", "test")]
        recipe, digits = functools.partial(Inductive, conv, splits, device), 3
    else:
        graph = load_citations(dataset, arguments.data, device)
        recipe, digits = functools.partial(Transductive, conv, graph, dataset), 1

    found: dict[str, Any]
    if arguments.time:
        found = {"epoch_ms": (times := time_epochs(graph, dataset, device))}
        for name, milliseconds in times.items():
            print(f"{name}: {milliseconds:.2f} ms an epoch ({milliseconds / times['gat_sparse']:.1f}x)")
    else:
        scores = []
        for seed in tqdm(range(arguments.seeds), NAMES[dataset], unit="seed"):
            torch.manual_seed(seed)
            scores.append(recipe().run(arguments.epochs))
        found = {"layer": arguments.layer, "scores": scores}
        measured = f"{statistics.mean(scores):.{digits}f} ± {statistics.pstdev(scores):.{digits}f}"
        print(f"{NAMES[dataset]}, {arguments.layer}, {len(scores)} seeds: {measured} (published: {PUBLISHED[dataset]})")
    if arguments.out:
        Results(arguments.out, device).note(dataset=dataset, **found)


if __name__ == "__main__":
    main()
