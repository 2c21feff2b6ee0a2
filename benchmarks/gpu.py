"""The GPU tests, the card's copy bandwidth, then our backends beside the peers. Saves as it goes."""

import argparse
import gc
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks import cases, gpu_kernels, graphs
from benchmarks.harness import Trial, measure, summary
from benchmarks.options import add_timing_options
from benchmarks.results import Results
from gat_sparse.measure import peak_bytes


def contenders_of(case: cases.Case, device: torch.device) -> list[str]:
    last = [] if device.type != "cuda" else ["Turbo-GNN" if case in cases.GPU_WIDE else "PyG compiled"]
    return ["triton", "scatter", "PyG", *last]


def run_tests(results: Results) -> None:
    workers = str(min(14, os.cpu_count() or 1))
    command = [sys.executable, "-m", "pytest", "-q", "-k", "cuda", "-n", workers, "--tb=short", "--disable-warnings"]
    done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    results.note(tests=done.stdout.strip().splitlines()[-1:])
    print(done.stdout + done.stderr if done.returncode else results.data["tests"][0], flush=True)
    if done.returncode:
        sys.exit("The GPU tests failed, so nothing was timed.")


def run_case(case: cases.Case, root: str, device: torch.device, seconds: float, bandwidth: float) -> dict:
    trial = Trial(case, root, device)
    row = measure(trial, contenders_of(case, device), seconds)
    if device.type == "cuda":
        ours, times = row["results"]["triton"], gpu_kernels.kernel_times(gpu_kernels.our_step(trial))
        walking = times["aggregate"] + times["backpropagate"]
        ours.update(kernel_ms=times, share_of_bandwidth=gpu_kernels.gathered_bytes(trial) / walking / 1e6 / bandwidth)
    return row


def whole_model_gb(graph: str, root: str, device: torch.device) -> float:
    """All the memory in use at the peak of a two-layer GAT's first step: inputs and grouping included."""
    graphs.load.cache_clear()  # and with the graph go its groupings
    gc.collect()
    peak_bytes(gpu_kernels.our_step(Trial(cases.Case(graph, "GAT"), root, device)), device)
    return torch.cuda.max_memory_allocated(device) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_timing_options(parser, "results/gpu.json", 0.25)
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument("--sweep", action="store_true", help="time other launch shapes instead of the peers")
    parser.add_argument("--toy", action="store_true", help="tiny cases; with TRITON_INTERPRET=1 it needs no GPU")
    arguments = parser.parse_args()
    if not (torch.cuda.is_available() or (arguments.toy and not arguments.sweep)):
        parser.error("no CUDA GPU was found")

    begin, device = time.monotonic(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    results = Results(arguments.out, device)
    suite = cases.TOY if arguments.toy else cases.GPU + cases.GPU_WIDE
    chosen = [case for case in suite if arguments.only in str(case)]
    if not (arguments.toy or arguments.sweep):
        compiled = [
            (case, name)
            for case in chosen
            for name in ("triton", "PyG compiled")
            if name in contenders_of(case, device)
        ]
        with gpu_kernels.compiling([(case, name, {}) for case, name in compiled], arguments.data):
            if not arguments.skip_tests:
                run_tests(results)
    bandwidth = gpu_kernels.copy_bandwidth(device)
    results.note(copy_gb_per_s=bandwidth)
    print(f"copy bandwidth: {bandwidth:.0f} GB/s", flush=True)

    if arguments.sweep:
        tunings = [{}, *({name: value} for name, values in gpu_kernels.SWEEP.items() for value in values)]
        for row in gpu_kernels.sweep(chosen, tunings, arguments.data):
            results.add(row)
            print(
                cases.Case(**row["case"]), row["tuning"], {name: round(ms, 3) for name, ms in row["kernel_ms"].items()}
            )
        return

    torch._dynamo.config.recompile_limit = 64  # the compiled peer serves every case from a few programs
    for case in chosen:
        row = run_case(case, arguments.data, device, arguments.seconds, bandwidth)
        if case == cases.Case(case.graph) and case.graph in cases.LARGE_GRAPHS:
            row["two_layer_model_gb"] = whole_model_gb(case.graph, arguments.data, device)
        results.add(row)
        print(f"[{time.monotonic() - begin:3.0f} s] {summary(row)}", flush=True)
    results.note(seconds=time.monotonic() - begin)


if __name__ == "__main__":
    main()
