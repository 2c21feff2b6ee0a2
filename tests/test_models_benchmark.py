"""The benchmark of whole models, at toy size. Nothing here depends on speed."""

import json

import pytest
import torch

from benchmarks import graphs
from benchmarks.models import data, harness
from benchmarks.models.__main__ import geometric_means
from benchmarks.models.definitions import CITATIONS, MODELS
from benchmarks.models.floor import remove_edge_work
from benchmarks.models.training import Task, Trainer
from tests.test_benchmarks import run_module

pytestmark = pytest.mark.full

TOY, CPU = data.Source("", toy=True), torch.device("cpu")


def trained_weights(trainer):
    return {name for name, gradient in trainer.outcome().gradients.items() if gradient.any()}


@pytest.mark.parametrize("name", MODELS)
def test_the_floor_keeps_all_but_the_edge_work(name):
    task = Task(name, TOY, CPU)
    whole, floor = Trainer(task, "PyG"), Trainer(task, "floor")
    assert floor.outcome().output.shape == whole.outcome().output.shape
    lost = trained_weights(whole) - trained_weights(floor)
    assert all(".att" in weight or ".lin_edge." in weight for weight in lost)


@pytest.mark.parametrize("name", MODELS)
def test_each_model_agrees_with_pyg_and_trains(name, device):
    results = harness.measure(name, TOY, torch.device(device), 0, ["PyG", "floor"])["results"]
    assert list(results) == ["gat_sparse", "PyG", "floor"]
    assert all(result["ms"] > 0 and result["peak_mb"] > 0 for result in results.values())


def test_a_wrong_model_is_not_timed(monkeypatch):
    monkeypatch.setattr("gat_sparse.convert", remove_edge_work)
    with pytest.raises(ValueError, match="differs from PyG's"):
        harness.measure(CITATIONS.name, TOY, CPU, 0, [])


def test_sampled_batches_keep_to_the_fan_out():
    whole = graphs.power_law(500, 8000, 0.6, CPU)
    edge_index, nodes = data.sample_neighbours(whole, 500, torch.arange(4), [3, 3])
    degrees = edge_index[1].bincount(minlength=nodes)
    assert degrees.max() == 3 and torch.equal(degrees[:4], whole[1].bincount()[:4].clamp(max=3))
    assert len(edge_index.unique()) == nodes <= 4 + 12 + 36 and edge_index.unique(dim=1).shape == edge_index.shape


def test_geometric_means_leave_out_failures():
    peers = [{"ms": 4}, {"ms": 16}, {"failed": "out of memory"}]
    (mean,) = geometric_means([{"results": {"gat_sparse": {"ms": 2}, "PyG": peer}} for peer in peers])
    assert mean == {"peer": "PyG", "over": "gat_sparse", "ratio": pytest.approx(4), "models": 2}


def test_the_command_times_a_baseline_from_its_own_folder(tmp_path):
    package = tmp_path / "other" / "gat_sparse"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("def convert(model):\n    return model\n")
    (package / "measure.py").write_text("Step = time_in_turns = None\ndef peak_bytes(*_):\n    return 123e6\n")
    options = "--toy", "--only=citation", "--seconds=0.01", f"--baseline={package.parent}", "--peers", "PyG", "floor"
    printed = run_module("benchmarks.models.__main__", *options, f"--out={tmp_path / 'models.json'}")
    saved = json.loads((tmp_path / "models.json").read_text())
    (row,) = saved["rows"]
    assert list(row["results"]) == ["gat_sparse", "PyG", "floor", "baseline"]
    assert row["results"]["baseline"]["peak_mb"] == 123 and row["results"]["baseline"]["ms"] > 0
    assert len(saved["geometric_means"]) == 4 and "citation GAT on toy" in printed and "PyG / baseline" in printed
