"""A model's data and weights, and each contender's training step on them."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import gat_sparse
from benchmarks import agreement
from benchmarks.contenders import COMPILED, OURS, without_torch_scatter
from benchmarks.models.data import Batch, Source
from benchmarks.models.definitions import MODELS
from benchmarks.models.floor import remove_edge_work

FLOOR = "floor"


def _map(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map(function, item) for key, item in value.items()}
    return None if value is None else function(value)


class Task:
    """The same in every process, for the same arguments."""

    def __init__(self, name: str, source: Source, device: torch.device) -> None:
        self.model = MODELS[name]
        torch.manual_seed(0)
        self.graph, batches = self.model.load(source)
        self.batches = [Batch(*(_map(lambda tensor: tensor.to(device), part) for part in batch)) for batch in batches]
        self.reference, self.device = self.model.build(), device


class Trainer:
    """One contender's copy of the model, with its optimizer."""

    def __init__(self, task: Task, contender: str) -> None:
        self.task, self.batches = task, itertools.cycle(task.batches)
        self.module = copy.deepcopy(task.reference).to(task.device)
        run: Callable[..., Tensor] = self.module
        if contender == OURS:
            gat_sparse.convert(self.module)
        elif contender == FLOOR:
            remove_edge_work(self.module)
        elif contender == COMPILED:
            run = torch.compile(self.module)  # sizes that change between batches become dynamic while warming up
        self.run = run if contender == OURS else without_torch_scatter(run)
        self.optimizer = torch.optim.Adam(self.module.parameters(), lr=1e-3)

    def _forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs = batch.inputs
        if len(self.task.batches) > 1:  # a loader makes new tensors, which no cache has seen
            inputs = inputs | {"edge_index": _map(torch.clone, inputs["edge_index"])}
        out = self.run(**inputs)
        return out, self.task.model.loss(out if batch.rows is None else out[batch.rows], batch.target)

    def outcome(self) -> agreement.Outcome:
        """On the first batch and without dropout. Take it before any step has moved the weights."""
        self.module.eval()
        with torch.backends.cudnn.flags(enabled=False):  # its LSTM has no backward pass in eval mode
            found = agreement.backpropagate(*self._forward(self.task.batches[0]), dict(self.module.named_parameters()))
        self.module.train()
        return found

    def step(self) -> None:
        self._forward(next(self.batches))[1].backward()
        self.optimizer.step()
        self.optimizer.zero_grad()  # last, so that the gradients count towards a step's peak memory

    def warm_up(self) -> None:
        """Two steps, so that a compiler has seen which sizes change."""
        self.step()
        self.step()
