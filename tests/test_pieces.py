"""The dot-product and GATv2 functions, and the three pieces from which any other attention is built."""

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.utils import add_self_loops, remove_self_loops, scatter, softmax

from gat_sparse import Graph, dot_product_attention, edge_dot, edge_softmax, gatv2_attention, weighted_sum
from tests.support import assert_close, awkward_graph, outcome, small_graph

SOURCES, TARGETS, HEADS, CHANNELS = 24, 10, 2, 3
EDGES = awkward_graph(SOURCES, TARGETS)


def operands(edges=EDGES):
    """query, key, value, att and edge_logits."""
    shapes = [(nodes, HEADS, CHANNELS) for nodes in (TARGETS, SOURCES, SOURCES)]
    return [torch.randn(shape, dtype=torch.float64) for shape in (*shapes, (HEADS, CHANNELS), (edges.size(1), HEADS))]


def by_function(kind, edges, backend="auto", **options):
    def call(query, key, value, att, extra):
        if kind == "dot":
            return dot_product_attention(query, key, value, edges, extra, backend=backend, **options)
        if kind == "gatv2":
            return gatv2_attention(query, key, value, att, edges, extra, backend=backend, **options)
        logits = edge_dot(key, query, edges, backend=backend) * CHANNELS**-0.5 + extra
        weights = edge_softmax(logits, edges, (SOURCES, TARGETS), backend=backend)
        return weighted_sum(weights, value, edges, TARGETS, backend=backend)

    return call


def by_formula(kind, edges, loops=False, weights=None):
    def call(query, key, value, att, extra):
        index, extra = edges, extra if weights is None else extra + weights.log()[:, None]
        if loops:
            index, extra = add_self_loops(*remove_self_loops(index, extra), 0.0, TARGETS)
        left, right = query[index[1]], key[index[0]]
        terms = F.leaky_relu(left + right, 0.2) * att if kind == "gatv2" else left * right * CHANNELS**-0.5
        attention = softmax(terms.sum(-1) + extra, index[1], num_nodes=TARGETS)
        return scatter(attention[..., None] * value[index[0]], index[1], 0, TARGETS)

    return call


def run(call, inputs, device="cpu", dtype=torch.float64):
    return outcome(torch.nn.PReLU().to(device, dtype), *inputs, call=call)


@pytest.fixture(params=["dot", "gatv2", "pieces"])
def kind(request):
    return request.param


@pytest.mark.usefixtures("short_chunks")
def test_matches_the_formula_and_repeats_exactly(kind, target):
    inputs, call = operands(), by_function(kind, EDGES.to(target.device), target.backend)
    found, again = (run(call, inputs, target.device, target.exact_dtype) for _ in range(2))
    assert_close(found, run(by_formula(kind, EDGES), inputs))
    assert all(value is None or torch.equal(value, again[name]) for name, value in found.items())


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("kind", ["dot", "gatv2"])
def test_loops_and_edge_weights(kind, learned):
    inputs, weights = operands(), torch.rand(EDGES.size(1), dtype=torch.float64).requires_grad_(learned)
    call = by_function(kind, EDGES, add_self_loops=True, edge_weights=weights)
    assert_close(run(call, inputs), run(by_formula(kind, EDGES, True, weights), inputs))


@pytest.mark.parametrize("kind", ["dot", "gatv2"])
def test_dropout_keeps_the_mean(kind):
    query, key, value, att, extra = operands()
    call = by_function(kind, EDGES, dropout=0.5)
    outs = torch.stack([call(query, key, torch.ones_like(value), att, 0 * extra)[1] for _ in range(200)])
    assert outs.std() > 0.01 and abs(outs.mean() - 1) < 0.1


@pytest.mark.parametrize("form", ["graph", "coo", "csr"])
def test_adjacency_forms(kind, form):
    matrix = torch.sparse_coo_tensor(EDGES.flip(0), torch.ones(EDGES.size(1)), (TARGETS, SOURCES))
    edges = matrix.coalesce().indices().flip(0) if form == "csr" else EDGES
    given = {"graph": Graph(EDGES, (SOURCES, TARGETS)), "coo": matrix, "csr": matrix.coalesce().to_sparse_csr()}[form]
    inputs = operands(edges)
    assert_close(run(by_function(kind, given), inputs), run(by_formula(kind, edges), inputs))


def test_second_derivatives(kind):
    edges = small_graph(SOURCES, TARGETS)
    inputs = [tensor.requires_grad_() for tensor in operands(edges)]
    assert torch.autograd.gradgradcheck(by_function(kind, edges), inputs, fast_mode=True)


@pytest.mark.full
def test_compiles_whole(kind):
    inputs, compiled = operands(), torch.compile(by_function(kind, EDGES), backend="aot_eager", fullgraph=True)
    assert_close(run(compiled, inputs), run(by_formula(kind, EDGES), inputs))


@pytest.mark.parametrize("backend", ["numba", "scatter"])
def test_one_value_an_edge_and_masks(backend):
    edges, logits = torch.tensor([[0, 1, 2, 0], [0, 0, 0, 1]]), torch.tensor([1.0, 3.0, 0.0, 0.0]).log()
    weights = edge_softmax(logits, edges, 3, backend=backend)
    assert_close(weights, torch.tensor([0.25, 0.75, 0, 0]))
    out = weighted_sum(weights, torch.arange(6.0).view(3, 2, 1), edges, backend=backend)
    assert_close(out[..., 0], torch.tensor([[1.5, 2.5], [0, 0], [0, 0]]))


def test_errors_name_the_argument():
    query, key, value, att, extra = operands()
    for message, call in {
        "key has shape": lambda: dot_product_attention(query, key[1:], value, EDGES),
        "query has shape": lambda: dot_product_attention(query[..., 1:], key, value, EDGES),
        "att must have": lambda: gatv2_attention(query, key, value, att.t(), EDGES),
        "source_rows must have": lambda: edge_dot(key[:, 0], query[:, 0], EDGES),
        "number of nodes": lambda: edge_softmax(extra, EDGES),
        "logits must have": lambda: edge_softmax(extra[1:], EDGES, SOURCES),
        "weights must have": lambda: weighted_sum(extra[1:], value, EDGES),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
