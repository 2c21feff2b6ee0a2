"""What "drop-in" means: PyG's behaviour that we keep, and its faults that we do not."""

import copy
import inspect
import io
import pickle
import sys

import pytest
import torch
from torch.nn.utils import parametrize, prune
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg
from torch_geometric.data import Data
from torch_geometric.transforms import ToSparseTensor
from torch_geometric.utils import coalesce

import gat_sparse
from gat_sparse import GATConv, Graph, attention_per_edge
from gat_sparse.backends.numba import memory
from tests.conftest import Target
from tests.support import (
    FEATURES,
    NODES,
    RESIDUAL,
    assert_close,
    assert_matches,
    leaves,
    make_pair,
    needs_pyg_2_6,
    outcome,
    place,
    small_graph,
)

AUTO = Target("auto", "cpu")


def inputs(edge_dim=None):
    edge_index = small_graph()
    return torch.randn(NODES, FEATURES), edge_index, edge_dim and torch.randn(edge_index.size(1), edge_dim)


def test_signatures(layer):
    def described(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values() if p.name != "backend"]

    for method in ("__init__", "forward"):
        assert described(getattr(getattr(gat_sparse, layer), method)) == described(getattr(getattr(pyg, layer), method))


@pytest.mark.parametrize("in_channels", [5, (5, 6)])
@pytest.mark.parametrize("rich", [False, True])
def test_a_seed_gives_pygs_parameters_in_pygs_order(layer, in_channels, rich):
    extra = {"beta": True} if layer == "TransformerConv" else {**RESIDUAL}
    options = {"heads": 3, "edge_dim": 2, "concat": False, **extra} if rich else {"bias": False}
    made = []
    for package in (gat_sparse, pyg):
        torch.manual_seed(0)
        made.append(getattr(package, layer)(in_channels, 4, **options))
    ours, theirs = made
    assert repr(ours) == repr(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
    assert all(torch.equal(mine, other) for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True))
    theirs.load_state_dict(ours.state_dict(), strict=True)


@pytest.mark.parametrize("in_channels", [-1, (-1, -1)])
def test_lazy_channels_survive_copying_and_loading(layer, in_channels, target):
    def lazy():
        return getattr(gat_sparse, layer)(in_channels, 4, heads=2, edge_dim=-1, backend=target.backend).to(
            target.device
        )

    arguments = [part.to(target.device) for part in inputs(3)]
    conv, loaded = copy.deepcopy(lazy()), lazy()
    out = conv(*arguments)
    loaded.load_state_dict(conv.state_dict())
    assert_close(loaded(*arguments), out)


def test_pickle_and_deepcopy_carry_no_graph(layer):
    ours, theirs = make_pair(layer, AUTO)
    size = len(pickle.dumps(ours))
    arguments = place(inputs(), ours)
    ours(*arguments)
    assert len(pickle.dumps(ours)) == size
    for clone in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_matches(clone, theirs, *arguments)


def test_a_tensor_fill_value_gets_gradients(target):
    pair, arguments = make_pair("GATConv", target, edge_dim=3), inputs(3)
    fill = torch.randn(3)
    for conv in pair:
        conv.fill_value = torch.nn.Parameter(place(fill, conv))
    assert "fill_value" in outcome(pair[0], *arguments)
    assert_matches(*pair, *arguments)


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_edge_attr_may_be_flat_or_absent(name, target):
    pair, (x, edge_index, edge_attr) = make_pair(name, target, edge_dim=1), inputs(1)
    assert_matches(*pair, x, edge_index, edge_attr.flatten())
    assert_matches(*pair, x, edge_index)


@pytest.mark.parametrize("form", ["int32", "strided", "expanded", "EdgeIndex", "missorted", "Graph"])
def test_forms_of_edge_index(layer, form, target):
    ours, theirs = make_pair(layer, target)
    x, edge_index, _ = inputs()
    edge_index = edge_index[:, :1].expand(2, 7) if form == "expanded" else edge_index
    there = edge_index.to(target.device)
    given = {
        "int32": lambda: there.int(),
        "strided": lambda: there.t().contiguous().t(),
        "expanded": lambda: there[:, :1].expand(2, 7),
        "EdgeIndex": lambda: EdgeIndex(there, sparse_size=(NODES, NODES)),
        "missorted": lambda: EdgeIndex(there, sparse_size=(NODES, NODES), sort_order="col"),
        "Graph": lambda: Graph(there, NODES),
    }[form]()
    found = outcome(ours, x, given, return_attention_weights=True)
    assert_close(found, outcome(theirs, x, edge_index, return_attention_weights=True))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
@pytest.mark.parametrize("edge_dim", [None, 3])
def test_sparse_adjacency(layer, layout, edge_dim, target):
    options = {} if layer == "TransformerConv" else {"fill_value": 0.5}
    ours, theirs = make_pair(layer, target, edge_dim=edge_dim, **options)
    x, edge_index, _ = inputs()
    entries = edge_index.flip(0).unique(dim=1)
    values = torch.randn(entries.size(1), *([edge_dim] if edge_dim else []))
    adjacency = torch.sparse_coo_tensor(entries, values, (NODES, NODES, *values.shape[1:])).coalesce()
    if layout == torch.sparse_csr:
        ptr = torch.searchsorted(entries[0].contiguous(), torch.arange(NODES + 1))
        adjacency = torch.sparse_csr_tensor(ptr, entries[1].contiguous(), values, adjacency.shape)
    expected = outcome(theirs, x, entries.flip(0), values if edge_dim else None)
    expected.pop("input 2", None)
    assert_close(outcome(ours, x, adjacency), expected)
    if not edge_dim:
        assert_matches(ours, theirs, x, adjacency, return_attention_weights=True)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_sparse_features(layer, layout, target):
    ours, theirs = make_pair(layer, target)
    x, edge_index, _ = inputs()
    x = x * (x > 0)
    expected = outcome(theirs, x, edge_index)
    del expected["input 0"]
    assert_close(outcome(ours, x.to_sparse(layout=layout), edge_index), expected)


def test_strided_features_and_gradients(layer, target):
    ours, theirs = make_pair(layer, target, edge_dim=3)
    x, edge_index, edge_attr = inputs(3)

    def call(conv):
        return outcome(
            conv,
            x.t().contiguous(),
            edge_index,
            edge_attr.t().contiguous(),
            call=lambda a, b, c: conv(a.t(), b, c.t()).t().sum(0),
        )

    assert_close(call(ours), call(theirs))


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_other_aggregations(layer, aggr):
    ours, theirs = make_pair(layer, AUTO, aggr=aggr)
    arguments = inputs()
    assert ours.choose_backend(arguments[0]) == ("scatter", f"aggr is {aggr}, not a plain sum")
    assert_matches(ours, theirs, *arguments)


HOOKS = [
    f"{step}_forward{when}" for step in ("propagate", "message", "aggregate", "edge_update") for when in ("", "_pre")
]


@pytest.mark.parametrize("hook", HOOKS)
def test_hooks_run_and_take_effect(layer, hook):
    if layer == "TransformerConv" and hook.startswith("edge_update"):
        pytest.skip("this layer has no such step")
    pair, calls = make_pair(layer, AUTO), []

    def record(module, arguments, output=None):
        calls.append(module)
        return None if output is None else 2 * output

    handles = [getattr(conv, f"register_{hook}_hook")(record) for conv in pair]
    arguments = inputs()
    assert_matches(*pair, *arguments, return_attention_weights=True)
    assert calls.count(pair[0]) == calls.count(pair[1]) == 1
    handles[0].remove()
    assert pair[0].choose_backend(arguments[0]).backend == "numba"


@needs_pyg_2_6
def test_overridden_steps_are_used():
    class Steps:
        def message(self, x_j, alpha):
            return super().message(x_j, alpha).tanh()

        def edge_update(self, alpha_j, alpha_i, edge_attr, index, ptr, dim_size):
            return super().edge_update(alpha_j, 2 * alpha_i, edge_attr, index, ptr, dim_size)

    ours, theirs = (type("Sub", (Steps, base), {})(FEATURES, 4, heads=2).double() for base in (GATConv, pyg.GATConv))
    ours.load_state_dict(theirs.state_dict())
    assert_matches(ours, theirs, *inputs())
    ours.backend = "numba"
    with pytest.raises(RuntimeError, match="edge_update is overridden"):
        ours(*place(inputs(), ours))


def test_changed_attributes_take_effect(target):
    pair, arguments = make_pair("GATConv", target), inputs()
    arguments = arguments[0], arguments[1].to(target.device)
    for name, value in (("negative_slope", 0.7), ("add_self_loops", False), ("add_self_loops", True)):
        for conv in pair:
            setattr(conv, name, value)
        assert_matches(*pair, *arguments)


@pytest.mark.parametrize("change", ["hook", "prune", "parametrise", "wrap"])
def test_projections_are_called_as_modules(layer, change, target):
    pair = make_pair(layer, target, (FEATURES, FEATURES), edge_dim=3)
    for conv in pair:
        for name, linear in list(conv.named_children()):
            if name.startswith("lin"):
                if change == "hook":
                    linear.register_forward_hook(lambda _module, _inputs, output: output.tanh())
                elif change == "prune":
                    prune.l1_unstructured(linear, "weight", 0.5)
                elif change == "parametrise":
                    parametrize.register_parametrization(linear, "weight", torch.nn.Tanh())
                else:
                    setattr(conv, name, torch.nn.Sequential(linear, torch.nn.Tanh()))
    assert_matches(*pair, *inputs(3))


def test_in_place_operations_on_the_output(layer, target):
    ours, theirs = make_pair(
        layer, target, bias=False, **({"root_weight": False} if layer == "TransformerConv" else {})
    )
    arguments = inputs()
    found, expected = (outcome(c, *arguments, call=lambda *given, c=c: c(*given).relu_()) for c in (ours, theirs))
    assert_close(found, expected)


def test_loop_features_with_more_targets_than_sources(target):
    ours, theirs = make_pair("GATConv", target, edge_dim=3)
    edge_index = small_graph(10, NODES)
    x, edge_attr = torch.randn(NODES, FEATURES), torch.randn(edge_index.size(1), 3)
    found = ours(*place(((x[:10], x), edge_index, edge_attr), ours))
    assert_close(found[:10], theirs(*place((x, edge_index, edge_attr), theirs))[:10])


def test_attention_per_edge(layer, target):
    ours, _ = make_pair(layer, target)
    x, edge_index = place(inputs()[:2], ours)
    _, returned = ours(x, edge_index, return_attention_weights=True)
    per_edge = attention_per_edge(edge_index, returned)
    for edge in edge_index.t().unique(dim=0):
        here, there = (edge_index.t() == edge).all(1), (returned[0].t() == edge).all(1)
        assert_close(per_edge[here].sum(0), returned[1][there].sum(0))
    with pytest.raises(ValueError, match="not computed on this edge_index"):
        attention_per_edge(edge_index.flip(0), returned)


def test_a_batch_of_features_equals_a_loop(layer, target):
    ours, theirs = make_pair(layer, target, edge_dim=3)
    _, edge_index, edge_attr = inputs(3)
    x = torch.randn(3, NODES, FEATURES)

    def loop(x, *rest):
        outs = [theirs(item, *rest, return_attention_weights=True) for item in x]
        return torch.stack([out for out, _ in outs]), (outs[0][1][0], torch.stack([pair[1] for _, pair in outs]))

    found = outcome(ours, x, edge_index, edge_attr, return_attention_weights=True)
    assert_close(found, outcome(theirs, x, edge_index, edge_attr, call=loop))


def test_declining_attention_returns_the_tensor(layer):
    ours, _ = make_pair(layer, AUTO)
    assert isinstance(ours(*place(inputs(), ours), return_attention_weights=False), torch.Tensor)


def test_a_saved_state_dict_opens_in_both_libraries(layer):
    ours, theirs = make_pair(layer, AUTO, edge_dim=3)
    ours.reset_parameters()
    torch.save(ours.state_dict(), stored := io.BytesIO())
    stored.seek(0)
    theirs.load_state_dict(torch.load(stored, weights_only=True), strict=True)
    assert_matches(ours, theirs, *inputs(3))


def test_a_model_that_branches_on_the_class_keeps_its_edge_features(layer):
    theirs, arguments = make_pair(layer, AUTO, edge_dim=3)[1], inputs(3)

    def run(conv):
        def call(x, edge_index, edge_attr):
            return conv(x, edge_index, edge_attr) if isinstance(conv, getattr(pyg, layer)) else conv(x, edge_index)

        return outcome(conv, *arguments, call=call)

    assert_close(run(gat_sparse.convert(copy.deepcopy(theirs))), run(theirs))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("in_channels", [-1, (-1, -1)])
def test_a_seed_gives_pygs_weights_in_a_stack_of_lazy_layers(layer, in_channels, dropout, target):
    options = {"beta": True} if layer == "TransformerConv" else {**RESIDUAL}
    options |= {"heads": 2, "edge_dim": -1, "dropout": dropout}
    arguments, states = [part.to(target.device) for part in inputs(3)], []
    for package, backend in ((gat_sparse, {"backend": target.backend}), (pyg, {})):
        torch.manual_seed(0)
        convs = torch.nn.ModuleList(getattr(package, layer)(in_channels, 4, **options, **backend) for _ in range(2))
        convs.to(target.device)
        convs[1](convs[0](*arguments), *arguments[1:])
        states.append(convs.state_dict())
    assert all(torch.equal(weight, states[1][name]) for name, weight in states[0].items())


def test_integer_edge_features_equal_their_floats(layer, target):
    ours, theirs = make_pair(layer, target, edge_dim=3)
    x, edge_index, _ = inputs()
    bonds = torch.randint(5, (edge_index.size(1), 3))
    expected = outcome(theirs, x, edge_index, bonds.double())
    del expected["input 2"]
    assert_close(outcome(ours, x, edge_index, bonds), expected)


@pytest.mark.parametrize("attention", [None, True])
def test_edge_attr_beside_a_sparse_adjacency_equals_the_call_with_edge_index(layer, attention, target):
    ours, theirs = make_pair(layer, target, edge_dim=3)
    x, edge_index, edge_attr = inputs(3)
    data = Data(x, *coalesce(edge_index, edge_attr))
    data = ToSparseTensor(remove_edge_index=False, layout=torch.sparse_csr)(data)
    data.edge_index = data.edge_index.as_subclass(torch.Tensor)
    adjacency = data.adj_t.to(target.device)
    found = outcome(
        ours,
        x,
        adjacency,
        data.edge_attr,
        call=lambda *given: leaves(ours(*given, return_attention_weights=attention))[0],
    )
    assert_close(found, outcome(theirs, x, data.edge_index, data.edge_attr))


def test_scalar_values_of_a_sparse_adjacency_are_ignored_with_one_warning(target):
    (x, edge_index, _), pair = inputs(), make_pair("GATConv", target, edge_dim=1)
    adjacency = torch.sparse_coo_tensor(edge_index, torch.rand(edge_index.size(1)), (NODES, NODES)).coalesce()
    with pytest.warns(UserWarning, match="pass them as edge_attr") as caught:
        for _ in range(2):
            assert_matches(*pair, x, adjacency)
    assert sum("edge_attr" in str(warning.message) for warning in caught) == 1


def test_int32_edges_give_the_gradients_of_int64_ones(layer, target):
    ours, theirs = make_pair(layer, target, edge_dim=3)
    x, edge_index, edge_attr = inputs(3)
    assert_close(outcome(ours, x, edge_index.int(), edge_attr), outcome(theirs, x, edge_index, edge_attr))


def test_a_batch_of_pairs_equals_a_loop(layer, target):
    ours, theirs = make_pair(layer, target)
    sources, targets, edge_index = torch.randn(3, NODES, FEATURES), torch.randn(3, 10, FEATURES), small_graph(NODES, 10)

    def loop(x, edge_index):
        return torch.stack([theirs(pair, edge_index) for pair in zip(*x, strict=True)])

    assert_close(
        outcome(ours, (sources, targets), edge_index), outcome(theirs, (sources, targets), edge_index, call=loop)
    )


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="each release of Python has its own bytecodes")
def test_a_training_step_on_a_new_graph_is_short(layer, monkeypatch):
    monkeypatch.setattr(memory, "KEPT_BYTES", 1 << 20)
    conv, x, count = (
        getattr(gat_sparse, layer)(FEATURES, 4, heads=2),
        torch.randn(25, FEATURES, requires_grad=True),
        [0],
    )

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        count[0] += event == "opcode"
        return trace

    for tracer in (None, trace):
        edge_index, earlier = torch.randint(25, (2, 54)), sys.gettrace()
        sys.settrace(tracer)
        try:
            conv(x, edge_index).sum().backward()
        finally:
            sys.settrace(earlier)
    assert 0 < count[0] <= 2500


def test_sparse_features_without_targets(target):
    (ours, theirs), (x, edge_index, _) = make_pair("GATConv", target), inputs()
    found, expected = (
        conv(*place(((given, None), edge_index), conv)) for conv, given in ((ours, x.to_sparse()), (theirs, x))
    )
    assert_close(found, expected)


@pytest.mark.parametrize("frozen", [None, "lin_dst", "lin_edge"])
def test_inputs_may_change_in_place_where_pyg_does_not_hold_them(frozen, target):
    def run(conv):
        def call(x, edge_index, edge_attr):
            targets, edge_attr, conv.fill_value = 2 * x, 2 * edge_attr, 2 * edge_attr[0]
            out = conv((x, targets), edge_index, edge_attr)
            {None: conv.fill_value, "lin_dst": targets, "lin_edge": edge_attr}[frozen].add_(1)
            return out

        if frozen:
            getattr(conv, frozen).requires_grad_(False)
        return outcome(conv, *arguments, call=call)

    arguments, options = inputs(3), {"edge_dim": 3, "add_self_loops": frozen is None}
    assert_close(*map(run, make_pair("GATConv", target, (FEATURES, FEATURES), **options)))


def test_a_gate_between_two_dtypes():
    pair, arguments = make_pair("TransformerConv", AUTO, beta=True), inputs()
    for conv in pair:
        conv.lin_skip.register_forward_hook(lambda _m, _i, out: out.float())
    assert_close(*(conv(*place(arguments, conv)) for conv in pair))


def test_a_layer_that_was_called_can_be_parametrised_and_copied():
    pair, arguments = make_pair("GATConv", AUTO), inputs()
    assert_matches(*pair, *arguments)
    for conv in pair:
        parametrize.register_parametrization(conv, "att_src", torch.nn.Tanh())
    assert_matches(*map(copy.deepcopy, pair), *arguments)


EDITS = {
    "attribute": lambda conv: (
        setattr(conv, "concat", False) or setattr(conv, "bias", None) or setattr(conv, "root_weight", False)
    ),
    "submodule": lambda conv: [
        setattr(conv, name, copy.deepcopy(conv.get_submodule(name)).apply(halve)) for name in linears(conv)
    ],
    "parameter": lambda conv: [
        setattr(lin, "weight", torch.nn.Parameter(lin.weight.cos())) for lin in linears(conv).values()
    ],
    "hook": lambda conv: [lin.register_forward_hook(lambda _m, _i, out: out.sin()) for lin in linears(conv).values()],
    "forward": lambda conv: [
        setattr(lin, "forward", lambda x, w=lin.weight: (x @ w.t()).sin()) for lin in linears(conv).values()
    ],
    "class": lambda conv: [setattr(lin, "__class__", Sine) for lin in linears(conv).values()],
    "step hook": lambda conv: conv.register_message_forward_hook(lambda _m, _i, out: out.sin()),
    "step": lambda conv: setattr(conv, "update", lambda inputs: inputs.sin()),
    "flow": lambda conv: setattr(conv, "flow", "target_to_source"),
    "dropout": lambda conv: setattr(conv, "dropout", 1.0),
    "dtype": lambda conv: conv.float(),
    "frozen": lambda conv: conv.requires_grad_(False),
}


class Sine(pyg.Linear):
    def forward(self, x):
        return super().forward(x).sin()


def linears(conv):
    return {name: module for name, module in conv.named_children() if name.startswith("lin")}


def halve(linear):
    linear.weight.data /= 2


@pytest.mark.parametrize("edit", EDITS)
def test_edits_between_calls_take_effect(layer, edit):
    pair, arguments = make_pair(layer, AUTO), inputs()
    for _ in range(2):
        assert_matches(*pair, *arguments)
    assert pair[0]._shortcut is not None
    for conv in pair:
        EDITS[edit](conv)
    for _ in range(2):
        assert_matches(*pair, *arguments)


def test_global_hooks_and_copies_between_calls_take_effect(layer):
    pair, arguments = make_pair(layer, AUTO), inputs()
    assert_matches(*pair, *arguments)
    with torch.nn.modules.module.register_module_forward_hook(lambda _m, _i, out: out.sin() if out.dim() == 2 else out):
        assert_matches(*pair, *arguments)
    assert_matches(*pair, *arguments)
    replicas = [conv._replicate_for_data_parallel() for conv in pair]
    for replica, conv in zip(replicas, pair, strict=True):
        replica._parameters = {name: None if p is None else p.sin() for name, p in conv._parameters.items()}
    assert_close(*(replica(arguments[0].double(), arguments[1]) for replica in replicas))
