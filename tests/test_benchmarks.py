"""The benchmark commands work, at toy size. Nothing here depends on speed."""

import dataclasses
import json

import pytest
import torch

from benchmarks import cases, contenders, graphs, harness
from tests.support import run_python

pytestmark = pytest.mark.full


def run_module(module, *arguments):
    return run_python(f"from {module} import main; main()", *arguments)


def test_cpu_benchmark(tmp_path):
    options = "--suite=toy", "--peers", "PyG", "--seconds=0.01"
    run_module("benchmarks.__main__", *options, f"--out={tmp_path / 'cpu.json'}")
    saved = json.loads((tmp_path / "cpu.json").read_text())
    assert saved["versions"]["torch"] and saved["processor"] and len(saved["rows"]) == 3
    for row in saved["rows"]:
        assert all(row["results"][name]["ms"] > 0 for name in ("gat_sparse", "PyG", "projection", "gather"))
        assert row["results"]["gat_sparse"]["peak_mb"] > 0


def test_cold_benchmark(tmp_path):
    run_module("benchmarks.cold", "--toy", f"--out={tmp_path / 'cold.json'}")
    layer, training = json.loads((tmp_path / "cold.json").read_text())["rows"]
    assert cases.Case(**layer["case"]) == cases.TOY[0] and training["epochs"] == 2
    assert all(row["seconds"][name] > 0 for row in (layer, training) for name in ("gat_sparse", "PyG"))


def test_paper_command(data_root):
    printed = run_module("benchmarks.paper", "--dataset=citeseer", "--seeds=2", "--epochs=3", f"--data={data_root}")
    assert "CiteSeer, gat_sparse, 2 seeds" in printed and "published: 72.5" in printed


def test_nothing_wrong_is_timed_and_a_peer_out_of_memory_is_a_result(monkeypatch):
    make = contenders.make

    def exhaust(*_):
        raise torch.OutOfMemoryError

    def sabotage(name, *arguments):
        real = make("PyG", *arguments)

        def steep(*given):
            out = real.call(*given)
            return out + 0.1 * (out - out.detach())

        calls = {"wrong": lambda *given: 2 * real.call(*given), "steep": steep, "greedy": exhaust}
        return real._replace(call=calls.get(name, real.call))

    monkeypatch.setattr(contenders, "make", sabotage)
    trial = harness.Trial(cases.TOY[0], "", torch.device("cpu"))
    results = harness.measure(trial, ["PyG", "wrong", "steep", "greedy"], 0.01)["results"]
    assert results["greedy"] == {"failed": "out of memory"} and list(results["wrong"]) == ["failed"]
    assert "gradient of x differs" in results["steep"]["failed"]
    with pytest.raises(ValueError, match="differs from PyG's"):
        harness.measure(trial, ["wrong"], 0.01)


@pytest.mark.parametrize("change", [{}, {"autocast": True}, {"dropout": 0.5}, {"inference": True}], ids=str)
@pytest.mark.parametrize("case", cases.TOY, ids=str)
def test_a_right_contender_agrees_on_a_sample_of_targets(monkeypatch, case, change):
    monkeypatch.setattr(harness, "SAMPLE_FROM_EDGES", 10)
    monkeypatch.setattr(harness, "SAMPLED_TARGETS", 8)
    trial = harness.Trial(dataclasses.replace(case, **change), "", torch.device("cpu"))
    result = harness.measure(trial, ["scatter"], 0)["results"]["scatter"]
    assert trial.stride == 3 and ("gradient_difference" in result) != trial.case.inference


@pytest.mark.parametrize("folder", ["", "Cora/raw"])
def test_a_missing_dataset_gets_a_stand_in(monkeypatch, tmp_path, folder):
    monkeypatch.setenv(graphs.OFFLINE, "1")
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    trial = harness.Trial(cases.Case("Cora"), str(tmp_path), torch.device("cpu"))
    assert trial.case.graph == "Cora-like" and trial.size == (2708, 2708)
