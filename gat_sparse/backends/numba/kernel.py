"""A kernel: one native call that runs a series of stages, each spread over the threads.

Tasks depend on the problem alone, never on the number of threads, so results repeat bit for bit.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from llvmlite import ir
from torch import get_num_threads

from gat_sparse.backends.numba import threads
from gat_sparse.backends.numba.compiler import compile_function, new_function
from gat_sparse.backends.numba.emit import (
    ADDRESS,
    BYTE,
    INT32,
    INT64,
    Number,
    Pointer,
    Scope,
    Value,
    Variable,
    builder,
    call,
    field,
    integer,
    loop,
    maximum,
    minimum,
    on_stack,
    repeat,
    size_of,
    when,
)
from gat_sparse.backends.numba.memory import workspace
from gat_sparse.backends.numba.vectors import CACHE_LINE

_NEXT_TASK, _NEXT_WORKER, _SCRATCH, _SCRATCH_BYTES, _RESERVED = 0, 1, 2, 3, 8  # fields of a stage's block


def _whole_lines(size: Number) -> Any:
    return (size + (CACHE_LINE - 1)) // CACHE_LINE * CACHE_LINE


class Stages:
    """What a kernel's body is given. The body runs twice: first without its stages, to measure the workspace."""

    def __init__(self, launcher: Value, thread_count: Value, memory: Pointer, running: Value) -> None:
        self.threads, self._launcher, self._memory, self._running = thread_count, launcher, memory, running
        self.used, self.status = Variable(0), on_stack(INT64, 1)
        self.status[0] = 0

    def temporary(self, element: Any, count: Number) -> Pointer:
        """Memory for the rest of the kernel. Ask for it outside any stage."""
        pointer = (self._memory + self.used.value).of(element)
        self.used.value += _whole_lines(count * size_of(element))
        return pointer

    def scratch(self, element: Any, count: int) -> Pointer:
        """Memory of the thread that runs the current task."""
        pointer = (self._scratch + self._scratch_bytes).of(element)
        self._scratch_bytes += _whole_lines(count * size_of(element))
        return pointer

    def serial(self) -> Iterator[None]:
        with when(self._running):
            yield

    def parallel(self, tasks: Number, worth_threads: Value | bool = True) -> Iterator[Value]:
        """`loop(0, tasks)` on all the threads. Its body can read values from outside, but no `Variable`."""
        if isinstance(tasks, int) and worth_threads is False:
            for _ in self.serial():
                yield from loop(0, tasks)
            return
        tasks, function = integer(tasks), new_function(builder().module, "stage", ir.VoidType(), [ADDRESS])
        function.linkage = "internal"
        with Scope(function, _RESERVED) as scope:
            block = Pointer(function.args[0], INT64)
            self._scratch = Pointer(
                (block[_SCRATCH] + (block + _NEXT_WORKER).take_next() * block[_SCRATCH_BYTES]).ir, BYTE
            )
            self._scratch_bytes, task = 0, Variable((block + _NEXT_TASK).take_next())
            for _ in repeat(lambda: task.value < tasks):
                yield task.value
                task.value = (block + _NEXT_TASK).take_next()
            builder().ret_void()

        block = on_stack(INT64, _RESERVED + len(scope.captured), CACHE_LINE)
        scratch = self.temporary(BYTE, self.threads * self._scratch_bytes)
        with when(self._running):
            block[_NEXT_TASK], block[_NEXT_WORKER], block[_SCRATCH_BYTES] = 0, 0, self._scratch_bytes
            block[_SCRATCH] = Value(builder().ptrtoint(scratch.ir, INT64))
            for k, (value, _) in enumerate(scope.captured.values()):
                builder().store(value.ir, field(builder(), block.ir, _RESERVED + k, value.type))
            shared = (tasks > 1) & (self.threads > 1) & worth_threads
            with when(shared):
                call(self._launcher, ir.VoidType(), Value(function), block, self.threads.to(INT32), Value(INT32(0)))
            with when(~shared):
                builder().call(function, [block.of(BYTE).ir])

    def ranges(self, count: Number, tasks: Number) -> Iterator[tuple[Value, Value, Value]]:
        """Each task, with the start and the end of its even share of `count`."""
        for task in self.parallel(tasks):
            yield task, task * count // tasks, (task + 1) * count // tasks


def count_tasks(work: Number, task_size: Number, most: Number) -> Value:
    return maximum(minimum(work // task_size, most), 1)


class Kernel:
    """`write(stages, arguments)`, compiled. `pointers` and `numbers` give each argument's element or type.

    A call takes the arguments in that order, and returns what the stages left in `stages.status`.
    """

    def __init__(
        self, write: Callable[[Stages, dict[str, Any]], None], pointers: Mapping[str, Any], numbers: Mapping[str, Any]
    ) -> None:
        def main(block: Any) -> Value:
            header, arguments = Pointer(block, INT64), {}
            for k, (name, kind) in enumerate({**pointers, **numbers}.items(), 4):
                arguments[name] = Pointer(header[k].ir, kind) if name in pointers else (header + k).of(kind)[0]
            result, running = Variable(0), Variable(0)
            for _ in repeat(lambda: running.value < 2):
                stages = Stages(header[0], header[1], Pointer(header[2].ir, BYTE), running.value == 1)
                write(stages, arguments)
                result.value = 0 - stages.status[0]
                running.value += 1
                with when(stages.used.value > header[3]):
                    result.value, running.value = stages.used.value, 2
            return result.value

        self._pack = struct.Struct(
            "4q" + "q" * len(pointers) + "".join("q" if kind == INT64 else "d" for kind in numbers.values())
        ).pack
        self._function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(compile_function("kernel", [ADDRESS], main))

    def __call__(self, *arguments: float) -> int:
        result = self._function(self._pack(threads.launcher(), get_num_threads(), *workspace.place, *arguments))
        if result > 0:  # the bytes that it needs
            _tensor, place = workspace.grow(result)
            result = self._function(self._pack(threads.launcher(), get_num_threads(), *place, *arguments))
        return -result
