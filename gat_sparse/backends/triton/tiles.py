"""Loads and stores of tiles.

Every value has the three axes [head, row, channel], with size 1 where it does not vary. A tensor is read as
[rows, heads, channels], where `channels` is the configuration's or 1. Lanes that are masked off read as zero.

A row's edges are not an axis but a tuple of tiles. Triton would spread such an axis over threads, and
every sum over edges would then cost shuffles and changes of layout.
"""

from typing import TypeAlias

import triton
import triton.language as tl

Tile: TypeAlias = tl.tensor  # also stands for scalars, pointers and tuples of these


@triton.jit
def row_lanes(block: Tile, config: tl.constexpr) -> Tile:
    return block.to(tl.int64) * config.tile_rows + tl.arange(0, config.tile_rows)[None, :, None]


@triton.jit
def head_lanes(config: tl.constexpr) -> Tile:
    head = tl.arange(0, config.tile_heads)[:, None, None]
    if config.head_groups > 1:
        head += tl.program_id(1) * config.tile_heads
    return head


@triton.jit
def zeros(channels: tl.constexpr, config: tl.constexpr) -> Tile:
    return tl.full((config.tile_heads, config.tile_rows, config.tile_channels if channels > 1 else 1), 0, tl.float32)


@triton.jit
def locate(
    base: Tile, start: Tile, live: Tile, head_stride: tl.constexpr, channels: tl.constexpr, config: tl.constexpr
) -> Tile:
    """The addresses and the mask of rows that begin `start` elements in."""
    head = head_lanes(config)
    offset = head * head_stride
    if config.heads % config.tile_heads != 0:
        live = live & (head < config.heads)
    if channels > 1:
        # Every dtype must be spread over threads alike, or kernels would add up a logit in different orders.
        channel = tl.max_contiguous(tl.arange(0, config.tile_channels), tl.constexpr(config.lane_channels))
        offset = offset + channel[None, None, :]
        if channels < config.tile_channels:
            live = live & (channel[None, None, :] < channels)
    return base + offset + start, live


@triton.jit
def load(base: Tile, row: Tile, live: Tile, channels: tl.constexpr, config: tl.constexpr) -> Tile:
    address, mask = locate(base, row.to(tl.int64) * (config.heads * channels), live, channels, channels, config)
    return tl.load(address, mask, other=0).to(tl.float32)


@triton.jit
def store(base: Tile, row: Tile, live: Tile, values: Tile, channels: tl.constexpr, config: tl.constexpr) -> None:
    address, mask = locate(base, row.to(tl.int64) * (config.heads * channels), live, channels, channels, config)
    tl.store(address, values, mask)


@triton.jit
def load_parameter(base: Tile, row: Tile, config: tl.constexpr) -> Tile:
    """One row of a parameter, repeated for each row of the tile so that it shares their layout. Zero if absent."""
    values = tl.full((1, 1, 1), 0, tl.float32)
    if base is not None:
        row = tl.full((1, config.tile_rows, 1), 0, tl.int32) + row
        values = load(base, row, row >= 0, config.channels, config)
    return values


@triton.jit
def unpack(pair: Tile, dtype: tl.constexpr) -> Tile:
    return pair.to(tl.int32).to(dtype, bitcast=True), (pair >> 32).to(tl.int32).to(dtype, bitcast=True)


@triton.jit
def load_pair(base: Tile, row: Tile, live: Tile, config: tl.constexpr) -> Tile:
    """Two fp32 values a head, which are stored as one int64 so that they take one load."""
    address, mask = locate(base, row.to(tl.int64) * config.heads, live, 1, 1, config)
    return unpack(tl.load(address, mask, other=0), tl.float32)


@triton.jit
def store_pair(base: Tile, row: Tile, live: Tile, low: Tile, high: Tile, config: tl.constexpr) -> None:
    pair = low.to(tl.uint32, bitcast=True).to(tl.int64) | (high.to(tl.int32, bitcast=True).to(tl.int64) << 32)
    store(base, row, live, pair, 1, config)


@triton.jit
def over_channels(values: Tile) -> Tile:
    if values.shape[2] > 1:
        values = tl.sum(values, 2, keep_dims=True)
    return values
