"""The GPU benchmark never comes back empty. At toy size, and on the CPU where there is no GPU."""

import dataclasses
import json
import os
import subprocess
import sys
import time
from argparse import Namespace

import pytest
import torch

from benchmarks import cases, gpu, gpu_stages
from benchmarks.gpu_run import Run
from benchmarks.results import Results
from benchmarks.worker import Worker, WorkerError
from tests.support import ROOT

pytestmark = pytest.mark.full

OURS = "triton" if torch.cuda.is_available() else "gat_sparse"
# Compiled PyG is traced, but gets no generated code: that would take minutes.
STARTUP = """
import sys
if "benchmarks.worker" in " ".join(sys.orig_argv):
    import functools, torch, tests.planted_faults
    torch.compile = functools.partial(torch.compile, backend="eager")
"""


@pytest.fixture
def benchmark(tmp_path):
    """Runs the command with no datasets, and with a test suite of its own. Returns the process and its results."""
    (tmp_path / "sitecustomize.py").write_text(STARTUP)
    (tmp_path / "test_cuda.py").write_text("def test_auto(): pass\ndef test_other(): assert False\n")
    out, path = tmp_path / "gpu.json", os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "benchmarks.gpu", "--toy", "--seconds=0.01", f"--out={out}"]
    command += [f"--data={tmp_path / 'data'}", f"--tests={tmp_path}"]

    def run(*options, faults=None):
        environment = os.environ | {"PYTHONPATH": path, "PLANTED_FAULTS": json.dumps(faults or {})}
        done = subprocess.run([*command, *options], cwd=ROOT, env=environment, capture_output=True, text=True)
        assert out.exists(), done.stderr
        return done, json.loads(out.read_text())

    return run


def timed(row):
    return [name for name, result in row["results"].items() if result.get("ms", 0) > 0]


def test_every_failure_is_recorded_and_the_run_goes_on(benchmark, tmp_path):
    (tmp_path / "test_cuda.py").write_text("def test_auto(): assert False\n")
    faults = {"scatter, GATv2Conv": "raise", "PyG compiled, GATv2Conv": "crash", "ours, TransformerConv": "crash"}
    done, saved = benchmark(faults=faults)

    assert done.returncode == 1 and not saved["unfinished"] and "assert False" in done.stderr
    assert all("1 failed" in saved["failures"][job] for job in ("check: a short test", "tests: all on CUDA"))
    assert "crashed" in saved["failures"]["layers: TransformerConv 4 -> 2x4 on toy"]
    sound, troubled, missing = saved["rows"]
    assert timed(sound) == timed(missing) == [OURS, "PyG", "scatter", "PyG compiled"]
    assert sound["results"][OURS]["difference"] < 1e-5 and sound["results"][OURS]["gradient_difference"] < 1e-4
    assert timed(troubled) == [OURS, "PyG"] and troubled["results"]["scatter"] == {"failed": "planted"}
    assert "crashed" in troubled["results"]["PyG compiled"]["failed"]
    assert (missing["case"]["graph"], missing["stands_in_for"]) == ("Cora-like", "Cora")
    assert not (tmp_path / "data").exists()
    assert timed(saved["models"][0]) == ["gat_sparse", "PyG", "floor", "PyG compiled"]
    assert (saved["copy_gb_per_s"] is not None) == torch.cuda.is_available()

    stages = [line.split("] ")[1].split(":")[0] for line in done.stdout.splitlines() if line.startswith("[")]
    assert [s for s in dict.fromkeys(stages) if s != "sweep"] == ["check", "layers", "models", "compiled", "tests"]


def test_it_stops_on_time_and_resumes(benchmark):
    done, first = benchmark("--only=GATConv 4 -> 2x4 on toy", "--stages", "check", "layers")
    assert done.returncode == 0 and len(first["rows"]) == 1 and "1 passed" in first["tests"][0]

    resume = "--resume", "--only=on toy", "--stages", "check", "layers"
    done, saved = benchmark(*resume, "--minutes=0.02", faults={"ours, GATv2Conv": "hang"})
    assert done.returncode == 0 and saved["rows"] == first["rows"] and not saved["failures"]
    assert saved["unfinished"][0] == "layers: GATv2Conv 4 -> 2x4 on toy"

    _, saved = benchmark(*resume, faults={"ours, GATv2Conv": "raise"})
    assert saved["failures"]["layers: GATv2Conv 4 -> 2x4 on toy"] == "RuntimeError: planted"
    done, saved = benchmark(*resume)
    assert done.returncode == 0 and not saved["failures"] and not saved["unfinished"]
    assert len(saved["rows"]) == 3 and saved["rows"][0] == first["rows"][0] and saved["tests"] == first["tests"]


class CannedWorker:
    """Answers as a worker with a GPU would."""

    def call(self, function, *arguments, timeout):
        what = arguments[0] if arguments else None
        case = {"case": dataclasses.asdict(what)} if isinstance(what, cases.Case) else {"model": what, "graph": ""}
        if function.__name__ in ("measure_layer", "measure"):
            return case | {"results": {name: {"ms": 1, "peak_mb": 1} for name in ("triton", *arguments[-1])}}
        kernels = {"kernel_ms": {"aggregate": 1}}
        answers = {"time_kernels": kernels, "sweep": [case | kernels | {"tuning": {}}], "run_tests": "1 passed"}
        return answers.get(function.__name__, 1.0)


def test_the_whole_schedule_fills_every_table(tmp_path):
    options = {"data": "", "toy": False, "minutes": 10, "job_minutes": 10, "seconds": 0, "only": ""}
    arguments = Namespace(**options, stages=gpu_stages.STAGES, tests=tmp_path, skip_tests=False)
    results = Results(tmp_path / "gpu.json", torch.device("cpu"))
    gpu.start_tables(results)
    gpu.work_through(gpu_stages.jobs(Run(arguments, torch.device("cuda"), results, CannedWorker())), results)

    saved = json.loads(results.path.read_text())
    assert tuple(dict.fromkeys(job.split(":")[0] for job in saved["done"])) == gpu_stages.STAGES
    assert saved["copy_gb_per_s"] and saved["sweep"] and saved["models"] and not saved["failures"]
    rows = {cases.Case(**row["case"]): row for row in saved["rows"]}
    assert set(rows) == {*cases.GPU, *cases.GPU_WIDE}
    assert all("kernel_ms" in row["results"]["triton"] for row in rows.values())
    assert all(timed(rows[case]) == ["triton", "PyG", "scatter", "PyG compiled"] for case in cases.GPU)
    assert all("two_layer_model_gb" in rows[cases.Case(graph)] for graph in cases.LARGE_GRAPHS)


def test_a_worker_outlives_errors_crashes_and_hangs():
    with Worker() as worker:
        assert worker.call(os.getpid) == worker.call(os.getpid) != os.getpid()
        with pytest.raises(WorkerError, match="JSONDecodeError"):
            worker.call(json.loads, "{")
        with pytest.raises(WorkerError, match="crashed with status 3"):
            worker.call(os._exit, 3)
        with pytest.raises(WorkerError, match="timed out"):
            worker.call(time.sleep, 1000, timeout=0.2)
        assert worker.call(print, "not a reply") is None
