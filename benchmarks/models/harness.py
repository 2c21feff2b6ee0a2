"""Measures one model: agreement first, then time and memory."""

import functools
from collections.abc import Sequence

import torch

from benchmarks import agreement
from benchmarks.contenders import BASELINE, COMPILED, OURS, PYG
from benchmarks.harness import Entry, Row, compare
from benchmarks.models import baseline
from benchmarks.models.data import Source
from benchmarks.models.definitions import UNTUNED
from benchmarks.models.training import FLOOR, Task, Trainer
from benchmarks.worker import Worker

PEERS = (PYG, COMPILED, FLOOR)


def measure(
    name: str, source: Source, device: torch.device, seconds: float, peers: Sequence[str], other: Worker | None = None
) -> Row:
    """One row of results. `other` runs the baseline."""
    torch.compiler.reset()
    task = Task(name, source, device)
    expected = Trainer(task, PYG).outcome()

    def enter(contender: str) -> Entry:
        if other and contender == BASELINE:
            found = other.call(baseline.start, name, source, device)
            return agreement.check(found, expected), functools.partial(other.call, baseline.burst)
        trainer = Trainer(task, contender)
        differences = {} if contender == FLOOR else agreement.check(trainer.outcome(), expected)
        trainer.warm_up()
        return differences, trainer.step

    # Each layer that breaks the compiled graph is compiled apart, in both modes. Past the limit it would run eagerly.
    with torch._dynamo.config.patch(recompile_limit=64):
        results = compare([OURS, *peers, *([BASELINE] if other else [])], enter, device, seconds)
    if other and "ms" in results[BASELINE]:
        results[BASELINE] |= other.call(baseline.finish)
    return {"model": name, "graph": task.graph, "untuned": task.model in UNTUNED, "results": results}
