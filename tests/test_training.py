"""Whole models learn."""

import statistics

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.data import Data
from torch_geometric.utils import scatter

from benchmarks import paper, recipes
from gat_sparse import GATConv
from tests.support import assert_close, needs_pyg_2_6

CPU = torch.device("cpu")


@pytest.mark.full
def test_cora_reaches_82_percent_on_numba(data_root):
    graph, scores = paper.load_citations("cora", data_root, CPU), []
    for seed in range(5):
        torch.manual_seed(seed)
        recipe = recipes.Transductive(GATConv, graph)
        assert recipe.model.hidden.choose_backend(graph.x).backend == "numba"
        scores.append(recipe.run(most_epochs=2000))
    assert statistics.mean(scores) >= 82


def neighbourhood_task(count):
    """A node's labels are the signs of its neighbourhood's mean features."""
    graphs = []
    for x in torch.randn(count, 60, 4):
        edge_index = torch.randint(60, (2, 200))
        total = x + scatter(x[edge_index[0]], edge_index[1], dim_size=60)
        graphs.append(Data(x, edge_index, y=(total > 0).float()))
    return graphs


@needs_pyg_2_6
def test_the_inductive_recipe_generalises_to_unseen_graphs():
    splits = [neighbourhood_task(count) for count in (12, 2, 4)]
    assert recipes.Inductive(GATConv, splits, CPU, channels=4).run(most_epochs=60) > 0.85


@needs_pyg_2_6
def test_training_follows_pygs_step_for_step():
    splits, weights = [neighbourhood_task(count) for count in (4, 2, 2)], []
    for graph in (graph for split in splits for graph in split):
        graph.x, graph.y = graph.x.double(), graph.y.double()
    for conv in (GATConv, pyg.GATConv):
        torch.manual_seed(0)
        recipe = recipes.Inductive(conv, splits, CPU, channels=4)
        recipe.model.double()
        for _ in range(5):
            recipe.epoch()
        weights.append(recipe.model.state_dict())
    assert_close(*weights, 1e-7)
