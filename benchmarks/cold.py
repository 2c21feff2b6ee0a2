"""Times what a new user waits for: first steps and a short training run, each in a new process with empty caches.

The clock starts after the imports and the loading of data. It counts `convert`, and whatever a step imports itself.
"""

import argparse
import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import cases, contenders
from benchmarks.contenders import BASELINE, OURS, PYG
from benchmarks.harness import Row, Trial, wall_seconds
from benchmarks.models.data import Source
from benchmarks.models.definitions import CITATIONS
from benchmarks.models.training import Task, Trainer
from benchmarks.options import add_baseline_option, add_case_options
from benchmarks.results import Results
from benchmarks.worker import Worker

CACHES = ("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME")
EPOCHS = 100


def first_step(name: str, case: cases.Case, source: Source, device: torch.device) -> tuple[Row, float]:
    trial = Trial(case, source.root, device)

    def run() -> None:
        contender = contenders.make(name, case, trial.size, trial.reference)
        assert contender is not None
        trial.step(contender)()

    return {"name": str(trial.case), "case": dataclasses.asdict(trial.case)}, wall_seconds(run, device)


def short_run(name: str, epochs: int, source: Source, device: torch.device) -> tuple[Row, float]:
    """PyG's two-layer `GAT` model. An epoch is one training step on the whole graph."""
    task = Task(CITATIONS.name, source, device)

    def run() -> None:
        trainer = Trainer(task, name)
        for _ in range(epochs):
            trainer.step()

    return {"name": f"{epochs} epochs of GAT on {task.graph}", "epochs": epochs}, wall_seconds(run, device)


def in_new_process(package: Path | None, function: Callable[..., Any], *arguments: Any) -> Any:
    with tempfile.TemporaryDirectory() as empty, Worker(package, **dict.fromkeys(CACHES, empty)) as worker:
        return worker.call(function, *arguments)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cold", description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--toy", action="store_true", help="one layer and two epochs, on a tiny graph")
    add_case_options(parser, "results/cold.json")
    add_baseline_option(parser)
    arguments = parser.parse_args()

    layers, epochs = (cases.TOY[:1], 2) if arguments.toy else (cases.COLD, EPOCHS)
    jobs: list[tuple[Callable[..., Any], Any]] = [(first_step, case) for case in layers if arguments.only in str(case)]
    if arguments.only in f"{epochs} epochs of GAT":
        jobs.append((short_run, epochs))
    if not jobs:
        parser.error("--only matches no case")
    entrants = {OURS: (None, OURS), PYG: (None, PYG)}
    if arguments.baseline:
        entrants[BASELINE] = (arguments.baseline, OURS)

    results, source = Results(arguments.out, arguments.device), Source(arguments.data, arguments.toy)
    for function, what in jobs:
        seconds = {}
        for label, (package, name) in entrants.items():
            row, seconds[label] = in_new_process(package, function, name, what, source, arguments.device)
        results.add(row | {"seconds": seconds})
        print(f"{row['name']}: {'; '.join(f'{label} {taken:.2f} s' for label, taken in seconds.items())}", flush=True)


if __name__ == "__main__":
    main()
