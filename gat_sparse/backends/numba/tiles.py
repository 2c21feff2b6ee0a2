"""Cuts a feature row of any shape into equal tiles that fit in registers.

A tile is a few whole heads, each padded with zeros to a power of two, or one slice of a wide head.
"""

import functools
from typing import Any

from llvmlite import ir
from numba.core import types

from gat_sparse.backends.numba import vectors
from gat_sparse.backends.numba.jit import inline
from gat_sparse.backends.numba.vectors import (
    I32,
    I64,
    Value,
    Vector,
    fold_sum,
    load,
    primitive,
    store,
    stretch,
    sum_lanes,
    sum_runs,
)

TILE_BYTES = 256


@functools.cache
class Tiling:
    """Kernel functions for rows of `heads` x `channels`. Tiles are numbered from 0 to `count`."""

    def __init__(self, heads: int, channels: int, bits: int) -> None:
        limit = TILE_BYTES * 8 // bits
        width = min(limit, 1 << (channels - 1).bit_length())
        slices = -(-channels // width)
        tile_heads = max(n for n in range(1, limit // width + 1) if heads % n == 0)
        element = ir.FloatType() if bits == 32 else ir.DoubleType()
        suffix = f"v{width}f{bits}.p0"
        self.count, self.lanes = heads // tile_heads * slices, tile_heads * width
        lanes = self.lanes

        def locate(builder: Any, row: Value, tile: Value) -> tuple[Value, Value]:
            """Where a tile starts, and which lanes of each of its heads are real."""
            head = builder.mul(builder.udiv(tile, I64(slices)), I64(tile_heads))
            channel = builder.mul(builder.urem(tile, I64(slices)), I64(width))
            start = builder.gep(row, [builder.add(builder.mul(head, I64(channels)), channel)])
            return start, vectors.lanes_below(builder, builder.sub(I64(channels), channel), width)

        def loader(read_only: bool) -> Value:
            @primitive
            def load_tile(_typing: Any, row: Value, tile: Value) -> Value:
                def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Value:
                    start, mask = locate(builder, *arguments)
                    if channels % width == 0:
                        loaded = vectors.load_lanes(builder, start, element, lanes)
                        return vectors.unchanging(builder, loaded) if read_only else loaded
                    zeros, parts = ir.Constant(ir.VectorType(element, width), None), []
                    for head in range(tile_heads):
                        operands = [builder.gep(start, [I64(head * channels)]), I32(4), mask, zeros]
                        parts.append(vectors.call_llvm(builder, f"llvm.masked.load.{suffix}", zeros.type, operands))
                    return vectors.concatenate(builder, parts)

                return Vector(row.dtype, lanes)(row, types.int64), emit

            return load_tile

        load_tile = loader(False)
        self.read = loader(True)  # for rows that the kernel never writes

        @primitive
        def store_tile(_typing: Any, row: Value, tile: Value, vector: Value) -> Value:
            def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
                start, mask = locate(builder, *arguments[:2])
                if channels % width == 0:
                    return vectors.store_lanes(builder, start, arguments[2])
                for head in range(tile_heads):
                    part = vectors.shuffle(builder, arguments[2], range(head * width, (head + 1) * width))
                    operands = [part, builder.gep(start, [I64(head * channels)]), I32(4), mask]
                    vectors.call_llvm(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), operands)

            return types.void(row, types.int64, vector), emit

        @primitive
        def prefetch_tile(_typing: Any, row: Value, tile: Value) -> Value:
            size = tile_heads * min(width, channels) * bits // 8
            straddles = size % vectors.CACHE_LINE and vectors.CACHE_LINE % size

            def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
                start = locate(builder, *arguments)[0]
                vectors.prefetch_bytes(builder, start, size + vectors.CACHE_LINE * bool(straddles))

            return types.void(row, types.int64), emit

        @inline
        def spread(per_head: Value, tile: int) -> Value:
            """Each head's value in all the lanes that it has in the tile."""
            return stretch(load(per_head + tile // slices * tile_heads, tile_heads), width)

        @inline
        def collect(per_head: Value, tile: int, vector: Value) -> None:
            """Sums the tile's lanes by head. Tiles must come in order."""
            sums, into = sum_runs(vector, width), per_head + tile // slices * tile_heads
            store(into, sums + load(into, tile_heads) if tile % slices else sums)

        @inline
        def add_tile(row: Value, tile: int, vector: Value) -> None:
            store_tile(row, tile, load_tile(row, tile) + vector)

        @inline
        def sum_tile(vector: Value) -> Value:
            return sum_lanes(fold_sum(vector, tile_heads))

        self.load, self.store, self.add, self.prefetch = load_tile, store_tile, add_tile, prefetch_tile
        self.spread, self.collect, self.sum = spread, collect, sum_tile
