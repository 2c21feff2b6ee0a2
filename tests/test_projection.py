"""The CPU's own matrix products, which serve projections of many nodes."""

import itertools

import pytest
import torch

from gat_sparse.backends.numba import products, sparse_products
from gat_sparse.ops import projection
from tests.conftest import Target
from tests.support import FEATURES, NODES, assert_close, assert_matches, make_pair, outcome, small_graph


@pytest.mark.parametrize(("nodes", "features", "width"), [(1, 1, 1), (67, 5, 7), (1301, 70, 130)])
def test_products(nodes, features, width):
    x, weights, grads = torch.randn(nodes, features), torch.randn(2, width, features), torch.randn(2, nodes, width)
    bias = torch.randn(width)
    leaves = [tensor.double().requires_grad_() for tensor in (x, weights, torch.stack([bias, 0 * bias]))]
    expected = leaves[0] @ leaves[1].mT + leaves[2][:, None]
    assert_close(torch.stack(products.project(x, weights, [bias, None])), expected)
    gradients = torch.autograd.grad(expected, leaves, grads.double())
    for needs in itertools.product([False, True], repeat=3):
        for found, gradient, need in zip(products.unproject(x, weights, grads, needs), gradients, needs, strict=True):
            assert_close(found, gradient if need else None)


@pytest.mark.parametrize("bipartite", [False, True])
def test_layers_on_them(layer, bipartite, monkeypatch):
    calls, project = [], products.project
    monkeypatch.setattr(projection, "LEAST_WORK", 1)
    monkeypatch.setattr(projection, "_HAS_AVX512", True)
    monkeypatch.setattr(products, "project", lambda *arguments: calls.append(1) or project(*arguments))
    options = {} if layer == "TransformerConv" else {"residual": True}
    pair = make_pair(layer, Target("numba", "cpu"), dtype=torch.float32, **options)
    x, edge_index = torch.randn(FEATURES, NODES).t(), small_graph()
    assert_matches(*pair, (x, x.sin()) if bipartite else x, edge_index)
    assert calls

    def forces(conv):
        def call(x):
            return torch.autograd.grad(conv(x, edge_index).tanh().sum(), x, create_graph=True)

        return outcome(conv, x, call=call)

    assert_close(*map(forces, pair))


def test_sparse_features_on_them(layer, monkeypatch):
    monkeypatch.setattr(projection, "LEAST_WORK", 1)
    monkeypatch.setattr(projection, "_HAS_AVX512", True)
    ours, theirs = make_pair(layer, Target("numba", "cpu"), 300, 40, torch.float32)
    x, edge_index = torch.randn(2000, 300).relu(), torch.randint(2000, (2, 3000))
    expected = outcome(theirs, x, edge_index)
    del expected["input 0"]
    assert_close(outcome(ours, x.to_sparse_csr(), edge_index), expected)


@pytest.mark.parametrize(("ptr", "columns"), [([0, 1, 2], [0, 3]), ([0, 1, 2], [-1, 0]), ([0, 9, 2], [0, 1])])
def test_broken_sparse_features_are_refused(ptr, columns):
    x = torch.sparse_csr_tensor(torch.tensor(ptr), torch.tensor(columns), torch.ones(2), (2, 3), check_invariants=False)
    with pytest.raises(IndexError, match="sparse x"):
        sparse_products.project(x, [torch.ones(4, 3)], [None])
