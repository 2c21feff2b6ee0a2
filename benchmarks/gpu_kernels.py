"""The Triton kernels on their own: their time, the bytes they move, and other launch shapes."""

import contextlib
import dataclasses
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import contenders
from benchmarks.cases import Case
from benchmarks.harness import Trial
from gat_sparse.backends.triton import plan
from gat_sparse.measure import Step, time_in_turns

KERNELS = ("aggregate", "summarise", "backpropagate")
REPEATS = 3
SWEEP = {"unroll": (2, 8), "lane_bytes": (8, 32), "warps": (2, 4), "chunk": (64, 256), "programs": (4096, 65536)}


def copy_bandwidth(device: torch.device) -> float:
    """GB/s of a large copy, counting bytes read and bytes written."""
    source = torch.randn(2**29 if device.type == "cuda" else 2**20, device=device)
    copy = source.clone()
    return 2 * source.nbytes / time_in_turns({"copy": lambda: copy.copy_(source)}, device, 0.2)["copy"] / 1e6


def kernel_times(step: Step) -> dict[str, float]:
    """Device milliseconds a step, by kernel. "other" is torch's kernels and the check of the edges."""
    step()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(REPEATS):
            step()
        torch.cuda.synchronize()
    times = dict.fromkeys([*KERNELS, "other"], 0.0)
    for event in profiler.key_averages():
        times[event.key if event.key in KERNELS else "other"] += event.self_device_time_total / 1e3 / REPEATS
    return times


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
    passes = {
        "GATConv": [row, grad + 4 * per_head],
        "GATv2Conv": [row, row, grad + row + 3 * per_head],
        "TransformerConv": [2 * row, 2 * row, grad + row + 3 * per_head],
    }[case.layer]
    loops = 0 if case.layer == "TransformerConv" else trial.size[0]
    return (trial.edges + loops) * (sum(passes) + 8 * len(passes))


def our_step(trial: Trial) -> Step:
    ours = contenders.make("triton", trial.case, trial.size, trial.reference)
    assert ours is not None
    return trial.step(ours)


@contextlib.contextmanager
def _tuned(changes: dict[str, int]) -> Iterator[None]:
    default, plan.TUNING = plan.TUNING, plan.TUNING._replace(**changes)
    try:
        yield
    finally:
        plan.TUNING = default


def _compile(case: Case, changes: dict[str, int]) -> None:
    with _tuned(changes):
        our_step(Trial(dataclasses.replace(case, graph="molecules-256"), "", torch.device("cuda")))()


def sweep(cases: list[Case], tunings: list[dict[str, int]], root: str) -> Iterator[dict[str, Any]]:
    """Kernel times under each change to the launch rule. All cores compile the variants first."""
    shapes = {dataclasses.replace(case, graph="") for case in cases}
    with ProcessPoolExecutor(min(16, os.cpu_count() or 1), multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(_compile, shape, changes) for shape in shapes for changes in tunings]:
            job.result()
    for case in cases:
        step = our_step(Trial(case, root, torch.device("cuda")))
        for changes in tunings:
            with _tuned(changes):
                yield {"case": dataclasses.asdict(case), "tuning": changes, "kernel_ms": kernel_times(step)}
