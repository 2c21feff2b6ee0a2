"""`make test-sparse` builds torch_sparse and runs these."""

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader

from tests.support import FEATURES, NODES, assert_close, assert_matches, make_pair, outcome, place, small_graph

SparseTensor = pytest.importorskip("torch_sparse").SparseTensor


def adjacency(values=None):
    target, source = small_graph().flip(0).unique(dim=1)
    values = values and torch.randn(len(source), *values[1:])
    return SparseTensor(row=target, col=source, value=values, sparse_sizes=(NODES, NODES))


@pytest.mark.parametrize("values", [None, (-1,)])
def test_sparse_tensor(layer, values, target):
    ours, theirs = make_pair(layer, target)
    x, matrix = torch.randn(NODES, FEATURES), adjacency(values)
    assert_close(outcome(ours, x, matrix.to(target.device)), outcome(theirs, x, matrix))
    found = ours(place(x, ours), matrix.to(target.device), return_attention_weights=True)[1]
    expected = theirs(place(x, theirs), matrix, return_attention_weights=True)[1]
    assert_close(dict(enumerate(found.coo())), dict(enumerate(expected.coo())))


def test_vector_values_are_edge_features(layer, target):
    ours, theirs = make_pair(layer, target, edge_dim=3)
    x, matrix = torch.randn(NODES, FEATURES), adjacency((-1, 3))
    row, col, values = matrix.coo()
    found = ours(place(x, ours), matrix.to(target.device, target.exact_dtype))
    assert_close(found, theirs(*place((x, torch.stack([col, row]), values), theirs)))


def test_neighbor_loader(layer, target):
    pair = make_pair(layer, target)
    for batch in NeighborLoader(Data(torch.randn(NODES, FEATURES), small_graph()), [3], batch_size=10):
        assert_matches(*pair, batch.x, batch.edge_index)
        assert_matches(*pair, (batch.x, batch.x[: batch.batch_size]), batch.edge_index)
