"""Edge features of any width, with no tensor of edges x channels.

A score by head gets `edge` from a matrix product. For the others, the kernels project the features as they walk.
Either way the new loops' rows are made here, and the gradients come from products over blocks of edges.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl
from torch import Tensor

from gat_sparse.backends.triton import config as configs
from gat_sparse.backends.triton.forward import aggregate
from gat_sparse.backends.triton.launch import ceil_div, launch
from gat_sparse.backends.triton.tiles import Tile
from gat_sparse.backends.triton.walks import Walks

if TYPE_CHECKING:
    from gat_sparse.graph.topology import Topology

# A block's scratch memory is the greater of these. Small graphs take one block, since each costs a few launches.
BYTES_AN_EDGE, LEAST_BYTES = 32, 8 << 20
TILE_EDGES, TILE_COLUMNS = 32, tl.constexpr(16)


def _blocks(edges: int, columns: int) -> Iterator[tuple[int, int]]:
    """Ranges of ids, if each edge of a block takes that many fp32 `columns`."""
    size = max(1, max(LEAST_BYTES, BYTES_AN_EDGE * edges) // (4 * columns) if columns else edges)
    return ((first, min(first + size, edges)) for first in range(0, edges, size))


def _project(features: Tensor, weight: Tensor, out: Tensor) -> None:
    for first, stop in _blocks(len(features), 0 if features.dtype == torch.float32 else features.size(1)):
        torch.mm(features[first:stop].float(), weight.t(), out=out[first:stop])  # autocast leaves `out=` alone


def _fill(values: Tensor, fill: str, topology: "Topology", out: Tensor) -> Tensor:
    """Each target's sum or mean over its edges, but for the given loops."""
    config = configs.configure(configs.TUNING, values.size(1), 1, None, "edges", softmax=fill == "mean", loops=True)
    Walks(config, topology).along_rows(aggregate, {"messages": values, "out": out}, False)
    return out


def project(tensors: Mapping[str, Tensor], fill: str | None, topology: "Topology") -> None:
    """Writes `edge` and `loop_edge`, where they are among the tensors."""
    features, weight = tensors["edge_features"], tensors["edge_weight"].float()
    edge, loop_edge = tensors.get("edge"), tensors.get("loop_edge")
    if edge is not None:
        _project(features, weight, edge)
    if loop_edge is None:
        return
    if fill is None:
        _project(tensors["loop_features"], weight, loop_edge)
    elif edge is not None:  # the projection is linear, so the narrower of the two is reduced
        _fill(edge, fill, topology, loop_edge)
    else:
        _project(_fill(features, fill, topology, weight.new_empty(len(loop_edge), features.size(1))), weight, loop_edge)


@triton.jit(
    do_not_specialize=[
        *("index", "ptr", "features", "masked", "d_edge", "d_loops"),
        *("first", "stop", "flipped", "edges", "loops", "feature_count", "width"),
    ]
)
def replace_loops(
    index: Tile,
    ptr: Tile,
    features: Tile,
    masked: Tile,
    d_edge: Tile,
    d_loops: Tile,
    first: Tile,
    stop: Tile,
    flipped: Tile,
    edges: Tile,
    loops: Tile,
    feature_count: Tile,
    width: Tile,
    fill: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Copies a block's features with zeros for the given loops, and hands the new loops' gradients to their edges."""
    row = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)[:, None]
    edge_id, lanes = first + row, tl.arange(0, TILE_COLUMNS)[None, :]
    exists = edge_id < stop
    target = tl.load(index + (1 - flipped) * edges + edge_id, exists, other=0)
    live = target != tl.load(index + flipped * edges + edge_id, exists, other=0)
    done = 0
    while done < feature_count:
        column = done + lanes
        values = tl.load(features + edge_id * feature_count + column, live & (column < feature_count), other=0)
        tl.store(masked + row * feature_count + column, values, exists & (column < feature_count))
        done += TILE_COLUMNS
    if fill is not None:
        live, count = live & (target < loops), 1
        if fill == "mean":
            count = tl.load(ptr + target + 1, live, other=2) - tl.load(ptr + target, live, other=0) - 1
        done = 0
        while done < width:
            column = done + lanes
            mask, cell = live & (column < width), d_edge + row * width + column
            share = tl.load(d_loops + target.to(tl.int64) * width + column, mask) / count
            tl.store(cell, tl.load(cell, mask) + share, mask)
            done += TILE_COLUMNS


def linear_backward(
    tensors: Mapping[str, Tensor],
    wanted: Mapping[str, object],
    fill: str | None,
    walks: Walks,
    d_edge_of: Callable[[int, int], Tensor],
) -> dict[str, Tensor]:
    """The `wanted` gradients of the features and their weight. `d_edge_of` gives that of `edge` for a range of ids."""
    features, weight, topology = tensors["edge_features"], tensors["edge_weight"].float(), walks.topology
    edges, loops, (width, count) = topology.edges, min(topology.size) if walks.config.loops else 0, weight.shape
    found = {name: torch.empty_like(tensors[name]) for name in ("edge_features", "loop_features") if name in wanted}
    d_weight = torch.zeros_like(weight) if "edge_weight" in wanted else None

    def take(name: str, first: int, rows: Tensor, d_edge: Tensor) -> None:
        if d_weight is not None:
            torch.addmm(d_weight, d_edge.t(), rows.float(), out=d_weight)
        if name in found:
            out = found[name][first : first + len(rows)]
            if out.dtype == torch.float32:
                torch.mm(d_edge, weight, out=out)
            else:
                out.copy_(torch.mm(d_edge, weight, out=weight.new_empty(out.shape)))

    d_loops = d_edge_of(edges, edges + loops) if loops else None
    if d_loops is not None and fill is None:
        take("loop_features", 0, tensors["loop_features"], d_loops)

    def take_block(first: int, stop: int) -> None:
        d_edge, rows = d_edge_of(first, stop), features[first:stop]
        if d_loops is not None:  # a gradient of zero is not enough for a given loop, whose features may be NaN
            rows = weight.new_empty(rows.shape)
            arguments = topology.index, walks.csr(False)[0], features, rows, d_edge, d_loops
            numbers = first, stop, int(topology.flipped), edges, loops, count, width
            launch(replace_loops, (ceil_div(stop - first, TILE_EDGES), 1), arguments, numbers, (fill, TILE_EDGES))
        take("edge_features", first, rows, d_edge)

    for block in _blocks(edges, width + (count if loops or features.dtype != torch.float32 else 0)):
        take_block(*block)
    return found if d_weight is None else {**found, "edge_weight": d_weight.to(tensors["edge_weight"].dtype)}
