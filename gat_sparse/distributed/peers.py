"""The ranks of a process group: sending to them, and failing together with them."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

Group: TypeAlias = "dist.ProcessGroup | None"  # quoted, since torch may be built without it
Facts = dict[str, Any]


class Peers:
    """Everything goes by all-to-all, in which each rank hears from every other, and so notices one that died.

    A process that was started alone is its own only peer.
    """

    def __init__(self, group: Group) -> None:
        self.group, self.rank, self.size, self.device = group, 0, 1, torch.device("cpu")
        if dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            if self.rank < 0:
                raise ValueError("this process is not a member of the process group")
            if "cpu" not in dist.get_backend_config(group):
                self.device = torch.device("cuda", torch.cuda.current_device())
        elif int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise RuntimeError("several processes were started: call torch.distributed.init_process_group first")

    def all_to_all(
        self, rows: Tensor, sent: Sequence[int], received: Sequence[int], out: Tensor | None = None
    ) -> Tensor:
        """Sends `sent[r]` rows to rank r, and gets `received[r]` from it."""
        out = rows.new_empty(sum(received), *rows.shape[1:]) if out is None else out
        if self.size == 1:
            return out.copy_(rows)
        try:
            dist.all_to_all_single(out, rows.contiguous(), list(received), list(sent), self.group)
        except RuntimeError as error:
            raise RuntimeError(
                f"rank {self.rank} lost contact with another rank, which may have died or timed out: {error}"
            ) from error
        return out

    def swap(self, numbers: Sequence[int]) -> list[int]:
        """Sends `numbers[r]` to rank r, and returns what each rank sent here."""
        ones = [1] * self.size
        return self.all_to_all(torch.tensor(numbers, device=self.device), ones, ones).tolist()

    def gather(self, number: int) -> list[int]:
        return self.swap([number] * self.size)

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dimension."""
        ones = [1] * self.size
        return self.all_to_all(tensor.expand(self.size, *tensor.shape), ones, ones)

    @contextlib.contextmanager
    def agreement(self, step: str) -> Iterator[Facts]:
        """Raises on every rank if the block raises on any, or if ranks note different facts in it.

        It comes before each transfer, since one whose sizes do not match hangs or aborts the process.
        """
        facts: Facts = {"the step": step}
        try:
            yield facts
        except Exception as error:
            self._compare({"error": f"{type(error).__name__}: {error}"})
            raise
        if reports := self._compare(facts):
            raise RuntimeError(_explain(reports))

    def _compare(self, facts: Facts) -> list[Facts]:
        """Every rank's facts, unless they are all the same."""
        text = json.dumps(facts, default=str).encode()
        if len(set(self.gather(zlib.crc32(text)))) == 1:
            return []
        lengths = self.gather(len(text))
        copies = torch.tensor(list(text), dtype=torch.uint8, device=self.device).repeat(self.size)
        texts = self.all_to_all(copies, [len(text)] * self.size, lengths).split(lengths)
        return [json.loads(bytes(part.tolist())) for part in texts]


def _explain(reports: list[Facts]) -> str:
    for rank, report in enumerate(reports):
        if "error" in report:
            return f"rank {rank} failed with {report['error']}"
    rank, name = next(
        (rank, name)
        for name in reports[0]
        for rank, report in enumerate(reports)
        if report.get(name) != reports[0][name]
    )
    return f"ranks disagree on {name}: rank 0 has {reports[0][name]}, but rank {rank} has {reports[rank].get(name)}"


def describe_rows(rows: Any, node_dim: int = -2) -> str:
    """What must be the same on every rank, for a tensor with a row for each of a rank's nodes or edges."""
    if not isinstance(rows, Tensor):
        return type(rows).__name__
    shape = [str(size) for size in rows.shape]
    if shape:
        shape[node_dim] = "rows"
    layout = "" if rows.layout == torch.strided else f" {rows.layout}"
    gradient = " that needs a gradient" if rows.requires_grad and torch.is_grad_enabled() else ""
    return f"{rows.dtype}{layout} [{', '.join(shape)}]{gradient}"
