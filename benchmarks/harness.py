"""Measures one case: agreement first, then time and memory."""

import contextlib
import copy
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks import agreement, contenders, graphs
from benchmarks.agreement import Outcome
from benchmarks.cases import Case
from benchmarks.contenders import Contender
from gat_sparse.measure import Step, peak_bytes, time_in_turns

SAMPLE_FROM_EDGES, SAMPLED_TARGETS = 10_000_000, 500
Row = dict[str, Any]
Entry = tuple[dict[str, float], Step]  # a contender's differences from PyG, and its step


class Trial:
    """A case's inputs and weights."""

    def __init__(self, case: Case, root: str, device: torch.device) -> None:
        graph = graphs.load(case.graph, root, device)
        self.case, self.device = dataclasses.replace(case, graph=graph.name), device
        self.edge_indices, size = graph.edge_indices, (graph.sources, graph.targets)
        self.size, self.edges = size, self.edge_indices[0].size(1)
        torch.manual_seed(0)
        self.reference = contenders.make_pyg(case).to(device)
        batch = (case.batch,) if case.batch else ()
        self.x = torch.randn(*batch, size[0], case.features, device=device, requires_grad=not case.inference)
        width = case.channels * (1 if case.averaged or case.layer == "GAT" else case.heads)
        self.grad = torch.randn(*batch, size[1], width, device=device)
        most_edges = max(index.size(1) for index in self.edge_indices)
        self.edge_attr = torch.randn(most_edges, case.edge_dim, device=device) if case.edge_dim else None

    @property
    def features(self) -> Any:
        return self.x if self.size[0] == self.size[1] else (self.x, self.x[: self.size[1]])

    @contextlib.contextmanager
    def mode(self) -> Iterator[None]:
        precision = torch.autocast(self.device.type, torch.bfloat16) if self.case.autocast else contextlib.nullcontext()
        with torch.set_grad_enabled(not self.case.inference), precision:
            yield

    def forward(self, contender: Contender, edges: Any, count: int) -> Tensor:
        with self.mode():
            return contender.call(self.features, edges, None if self.edge_attr is None else self.edge_attr[:count])

    def step(self, contender: Contender) -> Step:
        """Forward, and unless the case is inference, the gradients of `x` and of every weight."""
        always_new = self.case.edges == "new" or len(self.edge_indices) > 1
        seen = None if always_new else contender.prepare(self.edge_indices[0])
        leaves, indices = [self.x, *contender.module.parameters()], itertools.cycle(self.edge_indices)
        contender.module.train(not self.case.inference)

        def run() -> None:
            index = next(indices)
            out = self.forward(contender, contender.prepare(index.clone()) if always_new else seen, index.size(1))
            if not self.case.inference:
                torch.autograd.grad(out, leaves, self.grad.to(out.dtype), allow_unused=True)

        return run

    @property
    def stride(self) -> int:
        """Between the targets that are compared: only a sample, if the graph is too large for PyG."""
        return self.size[1] // SAMPLED_TARGETS if self.edges > SAMPLE_FROM_EDGES else 1

    def outcome(self, contender: Contender, index: Tensor) -> Outcome:
        """The output at the compared targets, and the gradients that flow from them alone."""
        contender.module.train(not (self.case.inference or self.case.dropout))
        out = self.forward(contender, contender.prepare(index), index.size(1))[..., :: self.stride, :]
        # DGL names and shapes its weights in its own way, which leaves x to compare.
        weights = dict(contender.module.named_parameters())
        comparable = weights.keys() == dict(self.reference.named_parameters()).keys()
        leaves = {} if self.case.inference else {"x": self.x, **(weights if comparable else {})}
        return agreement.backpropagate(out, (out * self.grad[..., :: self.stride, :]).sum(), leaves)

    def expected(self) -> Outcome:
        """PyG's outcome, always in fp32: under autocast it sums some gradients in bf16."""
        exact, index = copy.copy(self), self.edge_indices[0]
        exact.case = dataclasses.replace(self.case, autocast=False)
        pyg = contenders.make(contenders.PYG, exact.case, self.size, self.reference)
        assert pyg is not None
        return exact.outcome(pyg, index[:, index[1] % self.stride == 0])


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def wall_seconds(step: Step, device: torch.device) -> float:
    """Of one run, for what cannot be repeated or take turns within a process."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    begin = time.perf_counter()
    step()
    synchronize(device)
    return time.perf_counter() - begin


def compare(
    names: Sequence[str],
    enter: Callable[[str], Entry | None],
    device: torch.device,
    seconds: float,
    extra: dict[str, Step] | None = None,
) -> dict[str, Row]:
    """Time and memory by contender. The first of `names` is ours, and must work. `extra` steps are only timed."""
    results: dict[str, Row] = {}
    steps: dict[str, Step] = {}
    for name in names:
        try:
            if (entry := enter(name)) is None:
                continue
            differences, step = entry
            step()
            results[name] = differences | {"peak_mb": peak_bytes(step, device) / 1e6}
            steps[name] = step
        except Exception as error:
            if name == names[0]:
                raise
            reason = "out of memory" if isinstance(error, torch.OutOfMemoryError) else str(error) or repr(error)
            results[name] = {"failed": reason.partition("\n")[0]}
        if device.type == "cuda":
            torch.cuda.empty_cache()
    for name, milliseconds in time_in_turns(steps | (extra or {}), device, seconds).items():
        results.setdefault(name, {})["ms"] = milliseconds
    return results


def measure(trial: Trial, names: Sequence[str], seconds: float, extra: dict[str, Step] | None = None) -> Row:
    """One row of results."""
    case, expected = trial.case, trial.expected()

    def enter(name: str) -> Entry | None:
        contender = contenders.make(name, case, trial.size, trial.reference)
        if contender is None:
            return None
        differences = agreement.check(trial.outcome(contender, trial.edge_indices[0]), expected, case.autocast)
        return differences, trial.step(contender)

    results = compare(names, enter, trial.device, seconds, extra)
    return {"case": dataclasses.asdict(case), "nodes": trial.size[0], "edges": trial.edges, "results": results}


def summary(row: Row) -> str:
    """A line for a layer's row or a model's."""
    ours, parts = None, []
    for name, result in row["results"].items():
        if "failed" in result:
            parts.append(f"{name}: {result['failed'][:60]}")
        elif ours is None:
            ours = result["ms"]
            parts.append(f"{ours:.3g} ms, {result['peak_mb']:.0f} MB")
        else:
            parts.append(f"{name} {result['ms'] / ours:.2f}x")
    title = Case(**row["case"]) if "case" in row else f"{row['model']} on {row['graph']}"
    return f"{title}: {'; '.join(parts)}"
