"""Runs a compiled function on several threads at once.

The threads are torch's own OpenMP team. They keep spinning after a torch operation, so a second pool
would fight them for the cores. Numba's threading layers are not used: they change torch's thread
count, need a system OpenMP library, and abort after a fork or on concurrent calls.
"""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import torch

_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_start_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _start_team is not None:
    _start_team.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    _start_team.restype = None


def available() -> int:
    return torch.get_num_threads()


def run(function: int, argument: int, workers: int) -> None:
    """Calls `function(argument)` from up to `workers` threads, without the GIL."""
    if workers == 1:
        _Work(function)(argument)
    elif _start_team is not None:
        _start_team(function, argument, workers, 0)
    else:  # torch was built without a GNU-compatible OpenMP, or this is a forked child
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(_Work(function), [argument] * workers))


def _forget_team() -> None:
    global _start_team
    _start_team = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_team)  # a child would wait for ever on its parent's team
