"""Tests and times the GPU path. Downloads nothing, saves after every job, and goes on after any failure."""

import argparse
import math
import sys
import time
from pathlib import Path

import torch

from benchmarks import gpu_stages, graphs
from benchmarks.gpu_run import OutOfTime, Run
from benchmarks.options import add_timing_options
from benchmarks.results import Results
from benchmarks.worker import ROOT, Worker, WorkerError


def start_tables(results: Results) -> None:
    """Unless a resumed run has them already."""
    if "done" not in results.data:
        results.note(copy_gb_per_s=None, tests=[], models=[], sweep=[], done=[], failures={}, seconds=0)


def work_through(jobs: dict[str, gpu_stages.Job], results: Results) -> None:
    """Skips what an earlier run finished, and tries again what failed there, but last: it may fail slowly."""
    saved, begin = results.data, time.monotonic() - results.data["seconds"]
    waiting = sorted((name for name in jobs if name not in saved["done"]), key=saved["failures"].__contains__)
    results.note(unfinished=waiting)
    while waiting:
        name = waiting[0]
        print(f"[{time.monotonic() - begin:4.0f} s] {name}", flush=True)
        try:
            line = jobs[name]()
            saved["done"].append(name)
            saved["failures"].pop(name, None)
        except WorkerError as error:
            saved["failures"][name], line = str(error), f"FAILED: {error}"
        except OutOfTime:
            print(f"Time is up with {len(waiting)} jobs to go. --resume takes them up.")
            return
        waiting = waiting[1:]
        results.note(unfinished=waiting, seconds=time.monotonic() - begin)
        print(f"         {line}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add_timing_options(parser, "results/gpu.json", 0.25)
    parser.add_argument("--stages", nargs="+", choices=gpu_stages.STAGES, default=gpu_stages.STAGES)
    parser.add_argument("--sweep", dest="stages", action="store_const", const=["sweep"], help="only launch shapes")
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--job-minutes", type=float, default=10, help="a job that takes longer has failed")
    parser.add_argument("--resume", action="store_true", help="do only what the results in --out lack")
    parser.add_argument("--tests", type=Path, default=ROOT / "tests", help="the folder of the tests")
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--toy", action="store_true", help="tiny cases, which run on the CPU if there is no GPU")
    arguments = parser.parse_args()
    if not (torch.cuda.is_available() or arguments.toy):
        parser.error("no CUDA GPU was found")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    results = Results(arguments.out, device)
    results.data["toy"] = arguments.toy
    if arguments.resume:
        try:
            results.resume()
        except ValueError as error:
            parser.error(f"cannot resume: {error}")
    start_tables(results)

    with Worker(None, **{graphs.OFFLINE: "1"}) as worker:
        work_through(gpu_stages.jobs(Run(arguments, device, results, worker)), results)
    if failures := results.data["failures"]:
        sys.exit("\n".join(f"FAILED {name}: {reason}" for name, reason in failures.items()))


if __name__ == "__main__":
    main()
