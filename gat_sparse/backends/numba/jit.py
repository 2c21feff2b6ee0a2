"""How kernels are compiled, cached on disk and given their arguments.

A kernel is a serial function `kernel(c, task, worker)`. Its arguments travel in one block of 8-byte
fields, and it reads them as attributes of `c`. `threads.run` spreads the tasks.
"""

import contextlib
import ctypes
import hashlib
import struct
import types as python_types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core import types
from numba.core.ccallback import CFunc
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model
from torch import Tensor

from gat_sparse.backends.numba import threads
from gat_sparse.backends.numba.llvm import I64, Value, unchanging

_OPTIONS = {"error_model": "numpy", "_nrt": False}
inline = numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)

_NEXT_TASK, _NEXT_WORKER, _HEADER = 0, 1, 2


class Arguments(types.Type):
    """A block's layout: the two counters, the number of tasks, and then `fields`."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = {"tasks": types.int64, **fields}
        super().__init__(f"Arguments{hashlib.sha256(repr(self.fields).encode()).hexdigest()[:12]}")


register_model(Arguments)(models.OpaqueModel)


@infer_getattr
class _ArgumentTypes(AttributeTemplate):
    key = Arguments

    def generic_resolve(self, arguments: Arguments, name: str) -> Any:
        return arguments.fields.get(name)


def _field(builder: Any, block: Value, index: int) -> Value:
    return builder.gep(builder.bitcast(block, I64.as_pointer()), [I64(index)])


@lower_getattr_generic(Arguments)
def _read_argument(context: Any, builder: Any, arguments: Arguments, block: Value, name: str) -> Value:
    address = _field(builder, block, _HEADER + list(arguments.fields).index(name))
    kind = context.get_value_type(arguments.fields[name])
    return unchanging(builder, builder.load(builder.bitcast(address, kind.as_pointer())))


@intrinsic(prefer_literal=True)
def _take(_typing: Any, block: Value, counter: Value) -> Value:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Value:
        return builder.atomic_rmw("add", _field(builder, arguments[0], counter.literal_value), I64(1), "monotonic")

    return types.int64(block, counter), emit


# A stand-in: each compiled copy of `_work` has its own.
_kernel: Any = None


def _work(c: Value) -> None:
    worker = _take(c, _NEXT_WORKER)
    while True:
        task = _take(c, _NEXT_TASK)
        if task >= c.tasks:
            return
        _kernel(c, task, worker)


def _fingerprint() -> bytes:
    """What Numba's cache overlooks: edits to the files that a kernel calls into."""
    here = Path(__file__).parent
    sources = [path.read_bytes() for path in [*sorted(here.glob("*.py")), here.parent / "interface.py"]]
    target = (numba.__version__, numba.config.CPU_NAME, numba.config.CPU_FEATURES, binding.get_host_cpu_name())
    return hashlib.sha256(b"".join(sources) + repr(target).encode()).digest()


_FINGERPRINT = _fingerprint()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Kernel:
    """`build(*constants)`, compiled."""

    def __init__(self, build: Callable[..., Any], constants: tuple[Any, ...], fields: dict[str, Any]) -> None:
        arguments = Arguments(fields)
        self._layout = struct.Struct(
            "16x" + "".join("d" if t == types.float64 else "q" for t in arguments.fields.values())
        )
        self._block = ctypes.c_int64 * (self._layout.size // 8)
        # The kernel is a global, since Numba cannot cache a closure over one. A name of its own gives each
        # variant its own files: two processes that add to one index can swap their entries.
        work = python_types.FunctionType(_work.__code__, {**globals(), "_kernel": build(*constants)})
        variant = hashlib.sha256(_FINGERPRINT + repr((constants, arguments)).encode()).hexdigest()[:24]
        work.__qualname__ = f"{build.__name__}_{variant}"
        self._compiled = CFunc(work, ((arguments,), types.void), locals={}, options=dict(_OPTIONS))
        with contextlib.suppress(RuntimeError):  # no folder is writable, so each process compiles
            self._compiled.enable_caching()
        self._compiled.compile()

    def run(self, tasks: int, workers: int, arguments: Sequence[float]) -> None:
        if tasks:
            block = self._block()
            self._layout.pack_into(block, 0, tasks, *arguments)
            threads.run(self._compiled.address, ctypes.addressof(block), min(workers, tasks))
