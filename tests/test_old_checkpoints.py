"""`GATConv` loads what older releases of PyG saved."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch_geometric import nn as pyg

import gat_sparse
from tests.support import FEATURES, NODES, assert_close, assert_matches, small_graph

PAIR = (FEATURES, 3)


def as_2_0(state):
    """2.0 to 2.4: one input size meant one module under two names."""
    state = dict(state)
    if "lin.weight" in state:
        state["lin_src.weight"] = state["lin_dst.weight"] = state.pop("lin.weight")
    return state


def as_1_6(state):
    """1.6 and 1.7: left was the source and right the target."""
    return {key.replace("_src", "_l").replace("_dst", "_r"): value for key, value in as_2_0(state).items()}


def as_1_3(state):
    """One weight of [in, heads * channels], and one vector with the target's half first."""
    state = dict(state)
    state["weight"] = state.pop("lin.weight").t().contiguous()
    state["att"] = torch.cat([state.pop("att_dst"), state.pop("att_src")], dim=-1)
    return state


OPTIONS = {
    "plain": {},
    "square": {"in_channels": 8},  # only the values can tell that a transpose was missed
    "averaged": {"concat": False},
    "no_bias": {"bias": False},
    "pair": {"in_channels": PAIR},
    "equal_pair": {"in_channels": (FEATURES, FEATURES)},
    "edge_dim": {"edge_dim": 3},
}
FORMATS = {as_1_3: list(OPTIONS)[:4], as_1_6: list(OPTIONS)[:6], as_2_0: list(OPTIONS)}
CASES = [pytest.param(old, name, id=f"{old.__name__}-{name}") for old, names in FORMATS.items() for name in names]


def build(package, **options):
    return package.GATConv(**{"in_channels": FEATURES, "out_channels": 4, "heads": 2} | options).double()


def trained(**options):
    conv = build(pyg, **options)
    for parameter in conv.parameters():
        torch.nn.init.normal_(parameter)
    return conv


def blank(how, **options):
    if how.startswith("lazy"):
        options["in_channels"] = (-1, -1) if isinstance(options.get("in_channels"), tuple) else -1
    return gat_sparse.convert(build(pyg, **options)) if how.endswith("converted") else build(gat_sparse, **options)


def assert_same_layer(ours, theirs):
    assert_close(ours.state_dict(), theirs.state_dict())
    sizes, edge_index = theirs.in_channels, small_graph()
    x = tuple(torch.randn(NODES, size) for size in sizes) if isinstance(sizes, tuple) else torch.randn(NODES, sizes)
    assert_matches(ours, theirs, x, edge_index, torch.randn(edge_index.size(1), 3) if theirs.edge_dim else None)


@pytest.mark.parametrize("how", ["built", "lazy", "converted", "lazy_converted"])
@pytest.mark.parametrize(("old", "name"), CASES)
def test_a_layer(old, name, how):
    theirs, ours = trained(**OPTIONS[name]), blank(how, **OPTIONS[name])
    ours.load_state_dict(old(theirs.state_dict()), strict=True)
    assert_same_layer(ours, theirs)


@pytest.mark.parametrize("old", FORMATS)
def test_assigning(old):
    theirs, ours = trained(), blank("built")
    ours.load_state_dict(old(theirs.state_dict()), strict=True, assign=True)
    assert_same_layer(ours, theirs)


@pytest.mark.parametrize("how", ["built", "lazy", "converted"])
@pytest.mark.parametrize("old", FORMATS)
def test_layers_inside_a_model(old, how):
    # The neighbours have keys that look old, and one layer's name is the start of another's.
    neighbours = {"head": torch.nn.Linear(8, 2), "v2": gat_sparse.GATv2Conv(FEATURES, 4, heads=2)}
    convs = torch.nn.ModuleDict({"conv1": blank(how), "conv10": blank(how)})
    model = torch.nn.ModuleDict({"encoder": convs, **copy.deepcopy(neighbours)})
    theirs = {name: trained() for name in convs}
    state = {}
    for name, conv in theirs.items():
        state |= {f"encoder.{name}.{key}": value for key, value in old(conv.state_dict()).items()}
    for name, module in neighbours.items():
        for parameter in module.parameters():
            torch.nn.init.normal_(parameter)
        state |= module.state_dict(prefix=f"{name}.")
    model.load_state_dict(state, strict=True)
    for name, conv in theirs.items():
        assert_same_layer(convs[name], conv)
    for name, module in neighbours.items():
        assert_close(model[name].state_dict(), module.state_dict())


@pytest.mark.parametrize("prefix", ["", "0."], ids=["alone", "nested"])
@pytest.mark.parametrize("old", FORMATS)
def test_the_callers_dict_is_left_alone(old, prefix):
    state = OrderedDict((prefix + key, value) for key, value in old(trained().state_dict()).items())
    before, conv = copy.deepcopy(state), blank("built")
    (torch.nn.Sequential(conv) if prefix else conv).load_state_dict(state, strict=True)
    with torch.no_grad():
        for parameter in conv.parameters():
            parameter.zero_()
    assert list(state) == list(before)
    assert all(torch.equal(state[key], before[key]) for key in before)


@pytest.mark.parametrize("how", ["built", "lazy", "converted"])
@pytest.mark.parametrize("sizes", [(FEATURES, FEATURES), PAIR], ids=["values", "shapes"])
@pytest.mark.parametrize("old", [as_1_6, as_2_0])
def test_two_different_weights_do_not_load_as_one(old, sizes, how):
    with pytest.raises((RuntimeError, ValueError), match=r"lin_(src|dst|l|r)\b"):
        blank(how).load_state_dict(old(trained(in_channels=sizes).state_dict()), strict=True)


@pytest.mark.parametrize("old", FORMATS)
def test_strict_loading_still_reports_stray_keys(old):
    state = old(trained().state_dict()) | {"stray": torch.ones(1)}
    with pytest.raises(RuntimeError, match=r'Unexpected key\(s\) in state_dict: "stray"\.'):
        blank("built").load_state_dict(state, strict=True)


@pytest.mark.parametrize("old", FORMATS)
def test_another_width_is_refused(old):
    with pytest.raises(RuntimeError, match="size mismatch"):
        blank("built").load_state_dict(old(trained(in_channels=FEATURES + 1).state_dict()), strict=True)
