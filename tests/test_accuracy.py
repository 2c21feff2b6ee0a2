"""Long rows, huge logits, and values that are not finite."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.utils import scatter, softmax

from gat_sparse import graph_attention
from tests.support import FEATURES, NODES, make_pair, outcome, place, small_graph

EPS = torch.finfo(torch.float32).eps


def star(leaves):
    """Node 0 hears from every other node, and they all hear from it and from a neighbour."""
    rim, centre = torch.arange(1, leaves + 1), torch.zeros(leaves, dtype=torch.long)
    return torch.stack([torch.cat([rim, centre, rim.roll(1)]), torch.cat([centre, rim, rim])])


def leaves_for(target, many):
    return 3000 if target.simulated else many


def through_pyg(source_scores, target_scores, values, edge_index, edge_logits):
    j, i = edge_index
    weights = softmax(F.leaky_relu(source_scores[j] + target_scores[i], 0.2) + edge_logits, i, num_nodes=len(values))
    return scatter(weights[..., None] * values[j], i, dim_size=len(values)), weights


@pytest.mark.parametrize("logits", ["plain", "huge", "masked"])
def test_a_million_neighbours_within_the_error_bound(logits, target):
    """The bound: twice PyG's fp32 error, or 16 eps times the summed magnitudes of an element's terms."""
    edge_index = star(leaves_for(target, 1_000_000))
    (j, i), nodes = edge_index, int(edge_index.max()) + 1
    source_scores, edge_logits = torch.randn(nodes, 2), torch.zeros(len(j), 2)
    if logits == "huge":
        source_scores += 1e4 * torch.randn(nodes, 2).sign()
    elif logits == "masked":
        edge_logits[(torch.rand(len(j)) < 0.5) & (j > 0)] = -math.inf
    leaves = source_scores, torch.randn(nodes, 2), torch.randn(nodes, 2, 4) + 1, edge_logits
    grad = torch.randn(nodes, 2, 4) + 1

    def run(function, device, dtype):
        s, t, values, extra = given = [leaf.to(device, dtype, copy=True).requires_grad_() for leaf in leaves]
        out, weights = function(s, t, values, edge_index.to(device), extra)
        results = out.detach(), *torch.autograd.grad(out, given, grad.to(out))
        return [result.cpu().double() for result in results], weights

    exact, weights = run(through_pyg, "cpu", torch.float64)
    pygs, _ = run(through_pyg, target.device, torch.float32)
    ours, _ = run(lambda *given: (graph_attention(*given, backend=target.backend), None), target.device, torch.float32)

    weights, size = weights.detach(), leaves[2].abs().double()
    out_terms = scatter(weights[..., None] * size[j], i)
    logit_terms = weights * (grad.abs()[i] * (size[j] + out_terms[i])).sum(-1)
    value_terms = scatter(weights[..., None] * grad.abs()[i], j)
    terms = out_terms, scatter(logit_terms, j), scatter(logit_terms, i), value_terms, logit_terms
    for found, theirs, truth, magnitude in zip(ours, pygs, exact, terms, strict=True):
        allowed = (16 * EPS * magnitude).clamp(min=2 * (theirs - truth).abs().max())
        assert ((found - truth).abs() <= allowed).all()


def test_layers_on_a_hub_are_as_close_as_pygs(layer, fused):
    edge_index = star(leaves_for(fused, 200_000))
    arguments = torch.randn(int(edge_index.max()) + 1, FEATURES), edge_index
    ours, theirs = make_pair(layer, fused, dtype=torch.float32)
    found, exact, pygs = (outcome(ours, *arguments), outcome(theirs, *arguments), outcome(theirs.float(), *arguments))
    largest = max(value.abs().max() for value in exact.values())
    for name, truth in exact.items():
        error, pygs_error = ((other[name].cpu() - truth).abs().max() for other in (found, pygs))
        scale = largest if name == "lin_key.bias" else truth.abs().max()  # that gradient cancels to zero
        assert error <= max(2 * pygs_error, 16 * EPS * scale), name


def test_half_precision_sums_do_not_overflow(layer, target):
    edge_index = torch.tensor([[1], [0]]).repeat(1, 70_000)  # the weights alone add up to more than fp16 holds
    x = torch.ones(2, FEATURES)
    ours, theirs = make_pair(layer, target, dtype=torch.float16)
    found, expected = (conv(*place((x, edge_index), conv))[0].cpu().double() for conv in (ours, theirs))
    torch.testing.assert_close(
        found, expected, rtol=0, atol=4 * torch.finfo(torch.float16).eps * expected.abs().max().item()
    )


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_bad_feature_reaches_exactly_the_nodes_it_points_to(layer, bad, target):
    ours, _ = make_pair(layer, target)
    x, edge_index = torch.randn(NODES, FEATURES), small_graph()
    x[0, 1] = bad  # node 0 is also what padding lanes point at
    reached = {0, *edge_index[1, edge_index[0] == 0].tolist()}
    out = ours(*place((x, edge_index), ours))
    assert len(reached) > 1
    assert set((~out.isfinite()).any(1).nonzero().flatten().tolist()) == reached


@pytest.mark.parametrize("channels", [4, 7, 64])
def test_enormous_logits_keep_weights_whole_and_gradients_finite(layer, channels, target):
    ours, _ = make_pair(layer, target, FEATURES, channels, torch.float32)
    found = outcome(ours, 1e8 * torch.randn(NODES, FEATURES), small_graph(), return_attention_weights=True)
    assert all(value.isfinite().all() for value in found.values())
    targets = found["output 1"][1]
    assert ((scatter(found["output 2"], targets)[targets] - 1).abs() < 1e-5).all()


def test_a_lone_node_keeps_what_is_not_finite_to_itself(layer, target):
    """Its output is zero, where a norm's gradient is NaN, and its projection overflows."""
    options = {"root_weight": False} if layer == "TransformerConv" else {"add_self_loops": False}
    ours, _ = make_pair(layer, target, dtype=torch.float32, bias=False, **options)
    x, edge_index = torch.randn(4, FEATURES), torch.tensor([[0, 1, 2, 0], [1, 0, 0, 2]])
    if layer != "GATConv":  # GAT scores every node, so there PyG's gradients overflow too
        x[3] = 3e38 * next(p for name, p in ours.named_parameters() if name.endswith("weight"))[0].sign().cpu()
    found = outcome(ours, x, edge_index, call=lambda *given: ours(*given).square().sum(1).sqrt())
    assert all(value.isfinite().all() for value in found.values() if value is not None)
