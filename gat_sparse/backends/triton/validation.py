"""Checks edges on the device, while copying them or comparing them with an earlier copy."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gat_sparse.backends.triton.launch import ceil_div, launch
from gat_sparse.backends.triton.tiles import Tile

BLOCK = 1024


@triton.jit(
    do_not_specialize=[
        *("source", "target", "copy", "flags"),
        *("source_stride", "target_stride", "edges", "sources", "targets", "compares"),
    ]
)
def validate(
    source: Tile,
    target: Tile,
    copy: Tile,
    flags: Tile,
    source_stride: tl.int64,
    target_stride: tl.int64,
    edges: Tile,
    sources: Tile,
    targets: Tile,
    compares: Tile,
    block: tl.constexpr,
) -> None:
    edge = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    live = edge < edges
    tail = tl.load(source + edge * source_stride, live, other=0).to(tl.int64)
    head = tl.load(target + edge * target_stride, live, other=0).to(tl.int64)
    # Programs that race to a flag all write the same value.
    outside = live & ((tail < 0) | (tail >= sources) | (head < 0) | (head >= targets))
    tl.store(flags, 1, tl.max(outside.to(tl.int32)) > 0)
    if compares:
        changed = (tail != tl.load(copy + edge, live, 0)) | (head != tl.load(copy + edges + edge, live, 0))
        tl.store(flags + 1, 1, tl.max(changed.to(tl.int32)) > 0)
    else:
        tl.store(copy + edge, tail, live)
        tl.store(copy + edges + edge, head, live)


def copy_edges(source: Tensor, target: Tensor, size: tuple[int, int], earlier: Tensor | None) -> Tensor | None:
    edges, flags = source.size(0), source.new_zeros(2, dtype=torch.int32)

    def run(copy: Tensor | None) -> Tensor:
        compares, copy = copy is not None, flags.new_empty((2, edges)) if copy is None else copy
        numbers = source.stride(0), target.stride(0), edges, *size, int(compares)
        launch(validate, (ceil_div(edges, BLOCK), 1), (source, target, copy, flags), numbers, (BLOCK,))
        return copy

    copy = run(earlier)
    outside, changed = flags.tolist()
    return None if outside else run(None) if changed else copy
