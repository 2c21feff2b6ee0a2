"""The GPU benchmark's jobs, which run in a worker. gpu_kernels needs Triton and a GPU, so it is imported on use."""

import dataclasses
import gc
import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence

import torch

from benchmarks import graphs, harness
from benchmarks.cases import Case
from benchmarks.contenders import OURS
from benchmarks.harness import Row, Trial
from benchmarks.models.data import Source
from benchmarks.worker import ROOT
from gat_sparse.measure import peak_bytes

GPU = torch.device("cuda")


def _release_memory() -> None:
    graphs.load.cache_clear()  # and with the graph goes what the layers have cached of it
    gc.collect()
    torch.cuda.empty_cache()


def run_tests(path: str, keywords: str, parallel: bool) -> str:
    """Streams pytest's output and returns its last line."""
    _release_memory()
    command = [sys.executable, "-u", "-m", "pytest", "-q", "--tb=short", "--disable-warnings", path, "-k", keywords]
    if parallel and importlib.util.find_spec("xdist"):
        command += ["-n", str(min(14, os.cpu_count() or 1))]
    line = ""
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as pytest:
        for printed in pytest.stdout or ():
            print(printed, end="")
            line = printed.strip() or line
    if pytest.returncode:
        raise RuntimeError(line)
    return line


def measure_layer(case: Case, source: Source, device: torch.device, seconds: float, peers: Sequence[str]) -> Row:
    # On a GPU the backend is named, so that a fall back to the scatter path cannot pass for the kernels.
    ours = "triton" if device.type == "cuda" else OURS
    with torch._dynamo.config.patch(recompile_limit=64):  # the compiled peer serves every case from a few programs
        row = harness.measure(Trial(case, source.root, device), [ours, *peers], seconds)
    return row if row["case"]["graph"] == case.graph else row | {"stands_in_for": case.graph}


def copy_bandwidth() -> float:
    from benchmarks import gpu_kernels

    return gpu_kernels.copy_bandwidth(GPU)


def precompile(cases: list[Case], contender: str, root: str) -> None:
    """Fills the disk caches on all cores, which is quicker than compiling case by case."""
    from benchmarks import gpu_kernels

    _release_memory()
    with gpu_kernels.compiling([(case, contender, {}) for case in cases], root):
        pass


def time_kernels(case: Case, root: str, bandwidth: float | None) -> Row:
    from benchmarks import gpu_kernels

    trial = Trial(case, root, GPU)
    times = gpu_kernels.kernel_times(gpu_kernels.our_step(trial))
    gb_per_s = gpu_kernels.gathered_bytes(trial) / (times["aggregate"] + times["backpropagate"]) / 1e6
    return {"kernel_ms": times} | ({"share_of_bandwidth": gb_per_s / bandwidth} if bandwidth else {})


def whole_model_gb(graph: str, root: str) -> float:
    """All the memory in use at the peak of a two-layer GAT's first step: inputs and grouping included."""
    from benchmarks import gpu_kernels

    _release_memory()
    peak_bytes(gpu_kernels.our_step(Trial(Case(graph, "GAT"), root, GPU)), GPU)
    return torch.cuda.max_memory_allocated(GPU) / 1e9


def sweep(case: Case, root: str) -> list[Row]:
    from benchmarks import gpu_kernels

    tunings = [{}, *({name: value} for name, values in gpu_kernels.SWEEP.items() for value in values)]
    case = dataclasses.replace(case, graph=graphs.load(case.graph, root, GPU).name)
    return list(gpu_kernels.sweep([case], tunings, root))
