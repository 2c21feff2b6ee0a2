"""Our layers inside PyG's models, containers, loaders and explainers, and `convert`."""

import copy
import warnings

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.data import Data
from torch_geometric.explain import AttentionExplainer, Explainer, GNNExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.loader import DataLoader

import gat_sparse
from gat_sparse import attention_per_edge, convert, record_attention
from gat_sparse.nn.base import AttentionConv
from tests.conftest import Target
from tests.support import (
    FEATURES,
    NODES,
    assert_close,
    assert_matches,
    make_pair,
    needs_pyg_2_6,
    outcome,
    place,
    small_graph,
)

AUTO = Target("auto", "cpu")
RELATIONS = [("a", "to", "a"), ("a", "to", "b"), ("b", "to", "a")]


def inputs():
    return torch.randn(NODES, FEATURES), small_graph()


def converted_pair(model, target):
    ours = convert(copy.deepcopy(model), target.backend).to(target.device, target.exact_dtype)
    layers = [m for m in ours.modules() if isinstance(m, pyg.GATConv | pyg.GATv2Conv | pyg.TransformerConv)]
    assert layers and all(isinstance(layer, AttentionConv) for layer in layers)
    return ours, model.double()


def assert_hetero_matches(ours, theirs):
    def call(model):
        def run(a, b, *edges):
            return tuple(model({"a": a, "b": b}, dict(zip(RELATIONS, edges, strict=True))).values())

        return outcome(model, *arguments, call=run)

    arguments = (
        *(torch.randn(n, FEATURES) for n in (NODES, 10)),
        small_graph(),
        small_graph(NODES, 10),
        small_graph(10, NODES),
    )
    assert_close(call(ours), call(theirs))


def bipartite_layer(package, layer, **options):
    options |= {} if layer == "TransformerConv" else {"add_self_loops": False}
    return getattr(package, layer)((FEATURES, FEATURES), 4, heads=2, **options)


class Wrapper(torch.nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


def test_convert_keeps_parameters_hooks_mode_and_a_live_optimizer(layer):
    model, arguments, calls = Wrapper(make_pair(layer, AUTO)[1]).eval(), inputs(), []
    twin, arguments = copy.deepcopy(model), place(arguments, model)
    model.conv.register_forward_hook(lambda *_: calls.append(1))
    parameters, optimizers = (
        list(model.parameters()),
        [torch.optim.SGD(m.parameters(), 0.01, 0.9) for m in (model, twin)],
    )
    for step in range(3):
        if step == 1:
            assert convert(model) is model
        for module, optimizer in zip((model, twin), optimizers, strict=True):
            optimizer.zero_grad()
            module(*arguments).square().sum().backward()
            optimizer.step()
    assert type(model.conv) is getattr(gat_sparse, layer) and not model.conv.training and len(calls) == 3
    assert model.conv.choose_backend(arguments[0]).backend == "numba"
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    assert_close(model.state_dict(), twin.state_dict())


def test_convert_after_an_explainer_has_run(layer):
    model, (x, edge_index) = make_pair(layer, AUTO)[1], inputs()
    set_masks(model, torch.zeros(edge_index.size(1)), edge_index)
    clear_masks(model)
    assert convert(model).choose_backend(x).backend == "numba"


@needs_pyg_2_6
def test_convert_keeps_the_class_of_a_subclass():
    class Mine(pyg.GATConv):
        pass

    assert type(convert(Wrapper(Mine(FEATURES, 4))).conv) is Mine


@pytest.mark.parametrize("name", ["GATConv", "TransformerConv"])
def test_a_layer_tolerates_unused_edge_attr_and_warns_once(name):
    ours, theirs = converted_pair(getattr(pyg, name)(FEATURES, 4), AUTO)
    x, edge_index = inputs()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_matches(ours, theirs, x, edge_index, torch.randn(edge_index.size(1), 1, 4))
    assert sum("edge_dim" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("v2", [False, True])
def test_the_gat_model(v2, target):
    made = []
    for model, options in ((gat_sparse.GAT, {"backend": target.backend}), (pyg.GAT, {})):
        torch.manual_seed(0)
        made.append(model(FEATURES, 8, 2, 4, heads=2, v2=v2, norm="layer_norm", **options))
    ours, theirs = made
    assert repr(ours) == repr(theirs) and ours.convs[0].backend == target.backend
    assert_matches(ours.to(target.device, target.exact_dtype), theirs.double(), *inputs())
    assert_matches(*converted_pair(theirs, target), *inputs())


def test_attentive_fp(target):
    x, edge_index = inputs()
    pair = converted_pair(pyg.AttentiveFP(FEATURES, 4, 2, edge_dim=3, num_layers=2, num_timesteps=2), target)
    assert_matches(*pair, x, edge_index, torch.randn(edge_index.size(1), 3), torch.arange(NODES) // 12)


def test_hetero_conv(layer, target):
    assert_hetero_matches(*converted_pair(pyg.HeteroConv({r: bipartite_layer(pyg, layer) for r in RELATIONS}), target))


def test_to_hetero(layer, target):
    ours, theirs = (
        pyg.to_hetero(Wrapper(bipartite_layer(p, layer)), (["a", "b"], RELATIONS)) for p in (gat_sparse, pyg)
    )
    ours.load_state_dict(theirs.state_dict())
    assert_hetero_matches(ours.to(target.device, target.exact_dtype), theirs.double())
    assert_hetero_matches(*converted_pair(theirs, target))


def test_hetero_containers_still_refuse_self_loops():
    with pytest.raises(ValueError, match="add_self_loops"):
        pyg.HeteroConv({RELATIONS[1]: gat_sparse.GATConv((4, 4), 4)})
    with pytest.raises(ValueError, match="add_self_loops"):
        pyg.to_hetero(Wrapper(gat_sparse.GATConv((4, 4), 4)), (["a", "b"], RELATIONS))


def test_sequential_on_loader_batches(layer, target):
    pair = [
        pyg.Sequential("x, e", [(conv, "x, e -> x"), torch.nn.ELU(inplace=True)]) for conv in make_pair(layer, target)
    ]
    for batch in DataLoader([Data(torch.randn(n, FEATURES), small_graph(n, n)) for n in (9, 12, 10)], batch_size=2):
        assert_matches(*pair, batch.x, batch.edge_index)


def test_trim_to_layer(target):
    pair = converted_pair(pyg.GAT(FEATURES, 8, 2, heads=2), target)
    edge_index = torch.tensor([[2, 3, 4, 5, 6, 7, 2], [0, 0, 1, 2, 3, 4, 4]])
    hops = {"num_sampled_nodes_per_hop": [2, 3, 3], "num_sampled_edges_per_hop": [3, 4]}
    assert_matches(*pair, torch.randn(8, FEATURES), edge_index, **hops)


def test_sag_pooling(layer, device):
    ours, theirs = (pyg.SAGPooling(FEATURES, GNN=getattr(package, layer)) for package in (gat_sparse, pyg))
    ours.load_state_dict(theirs.state_dict())
    for pool in (ours, theirs):
        pool.select.requires_grad_(False)  # its gradient is zero plus rounding
    assert_matches(ours.to(device), theirs.double(), *inputs())


def explain(model, algorithm, *arguments):
    config = {"mode": "regression", "task_level": "graph", "return_type": "raw"}
    torch.manual_seed(0)
    return Explainer(model, algorithm, "model", config, edge_mask_type="object")(*arguments).edge_mask


@pytest.mark.parametrize("subclass", [False, True])
@pytest.mark.parametrize("algorithm", [AttentionExplainer(), GNNExplainer(epochs=3)], ids=["attention", "gnn"])
def test_explainers_match_pyg_without_loops(layer, algorithm, subclass):
    ours, theirs = make_pair(layer, AUTO, dtype=torch.float32)
    if subclass:
        ours = type("Sub", (type(ours),), {})(FEATURES, 4, heads=2)
        ours.load_state_dict(theirs.state_dict())
    x, edge_index = inputs()
    edge_index = edge_index[:, edge_index[0] != edge_index[1]]
    found, expected = (explain(Wrapper(conv), algorithm, x, edge_index) for conv in (ours, theirs.float()))
    assert found.std() > 0
    assert_close(found, expected, 1e-3)
    assert ours.choose_backend(x).backend == "numba"


def test_explainer_scores_land_on_their_own_edges_among_loops(layer):
    ours, _ = make_pair(layer, AUTO, dtype=torch.float32)
    x, edge_index = inputs()
    expected = attention_per_edge(edge_index, ours(x, edge_index, return_attention_weights=True)[1]).amax(1)
    assert_close(explain(Wrapper(ours), AttentionExplainer(), x, edge_index), expected)


@pytest.mark.parametrize("aggr", ["add", "mean"])
def test_explainer_masks_land_on_their_own_edges_among_loops(layer, aggr):
    ours, _ = make_pair(layer, AUTO, aggr=aggr)
    x, edge_index = inputs()
    loops = torch.arange(NODES).repeat(2, 1)
    x, edge_index = place((x, torch.cat([loops, edge_index[:, edge_index[0] != edge_index[1]]], 1)), ours)
    plain = ours(x, edge_index)
    for edge in (0, 7, NODES, NODES + 9):
        set_masks(ours, (torch.arange(edge_index.size(1)) != edge).double(), edge_index, apply_sigmoid=False)
        changed = ((ours(x, edge_index) - plain).abs().amax(1) > 1e-12).nonzero().flatten().tolist()
        assert changed == [edge_index[1, edge]] or (changed == [] and aggr == "mean" and edge < NODES)


def test_record_attention(target):
    ours, theirs = converted_pair(pyg.GAT(FEATURES, 8, 2, heads=2), target)
    arguments = inputs()
    with record_attention(ours) as log:
        assert_matches(ours, theirs, *arguments)
    ours(*place(arguments, ours))
    assert {name: len(calls) for name, calls in log.items()} == {"convs.0": 1, "convs.1": 1}
    expected = theirs.convs[0](*place(arguments, theirs), return_attention_weights=True)[1]
    assert_close(dict(enumerate(log["convs.0"][0])), dict(enumerate(expected)))
