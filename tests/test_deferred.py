"""`convert` on layers that are not ours: the same outputs and gradients, whatever their code does."""

import copy
import inspect
import linecache
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg
from torch_geometric.explain.algorithm.utils import set_masks
from torch_geometric.nn.models.attentive_fp import GATEConv

import gat_sparse
from gat_sparse.deferred import run
from gat_sparse.deferred.rewrite import rewrite
from gat_sparse.private import COMPILES_KERNELS
from tests import custom_layers as custom
from tests.support import FEATURES, NODES, assert_close, awkward_graph, make_pair, outcome

EDGES = awkward_graph(hub=40)
X = torch.randn(NODES, FEATURES, dtype=torch.float64, generator=torch.Generator().manual_seed(3))


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr(run, "FEWEST_EDGES", {"cpu": 2, "cuda": 2})


def seeded(module, *inputs, **options):
    torch.manual_seed(5)
    return outcome(module, *inputs, **options)


def reported(layer, call):
    """What `call` returns, and what the layer did meanwhile."""
    token = run.reports.set(found := {})
    try:
        return call(), found.get(id(layer), run.Report())
    finally:
        run.reports.reset(token)


def pair(layer):
    return gat_sparse.convert(copy.deepcopy(layer.double())), layer


def compare(layer, *inputs, **options):
    after, before = pair(layer)
    found, report = reported(after, lambda: seeded(after, *inputs, **options))
    assert_close(found, seeded(before, *inputs, **options))
    return report


def is_fused(report):
    return report.kernels > 0 and not report.reasons


@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
@pytest.mark.parametrize("kind", custom.RECOGNISED)
def test_recognised_layers_gather_nothing(kind, flow):
    assert is_fused(compare(kind(flow=flow), X, EDGES))


@pytest.mark.parametrize("kind", custom.RECOGNISED)
def test_bipartite(kind):
    assert is_fused(compare(kind(), (X, X[:17]), awkward_graph(NODES, 17, 40)))


def test_a_reversed_bipartite_call():
    compare(custom.Dot(flow="target_to_source"), (X, X + 1), EDGES)


@pytest.mark.parametrize("kind", custom.TRAPS)
def test_traps(kind):
    compare(kind(), X, EDGES)


def test_on_triton(gpu):
    before = custom.Dot().double()
    after = gat_sparse.convert(copy.deepcopy(before).to(gpu.device, torch.float32), "triton")
    found, report = reported(after, lambda: outcome(after, X, EDGES))
    assert is_fused(report)
    assert_close(found, outcome(before, X, EDGES))


# Generated `message` functions. a, b and c are [edges, heads, channels], and s is [edges, heads].

OPERATIONS = """
{r} = {p} * {q}
{r} = {p} + {q}
{r} = {p}
{r} = {p} * self.att
{r} = 0.5 * {p} / 3
{r} = {p} * -2
{r} = {p} * s.unsqueeze(-1)
{r} = s[:, :1, None] * {p}
{r} = {p}.view(-1, 20).view(-1, 2, 10)
{r} = {p}.flatten(2)
{r} = {p}.reshape(-1, 10).view(-1, 2, 10)
{r} = self.inner({p})
{r} = {p} @ self.inner.weight
{r} = F.leaky_relu({p} + {q}, 0.1)
{r} = self.act({p})
{r} = {p} if self.training else {q}
{r} *= 1.5
{r} *= s.detach().unsqueeze(-1)
{r} += self.att
s = ({p} * {q}).sum(-1)
s = torch.sum({p} * self.att, dim=2)
s = {p} @ self.att[0, 0]
s = {p}.sum(-1) + {q}.sum(-1)
s = (F.leaky_relu({p} + {q}) * self.att).sum(-1)
s = (torch.cat([{p}, {q}], -1) * self.pair_att).sum(-1)
s = self.joint(torch.cat([{p}, {q}.sin()], dim=-1)).squeeze(-1)
s = softmax(s, index, None, size_i)
s = softmax(F.leaky_relu({p}.sum(-1) + {q}.sum(-1)) / 2, index, num_nodes=size_i)
s = F.dropout(s, 0.2)
""".strip().splitlines()
HAZARDS = r"""
{r} = Doubled.apply({p})
{r} = Doubled.apply({p} * {q})
{p}.mul_(2)
{p}.view(-1, 20).add_(1)
{p}[0] = 0
{p}.data.mul_(2)
F.leaky_relu({p}, 0.1, inplace=True)
s *= 2
hook(s); s *= 2
hook({p}); {p} *= 2
self.keep(s)
t = softmax(s, index); s.add_(1); s = t.mul_(2)
self.source.mul_(2)
self.source.data.add_(1)
hook({p})
hook({p}.view(-1, 2, 10))
hook({p}.flatten(2))
t = {p}; hook(t)
hook(self.keep({p}))
self.seen.append({p})
self.rows = {p}; self.seen += [self.rows.detach().clone()]
self.seen += torch.autograd.grad(s.sum(), [{p}], create_graph=True, materialize_grads=True)
{r} = checkpoint(torch.sin, {p}, use_reentrant=False)
{r} = checkpoint(lambda rows: rows * 2, {p}, use_reentrant=True)
{r} = [rows * 2 for rows in ({p}, {q})][1]
with torch.no_grad():\n    t = {p} * {q}\n{r} = {r} + t
torch.set_grad_enabled(False); t = {p} * 2; torch.set_grad_enabled(True); {r} = {q} + t
with torch.autocast('cpu'):\n    {r} = self.inner({p})
if s.sum() > 0:\n    {r} = {p} * 2\nelse:\n    hook({q})
for _ in range(2):\n    {r} = {r} + {p}
""".strip().splitlines()


def generate(seed, folder):
    draw = random.Random(seed)
    lines = draw.choices(OPERATIONS, k=draw.randint(1, 5)) + draw.choices(HAZARDS, k=draw.randint(0, 1))
    lines += [HAZARDS[seed // 2 % len(HAZARDS)]] * (seed % 2)
    draw.shuffle(lines)
    lines = ["a = x_i", "b = x_j", "c = x_j * 1", "s = (x_j * self.att).sum(-1)", *lines]
    lines.append(draw.choice(["return {p} * s.view(-1, 2, 1)", "return ({p} * s[..., None]).view(-1, 20)"]))
    body = "\n".join(line.format(**{name: draw.choice("abc") for name in "pqr"}) for line in lines)
    text = "from tests.custom_layers import *\nclass Layer(Base):\n  def message(self, x_i, x_j, index, size_i):\n"
    text += "".join(f"    {line}\n" for line in body.replace(r"\n", "\n").splitlines())
    (path := folder / f"layer_{seed}.py").write_text(text)
    exec(compile(text, str(path), "exec"), names := {"__name__": __name__})
    return names["Layer"], text


@pytest.mark.parametrize(
    "seeds", [range(500), pytest.param(range(500, 6000), marks=pytest.mark.full)], ids=["few", "many"]
)
def test_generated_messages(seeds, tmp_path, monkeypatch):
    monkeypatch.setattr(pyg.MessagePassing, "_set_jittable_templates", lambda *_: None, False)  # slow
    compared = fused = 0
    for seed in seeds:
        kind, text = generate(seed, tmp_path)
        after, before = pair(kind())
        try:
            expected = seeded(before, X, EDGES)
        except RuntimeError:  # such as an edit of what the backward pass needs
            continue
        try:
            found, report = reported(after, lambda after=after: seeded(after, X, EDGES))
            assert_close(found, expected, 1e-9)
        except Exception as error:
            raise AssertionError(f"seed {seed}:\n{text}") from error
        compared, fused = compared + 1, fused + (report.kernels > 0)
    assert compared > 0.7 * len(seeds) and fused > 0.25 * len(seeds)


# PyG's own layers.

WIDE = torch.randn(NODES, 20, dtype=torch.float64, generator=torch.Generator().manual_seed(4))
ATTR = torch.rand(EDGES.size(1), 3, dtype=torch.float64, generator=torch.Generator().manual_seed(5))
RELATIONS = {("a", "to", "b"): awkward_graph(NODES, 17, 40), ("b", "to", "a"): awkward_graph(17, NODES, 60)}


class Typed(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(20, 20, (["a", "b"], list(RELATIONS)), heads=2)

    def forward(self, x):
        return tuple(self.layer({"a": x, "b": x[:17]}, RELATIONS).values())


@pytest.mark.parametrize("kind", [pyg.HGTConv, pyg.HANConv])
def test_heterogeneous_layers(kind):
    after, before = pair(Typed(kind))
    found, report = reported(after.layer, lambda: outcome(after, WIDE))
    assert is_fused(report)
    assert_close(found, outcome(before, WIDE))


def test_other_attention_layers():
    assert is_fused(compare(pyg.AGNNConv(), WIDE, EDGES))
    for attention in ("MX", "SD"):
        assert is_fused(compare(pyg.SuperGATConv(20, 10, 2, attention_type=attention), WIDE, EDGES, EDGES.flip(1)))
    assert compare(GATEConv(20, 20, 3), WIDE, EDGES, ATTR).kernels


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])
def test_subclasses_of_the_three(name):
    kind = type("Mine", (getattr(pyg, name),), {"__module__": getattr(pyg, name).__module__})
    assert is_fused(compare(kind(20, 10, heads=2, dropout=0.2), WIDE, EDGES, return_attention_weights=True))
    assert compare(kind(20, 10, heads=2, edge_dim=3), WIDE, EDGES, ATTR).kernels


def _mlp(features):
    return torch.nn.Linear(features, 20)


SETTINGS = {"in_channels": 20, "out_channels": 20, "channels": 20, "K": 2, "alpha": 0.1, "num_layers": 2, "dim": 3}
SETTINGS |= {"kernel_size": 2, "num_relations": 2, "edge_dim": 3, "F_in": 20, "F_out": 20, "num_types": 2}
SETTINGS |= {"aggregators": ["sum"], "scalers": ["identity"], "deg": torch.ones(4), "first_aggr": True}
SETTINGS |= {"num_node_types": 2, "num_edge_types": 2, "edge_type_emb_dim": 2, "edge_attr_emb_dim": 2}
SPECIAL = {
    "GINConv": lambda: {"nn": _mlp(20)},
    "GINEConv": lambda: {"nn": _mlp(20), "edge_dim": 3},
    "EdgeConv": lambda: {"nn": _mlp(40), "aggr": "sum"},
    "NNConv": lambda: {"nn": torch.nn.Linear(3, 400)},
    "PointGNNConv": lambda: {"mlp_h": torch.nn.Linear(20, 3), "mlp_f": _mlp(23), "mlp_g": _mlp(20)},
    "PDNConv": lambda: {"hidden_channels": 4},
    "EGConv": lambda: {"num_heads": 2},
    "GeneralConv": lambda: {"in_edge_channels": 3, "out_channels": 20, "attention": True},
    "CGConv": lambda: {"dim": 0},
}
INPUTS = {"x": WIDE, "x_0": WIDE, "edge_index": EDGES, "hyperedge_index": EDGES, "edge_attr": ATTR}
INPUTS |= {"pos": WIDE[:, :3], "normal": WIDE[:, 3:6], "edge_type": EDGES[0] % 2, "node_type": torch.arange(NODES) % 2}
INPUTS |= {"pos_edge_index": EDGES, "neg_edge_index": EDGES.flip(0)}
EXTRA_INPUTS = {
    "edge_attr": ("GINEConv", "NNConv", "GMMConv", "PDNConv", "HEATConv", "GeneralConv"),
    "neg_edge_index": ("SuperGATConv",),
}
EXTRA_INPUTS["edge_type"] = "RGCNConv", "FastRGCNConv", "RGATConv"
OTHER_INPUTS = {"HGTConv", "HANConv"}  # tested above
NEED_PACKAGES = {"SplineConv", "GravNetConv", "DynamicEdgeConv", "FusedGATConv", "PANConv"}
CONVS = {
    kind.__name__: kind
    for kind in vars(pyg.conv).values()
    if isinstance(kind, type) and issubclass(kind, pyg.MessagePassing) and kind is not pyg.MessagePassing
}


def _required(function):
    parameters = list(inspect.signature(function).parameters.values())[1:]
    return [each.name for each in parameters if each.default is each.empty and each.kind is not each.VAR_KEYWORD]


class Holder(torch.nn.Module):
    """Gives a layer without parameters a dtype."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.scale = layer, torch.nn.Parameter(torch.ones(()))

    def forward(self, names, *inputs):
        return self.scale * self.layer(**dict(zip(names.split(), inputs, strict=True)))


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:convert found no")
@pytest.mark.parametrize("name", sorted(CONVS.keys() - OTHER_INPUTS - NEED_PACKAGES))
def test_every_layer_of_pyg(name):
    kind, special = CONVS[name], SPECIAL.get(name, dict)()
    layer = kind(**{key: SETTINGS[key] for key in _required(kind.__init__) if key not in special} | special)
    names = {*_required(kind.forward), *(key for key, users in EXTRA_INPUTS.items() if name in users)}
    given = {key: INPUTS[key] for key in sorted(names)}
    if name == "DNAConv":
        given["x"] = torch.stack([WIDE, -WIDE], 1)
    if name == "WLConvContinuous":
        given["edge_weight"] = ATTR[:, 0]
    if name == "MeshCNNConv":
        given["edge_index"] = torch.stack([torch.randint(NODES, (4 * NODES,)), torch.arange(4 * NODES) // 4])
    compare(Holder(layer), " ".join(given), *given.values())


# What surrounds a call.


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("node", [2, NODES - 1])
def test_values_that_are_not_finite(bad, node):
    x = X.clone()
    x[node, 0] = bad
    assert not is_fused(compare(custom.ProjectsEachEdge(), x, EDGES))


@pytest.mark.parametrize("form", [torch.Tensor.int, EdgeIndex, lambda edges: edges.t().contiguous().t()])
def test_forms_of_edges(form):
    after, before = pair(custom.Dot())
    assert_close(outcome(after, X, form(EDGES)), outcome(before, X, EDGES))


@pytest.mark.parametrize("index", [-1, NODES])
def test_bad_indices_get_the_error_of_pyg(index):
    edges = EDGES.clone()
    edges[0, 3] = index
    with pytest.raises(IndexError, match="Found"):
        pair(custom.Dot())[0](X, edges)


def test_nodes_on_another_dimension():
    assert not compare(pyg.GCNConv(20, 20), torch.stack([WIDE, -WIDE]), EDGES).kernels


@pytest.mark.parametrize("hook", ["register_message_forward_hook", "inner", "aggr_module"])
def test_hooks_see_real_tensors(hook):
    def scale(_module, _inputs, out):
        return out.sin()

    layer = custom.ProjectsEachEdge()
    getattr(getattr(layer, hook), "register_forward_hook", getattr(layer, hook))(scale)
    assert compare(layer, X, EDGES).reasons


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    after, before = pair(custom.Concatenated())
    found = seeded(after, X, EDGES, call=lambda *inputs: checkpoint(after, *inputs, use_reentrant=reentrant))
    assert_close(found, seeded(before, X, EDGES))


def test_second_derivatives_and_transforms():
    def derivatives(layer):
        x = X.clone().requires_grad_()
        (first,) = torch.autograd.grad(layer(x, EDGES)[0].square().sum(), x, create_graph=True)
        by_func = torch.func.grad(lambda x: layer(x, EDGES)[0].square().sum())(X)
        return {"second": torch.autograd.grad(first.square().sum(), x)[0], "func": by_func}

    for kind in (custom.Dot, custom.Dynamic):
        assert_close(*map(derivatives, pair(kind())))


def test_autocast_and_inference_mode():
    after, before = (layer.float() for layer in pair(custom.Dot()))
    with torch.autocast("cpu"):
        assert torch.equal(after(X.float(), EDGES)[0], before(X.float(), EDGES)[0])
    with torch.inference_mode():
        assert_close(after.double()(X, EDGES.clone())[0], before.double()(X, EDGES)[0])


def test_threads():
    after, before = pair(pyg.AGNNConv())
    inputs = [WIDE + k for k in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: after(x, EDGES), inputs))
    assert_close(torch.stack(found), torch.stack([before(x, EDGES) for x in inputs]))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_runs_itself(duplicate):
    after, before = pair(custom.Concatenated())
    twin = duplicate(gat_sparse.convert(after))
    twin.training = before.training = False
    found, report = reported(twin, lambda: outcome(twin, X, EDGES))
    assert is_fused(report) and type(twin) is type(before) and twin.state_dict().keys() == before.state_dict().keys()
    assert inspect.signature(twin.forward) == inspect.signature(before.forward) and repr(twin) == repr(before)
    assert_close(found, outcome(before, X, EDGES))


@pytest.mark.full
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("way", ["compile", "export", "strict export", "script", "trace"])
def test_compilers_get_the_original_code(way, wrapped):
    if way == "strict export" and not (wrapped or COMPILES_KERNELS):
        pytest.skip("older releases of torch export strictly only from a forward that is a method")
    layer = pyg.AGNNConv(add_self_loops=False)
    after, before = pair(custom.Model(layer) if wrapped else layer)
    made = {
        "compile": lambda: torch.compile(after, backend="aot_eager", fullgraph=True),
        "export": lambda: torch.export.export(after, (WIDE, EDGES), strict=False).module(),
        "strict export": lambda: torch.export.export(after, (WIDE, EDGES), strict=True).module(),
        "script": lambda: torch.jit.script(after),
        "trace": lambda: torch.jit.trace(after, (WIDE, EDGES)),
    }[way]()
    assert_close(made(WIDE + 1, EDGES), before(WIDE + 1, EDGES))


def test_source_that_is_missing_or_stale_is_not_used(tmp_path):
    text, path = "def message(self, x_j):\n    return x_j * 2.5\n", tmp_path / "edited.py"
    code = compile(text, str(path), "exec").co_consts[0]
    assert rewrite.__wrapped__(code) is None
    for written, usable in ((text.replace("2.5", "3.5"), False), (text, True)):
        path.write_text(written)
        linecache.clearcache()
        assert (rewrite.__wrapped__(code) is not None) == usable


def test_small_graphs_are_left_alone(monkeypatch):
    monkeypatch.setitem(run.FEWEST_EDGES, "cpu", EDGES.size(1) + 1)
    assert not compare(custom.Dot(), X, EDGES).kernels


# Our own layers, where they need real attention.


@pytest.mark.parametrize("loops", [False, True])
def test_an_explainer_mask_needs_no_messages(layer, loops):
    ours, theirs = make_pair(layer, type("Auto", (), {"backend": "auto", "device": "cpu"}), 5, 10, torch.float64)
    edges = EDGES if loops else EDGES[:, EDGES[0] != EDGES[1]]
    if loops:  # PyG misplaces the mask there
        theirs = copy.deepcopy(ours)
        theirs.backend = "scatter"
    mask = torch.randn(edges.size(1), dtype=torch.float64)
    for each in (ours, theirs):
        set_masks(each, torch.nn.Parameter(mask.clone()), edges)
    found, report = reported(ours, lambda: outcome(ours, X, edges))
    assert is_fused(report) and found["_edge_mask"].any()
    assert_close(found, outcome(theirs, X, edges))


def test_an_overridden_edge_update_needs_no_messages():
    class Sharper(gat_sparse.GATConv):
        def edge_update(self, alpha_j, alpha_i, edge_attr, index, ptr, dim_size):
            return super().edge_update(2 * alpha_j, alpha_i, edge_attr, index, ptr, dim_size)

    ours, plain = (Sharper(5, 10, 2, backend=backend).double() for backend in ("auto", "scatter"))
    plain.load_state_dict(ours.state_dict())
    found, report = reported(ours, lambda: outcome(ours, X, EDGES))
    assert is_fused(report)
    assert_close(found, outcome(plain, X, EDGES))


def test_summary(capsys):
    layers = [pyg.GATConv(20, 20), pyg.AGNNConv(), pyg.SAGEConv(20, 20), pyg.ResGatedGraphConv(20, 20)]
    steps = [(layer, "x, edge_index -> x") for layer in layers] + [(GATEConv(20, 20, 3), "x, edge_index, attr -> x")]
    model = gat_sparse.convert(pyg.Sequential("x, edge_index, attr", steps).double())
    model.spare = pyg.AGNNConv()
    gat_sparse.summary(model, WIDE, EDGES, ATTR)
    lines = [line.split("): ")[1] for line in capsys.readouterr().out.splitlines()]
    starts = ["fused, on numba", "fused: ", "unchanged: aggr is mean", "unchanged: ", "partly fused: ", "not called"]
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts


def test_convert_warns_when_it_finds_nothing():
    with pytest.warns(UserWarning, match="found no message-passing layer"):
        gat_sparse.convert(pyg.SAGEConv(2, 2))
