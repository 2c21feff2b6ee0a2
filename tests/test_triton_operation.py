"""The Triton backend against `ops.reference`, on operands that the layers do not reach or seldom combine."""

import math

import pytest
import torch

from gat_sparse import backends
from gat_sparse.backends.interface import Spec
from gat_sparse.graph.edges import Edges, check_edges
from gat_sparse.ops import operands, reference
from gat_sparse.ops.attend import attend, draw_seed
from gat_sparse.scores import Additive, Dot, GATv2, Score
from tests.support import NODES, assert_close, awkward_graph, probe

HEADS, CHANNELS, EDGE_FEATURES = 2, 4, 5


class Distance(Score):
    """A score that the backend has never heard of, with `att` and a key of its own."""

    has_att = True

    @staticmethod
    def term(key, query, att, constant, ops):
        return (key - query) * (key - query) * att

    @staticmethod
    def logit(total, constant):
        return total * constant

    @staticmethod
    def derivative(d_logit, key, query, att, constant, ops):
        d_key = d_logit * constant * 2 * (key - query)
        return d_key * att, -d_key * att, d_logit * constant * (key - query) * (key - query)


def make(score, names, size=(NODES, NODES), heads=HEADS, channels=CHANNELS, **settings):
    spec, index = Spec("triton", score, heads, channels, 0.3, **settings), awkward_graph(*size, hub=330)
    width, counts = heads * channels, operands.extents(spec, size, index.size(1))
    scored = heads if score is not None and score.per_head else width
    shapes = dict.fromkeys(("att", "att_source", "att_target"), (1, heads, channels))
    shapes |= {"edge_weight": (scored, EDGE_FEATURES), "bias": (width if spec.output == "concat" else channels,)}
    columns = {"value": width, "edge_logits": heads, "edge_features": EDGE_FEATURES, "loop_features": EDGE_FEATURES}
    shapes |= {name: (counts[rows], columns.get(name, scored)) for name, rows in operands.ROWS.items()}
    return spec, index, size, {name.rstrip("!"): torch.randn(shapes[name.rstrip("!")]) for name in names.split()}


def both(gpu, spec, index, size, tensors, frozen=()):
    """The output and the gradients: ours, and the reference's in fp64 under the same dropout mask."""

    def run(function, device, dtype):
        given = {name: tensor.to(device, dtype or tensor.dtype, copy=True) for name, tensor in tensors.items()}
        wanted = {name: tensor.requires_grad_() for name, tensor in given.items() if name not in frozen}
        out = function(Edges(*index.to(device).unbind(), size), given)
        gradients = torch.autograd.grad(out, list(wanted.values()), probe(out))
        return {"output": out, **dict(zip(wanted, gradients, strict=True))}

    def ours(edges, given):
        assert operands.misfit(spec._replace(dropout=0.0), given, edges.source.device) is None
        return attend(spec, check_edges(edges, "triton", edges.source.device), given)

    torch.manual_seed(1)
    ones = torch.ones(index.size(1) + min(size), spec.heads, device=gpu.device)[: None if spec.loops else index.size(1)]
    kept = backends.load("triton").dropout(ones, draw_seed(ones.device), spec.dropout, spec.heads).cpu()
    torch.manual_seed(1)
    found = run(ours, gpu.device, None)
    return found, run(lambda edges, given: reference.attend(spec, edges, given, kept), "cpu", torch.float64)


FEATURES = "edge_features edge_weight"
# An operand with "!" needs no gradient.
CASES = [
    (None, "edge_logits", {"output": "edges"}),
    (None, "edge_logits", {"output": "edges", "softmax": False, "dropout": 0.3}),
    (None, "value edge_logits bias", {"loops": True, "output": "mean"}),
    (None, "value! edge_logits bias", {"softmax": False, "loops": True}),
    (None, "value edge_logits! edge", {"softmax": False, "edge_in_message": True, "dropout": 0.3}),
    (None, f"value edge_logits {FEATURES}", {"edge_in_message": True, "loops": True, "fill": "mean"}),
    (Additive, "key query edge edge_logits", {"output": "edges", "dropout": 0.3, "size": (NODES, 10)}),
    (Additive, "value att_source att_target", {"output": "edges", "softmax": False}),
    (Additive, "value att_source query", {"output": "edges"}),
    (Additive, "value key att_target edge", {"softmax": False, "loops": True, "dropout": 0.3}),
    (Additive, "value! key! query", {}),
    (Additive, "value! att_source! att_target bias!", {"loops": True}),
    (Additive, f"value att_source query {FEATURES}", {"loops": True, "fill": "add", "size": (10, NODES)}),
    (Additive, "value! key! query! edge_features! edge_weight loop_features", {"loops": True}),
    (GATv2, "value att edge edge_logits", {"loops": True, "edge_in_message": True, "heads": 3, "channels": 6}),
    (GATv2, "key query att", {"output": "edges", "softmax": False}),
    (GATv2, "value! query! att! edge_features edge_weight!", {"loops": True, "fill": "mean", "size": (10, NODES)}),
    (Dot, "value", {"softmax": False, "output": "mean", "heads": 5, "channels": 32}),
    (Dot, "value! key! query! bias", {}),
    (Dot, f"value key query {FEATURES} loop_features", {"loops": True, "edge_in_message": True, "size": (NODES, 10)}),
    (Distance, "value key query att bias", {"loops": True, "dropout": 0.3}),
]


@pytest.mark.parametrize(("score", "names", "settings"), CASES, ids=lambda part: getattr(part, "__name__", str(part)))
def test_matches_the_reference(score, names, settings, gpu):
    frozen = [name[:-1] for name in names.split() if name.endswith("!")]
    assert_close(*both(gpu, *make(score, names, **settings), frozen))


@pytest.mark.parametrize("masked", [False, True])
def test_a_row_of_minus_infinity_is_nan_unless_it_was_masked(masked, gpu):
    spec, index, size, tensors = make(Additive, "value key query" + " edge_logits" * masked)
    tensors["query"][[1, 6, NODES - 1]] = -math.inf  # a hub, a short row and an empty one
    found, expected = both(gpu, spec, index, size, tensors)
    assert found["output"][[1, 6]].isnan().all() != masked and not found["output"][-1].any()
    assert_close(found, expected)


def test_an_infinite_feature_is_not_taken_for_a_mask(gpu):
    spec, index, size, tensors = make(Additive, f"value att_source att_target {FEATURES}", loops=True, fill="mean")
    edge = int((index[0] != index[1]).nonzero()[0])
    tensors["edge_weight"].abs_()
    tensors["edge_features"][edge, 0] = -math.inf
    out = both(gpu, spec, index, size, tensors)[0]["output"]
    assert out.isnan().any(1).nonzero().flatten().tolist() == [index[1, edge]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("score", "names"), [(Additive, "value att_source att_target"), (GATv2, "value query att")])
def test_features_go_in_blocks_and_those_of_given_loops_reach_nothing(score, names, dtype, gpu, monkeypatch):
    monkeypatch.setattr(backends.load("triton").features, "LEAST_BYTES", 0)
    monkeypatch.setattr(backends.load("triton").features, "BYTES_AN_EDGE", 3)
    spec, index, size, tensors = make(score, f"{names} {FEATURES}", loops=True, fill="mean")
    is_loop = index[0] == index[1]
    tensors["edge_features"] = tensors["edge_features"].to(dtype)
    tensors["edge_features"][is_loop] = math.nan
    found, expected = both(gpu, spec, index, size, tensors)
    assert all(value.isfinite().all() for value in found.values()) and not found["edge_features"][is_loop].any()
    rounding = None if dtype == torch.float32 else torch.finfo(dtype).eps
    assert_close(found.pop("edge_features"), expected.pop("edge_features"), rounding)
    assert_close(found, expected)


@pytest.mark.parametrize(("heads", "channels"), [(8, 8), (1, 256)])
@pytest.mark.parametrize(
    ("score", "names"),
    [(Additive, "value att_source att_target"), (GATv2, "value query att"), (Dot, "value key query")],
)
def test_mixed_dtypes_recompute_huge_logits_exactly(score, names, heads, channels, gpu):
    """One ulp of such a logit is thousands, so a weight that is recomputed from another rounding of it is zero."""
    spec, index, size, tensors = make(score, names, heads=heads, channels=channels, loops=True, dtype=torch.float32)
    tensors = {name: (1e5 * tensor).to(gpu.device) for name, tensor in tensors.items()}
    tensors = {name: tensor if name.startswith("att") else tensor.bfloat16() for name, tensor in tensors.items()}
    logits = torch.zeros(index.size(1) + NODES, heads, device=gpu.device)
    # With messages of ones in channel 0, and a gradient of ones there, no other gradient passes through a logit.
    tensors["value"].view(NODES, heads, channels)[..., 0] = 1
    grad = torch.zeros(NODES, heads, channels, device=gpu.device)
    grad[..., 0] = 1
    edges = check_edges(Edges(*index.to(gpu.device).unbind(), size), "triton", logits.device)
    out = attend(spec, edges, {**tensors, "value": tensors["value"].requires_grad_()})
    (d_value,) = torch.autograd.grad(out, tensors["value"], grad.flatten(1))
    weights = d_value.float().view(NODES, heads, channels)[..., 0].sum(0)
    assert_close(weights, torch.full((heads,), float(NODES)), torch.finfo(torch.bfloat16).eps)


def test_slices_that_start_anywhere_give_the_same_bits(gpu):
    spec, index, size, tensors = make(Additive, "value key query")
    edges = check_edges(Edges(*index.to(gpu.device).unbind(), size), "triton", torch.empty(0, device=gpu.device).device)

    def run(skip):
        def shifted(tensor):
            return torch.empty(skip + tensor.numel(), device=gpu.device)[skip:].view_as(tensor).copy_(tensor)

        given = {name: shifted(tensor).requires_grad_() for name, tensor in tensors.items()}
        out = attend(spec, edges, given)
        return out, *torch.autograd.grad(out, list(given.values()), shifted(probe(out)))

    assert all(map(torch.equal, run(0), run(1)))
