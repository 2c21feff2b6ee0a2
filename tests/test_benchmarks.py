"""The benchmark commands work, at toy size. Nothing here depends on speed."""

import json

import pytest
import torch

from benchmarks import cases, contenders, harness
from tests.support import run_python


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


def test_gpu_benchmark(tmp_path):
    pytest.importorskip("triton")
    run_module("benchmarks.gpu", "--toy", "--seconds=0.01", f"--out={tmp_path / 'gpu.json'}")
    saved = json.loads((tmp_path / "gpu.json").read_text())
    assert saved["copy_gb_per_s"] > 0
    assert [row["results"]["triton"]["difference"] < 1e-5 for row in saved["rows"]] == [True] * 3


def test_paper_command(data_root):
    printed = run_module("benchmarks.paper", "--dataset=citeseer", "--seeds=2", "--epochs=3", f"--data={data_root}")
    assert "CiteSeer, gat_sparse, 2 seeds" in printed and "published: 72.5" in printed


def test_nothing_wrong_is_timed_and_a_peer_out_of_memory_is_a_result(monkeypatch):
    make = contenders.make

    def exhaust(*_):
        raise torch.OutOfMemoryError

    def sabotage(name, *arguments):
        real = make("PyG", *arguments)
        calls = {"wrong": lambda *given: 2 * real.call(*given), "greedy": exhaust}
        return real._replace(call=calls.get(name, real.call))

    monkeypatch.setattr(contenders, "make", sabotage)
    trial = harness.Trial(cases.TOY[0], "", torch.device("cpu"))
    results = harness.measure(trial, ["PyG", "wrong", "greedy"], 0.01)["results"]
    assert results["greedy"] == {"failed": "out of memory"} and list(results["wrong"]) == ["failed"]
    with pytest.raises(ValueError, match="differs from PyG's"):
        harness.measure(trial, ["wrong"], 0.01)
