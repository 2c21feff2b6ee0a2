"""Dropout by the hash of `interface`, inside kernels and on its own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gat_sparse.backends import interface
from gat_sparse.backends.triton.launch import ceil_div, launch
from gat_sparse.backends.triton.tiles import Tile

BLOCK = 1024
MIX_FIRST = tl.constexpr(interface.MIX_FIRST)
MIX_SECOND = tl.constexpr(interface.MIX_SECOND)
HEAD_STRIDE = tl.constexpr(interface.HEAD_STRIDE)
DRAW_BITS = tl.constexpr(interface.DRAW_BITS)


@triton.jit
def _mix(bits: Tile) -> Tile:
    bits = (bits ^ (bits >> 16)) * MIX_FIRST
    bits = (bits ^ (bits >> 15)) * MIX_SECOND
    return bits ^ (bits >> 15)


@triton.jit
def start_dropout(seed: Tile, head: Tile, threshold: Tile, kept_scale: Tile) -> Tile:
    """All that does not depend on the edge."""
    seed = tl.load(seed)
    stream = seed * MIX_FIRST + (seed >> 32) + head.to(tl.int64) * HEAD_STRIDE
    return seed.to(tl.uint32), stream.to(tl.uint32), threshold, kept_scale


@triton.jit
def dropout_factor(state: Tile, edge_id: Tile) -> Tile:
    seed, stream, threshold, kept_scale = state
    bits = _mix(_mix(edge_id.to(tl.uint32) ^ seed) + stream)
    return tl.where((bits >> (32 - DRAW_BITS)).to(tl.int32) >= threshold, kept_scale, 0.0)


@triton.jit(do_not_specialize=["values", "out", "seed", "count", "columns", "threshold"])
def drop(
    values: Tile,
    out: Tile,
    seed: Tile,
    count: tl.int64,
    columns: Tile,
    threshold: Tile,
    kept_scale: Tile,
    block: tl.constexpr,
) -> None:
    first, lane = tl.program_id(0).to(tl.int64) * block, tl.arange(0, block)
    # Only a program's first cell takes a 64-bit division, which costs more than the hash.
    cell, column, width = first + lane, (first % columns + lane).to(tl.uint32), columns.to(tl.uint32)
    state = start_dropout(seed, column % width, threshold, kept_scale)
    factor = dropout_factor(state, first // columns + column // width)
    tl.store(out + cell, tl.load(values + cell, cell < count) * factor, cell < count)


def dropout(values: Tensor, seed: Tensor, rate: float, columns: int) -> Tensor:
    out, count = torch.empty_like(values), values.numel()
    numbers = count, columns, *interface.dropout_constants(rate)
    launch(drop, (ceil_div(count, BLOCK), 1), (values, out, seed), numbers, (BLOCK,))
    return out
