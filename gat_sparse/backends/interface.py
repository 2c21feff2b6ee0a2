"""What a fused backend is given and what it offers. docs/architecture.md has the algebra."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# Fields of `Buffers.stats` and `Buffers.summary`: a target's largest logit, one over its softmax
# denominator, grad . out, and its additive score.
TOP, INVERSE, DELTA, TARGET_SCORE = range(4)
STATS_FIELDS, SUMMARY_FIELDS = 2, 4

# Rows of `Buffers.sums`. The edge projection's gradient takes one row per edge feature.
BIAS_SUM, ATT_SUM, ATT_TARGET_SUM, EDGE_WEIGHT_SUM = range(4)

# Dropout keeps an edge's head when the top `DRAW_BITS` of this hash reach `Call.threshold`:
#     mix(mix(position ^ seed) + seed * MIX_FIRST + (seed >> 32) + head * HEAD_STRIDE)
# `mix` is xorshift 16, multiply, xorshift 15, multiply, xorshift 15, on 32 bits.
MIX_FIRST, MIX_SECOND, HEAD_STRIDE, DRAW_BITS = 0x21F0AAAD, 0x735A2D97, 0x61C88647, 24


Empty = Callable[[Tensor, tuple[int, ...], torch.dtype], Tensor]


class Grouping(NamedTuple):
    """Edges sorted by one end. Row r owns `entries[ptr[r]:ptr[r + 1]]`, in input order.

    An entry is (node at the other end, position in the input), as int32. The new self-loop of node i
    has position edges + i. The self-loops that they replace come after the last row.
    """

    ptr: Tensor
    entries: Tensor

    @property
    def rows(self) -> int:
        return self.ptr.size(0) - 1


class Spec(NamedTuple):
    """What a kernel is compiled for.

    score: "additive" (GAT), "gatv2" or "dot" (Transformer).
    edge: what `Buffers.edge` holds. "none"; [edges, heads] added before ("score") or after ("logit") the
        additive score's LeakyReLU; [edges, heads * channels] ("rows"); or [edges, edge_dim] that
        `edge_weight` turns into such rows ("features").
    """

    score: str
    edge: str
    heads: int
    channels: int
    edge_dim: int


class Buffers(NamedTuple):
    """Contiguous tensors of one pass. Rows are [nodes, heads * channels]; per-edge tensors include loops."""

    value: Tensor
    key: Tensor | None = None  # additive: [sources, heads]; dot: rows
    query: Tensor | None = None  # additive: [targets, heads]; otherwise rows
    att: Tensor | None = None  # gatv2: the score's weights; additive: derives `key` from `value`
    att_target: Tensor | None = None  # additive: derives `query` from `value`
    edge: Tensor | None = None
    edge_weight: Tensor | None = None  # [edge_dim, heads * channels]
    bias: Tensor | None = None
    seed: Tensor | None = None  # one int64; present when dropout applies

    result: Tensor | None = None  # the output, bias included
    attention: Tensor | None = None  # [edges, heads]
    out: Tensor | None = None  # the output before the bias, in full precision
    tilt: Tensor | None = None  # rows: the derivative of `out` by the additive target score
    stats: Tensor | None = None  # [targets, STATS_FIELDS, heads]

    grad: Tensor | None = None  # the gradient of `result`
    pull: Tensor | None = None  # `attention` times its gradient
    pull_total: Tensor | None = None  # `pull` summed by target
    summary: Tensor | None = None  # [targets, SUMMARY_FIELDS, heads]
    d_value: Tensor | None = None
    d_key: Tensor | None = None
    d_query: Tensor | None = None
    d_edge: Tensor | None = None
    sums: Tensor | None = None  # [parts, rows, heads * channels], zeroed: shares of parameter gradients


class Call(NamedTuple):
    spec: Spec
    buffers: Buffers
    slope: float
    dropout: float

    @property
    def threshold(self) -> int:
        return round(self.dropout * 2**DRAW_BITS)

    @property
    def kept_scale(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The precision in which values of `dtype` are added up."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def dense(tensor: Any) -> Any:
    """A tensor, or None, as kernels read it."""
    if tensor is None:
        return None
    if tensor._is_zerotensor():  # it has no memory; the gradient of `sgn` is one
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return tensor if tensor.is_contiguous() and not tensor.is_neg() else tensor.resolve_neg().contiguous()


class FusedBackend(Protocol):
    """Kernels trust their input: only `survey` may see an index that has not been checked."""

    def survey(
        self, source: Tensor, target: Tensor, size: tuple[int, int], copy: Tensor, compare: bool
    ) -> tuple[bool, bool]:
        """Whether every index is within `size`, and whether the edges equal `copy` (int32, [2, edges]).

        Without `compare`, the edges are written to `copy` instead.
        """

    def group(self, key: Tensor, other: Tensor, rows: int, loops: int) -> Grouping:
        """Sorts edges by `key`. With `loops` > 0, that many new self-loops replace the given ones."""

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """An uninitialised tensor on the device of `like`."""

    def sum_rows(self, values: Tensor, grouping: Grouping) -> Tensor:
        """Adds up contiguous [positions, width] by row, in a fixed order, and in fp64 since a row may be long."""

    def parts(self, spec: Spec, value: Tensor, grad: Tensor, by_source: Grouping) -> int:
        """How many shares `Buffers.sums` needs."""

    def aggregate(self, call: Call, by_target: Grouping) -> None:
        """Writes `result`, those of `stats`, `out` and `tilt` that are given, and a derived `key` or `query`."""

    def weigh(self, call: Call, by_target: Grouping) -> None:
        """Writes `attention`."""

    def summarise(self, call: Call, targets: int) -> None:
        """Writes `summary`, the bias's share of `sums`, and `d_query` if `tilt` is given."""

    def backpropagate(self, call: Call, grouping: Grouping, by_source: bool) -> None:
        """By target, writes `d_query`. By source, and after that, writes every other gradient."""
