"""Outputs, attention and gradients against PyG and the dense formulas, both in fp64."""

import functools

import pytest
import torch

from gat_sparse.backends.numba import passes
from tests.conftest import Target
from tests.oracle import dense_layer
from tests.support import (
    FEATURES,
    NODES,
    RESIDUAL,
    assert_close,
    assert_matches,
    awkward_graph,
    make_pair,
    outcome,
    place,
    probe,
    small_graph,
)

pytestmark = pytest.mark.usefixtures("short_chunks")

SHARED_OPTIONS = [
    {},
    {"concat": False},
    {"bias": False},
    {"edge_dim": 3},
    {"edge_dim": 20},
    {"edge_dim": 3, "concat": False},
    {"flow": "target_to_source"},
]
LOOP_OPTIONS = [
    {"add_self_loops": False},
    {"add_self_loops": False, "edge_dim": 3, "flow": "target_to_source"},
    {"negative_slope": 0.0},
    {"negative_slope": -1.5},
    {**RESIDUAL},
    RESIDUAL | {"concat": False},
    *({"edge_dim": 3, "fill_value": fill} for fill in (0.5, "add", "max", "min", torch.tensor([1.0, 2.0, -1.0]))),
]
OPTIONS = {
    "GATConv": SHARED_OPTIONS + LOOP_OPTIONS,
    "GATv2Conv": [*SHARED_OPTIONS, *LOOP_OPTIONS, {"share_weights": True}],
    "TransformerConv": [*SHARED_OPTIONS, {"beta": True}, {"beta": True, "concat": False}, {"root_weight": False}],
}


def inputs(edge_dim=None, sources=NODES, targets=None, hub=220):
    edge_index = awkward_graph(sources, targets or sources, hub)
    x = torch.randn(sources, FEATURES)
    x = x if targets is None else (x, torch.randn(targets, FEATURES + 1))
    return x, edge_index, None if edge_dim is None else torch.randn(edge_index.size(1), edge_dim)


@pytest.mark.parametrize("attention", [None, True])
@pytest.mark.parametrize(("name", "options"), [(name, o) for name in OPTIONS for o in OPTIONS[name]], ids=str)
def test_option_grid(name, options, attention, target):
    pair = make_pair(name, target, **options)
    assert_matches(*pair, *inputs(options.get("edge_dim")), return_attention_weights=attention)


@pytest.mark.parametrize("few_edges", [0, 1000], ids=["saved sums", "a second walk"])
@pytest.mark.parametrize("options", [*OPTIONS["GATConv"], {"heads": 3, "out_channels": 70}], ids=str)
def test_both_cpu_routes_to_gats_delta(options, few_edges, monkeypatch):
    monkeypatch.setattr(passes, "FEW_EDGES", few_edges)
    assert_matches(*make_pair("GATConv", Target("numba", "cpu"), **options), *inputs(options.get("edge_dim")))


@pytest.mark.parametrize("edge_dim", [None, 3])
def test_dense_formula(layer, edge_dim, target):
    ours, theirs = make_pair(layer, target, edge_dim=edge_dim)
    arguments = inputs(edge_dim)
    expected = outcome(theirs, *arguments, call=functools.partial(dense_layer, theirs))
    assert_close(outcome(ours, *arguments, return_attention_weights=True), expected)


@pytest.mark.parametrize(("heads", "channels"), [(1, 1), (1, 7), (8, 8), (3, 24), (17, 2), (6, 121), (1, 1100)])
def test_any_shape(layer, heads, channels, fused):
    edge_dim = 2 if heads in (3, 6) else None
    pair = make_pair(layer, fused, FEATURES, channels, torch.float32, heads=heads, edge_dim=edge_dim)
    assert_matches(*pair, *inputs(edge_dim))


@pytest.mark.parametrize("edge_dim", [None, 3])
@pytest.mark.parametrize(("sources", "targets"), [(24, 10), (10, 24)])
def test_bipartite(layer, sources, targets, edge_dim, target):
    # PyG cannot fill loops by reduction when there are more targets: test_contract.py covers that.
    options = RESIDUAL | {"fill_value": 0.5} if layer != "TransformerConv" else {}
    pair = make_pair(layer, target, (FEATURES, FEATURES + 1), edge_dim=edge_dim, **options)
    assert_matches(*pair, *inputs(edge_dim, sources, targets), return_attention_weights=True)


@pytest.mark.parametrize("fill_value", ["mean", "add"])
@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_no_given_loops(name, fill_value, target):
    x, edge_index, edge_attr = inputs(3)
    keep = edge_index[0] != edge_index[1]
    pair = make_pair(name, target, edge_dim=3, fill_value=fill_value)
    assert_matches(*pair, x, edge_index[:, keep], edge_attr[keep], return_attention_weights=True)


def test_reversed_flow_equals_the_flipped_graph(layer, target):
    in_channels, (x, edge_index, edge_attr) = (FEATURES, FEATURES + 1), inputs(3, 24, 10)
    ours, _ = make_pair(layer, target, in_channels, edge_dim=3, flow="target_to_source")
    _, theirs = make_pair(layer, target, in_channels, edge_dim=3)
    theirs.load_state_dict(ours.state_dict())
    assert_close(outcome(ours, x, edge_index.flip(0), edge_attr), outcome(theirs, x, edge_index, edge_attr))


def test_one_weight_for_both_ends(layer, target):
    x = torch.randn(NODES, FEATURES)
    assert_matches(*make_pair(layer, target), (x, x[:10]), awkward_graph(NODES, 10))


def test_two_weights_for_one_tensor(layer, target):
    assert_matches(*make_pair(layer, target, (FEATURES, FEATURES)), *inputs())


@pytest.mark.parametrize("targets", [None, 10, 30])
def test_targets_without_features(targets, target):
    edge_index = awkward_graph(NODES, targets or NODES)
    size = targets and (NODES, targets)
    assert_matches(*make_pair("GATConv", target), (torch.randn(NODES, FEATURES), None), edge_index, size=size)


@pytest.mark.parametrize("nodes", [0, 3])
def test_no_edges(layer, nodes, target):
    x, edge_index = torch.randn(nodes, FEATURES), torch.empty(2, 0, dtype=torch.long)
    ours, theirs = make_pair(layer, target)
    assert_matches(ours, theirs, x, edge_index, return_attention_weights=True)


def test_inference_gives_the_training_result(layer, target):
    ours, _ = make_pair(layer, target)
    arguments = place(inputs(), ours)
    with torch.no_grad():
        inferred = ours(*arguments)
    assert_close(inferred, ours(*arguments))


def test_asking_for_attention_changes_no_bit(layer, fused):
    ours, _ = make_pair(layer, fused)
    arguments = place(inputs(), ours)
    out, (_, attention) = ours(*arguments, return_attention_weights=True)
    assert torch.equal(out, ours(*arguments))
    with torch.no_grad():
        out, (_, inferred) = ours(*arguments, return_attention_weights=True)
        assert torch.equal(out, ours(*arguments))
    assert_close(inferred, attention)


def test_gradient_through_attention_alone(layer, target):
    def attention_of(conv):
        return outcome(conv, *arguments, call=lambda *given: conv(*given, return_attention_weights=True)[1][1])

    arguments = inputs()
    assert_close(*map(attention_of, make_pair(layer, target)))


@pytest.mark.parametrize("dtype", [None, torch.float16], ids=str)
@pytest.mark.parametrize("edge_dim", [None, 3])
def test_the_output_depends_on_the_returned_attention(layer, edge_dim, dtype, target):
    def by_attention(conv):
        out, (_, attention) = conv(*place(arguments, conv), return_attention_weights=True)
        return torch.autograd.grad((out * probe(out)).sum() + attention.square().sum(), attention)[0]

    arguments = inputs(edge_dim)
    found, expected = map(by_attention, make_pair(layer, target, dtype=dtype, edge_dim=edge_dim))
    assert_close(found, expected, dtype and 8 * torch.finfo(dtype).eps)


def test_scatter_path_with_and_without_torch_scatter(layer, device, either_scatter):
    pair = make_pair(layer, Target("scatter", device), edge_dim=3)
    assert_matches(*pair, *inputs(3), return_attention_weights=True)


@pytest.mark.parametrize("dropout", [0.0, 0.4])
@pytest.mark.parametrize("edge_dim", [None, 3])
@pytest.mark.parametrize("backend", ["numba", "scatter"])
def test_gradcheck(layer, backend, edge_dim, dropout):
    ours, _ = make_pair(layer, Target(backend, "cpu"), edge_dim=edge_dim, dropout=dropout)
    edge_index = small_graph(9, 9)
    x, edge_attr = place((torch.randn(9, FEATURES), edge_dim and torch.randn(edge_index.size(1), edge_dim)), ours)
    names, parameters = zip(*ours.named_parameters(), strict=True)

    def run(x, edge_attr, *parameters):
        torch.manual_seed(3)
        weights = dict(zip(names, parameters, strict=True))
        out, (_, attention) = torch.func.functional_call(
            ours, weights, (x, edge_index, edge_attr), {"return_attention_weights": True}
        )
        return out, attention

    assert torch.autograd.gradcheck(run, (x, edge_attr, *parameters), fast_mode=True)
    assert torch.autograd.gradgradcheck(run, (x, edge_attr, *parameters), fast_mode=True)


@pytest.mark.parametrize("edge_dim", [None, 3])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_are_as_close_as_pygs(layer, dtype, edge_dim, target):
    ours, exact = make_pair(layer, target, dtype=dtype, edge_dim=edge_dim)
    exact.load_state_dict(ours.state_dict())
    x, edge_index, edge_attr = inputs(edge_dim)
    arguments = x.to(dtype), edge_index, edge_dim and edge_attr.to(dtype)
    found, expected = outcome(ours, *arguments), outcome(exact, *arguments)
    rounded = outcome(exact.to(dtype), *arguments)
    assert found["output 0"].dtype == dtype
    for name, value in expected.items():
        error, pygs_error = ((other[name].cpu().double() - value).norm() for other in (found, rounded))
        assert error <= 2 * pygs_error + torch.finfo(dtype).eps * value.norm(), name


@pytest.mark.parametrize("attention", [None, True])
def test_results_repeat_bit_for_bit(layer, attention, fused):
    ours, _ = make_pair(layer, fused, edge_dim=3, dropout=0.3)
    arguments, threads, runs = inputs(3), torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            torch.manual_seed(0)
            runs.append(outcome(ours, *arguments, return_attention_weights=attention))
    finally:
        torch.set_num_threads(threads)
    for name, value in runs[0].items():
        if fused.backend == "numba" or not name.startswith("lin"):  # torch's products split by thread
            assert all(torch.equal(value, run[name]) for run in runs[1:]), name


@pytest.mark.parametrize("attention", [None, True])
@pytest.mark.parametrize(("heads", "channels", "edge_dim"), [(4, 32, 64), (3, 5, 101), (12, 2, 17)])
def test_wide_edge_features(layer, heads, channels, edge_dim, attention, fused):
    if fused.simulated and (heads != 4 or attention):
        pytest.skip("each variant takes seconds to compile")
    pair = make_pair(layer, fused, FEATURES, channels, heads=heads, edge_dim=edge_dim)
    assert_matches(*pair, *inputs(edge_dim), return_attention_weights=attention)
