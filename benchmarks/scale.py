"""Full-graph training steps of a two-layer GAT on reddit-like, and on a tenth of it, on a CPU."""

import argparse
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import contenders
from benchmarks.cases import Case
from benchmarks.harness import Trial
from benchmarks.results import Results
from gat_sparse.measure import peak_bytes, time_in_turns

CPU = torch.device("cpu")


def measure_model(graph: str) -> dict[str, Any]:
    trial = Trial(Case(graph, "GAT"), "", CPU)
    ours = contenders.make(contenders.OURS, trial.case, trial.size, trial.reference)
    assert ours is not None
    step, begin = trial.step(ours), time.perf_counter()
    peak = peak_bytes(step, CPU)
    first = time.perf_counter() - begin
    later = time_in_turns({"step": step}, CPU, 1)["step"] / 1e3
    return {
        "graph": graph,
        "nodes": trial.size[0],
        "edges": trial.edges,
        "first_s": first,
        "step_s": later,
        "peak_gb": peak / 1e9,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--out", type=Path, default="results/scale.json")
    results = Results(parser.parse_args().out, CPU)
    measure_model("molecules-256")  # compiles the kernels
    for graph in ("reddit-like/10", "reddit-like"):
        results.add(row := measure_model(graph))
        print(row, flush=True)


if __name__ == "__main__":
    main()
