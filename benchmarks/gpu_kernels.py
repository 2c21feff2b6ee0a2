"""The Triton kernels on their own: their time, the bytes they move, and other launch shapes."""

import contextlib
import dataclasses
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch

from benchmarks import contenders, graphs
from benchmarks.cases import Case
from benchmarks.harness import Trial
from gat_sparse.backends.triton import config, passes, walks
from gat_sparse.backends.triton.launch import launch
from gat_sparse.measure import Step, time_in_turns
from gat_sparse.ops import plan

KERNELS = ("aggregate", "backward_preprocess", "backpropagate")
REPEATS = 3
HEAD_START = 2_000_000  # idle cycles before a timed kernel, so that the host has queued it by then
SWEEP = {
    "unroll": (2, 8),
    "prefetch": (0,),
    "lane_channels": (2, 8),
    "warps": (2, 4),
    "forward_registers": (64, 255),
    "backward_registers": (72, 255),
    "chunk": (64, 256),
    "programs": (4096, 65536),
}


def copy_bandwidth(device: torch.device) -> float:
    """GB/s of a large copy, counting bytes read and bytes written."""
    source = torch.randn(2**29 if device.type == "cuda" else 2**20, device=device)
    copy = source.clone()
    return 2 * source.nbytes / time_in_turns({"copy": lambda: copy.copy_(source)}, device, 0.2)["copy"] / 1e6


def kernel_times(step: Step) -> dict[str, float]:
    """Device milliseconds a step, by kernel."""
    spans = []

    def timed(kernel: Any, grid: tuple[int, int], *arguments: Any) -> None:
        if not grid[0]:
            return
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(HEAD_START)
        start.record()
        launch(kernel, grid, *arguments)
        stop.record()
        spans.append((kernel.__name__, start, stop))

    step()
    with mock.patch.object(walks, "launch", timed), mock.patch.object(passes, "launch", timed):
        for _ in range(REPEATS):
            step()
    torch.cuda.synchronize()
    return {name: sum(a.elapsed_time(b) for kernel, a, b in spans if kernel == name) / REPEATS for name in KERNELS}


def gathered_bytes(trial: Trial) -> int:
    """What the edge passes of a training step gather: rows, per-head values and entries.

    Each node's own reads and writes are left out, and a gather that hits the L2 cache counts in full.
    """
    case = trial.case
    row, grad, per_head = (
        (2 if case.autocast else 4) * case.heads * case.channels,
        trial.grad[0].nbytes,
        4 * case.heads,
    )
    gathers = {
        "GATConv": [row, grad + 4 * per_head],
        "GATv2Conv": [row, row, grad + row + 4 * per_head],
        "TransformerConv": [2 * row, 2 * row, grad + row + 4 * per_head],
    }[case.layer]
    loops = 0 if case.layer == "TransformerConv" else trial.size[0]
    return (trial.edges + loops) * (sum(gathers) + 8 * len(gathers))


def our_step(trial: Trial) -> Step:
    ours = contenders.make("triton", trial.case, trial.size, trial.reference)
    assert ours is not None
    return trial.step(ours)


@contextlib.contextmanager
def _tuned(changes: dict[str, int]) -> Iterator[None]:
    """A plan keeps the tuning that it was made under, so the old ones are set aside."""
    with mock.patch.object(config, "TUNING", config.TUNING._replace(**changes)), mock.patch.object(plan, "_plans", {}):
        yield


def _compile(case: Case, name: str, changes: dict[str, int], root: str) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the other cores have jobs of their own
    trial = Trial(case, root, torch.device("cuda"))
    contender = contenders.make(name, case, trial.size, trial.reference)
    assert contender is not None
    with _tuned(changes):
        trial.step(contender)()


@contextlib.contextmanager
def compiling(jobs: list[tuple[Case, str, dict[str, int]]], root: str) -> Iterator[None]:
    """Fills the compilers' disk caches from other processes, on a middling graph. Leaving waits for them."""
    graphs.load("tolokers", root, torch.device("cpu"))  # PyG processes a dataset on its first use
    distinct = {
        (dataclasses.replace(case, graph="tolokers", edges="seen"), name, str(changes)): changes
        for case, name, changes in jobs
    }
    with ProcessPoolExecutor(min(16, os.cpu_count() or 1), multiprocessing.get_context("spawn")) as pool:
        pending = [pool.submit(_compile, case, name, changes, root) for (case, name, _), changes in distinct.items()]
        yield
        for job in pending:
            job.result()


def sweep(cases: list[Case], tunings: list[dict[str, int]], root: str) -> Iterator[dict[str, Any]]:
    """Kernel times under each change to the launch rule."""
    with compiling([(case, "triton", changes) for case in cases for changes in tunings], root):
        pass
    for case in cases:
        step = our_step(Trial(case, root, torch.device("cuda")))
        for changes in tunings:
            with _tuned(changes):
                yield {"case": dataclasses.asdict(case), "tuning": changes, "kernel_ms": kernel_times(step)}
