"""Times our layers beside PyG's and DGL's, after checking that their outputs and gradients agree."""

import argparse

import torch

from benchmarks import cases
from benchmarks.floor import floor_steps
from benchmarks.harness import Trial, measure, summary, threads
from benchmarks.options import add_timing_options
from benchmarks.results import Results

PEERS = ("PyG", "PyG compiled", "PyG with torch_scatter", "DGL")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", choices=cases.SUITES, default="quick")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--device", type=torch.device, default="cpu")
    add_timing_options(parser, "results/cpu.json", 0.5)
    arguments = parser.parse_args()

    results = Results(arguments.out, arguments.device)
    for case in cases.SUITES[arguments.suite]:
        if arguments.only in str(case):
            torch.compiler.reset()
            with threads(case.threads):
                trial = Trial(case, arguments.data, arguments.device)
                row = measure(trial, ["gat_sparse", *arguments.peers], arguments.seconds, floor_steps(trial))
            results.add(row)
            print(summary(row), flush=True)


if __name__ == "__main__":
    main()
