"""Launch shapes, picked by rule. `python -m benchmarks.gpu --sweep` times the alternatives."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import triton

from gat_sparse.backends.interface import Spec

WARP = 32


class Tuning(NamedTuple):
    chunk: int = 128  # rows with more edges are split between programs
    unroll: int = 4  # edges of one row that a program loads at once
    lane_bytes: int = 16  # bytes of a feature row that one thread holds
    warps: int = 1
    programs: int = 16384  # cap for kernels that keep a share of the parameter gradients per program


@dataclass(frozen=True, eq=False)  # hashed at every launch, so by identity
class Plan:
    """A kernel's compile-time constants. Tiles are [tile_heads, tile_rows, tile_channels]."""

    score: str
    edge: str
    heads: int
    channels: int
    edge_dim: int
    dot_scale: float
    unroll: int
    tile_rows: int
    tile_heads: int
    tile_channels: int
    head_groups: int
    chunk: int
    warps: int
    programs: int


TUNING = Tuning()


@functools.cache
def make_plan(spec: Spec, item_bytes: int, tuning: Tuning) -> Plan:
    channels = triton.next_power_of_2(spec.channels)
    per_thread = max(1, tuning.lane_bytes // item_bytes)
    warps = min(16, max(tuning.warps, channels // (2 * WARP * per_thread)))
    # A thread can load several channels at once only if every head starts at a multiple of that many.
    lanes = warps * WARP * math.gcd(per_thread, spec.channels)
    heads = min(triton.next_power_of_2(spec.heads), max(1, lanes // channels))
    head_groups = triton.cdiv(spec.heads, heads)
    return Plan(
        *spec,
        dot_scale=spec.channels**-0.5,
        unroll=tuning.unroll,
        tile_rows=min(warps * WARP // 2, max(1, lanes // (heads * channels))),
        tile_heads=heads,
        tile_channels=channels,
        head_groups=head_groups,
        # Wide rows get longer chunks, so that their partial sums stay a few bytes an edge.
        chunk=tuning.chunk * max(1, spec.heads * spec.channels // 128),
        warps=warps,
        programs=max(1, tuning.programs // (head_groups * warps)),
    )
