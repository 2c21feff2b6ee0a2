"""The CPU's own matrix products, which serve the layers' plain projections."""

import math

import pytest
import torch
import torch._dynamo.testing
from torch.utils.checkpoint import checkpoint

from gat_sparse import GATConv
from gat_sparse.backends.numba import linear
from gat_sparse.nn import call
from tests.conftest import Target
from tests.support import (
    FEATURES,
    NODES,
    RESIDUAL,
    assert_close,
    assert_matches,
    make_pair,
    needs_compiled_kernels,
    outcome,
    place,
    small_graph,
)

NUMBA = Target("numba", "cpu")


def graph(nodes):
    return torch.randint(nodes, (2, 2 * nodes))


@pytest.mark.parametrize(
    ("name", "nodes", "features", "heads", "channels"),
    [
        ("GATConv", 1, 1, 1, 1),
        ("GATv2Conv", 1301, 70, 3, 20),
        ("TransformerConv", 700, 300, 2, 75),
        ("GATConv", 500, 130, 4, 256),
    ],
)
def test_numba_products(name, nodes, features, heads, channels):
    options = {} if name == "TransformerConv" else {**RESIDUAL}
    dtype = torch.float64 if name == "GATv2Conv" else torch.float32  # fp32 would put some channels across the kink
    pair = make_pair(name, NUMBA, features, channels, dtype, heads=heads, **options)
    assert_matches(*pair, torch.randn(nodes, features), graph(nodes))


@pytest.mark.parametrize("frozen", ["x", "weights", "biases", "first", "all but x", "all but the last"])
def test_any_subset_of_gradients(layer, frozen):
    options = {} if layer == "TransformerConv" else {**RESIDUAL}
    pair, (x, edge_index) = make_pair(layer, NUMBA, **options), (torch.randn(NODES, FEATURES), small_graph())
    found = []
    for conv in pair:
        names, parameters = zip(*conv.named_parameters(), strict=True)
        for k, (name, parameter) in enumerate(zip(names, parameters, strict=True)):
            rules = {"weights": "weight" in name, "biases": "bias" in name, "first": k == 0, "all but x": True}
            parameter.requires_grad_(not (rules | {"all but the last": k < len(names) - 1}).get(frozen))
        constant = frozen in ("x", "all but the last")
        found.append(outcome(conv, x, call=lambda x, conv=conv, c=constant: conv(x.detach() if c else x, edge_index)))
    assert_close(*found)


def bag_of_words(nodes, features):
    x = torch.randn(nodes, features) * (torch.rand(nodes, features) < 0.03)
    x[5], x[7], x[200:300] = 0, 1, torch.randn(100, features)  # an empty row, a full one, and a dense panel
    return x


@pytest.mark.parametrize(("name", "features"), [("GATConv", 1433), ("TransformerConv", 130)])
def test_numba_skips_zeros_in_a_bag_of_words(name, features):
    assert_matches(*make_pair(name, NUMBA, features, 8, heads=8), bag_of_words(400, features), graph(400))


@pytest.mark.parametrize("where", ["weight", "gradient"])
def test_skipping_zeros_hides_no_inf(where):
    x, edge_index, found = bag_of_words(400, 130), graph(400), []
    for conv in make_pair("TransformerConv", NUMBA, 130, 8, heads=8):
        if where == "weight":
            conv.lin_skip.weight.data[3, 129] = math.inf
        grad = torch.ones(400, 64).double()
        grad[0, 3] = math.inf if where == "gradient" else 1
        out = conv(x.double(), edge_index)
        found.append([out.isfinite(), torch.autograd.grad(out, conv.lin_skip.weight, grad)[0].isfinite()])
    assert not all(finite.all() for finite in found[1])
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("flaw", [None, "x", "weight"])
@pytest.mark.parametrize(("name", "features"), [("GATConv", 700), ("TransformerConv", 70)])
def test_nodes_that_the_loss_does_not_reach(name, features, flaw):
    x, edge_index, found = torch.randn(900, features), torch.randint(150, (2, 400)), []
    x[700, 3] = math.inf if flaw == "x" else 0
    for conv in make_pair(name, NUMBA, features, 40, heads=3):
        weight = (conv.lin if name == "GATConv" else conv.lin_skip).weight
        weight.data[5, 69] = math.inf if flaw == "weight" else 0
        rows = x.double().requires_grad_()
        found.append(torch.autograd.grad(conv(rows, edge_index)[[0, 1, 500]].sum(), [rows, weight]))
    assert all(gradient.isfinite().all() for gradient in found[1]) == (flaw is None)
    torch.testing.assert_close(*found, equal_nan=True)


def test_products_repeat_bit_for_bit():
    ours, _ = make_pair("GATv2Conv", NUMBA, 70, 20, torch.float32, heads=3)
    arguments, threads, runs = (
        (torch.randn(20 * linear.PANEL, 70), graph(20 * linear.PANEL)),
        torch.get_num_threads(),
        [],
    )
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            runs.append(outcome(ours, *arguments))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(value, runs[1][name]) for name, value in runs[0].items())


def test_weights_may_change_in_place_where_pyg_allows_it():
    found, arguments = [], (torch.randn(NODES, FEATURES).double(), small_graph())
    for conv in make_pair("TransformerConv", NUMBA):
        loss = conv(*arguments).square().sum()
        with torch.no_grad():
            for parameter in conv.parameters():
                parameter.mul_(2)
        found.append(dict(enumerate(torch.autograd.grad(loss, list(conv.parameters())))))
    assert_close(*found)


@pytest.mark.full
@pytest.mark.parametrize("bias", [False, True])
@torch._dynamo.config.patch(error_on_recompile=True)
@needs_compiled_kernels
def test_compiled_layers_keep_them(layer, bias):
    torch._dynamo.reset()
    ours, theirs = make_pair(layer, NUMBA, dtype=torch.float32, edge_dim=3, bias=bias)
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=counter)
    for nodes in (NODES, 31):
        arguments = torch.randn(nodes, FEATURES), torch.randint(nodes, (2, 3 * nodes)), torch.randn(3 * nodes, 3)
        assert_close(outcome(ours, *arguments, call=compiled), outcome(theirs, *arguments))
    assert "value_weight" in counter.graphs[-1].code


def test_sparse_features(layer):
    ours, theirs = make_pair(layer, NUMBA, 300, 40, torch.float32)
    x, edge_index = torch.randn(2000, 300).relu(), torch.randint(2000, (2, 3000))
    expected = outcome(theirs, x, edge_index)
    del expected["input 0"]
    assert_close(outcome(ours, x.to_sparse_csr(), edge_index), expected)


@pytest.mark.parametrize(("ptr", "columns"), [([0, 1, 2], [0, 5]), ([0, 1, 2], [-1, 0]), ([0, 9, 2], [0, 1])])
def test_broken_sparse_features_are_refused(ptr, columns):
    x = torch.sparse_csr_tensor(torch.tensor(ptr), torch.tensor(columns), torch.ones(2), (2, 5), check_invariants=False)
    ours, _ = make_pair("GATConv", NUMBA, dtype=torch.float32)
    with pytest.raises((IndexError, ValueError), match=r"sparse x|crow_indices"):
        ours(x, place(graph(2), ours))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"heads": 1, "add_self_loops": False},
        {"concat": False, **RESIDUAL},
        {"edge_dim": 3, "flow": "target_to_source"},
    ],
    ids=str,
)
@pytest.mark.parametrize("in_channels", [64, (64, 64)])
def test_raw_rows_are_summed_first_where_sources_far_outnumber_targets(in_channels, options, monkeypatch):
    calls, attend = [], call.attend_raw_rows
    monkeypatch.setattr(call, "attend_raw_rows", lambda *given: calls.append(1) or attend(*given))
    pair = make_pair("GATConv", NUMBA, in_channels, 64, fill_value=0.5, **options)
    edge_index = torch.stack([torch.randint(9000, (3000,)), torch.randint(90, (3000,))])
    edge_index[:, :5] = 7
    x, edge_attr = (torch.randn(9000, 64), torch.randn(100, 64)), options.get("edge_dim") and torch.randn(3000, 3)
    expected = outcome(pair[1] if "flow" not in options else unflipped(pair[1]), x, edge_index, edge_attr)
    assert_close(outcome(pair[0], x, edge_index.flip(0) if "flow" in options else edge_index, edge_attr), expected)
    assert calls == [1]
    if not options:
        assert_matches(*pair, (x[0][:100], x[1]), edge_index % 100)
        assert calls == [1]


def test_a_lazy_layer_sums_first_from_its_first_call():
    conv, sources = GATConv((-1, -1), 1, heads=128), torch.randn(9000, 128)
    out = checkpoint(conv, (sources, sources[:5]), torch.randint(5, (2, 20)), use_reentrant=False)
    out.view(-1).square().sum().backward()
    assert conv.lin_src.weight.grad.any()


def unflipped(conv):
    conv.flow = "source_to_target"
    return conv
