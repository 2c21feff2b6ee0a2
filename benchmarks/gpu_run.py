"""One run of the GPU benchmark: hands jobs to a worker, within the time limits, and saves what comes back."""

import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks import gpu_jobs
from benchmarks.cases import Case
from benchmarks.harness import Row, summary
from benchmarks.models import harness as models
from benchmarks.models.data import Source
from benchmarks.results import Results
from benchmarks.worker import Worker, WorkerError


class OutOfTime(Exception):
    """The run's time is spent, which is no fault of the job that it cuts short."""


class Run:
    """Each public method but `call` is a job: it saves its result, and returns what to print."""

    def __init__(self, arguments: Namespace, device: torch.device, results: Results, worker: Worker) -> None:
        self.arguments, self.device, self.results, self.worker = arguments, device, results, worker
        self.source = Source(arguments.data, arguments.toy)
        self.deadline = time.monotonic() + 60 * arguments.minutes

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise OutOfTime
        try:
            return self.worker.call(function, *arguments, timeout=min(left, 60 * self.arguments.job_minutes))
        except WorkerError:
            if time.monotonic() >= self.deadline:
                raise OutOfTime from None
            raise

    def bandwidth(self) -> str:
        self.results.note(copy_gb_per_s=(found := self.call(gpu_jobs.copy_bandwidth)))
        return f"copy bandwidth: {found:.0f} GB/s"

    def tests(self, file: str, keywords: str) -> str:
        """Of one file, or of all of them if `file` is empty."""
        path, parallel = self.arguments.tests.resolve() / file, not file and self.device.type == "cuda"
        line = self.call(gpu_jobs.run_tests, str(path), keywords, parallel)
        self.results.note(tests=[*self.results.data["tests"], line])
        return f"tests: {line}"

    def precompile(self, cases: list[Case], contender: str) -> str:
        self.call(gpu_jobs.precompile, cases, contender, self.source.root)
        return f"compiled {len(cases)} cases for {contender}"

    def layer(self, case: Case, peers: Sequence[str]) -> str:
        return self._compare("rows", gpu_jobs.measure_layer, case, peers)

    def model(self, name: str, peers: Sequence[str]) -> str:
        return self._compare("models", models.measure, name, peers)

    def kernels(self, case: Case) -> str:
        ours = self._timed_row(case)["results"]["triton"]
        ours |= self.call(gpu_jobs.time_kernels, case, self.source.root, self.results.data["copy_gb_per_s"])
        return f"kernel ms: {_listed(ours['kernel_ms'])}"

    def model_memory(self, case: Case) -> str:
        row = self._timed_row(case)
        row["two_layer_model_gb"] = self.call(gpu_jobs.whole_model_gb, case.graph, self.source.root)
        return f"a two-layer GAT on {case.graph}: {row['two_layer_model_gb']:.1f} GB"

    def sweep(self, case: Case) -> str:
        rows = self.call(gpu_jobs.sweep, case, self.source.root)
        self.results.note(sweep=[*self.results.data["sweep"], *rows])
        return "\n".join(f"{Case(**row['case'])} {row['tuning']}: {_listed(row['kernel_ms'])}" for row in rows)

    def _row(self, table: str, what: Case | str) -> Row | None:
        return next((row for row in self.results.data[table] if row["name"] == str(what)), None)

    def _timed_row(self, case: Case) -> Row:
        if (row := self._row("rows", case)) is None:
            raise WorkerError("its case was not timed")
        return row

    def _compare(self, table: str, function: Callable[..., Row], what: Case | str, peers: Sequence[str]) -> str:
        """Adds peers to a row. Those already in it are timed again, so that every ratio comes from one run."""
        saved = self._row(table, what)
        before = saved["results"] if saved else {}
        failed = {peer: result for peer, result in before.items() if "failed" in result}
        peers = [peer for peer in dict.fromkeys([*list(before)[1:], *peers]) if peer not in failed]

        def measure(chosen: Sequence[str]) -> Row:
            return self.call(function, what, self.source, self.device, self.arguments.seconds, chosen)

        row: Row = {"name": str(what)} | _despite_crashing_peers(measure, peers)
        row["results"] |= failed
        if saved is None:
            self.results.data[table].append(row)
        else:
            ours = next(iter(before))
            row["results"][ours] = before[ours] | row["results"][ours]  # keeps the kernels' times
            saved |= row
        return summary(row)


def _despite_crashing_peers(measure: Callable[[Sequence[str]], Row], peers: Sequence[str]) -> Row:
    """A crash does not say whose it was. So after one, ours runs alone, and the peers join one at a time."""
    try:
        return measure(peers)
    except WorkerError:
        row = measure([])
    sound: list[str] = []
    crashed = {}
    for peer in peers:
        try:
            row = measure([*sound, peer])
            sound.append(peer)
        except WorkerError as error:
            crashed[peer] = {"failed": str(error)}
    return row | {"results": row["results"] | crashed}


def _listed(times: dict[str, float]) -> str:
    return ", ".join(f"{name} {ms:.3g}" for name, ms in times.items())
