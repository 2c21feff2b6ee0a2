"""One graph on several processes. The quick tests are those of a process alone."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.utils import grid

import gat_sparse
from benchmarks.graphs import power_law
from benchmarks.ranks import LOOPBACK, run_on_ranks
from gat_sparse.distributed import balanced_owners, metis_owners, partition, sync_batch_norm
from tests import shard_cases
from tests.support import FEATURES, NODES, ROOT, assert_close, make_pair, outcome, run_python, small_graph


def test_a_process_alone_owns_everything(layer, target):
    graph, x = small_graph(), torch.randn(NODES, FEATURES)
    shard, (ours, theirs) = partition(graph, NODES), make_pair(layer, target)
    assert shard.nodes.tolist() == list(range(NODES)) and shard.edges.tolist() == list(range(graph.size(1)))
    assert_close(outcome(ours, x, shard), outcome(theirs, x, graph))


def test_a_missing_process_group_is_not_taken_for_one_process(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        partition(small_graph(), NODES)


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv", "GCNConv", "SAGEConv", "GraphConv"])
def test_pygs_own_layers_refuse_a_shard(name):
    with pytest.raises((ValueError, AttributeError), match=r"only supports|Shard"):
        getattr(pyg, name)(FEATURES, 4)(torch.randn(NODES, FEATURES), partition(small_graph(), NODES))


def test_calls_that_cannot_take_a_shard():
    shard, x = partition(small_graph(), NODES), torch.randn(NODES, FEATURES)
    with pytest.raises(TypeError, match="Shard"):
        gat_sparse.graph_attention(x, x, x[:, :, None], shard)
    with pytest.raises(ValueError, match='pass flow="target_to_source"'):
        gat_sparse.GATConv(FEATURES, 4, flow="target_to_source")(x, shard)
    with pytest.raises(RuntimeError, match="cannot take a shard"):
        torch.func.vmap(gat_sparse.GATConv(FEATURES, 4), (0, None))(x[None], shard)
    with pytest.raises(ValueError, match="size is"):
        gat_sparse.GATConv(FEATURES, 4)(x, shard, size=(NODES, 3))


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"num_nodes": 3}, IndexError, "there are 3 source nodes"),
        ({"num_nodes": -1}, ValueError, "num_nodes must not be negative"),
        ({"edge_index": torch.eye(NODES).to_sparse()}, TypeError, "dense edge_index"),
        ({"owner": "random"}, ValueError, "owner must be a tensor"),
        ({"owner": torch.zeros(NODES)}, TypeError, "tensor of integers"),
        ({"owner": torch.zeros(NODES, 1).long()}, ValueError, r"shape \[nodes\]"),
        ({"owner": torch.zeros(3).long()}, ValueError, "3 entries, but there are 24"),
        ({"owner": torch.ones(NODES).long()}, ValueError, "holds the rank 1"),
        ({"flow": "up"}, ValueError, "flow must be"),
    ],
)
def test_bad_arguments(arguments, kind, message):
    with pytest.raises(kind, match=message):
        partition(**{"edge_index": small_graph(), "num_nodes": NODES} | arguments)


def _cut(graph, owner):
    return float((owner[graph[0]] != owner[graph[1]]).float().mean())


@pytest.mark.parametrize("ranks", [2, 3, 16])
def test_the_default_balances_nodes_and_edges_when_hubs_come_first(ranks):
    graph = power_law(5000, 100_000, 0.6, torch.device("cpu"))
    graph = graph[1].bincount().argsort(descending=True).argsort()[graph]
    owner = balanced_owners(graph, 5000, ranks)
    assert owner.bincount().max() <= 1.1 * 5000 / ranks
    assert owner[graph[1]].bincount().max() <= 1.1 * graph.size(1) / ranks


def test_the_default_keeps_a_mesh_together_and_metis_finds_a_shuffled_one():
    pytest.importorskip("pymetis")
    mesh = grid(40, 40)[0]
    shuffled = torch.randperm(1600)[mesh]
    assert _cut(mesh, balanced_owners(mesh, 1600, 4)) < 0.06
    owner = metis_owners(shuffled, 1600, 4)
    assert _cut(shuffled, owner) < 0.06 and owner.bincount().max() <= 440


@pytest.mark.parametrize("choose", [balanced_owners, metis_owners])
@pytest.mark.parametrize("nodes", [0, 2, 9])
def test_owners_without_edges(choose, nodes):
    pytest.importorskip("pymetis")
    owner = choose(torch.empty(2, 0, dtype=torch.long), nodes, 3)
    assert len(owner) == nodes and owner.bincount(minlength=3).max() == -(-nodes // 3)


def test_metis_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    with pytest.raises(ImportError, match=r"gat_sparse\[metis\]"):
        partition(small_graph(), NODES, owner="metis")


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}])
def test_synced_batch_norm_alone_is_torchs(options):
    ours, theirs = (torch.nn.BatchNorm1d(FEATURES, **options).double() for _ in range(2))
    sync_batch_norm(ours)
    for training in (True, True, False):
        x = (100 + torch.randn(NODES, FEATURES, dtype=torch.float64)).requires_grad_()
        found, expected = ours.train(training)(x), theirs.train(training)(x)
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(out.sin().sum(), x)[0] for out in (found, expected)))
    assert_close(dict(ours.state_dict()), dict(theirs.state_dict()))


@pytest.mark.full
def test_every_case_on_2_3_and_4_ranks():
    pytest.importorskip("pymetis")
    failures = run_on_ranks(max(shard_cases.GROUPS), shard_cases.run_cases, seconds=300)
    assert None not in failures
    texts = [f"{key}: {text}" for part in failures for key, text in part.items() if text]
    assert not texts, "\n".join(texts)
    assert len(failures[-1]) == len(shard_cases.CASES) * len(shard_cases.GROUPS)


@pytest.mark.full
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_rank_that_dies_ends_in_an_error_on_the_others(phase):
    *survivors, dead = run_on_ranks(4, shard_cases.survive, phase, seconds=120)
    assert dead is None and all(f"rank {rank} lost contact" in text for rank, text in enumerate(survivors))


@pytest.mark.full
def test_the_example_trains_as_one_process_does(tmp_path):
    def train(ranks):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
        example = [ROOT / "docs/examples/sharded.py", "--epochs=3", f"--save={tmp_path / 'model.pt'}"]
        variables = os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
        subprocess.run([*launcher, *address, *example], env=variables, check=True, timeout=600)
        return torch.load(tmp_path / "model.pt")

    split = train(2)
    assert_close(split, train(1))
    assert split["gradients"]["convs.0.att_src"].any()
    pyg.GAT(16, 32, 2, 2, heads=4, norm="batch_norm").load_state_dict(split["weights"], strict=True)


@pytest.mark.full
def test_the_benchmark(tmp_path):
    run_python("from benchmarks.distributed import main; main()", "--toy", "--out", tmp_path / "out.json")
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [row["ranks"] for row in rows] == [1, 2, 3, 4] * 2
    assert all(row["ms"] > 0 and row["peak_mb"] > 0 and (row["sent_mb"] > 0) == (row["ranks"] > 1) for row in rows)
