"""Another version of the package as a contender. These functions run in the worker that has imported it.

It times its own steps, so that talking to it is not counted.
"""

import statistics

import torch

from benchmarks.agreement import Outcome
from benchmarks.contenders import OURS
from benchmarks.harness import wall_seconds
from benchmarks.models.data import Source
from benchmarks.models.training import Task, Trainer
from gat_sparse.measure import peak_bytes

BURST_SECONDS = 0.2

_trainer: Trainer
_seconds: list[float] = []


def start(name: str, source: Source, device: torch.device) -> Outcome:
    global _trainer
    _trainer = Trainer(Task(name, source, device), OURS)
    outcome = _trainer.outcome()
    _trainer.warm_up()
    _seconds.clear()
    return outcome


def burst() -> None:
    """Steps back to back, as the other contenders run theirs: one that follows a wait for a message is slower."""
    first = len(_seconds)
    while sum(_seconds[first:]) < BURST_SECONDS:
        _seconds.append(wall_seconds(_trainer.step, _trainer.task.device))


def finish() -> dict[str, float]:
    return {"ms": 1e3 * statistics.median(_seconds), "peak_mb": peak_bytes(_trainer.step, _trainer.task.device) / 1e6}
