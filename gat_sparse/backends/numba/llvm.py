"""Building blocks that emit LLVM's vector instructions."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

I32, I64 = ir.IntType(32), ir.IntType(64)
CACHE_LINE = 64

Value = Any  # a Numba type while typing, an LLVM value while emitting, a value inside a kernel


def padded(lanes: int) -> int:
    return 1 << (lanes - 1).bit_length()


def shuffle(builder: Any, first: Value, lanes: Iterable[int], second: Value = None) -> Value:
    """Picks lanes from `first`, followed by `second` (zeros by default)."""
    picks = list(lanes)
    second = ir.Constant(first.type, None) if second is None else second
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(picks)), picks))


def broadcast(builder: Any, scalar: Value, lanes: int) -> Value:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, I32(0))
    return shuffle(builder, single, [0] * lanes)


def concatenate(builder: Any, vectors: list[Value]) -> Value:
    vectors = vectors + [ir.Constant(vectors[0].type, None)] * (padded(len(vectors)) - len(vectors))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [shuffle(builder, left, range(2 * left.type.count), right) for left, right in pairs]
    return vectors[0]


def _masked(builder: Any, action: str, kind: Any, count: Value) -> tuple[str, Value]:
    """The name of a masked load or store, and the mask of the first `count` lanes."""
    numbers = ir.Constant(ir.VectorType(I32, kind.count), list(range(kind.count)))
    limit = I32(count) if isinstance(count, int) else builder.trunc(count, I32)
    mask = builder.icmp_signed("<", numbers, broadcast(builder, limit, kind.count))
    return f"llvm.masked.{action}.v{kind.count}{kind.element.intrinsic_name}.p0", mask


def load_lanes(builder: Any, pointer: Value, kind: Any, count: Value) -> Value:
    """A vector of `kind` whose first `count` lanes, an int or an LLVM value, come from memory."""
    if count == kind.count:
        return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=4)
    name, mask = _masked(builder, "load", kind, count)
    return _call(builder, name, kind, [pointer, I32(4), mask, ir.Constant(kind, None)])


def store_lanes(builder: Any, pointer: Value, vector: Value, count: Value) -> None:
    if count == vector.type.count:
        builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=4)
    else:
        name, mask = _masked(builder, "store", vector.type, count)
        _call(builder, name, ir.VoidType(), [vector, pointer, I32(4), mask])


def unchanging(builder: Any, loaded: Value) -> Value:
    """Promises that the kernel never writes what was loaded, so that the load can leave a loop."""
    if isinstance(loaded, ir.LoadInstr):  # a masked load cannot say so
        loaded.set_metadata("invariant.load", builder.module.add_metadata([]))
    return loaded


def _call(builder: Any, name: str, result: Any, arguments: list[Value]) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def prefetch_bytes(builder: Any, pointer: Value, size: int) -> None:
    """Into the L2 cache, since with L1 as the goal a Zen 4 processor still waits for rows of large graphs."""
    start = builder.bitcast(pointer, cgutils.voidptr_t)
    for offset in range(0, size, CACHE_LINE):
        line = builder.gep(start, [I64(offset)])
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [line, I32(0), I32(2), I32(1)])
