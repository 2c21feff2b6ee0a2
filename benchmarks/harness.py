"""Measures one case: agreement first, then time and memory."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from benchmarks import contenders, graphs
from benchmarks.cases import Case
from benchmarks.contenders import Contender
from gat_sparse.measure import Step, peak_bytes, time_in_turns

SAMPLE_FROM_EDGES, SAMPLED_TARGETS = 10_000_000, 500


class Trial:
    """A case's inputs and weights."""

    def __init__(self, case: Case, root: str, device: torch.device) -> None:
        self.case, self.device = case, device
        self.edge_indices, *size = graphs.load(case.graph, root, device)
        self.size, self.edges = (size[0], size[1]), self.edge_indices[0].size(1)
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

    def expected(self) -> tuple[Tensor, Tensor]:
        """PyG's output, for a sample of the targets if the graph is too large for it."""
        index, rows = self.edge_indices[0], torch.arange(self.size[1], device=self.device)
        if self.edges > SAMPLE_FROM_EDGES:
            rows = rows[:: self.size[1] // SAMPLED_TARGETS]
            index = index[:, index[1] % (self.size[1] // SAMPLED_TARGETS) == 0]
        pyg = contenders.make(contenders.PYG, self.case, self.size, self.reference.eval())
        assert pyg is not None
        return rows, self.forward(pyg, pyg.prepare(index), index.size(1)).detach()[..., rows, :].float()

    def disagreement(self, contender: Contender, rows: Tensor, expected: Tensor) -> float:
        contender.module.train(not (self.case.inference or self.case.dropout))
        found = self.forward(contender, contender.prepare(self.edge_indices[0]), self.edges).detach()
        return float((found[..., rows, :] - expected).norm() / expected.norm())


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def measure(trial: Trial, names: Sequence[str], seconds: float, extra: dict[str, Step] | None = None) -> dict[str, Any]:
    """One row of results. The first of `names` is ours, and must work. `extra` steps are only timed."""
    case, device = trial.case, trial.device
    expected, tolerance = trial.expected(), 3e-2 if case.autocast else 1e-4
    results: dict[str, dict[str, Any]] = {}
    steps: dict[str, Step] = {}
    for name in names:
        contender = contenders.make(name, case, trial.size, trial.reference)
        if contender is None:
            continue
        try:
            difference = trial.disagreement(contender, *expected)
            if not difference <= tolerance:
                raise ValueError(f"its output differs from PyG's by {difference:.1e}")
            step = trial.step(contender)
            step()
            results[name] = {"difference": difference, "peak_mb": peak_bytes(step, device) / 1e6}
            steps[name] = step
        except Exception as error:
            if name == names[0]:
                raise
            results[name] = {
                "failed": "out of memory"
                if isinstance(error, torch.OutOfMemoryError)
                else str(error).partition("\n")[0]
            }
        if device.type == "cuda":
            torch.cuda.empty_cache()
    for name, milliseconds in time_in_turns(steps | (extra or {}), device, seconds).items():
        results.setdefault(name, {})["ms"] = milliseconds
    return {"case": dataclasses.asdict(case), "nodes": trial.size[0], "edges": trial.edges, "results": results}


def summary(row: dict[str, Any]) -> str:
    ours, parts = None, []
    for name, result in row["results"].items():
        if "failed" in result:
            parts.append(f"{name}: {result['failed'][:60]}")
        elif ours is None:
            ours = result["ms"]
            parts.append(f"{ours:.3g} ms, {result['peak_mb']:.0f} MB")
        else:
            parts.append(f"{name} {result['ms'] / ours:.2f}x")
    return f"{Case(**row['case'])}: {'; '.join(parts)}"
