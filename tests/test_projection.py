"""The CPU's own matrix products, which serve projections of many nodes."""

import pytest
import torch

from gat_sparse.backends.numba import products
from gat_sparse.ops import projection
from tests.conftest import Target
from tests.support import FEATURES, NODES, assert_close, assert_matches, make_pair, outcome, small_graph


@pytest.mark.parametrize(("nodes", "features", "width"), [(1, 1, 1), (67, 5, 7), (1301, 70, 130)])
def test_products(nodes, features, width):
    x, weight, bias, grad = (
        torch.randn(shape) for shape in [(nodes, features), (features, width), width, (nodes, width)]
    )
    assert_close(products.multiply(x, weight, bias), x.double() @ weight.double() + bias)
    assert_close(products.multiply(x, weight, None, grad.clone()), x.double() @ weight.double() + grad)
    assert_close(products.sum_outer(x, grad), x.double().t() @ grad.double())


@pytest.mark.parametrize("bipartite", [False, True])
def test_layers_on_them(layer, bipartite, monkeypatch):
    calls, multiply = [], products.multiply
    monkeypatch.setattr(projection, "LEAST_WORK", 1)
    monkeypatch.setattr(projection, "_HAS_AVX512", True)
    monkeypatch.setattr(products, "multiply", lambda *arguments: calls.append(1) or multiply(*arguments))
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
