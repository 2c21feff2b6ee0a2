"""The CPU's own matrix products, which serve the layers' projections."""

import itertools

import pytest
import torch
import torch._dynamo.testing

from gat_sparse.backends.numba import products, sparse_products
from gat_sparse.ops import projection
from tests.conftest import Target
from tests.support import FEATURES, NODES, assert_close, assert_matches, make_pair, outcome, small_graph


@pytest.mark.parametrize(("nodes", "features", "width"), [(0, 5, 7), (1, 1, 1), (67, 5, 7), (1301, 70, 130)])
def test_products(nodes, features, width):
    x, weights, grads = torch.randn(nodes, features), torch.randn(2, width, features), torch.randn(2, nodes, width)
    biases = torch.randn(2, width)
    leaves = [tensor.double().requires_grad_() for tensor in (x, weights, biases)]
    expected = leaves[0] @ leaves[1].mT + leaves[2][:, None]
    assert_close(torch.stack(products.project(x, weights, list(biases))), expected)
    assert_close(torch.stack(products.project(x, weights, [])), leaves[0] @ leaves[1].mT)
    gradients = torch.autograd.grad(expected, leaves, grads.double())
    for needs in itertools.product([False, True], repeat=3):
        found = products.unproject(x if needs[1] else None, list(weights) if needs[0] else [], grads, needs[2])
        for ours, gradient, need in zip(found, gradients, needs, strict=True):
            assert_close(ours, gradient if need else None)


@pytest.mark.parametrize("bipartite", [False, True])
def test_layers_on_them(layer, bipartite, monkeypatch):
    calls, project = [], products.project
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


@pytest.mark.parametrize("bias", [False, True])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_compiled_layers_on_them(layer, bias, monkeypatch):
    monkeypatch.setattr(projection, "_HAS_AVX512", True)
    torch._dynamo.reset()
    ours, theirs = make_pair(layer, Target("numba", "cpu"), dtype=torch.float32, edge_dim=3, bias=bias)
    counter = torch._dynamo.testing.CompileCounterWithBackend("inductor" if bias else "aot_eager")
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=counter)
    for nodes in (NODES, 31):
        arguments = torch.randn(nodes, FEATURES), torch.randint(nodes, (2, 3 * nodes)), torch.randn(3 * nodes, 3)
        assert_close(outcome(ours, *arguments, call=compiled), outcome(theirs, *arguments))
    assert "gat_sparse.project" in counter.graphs[-1].code


def test_opcheck():
    x, *weights, bias = (torch.randn(shape, requires_grad=True) for shape in [(9, 5), (7, 5), (7, 5), 7])
    torch.library.opcheck(torch.ops.gat_sparse.project.default, (x, weights, [bias, bias.exp().detach()]))


def test_sparse_features_on_them(layer, monkeypatch):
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
        sparse_products.project(x, [torch.ones(4, 3)], [])
