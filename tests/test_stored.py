"""What release 0.1.0 saved still loads and gives its old outputs, and its examples still run."""

import gzip
import io
import re
import zipfile

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

import gat_sparse
from gat_sparse.private import HAS_RESIDUAL
from tests.support import ROOT, assert_close, probe, run_python

STORED = ROOT / "tests/stored"
KINDS = ["plain", "extras", "lazy", "converted", "explained", "scatter", "numba"]
_, *SECTIONS = re.split(r"^## (\S+\.md)\n", (STORED / "examples-0.1.0.md").read_text(), flags=re.M)
EXAMPLES = dict(zip(SECTIONS[::2], SECTIONS[1::2], strict=True))


def unpacked(path):
    return io.BytesIO(gzip.decompress(path.read_bytes()))


def load(name):
    return torch.load(unpacked(STORED / f"{name}.pt.gz"), weights_only=False)


def inputs_for(options):
    x, edge_index, edge_attr = load("inputs")
    return x, edge_index, edge_attr if "edge_dim" in options else None


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def record(kind, layer):
    record = load(f"layers-{kind}")[layer]
    if kind == "lazy":  # its first call draws new weights, so the old outputs need the old ones
        assert any(torch.nn.parameter.is_lazy(parameter) for parameter in record["layer"].parameters())
        record["layer"](*inputs_for(record["options"]))
        record["layer"].load_state_dict(record["state_dict"], strict=True)
    return record


def rebuilt(package, layer, record):
    if not HAS_RESIDUAL and {"residual", "bias"}.intersection(record["options"]):
        pytest.skip("PyG 2.5 has no residual, and its TransformerConv ignores bias=False")
    conv = getattr(package, layer)(**record["options"]).eval()
    conv.load_state_dict(record["state_dict"], strict=True)
    return conv


def gradients(conv, out, **others):
    named = dict(conv.named_parameters()) | others
    found = torch.autograd.grad(out, list(named.values()), probe(out), allow_unused=True)
    return dict(zip(named, found, strict=True)) | {"out": out}


def test_a_layer_is_ours_and_pygs(record, layer):
    assert type(record["layer"]) is getattr(gat_sparse, layer)
    assert isinstance(record["layer"], getattr(pyg, layer))


def test_a_layer_keeps_its_backend(record, kind):
    conv = record["layer"]
    assert conv.backend == (kind if kind in ("scatter", "numba") else "auto")
    assert conv.choose_backend(load("inputs")[0]).backend == ("scatter" if kind == "scatter" else "numba")


@pytest.mark.parametrize("path", ["saved", "scatter"])
def test_a_layer_gives_its_old_output_and_attention(record, path):
    conv, inputs = record["layer"], inputs_for(record["options"])
    if path == "scatter":
        conv.backend = "scatter"
    assert_close(conv(*inputs), record["out"])
    out, (index, attention) = conv(*inputs, return_attention_weights=True)
    found = {"out": out, "index": index, "attention": attention}
    assert_close(found, {name: record[name] for name in found})


def test_a_layer_has_pygs_gradients(record, layer):
    inputs = inputs_for(record["options"])
    assert_close(*(gradients(conv, conv(*inputs)) for conv in (record["layer"], rebuilt(pyg, layer, record))))


def test_a_layer_obeys_explain_masks(record, layer):
    conv = record["layer"]
    x, edge_index, edge_attr = inputs = inputs_for(record["options"])
    if conv.backend == "numba":  # a named backend refuses what it cannot serve
        conv.backend = "auto"
    choice = conv.choose_backend(x)
    kept = edge_index[0] != edge_index[1]  # PyG misplaces the masks of a graph with loops
    edge_index, edge_attr = edge_index[:, kept], None if edge_attr is None else edge_attr[kept]
    mask = torch.nn.Parameter(torch.randn(edge_index.size(1)))

    def masked(conv):
        set_masks(conv, mask, edge_index)
        found = gradients(conv, conv(x, edge_index, edge_attr), _edge_mask=mask)
        clear_masks(conv)
        return found

    expected = masked(rebuilt(pyg, layer, record))
    assert expected["_edge_mask"].any()
    assert_close(masked(conv), expected)
    assert conv.choose_backend(x) == choice
    assert_close(conv(*inputs), record["out"])


def test_a_layer_can_be_saved_again(record, tmp_path):
    torch.save(record["layer"], tmp_path / "layer.pt")
    conv = torch.load(tmp_path / "layer.pt", weights_only=False)
    assert_close(conv(*inputs_for(record["options"])), record["out"])


@pytest.mark.parametrize("package", [gat_sparse, pyg], ids=["ours", "pyg"])
def test_the_state_dict_of_a_layer(record, layer, package):
    assert_close(rebuilt(package, layer, record)(*inputs_for(record["options"])), record["out"])


@pytest.mark.parametrize(("origin", "layer"), [("built", "GATv2Conv"), ("converted", "GATConv")])
def test_a_model(origin, layer):
    record, (x, edge_index, edge_attr) = load(f"model-{origin}"), load("inputs")
    model, fresh = record["model"], gat_sparse.GAT(**record["options"]).eval()
    fresh.load_state_dict(record["state_dict"], strict=True)
    assert_close(fresh(x, edge_index, edge_attr=edge_attr), record["out"])
    assert_close(model(x, edge_index, edge_attr=edge_attr), record["out"])
    for conv in model.convs:
        assert conv.choose_backend(x).backend == "numba"
        conv.backend = "scatter"
    assert_close(model(x, edge_index, edge_attr=edge_attr), record["out"])
    assert all(isinstance(conv, getattr(pyg, layer)) for conv in model.convs)


def test_graphs(layer):
    graphs, record, (x, edge_index, edge_attr) = load("graphs"), load("layers-extras")[layer], load("inputs")
    for graph, size in [(graphs["square"], (8, 8)), (graphs["bipartite"], (8, 7))]:
        assert isinstance(graph, gat_sparse.Graph) and graph.size == size
        assert_close(graph.edge_index, edge_index)
        assert_close(record["layer"]((x, x[: size[1]]), graph, edge_attr), record["out"][: size[1]])


@pytest.mark.parametrize("path", sorted(STORED.glob("*.pt.gz")), ids=lambda path: path.name)
def test_a_file_names_no_folder(path):
    with zipfile.ZipFile(unpacked(path)) as archive:
        assert not re.search(rb"/\w+/\w+|\.py\b", archive.read("archive/data.pkl"))


@pytest.mark.full
@pytest.mark.parametrize("page", EXAMPLES)
def test_old_examples(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", EXAMPLES[page], re.S)
    assert blocks
    assert run_python("\n".join([*blocks, "print('done')"]), cwd=tmp_path, PYTHONPATH=str(ROOT)).endswith("done\n")
