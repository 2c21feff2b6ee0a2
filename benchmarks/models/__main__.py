"""Times a training step of whole models, after checking that outputs and gradients agree with PyG's."""

import argparse
import statistics

import torch

from benchmarks.contenders import BASELINE, OURS, PYG
from benchmarks.harness import Row, summary
from benchmarks.models.data import Source
from benchmarks.models.definitions import MODELS
from benchmarks.models.harness import PEERS, measure
from benchmarks.options import add_baseline_option, add_timing_options
from benchmarks.results import Results
from benchmarks.worker import Worker


def geometric_means(rows: list[Row]) -> list[Row]:
    """How many times longer one contender takes than another, over the models that both ran."""
    means = []
    for peer, over in [*((peer, OURS) for peer in (*PEERS, BASELINE)), (PYG, BASELINE)]:
        times = [[row["results"].get(name, {}).get("ms") for name in (peer, over)] for row in rows]
        if ratios := [theirs / ours for theirs, ours in times if theirs and ours]:
            means.append(
                {"peer": peer, "over": over, "ratio": statistics.geometric_mean(ratios), "models": len(ratios)}
            )
    return means


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--toy", action="store_true", help="the same models on tiny generated graphs")
    add_timing_options(parser, "results/models.json", 2)
    add_baseline_option(parser)
    arguments = parser.parse_args()
    if not (names := [name for name in MODELS if arguments.only in name]):
        parser.error(f"--only matches none of: {', '.join(MODELS)}")

    results, source = Results(arguments.out, arguments.device), Source(arguments.data, arguments.toy)
    with Worker(arguments.baseline) as worker:
        other = worker if arguments.baseline else None
        for name in names:
            results.add(row := measure(name, source, arguments.device, arguments.seconds, arguments.peers, other))
            results.note(geometric_means=geometric_means(results.data["rows"]))
            print(summary(row), flush=True)
    for mean in results.data["geometric_means"]:
        print("{peer} / {over}: {ratio:.2f}x, the geometric mean of {models}".format(**mean))


if __name__ == "__main__":
    main()
