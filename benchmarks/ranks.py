"""Runs a function on several ranks of this machine, which talk over the loopback address."""

import datetime
import multiprocessing
import os
import pickle
import socket
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": next(name for _, name in socket.if_nameindex() if name.startswith("lo"))}


def run_on_ranks(ranks: int, function: Callable[..., Any], *arguments: Any, seconds: float) -> list[Any]:
    """What each rank returned, or None for one that crashed. Ranks have one thread, and are killed after `seconds`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gat_sparse"])  # torch and PyG are then imported once for all ranks
    with tempfile.TemporaryDirectory() as folder:
        work = ranks, Path(folder), seconds, function, arguments
        processes = [context.Process(target=_run_rank, args=(rank, *work)) for rank in range(ranks)]
        deadline = time.monotonic() + seconds
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(max(deadline - time.monotonic(), 0))
            if late := [rank for rank, process in enumerate(processes) if process.is_alive()]:
                raise TimeoutError(f"ranks {late} had not finished after {seconds} s")
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        paths = [Path(folder, str(rank)) for rank in range(ranks)]
        return [pickle.loads(path.read_bytes()) if path.exists() else None for path in paths]


def _run_rank(
    rank: int, ranks: int, folder: Path, seconds: float, function: Callable[..., Any], arguments: tuple[Any, ...]
) -> None:
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=2 * seconds)  # so that a hang shows as one
    dist.init_process_group("gloo", (folder / "store").as_uri(), timeout, ranks, rank)
    result = function(*arguments)
    (folder / str(rank)).write_bytes(pickle.dumps(result))
    dist.destroy_process_group()
