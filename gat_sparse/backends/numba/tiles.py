"""Cuts a feature row of any shape into equal tiles that fit in registers.

A tile is a few whole heads, or one slice of a wide head. Zeros pad its heads and their number to powers of two.
"""

import functools
from typing import Any

from llvmlite import ir
from numba.core import types

from gat_sparse.backends.numba import llvm
from gat_sparse.backends.numba.jit import inline
from gat_sparse.backends.numba.llvm import I64, Value, padded
from gat_sparse.backends.numba.vectors import Vector, load, primitive, store, stretch, sum_runs

TILE_BYTES = 256


@functools.cache
class Tiling:
    """Kernel functions for rows of `heads` x `channels`. Tiles are numbered from 0 to `count`."""

    def __init__(self, heads: int, channels: int, bits: int) -> None:
        limit = TILE_BYTES * 8 // bits
        width = min(limit, padded(channels))
        slices = -(-channels // width)
        most_heads = 3 * limit // (2 * width)  # a little over the limit beats many small tiles
        tile_heads = max(n for n in range(1, most_heads + 1) if heads % n == 0)
        lanes = self.lanes = padded(tile_heads) * width
        self.count, gapless = heads // tile_heads * slices, channels % width == 0
        element = ir.FloatType() if bits == 32 else ir.DoubleType()

        def locate(builder: Any, row: Value, tile: Value) -> tuple[Value, Value]:
            """Where a tile starts, and how many channels each of its heads has from there on."""
            head = builder.mul(builder.udiv(tile, I64(slices)), I64(tile_heads))
            channel = builder.mul(builder.urem(tile, I64(slices)), I64(width))
            start = builder.gep(row, [builder.add(builder.mul(head, I64(channels)), channel)])
            return start, builder.sub(I64(channels), channel)

        def head_starts(builder: Any, start: Value) -> list[Value]:
            return [builder.gep(start, [I64(head * channels)]) for head in range(tile_heads)]

        def loader(read_only: bool) -> Value:
            @primitive
            def load_tile(_typing: Any, row: Value, tile: Value) -> Value:
                def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Value:
                    start, left = locate(builder, *arguments)
                    if gapless:
                        loaded = llvm.load_lanes(builder, start, ir.VectorType(element, lanes), tile_heads * width)
                        return llvm.unchanging(builder, loaded) if read_only else loaded
                    kind = ir.VectorType(element, width)
                    parts = [llvm.load_lanes(builder, head, kind, left) for head in head_starts(builder, start)]
                    return llvm.concatenate(builder, parts)

                return Vector(row.dtype, lanes)(row, types.int64), emit

            return load_tile

        load_tile, read_tile = loader(False), loader(True)  # the second is for rows that the kernel never writes

        @primitive
        def store_tile(_typing: Any, row: Value, tile: Value, vector: Value) -> Value:
            def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
                start, left = locate(builder, *arguments[:2])
                if gapless:
                    return llvm.store_lanes(builder, start, arguments[2], tile_heads * width)
                for k, head in enumerate(head_starts(builder, start)):
                    part = llvm.shuffle(builder, arguments[2], range(k * width, (k + 1) * width))
                    llvm.store_lanes(builder, head, part, left)

            return types.void(row, types.int64, vector), emit

        @primitive
        def prefetch_tile(_typing: Any, row: Value, tile: Value) -> Value:
            size = tile_heads * min(width, channels) * bits // 8
            straddles = size % llvm.CACHE_LINE and llvm.CACHE_LINE % size

            def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
                start = locate(builder, *arguments)[0]
                llvm.prefetch_bytes(builder, start, size + llvm.CACHE_LINE * bool(straddles))

            return types.void(row, types.int64), emit

        @inline
        def spread(per_head: Value, tile: int) -> Value:
            """Each head's value in all the lanes that it has in the tile."""
            return stretch(load(per_head + tile // slices * tile_heads, tile_heads), width)

        @inline
        def collect(per_head: Value, tile: int, vector: Value) -> None:
            """Sums the tile's lanes by head. Tiles must come in order."""
            sums, into = sum_runs(vector, width), per_head + tile // slices * tile_heads
            store(into, sums + load(into, tile_heads) if tile % slices else sums, tile_heads)

        @inline
        def add_tile(row: Value, tile: int, vector: Value) -> None:
            store_tile(row, tile, load_tile(row, tile) + vector)

        self.load, self.read, self.store, self.add = load_tile, read_tile, store_tile, add_tile
        self.prefetch, self.spread, self.collect = prefetch_tile, spread, collect
