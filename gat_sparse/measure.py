"""Time and peak memory, for the demo and the benchmarks."""

import itertools
import os
import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch.profiler import ProfilerActivity, profile

from gat_sparse.backends.numba.memory import workspace

Step = Callable[[], object]
ROUNDS = 3


def _milliseconds(step: Step, device: torch.device) -> float:
    if device.type != "cuda":
        begin = time.perf_counter()
        step()
        return 1e3 * (time.perf_counter() - begin)
    start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize(device)
    start.record()
    step()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop)


def time_in_turns(steps: Mapping[str, Step], device: torch.device, seconds: float) -> dict[str, float]:
    """Median milliseconds of warmed-up steps. They take turns, so that noise hits all alike.

    Each runs for about `seconds` in all, and unless it is slow, at least three times a round.
    """
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            begin = time.perf_counter()
            for runs in itertools.count(1):
                samples[name].append(_milliseconds(step, device))
                if time.perf_counter() - begin >= (seconds / ROUNDS if runs >= 3 else max(seconds / ROUNDS, 0.7)):
                    break
    return {name: statistics.median(times) for name, times in samples.items()}


def peak_bytes(step: Step, device: torch.device) -> int:
    """The most tensor memory that is in use during `step`, beyond what was before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    workspace.release()  # so that it counts
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else the profiler announces every start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in events), initial=0))
