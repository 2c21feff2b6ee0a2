"""Runs a compiled function on several threads at once.

The threads are torch's own OpenMP team. They keep spinning after a torch operation, so a second pool
would fight them for the cores. The whole team is always asked for, since libgomp destroys the threads that a
smaller one leaves out. Numba's threading layers are not used: they change torch's thread count, need a
system OpenMP library, and abort after a fork or on concurrent calls.
"""

import ctypes
import functools
import os
from typing import Any

from llvmlite import ir

from gat_sparse.backends.numba.compiler import compile_function
from gat_sparse.backends.numba.emit import INT32, INT64, Pointer, Value, call, integer, loop, minimum, repeat, when
from gat_sparse.private import TORCH_LIBRARY

MOST_HELPERS = 255
_BUSY, _FUNCTION, _ARGUMENT, _STARTED, _HELPERS = range(5)  # a pool's fields; each helper has two locks after them


def _address(function: Any) -> Any:
    return ctypes.cast(function, ctypes.c_void_p).value


def _python(name: str, result: Any, *arguments: Value) -> Value:
    """Python's portable locks and threads, which need no interpreter lock."""
    return call(_address(getattr(ctypes.pythonapi, f"PyThread_{name}")), result, *arguments)


def _acquire(lock: Value, wait: bool = True) -> Value:
    return _python("acquire_lock", INT32, lock, integer(int(wait)).to(INT32)) != 0


def _release(lock: Value) -> None:
    _python("release_lock", ir.VoidType(), lock)


def _make_pool() -> int:
    """A function like `GOMP_parallel`, on threads of our own that sleep between calls."""
    fields = (ctypes.c_int64 * (_HELPERS + 2 * MOST_HELPERS))()
    _pools.append(fields)

    def pool() -> Pointer:
        return Pointer(INT64(ctypes.addressof(fields)), INT64)

    def help_out(held: Any) -> None:
        locks = Pointer(held, INT64)
        for _ in repeat(lambda: _acquire(locks[0])):
            call(pool()[_FUNCTION], ir.VoidType(), pool()[_ARGUMENT])
            _release(locks[1])

    def start_team(function: Any, argument: Any, threads: Any, _flags: Any) -> None:
        state, alone = pool(), ~_acquire(pool()[_BUSY], wait=False)  # another call may be using the pool
        with when(alone):
            call(Value(function), ir.VoidType(), Value(argument))
        with when(~alone):
            wanted = minimum(Value(threads).to(INT64) - 1, MOST_HELPERS)
            for _ in loop(state[_STARTED], wanted):
                locks = state + (_HELPERS + 2 * state[_STARTED])
                for k in range(2):
                    locks[k] = _python("allocate_lock", INT64)
                    _acquire(locks[k])
                started = _python("start_new_thread", INT64, integer(helper), locks).to(INT32) != -1
                state[_STARTED] += started.to(INT64)
            helpers = minimum(wanted, state[_STARTED])
            state[_FUNCTION], state[_ARGUMENT] = Value(function), Value(argument)
            for k in loop(0, helpers):
                _release(state[_HELPERS + 2 * k])
            call(Value(function), ir.VoidType(), Value(argument))
            for k in loop(0, helpers):
                _acquire(state[_HELPERS + 2 * k + 1])
            _release(state[_BUSY])

    fields[_BUSY] = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    helper = compile_function("help_out", [INT64], help_out)
    return compile_function("start_team", [INT64, INT64, INT32, INT32], start_team)


_pools: list[Any] = []  # their threads never end
_openmp = getattr(ctypes.CDLL(TORCH_LIBRARY), "GOMP_parallel", None)  # absent on Windows


@functools.cache
def launcher() -> int:
    """The address of `start_team(function, argument, threads, 0)`, which returns when all threads have."""
    return _make_pool() if _openmp is None else _address(_openmp)


def _forget_team() -> None:
    global _openmp
    _openmp = None
    launcher.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_team)  # a child would wait for ever on its parent's threads
