"""Loads and stores of tiles.

Every value has the three axes [head, row, channel], with size 1 where it does not vary. Indices are
int64, and lanes that are masked off read as zero.

A row's edges are not an axis but a tuple of tiles. Triton would spread such an axis over threads, and
every sum over edges would then cost shuffles and changes of layout.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Tile: TypeAlias = tl.tensor  # also stands for scalars, pointers and tuples of these


@triton.jit
def row_lanes(block: Tile, plan: tl.constexpr) -> Tile:
    return block.to(tl.int64) * plan.tile_rows + tl.arange(0, plan.tile_rows)[None, :, None]


@triton.jit
def head_lanes(plan: tl.constexpr) -> Tile:
    return tl.program_id(1) * plan.tile_heads + tl.arange(0, plan.tile_heads)[:, None, None]


@triton.jit
def zero_heads(plan: tl.constexpr) -> Tile:
    return tl.full((plan.tile_heads, plan.tile_rows, 1), 0, tl.float32)


@triton.jit
def zero_rows(plan: tl.constexpr) -> Tile:
    return tl.full((plan.tile_heads, plan.tile_rows, plan.tile_channels), 0, tl.float32)


@triton.jit
def _locate(base: Tile, index: Tile, live: Tile, plan: tl.constexpr, channels: tl.constexpr) -> Tile:
    head = head_lanes(plan)
    address = base + index * (plan.heads * channels) + head * channels
    if plan.heads % plan.tile_heads != 0:
        live = live & (head < plan.heads)
    if channels > 1:
        channel = tl.arange(0, plan.tile_channels)[None, None, :]
        address = address + channel
        if channels < plan.tile_channels:
            live = live & (channel < channels)
    return address, live


@triton.jit
def load_heads(base: Tile, index: Tile, live: Tile, plan: tl.constexpr) -> Tile:
    address, mask = _locate(base, index, live, plan, 1)
    return tl.load(address, mask, other=0).to(tl.float32)


@triton.jit
def store_heads(base: Tile, index: Tile, live: Tile, values: Tile, plan: tl.constexpr) -> None:
    address, mask = _locate(base, index, live, plan, 1)
    tl.store(address, values, mask)


@triton.jit
def load_rows(base: Tile, index: Tile, live: Tile, plan: tl.constexpr) -> Tile:
    address, mask = _locate(base, index, live, plan, plan.channels)
    return tl.load(address, mask, other=0).to(tl.float32)


@triton.jit
def store_rows(base: Tile, index: Tile, live: Tile, values: Tile, plan: tl.constexpr) -> None:
    address, mask = _locate(base, index, live, plan, plan.channels)
    tl.store(address, values, mask)


@triton.jit
def load_parameter(base: Tile, index: Tile, plan: tl.constexpr) -> Tile:
    """One row of a parameter, repeated for each row of the tile so that it shares their layout."""
    index = tl.full((1, plan.tile_rows, 1), 0, tl.int64) + index
    return load_rows(base, index, index >= 0, plan)


@triton.jit
def over_channels(values: Tile) -> Tile:
    return tl.sum(values, 2, keep_dims=True)
