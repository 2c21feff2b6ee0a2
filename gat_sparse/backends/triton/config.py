"""What a kernel is compiled for. Launch shapes follow a rule, and `python -m benchmarks.gpu` sweeps its knobs."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton

from gat_sparse.backends.triton.score import JitScore

RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
# Under Triton 3.6, the loops over edges spill at the usual limits on registers. Under 3.4 and 3.9 they do not.
NEEDS_MORE_REGISTERS = (3, 4) < RELEASE < (3, 9)
WARP = 32
MARKED = 64  # a CSR names the row of every such slot, so that a split of a tail need not search for it
SPLIT_ROWS, SPLIT_HEADS = 3, 3  # the fields of a split's partial result: rows, and then values by head


class Tuning(NamedTuple):
    chunk: int = 128  # rows with more edges are split between programs; a power of two, from MARKED up
    unroll: int = 4  # edges of one row that a program loads at once
    prefetch: int = 1  # whether a step loads the next step's entries
    lane_channels: int = 4  # channels of a row that one thread holds, whatever their dtype
    warps: int = 1
    # Left to itself, the assembler saves registers by waiting for one edge's loads before it starts the next's.
    forward_registers: int = 96 if NEEDS_MORE_REGISTERS else 72
    backward_registers: int = 128 if NEEDS_MORE_REGISTERS else 96
    programs: int = 16384  # cap for kernels that keep a share of the parameters' gradients per program


TUNING = Tuning()


@dataclass(frozen=True, eq=False)  # hashed at every launch, so by identity; Triton's disk cache reads the repr
class Config:
    """Tiles are [tile_heads, tile_rows, tile_channels]. A kernel learns the rest from which tensors it is given."""

    heads: int
    channels: int
    score_channels: int
    message_channels: int

    tile_heads: int
    tile_rows: int
    tile_channels: int
    lane_channels: int
    head_groups: int
    warps: int
    registers: tuple[int, int]  # the limits for the forward and the backward walk
    programs: int
    unroll: int
    prefetch: bool
    chunk: int
    split_size: int

    score: JitScore | None
    output: str
    softmax: bool
    loops: bool = False
    has_edge: bool = False
    edge_in_message: bool = False
    has_features: bool = False


@functools.cache
def configure(tuning: Tuning, heads: int, channels: int, score: JitScore | None, output: str, **rest: Any) -> Config:
    tile_channels = triton.next_power_of_2(channels)
    warps = min(16, max(tuning.warps, tile_channels // (2 * WARP * tuning.lane_channels)))
    # A thread can load several channels at once only if every head starts at a multiple of that many.
    lane_channels = math.gcd(tuning.lane_channels, channels)
    lanes = warps * WARP * lane_channels
    tile_heads = min(triton.next_power_of_2(heads), max(1, lanes // tile_channels))
    head_groups = triton.cdiv(heads, tile_heads)
    score_channels = 1 if score is not None and score.per_head else channels
    # The limits are for a thread with four channels and no row by edge. Anything more needs more registers.
    edge_rows = rest.get("has_edge") and score_channels > 1
    load = max(1, tile_channels // lanes) * max(1, lane_channels // 4) * (1.75 if edge_rows else 1)
    limits = tuning.forward_registers, tuning.backward_registers
    forward, backward = (min(int(limit * load) // 8 * 8, 255, 2048 // warps) for limit in limits)
    return Config(
        heads=heads,
        channels=channels,
        score_channels=score_channels,
        message_channels=1 if output == "edges" else channels,
        tile_heads=tile_heads,
        tile_rows=min(warps * WARP // 2, max(1, lanes // (tile_heads * tile_channels))),
        tile_channels=tile_channels,
        lane_channels=lane_channels,
        head_groups=head_groups,
        warps=warps,
        registers=(forward, backward),
        programs=max(1, tuning.programs // (head_groups * warps)),
        unroll=tuning.unroll,
        prefetch=bool(tuning.prefetch),
        # Wide rows get longer chunks, so that their partial results stay a few bytes an edge.
        chunk=tuning.chunk * triton.next_power_of_2(triton.cdiv(heads * channels, 128)),
        split_size=triton.cdiv(heads * (SPLIT_ROWS * channels + SPLIT_HEADS), 8) * 8,
        score=score,
        output=output,
        **rest,
    )
