"""The one operation that backends compute, and what a fused backend offers. docs/architecture.md has the algebra.

Its operands are passed by name, and any may be absent. With width = heads * channels, and a score's width
being `heads` if it is `per_head` and `width` otherwise:

    value          [sources, width]         the rows that are summed
    key            [sources, score width]   by default `value . att_source` by head, or else `value`
    query          [targets, score width]   by default `value . att_target` by head, or else `value`
    att, att_source, att_target             [1, heads, channels]
    edge           [slots, score width]     added to the key; with `edge_in_message`, to the value too
    edge_features  [edges, features]        these give `edge` as `features @ edge_weight.T`, which is never
    loop_features  [loops, features]        stored; `Spec.fill` stands in for `loop_features`
    edge_weight    [score width, features]
    edge_logits    [slots, heads]           added to the logits; a row that it masks with -inf gives zero
    bias           [output width]
    seed           [1], int64               present when dropout applies

Edge id k is the input's k-th edge. With `Spec.loops`, the given self-loops are skipped, and node i of the first
min(sources, targets) gets a new one with id edges + i; `slots` counts all the ids.

The Numba backend also takes `x_source` and `x_target` (by default `x_source`), with `value_weight`,
`key_weight`, `query_weight` or `root_weight` and their `_bias`. A role is then `F.linear` of its end's `x`,
and `root` is added to the output.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gat_sparse.scores import Score

if TYPE_CHECKING:
    from gat_sparse.graph.topology import Topology

ROLES = {"value": "x_source", "key": "x_source", "query": "x_target", "root": "x_target"}

# Dropout keeps an edge's head when the top `DRAW_BITS` of this hash reach `dropout * 2**DRAW_BITS`, rounded:
#     mix(mix(edge_id ^ seed) + seed * MIX_FIRST + (seed >> 32) + head * HEAD_STRIDE)
# `mix` is xorshift 16, multiply, xorshift 15, multiply, xorshift 15, on 32 bits.
MIX_FIRST, MIX_SECOND, HEAD_STRIDE, DRAW_BITS = 0x21F0AAAD, 0x735A2D97, 0x61C88647, 24


class Spec(NamedTuple):
    """For each edge and head: `weight = dropout(softmax(score + edge_logits))`, each step being optional.

    output: "concat" or "mean" of the heads of `sum(weight * message)` by target; or "edges" for the
        weights themselves, of shape [edges, heads], which does not go with `loops`.
    constant: the score's. No kernel is compiled for its value, or for that of `dropout`.
    fill: "add" or "mean" of a node's incoming features gives those of its new loop.
    dtype: of the output; by default that of the nodes' operands and the parameters.
    falls_back: whether the reference takes over from a kernel that cannot be built. Backends ignore it.
    """

    backend: str
    score: type[Score] | None
    heads: int
    channels: int
    constant: float = 0.0
    dropout: float = 0.0
    loops: bool = False
    fill: str | None = None
    output: str = "concat"
    edge_in_message: bool = False
    dtype: torch.dtype | None = None
    softmax: bool = True
    falls_back: bool = False


class Operand(NamedTuple):
    """What a plan knows of a tensor. `width` is its last dimension."""

    dtype: torch.dtype
    width: int
    needs_grad: bool


class KernelError(RuntimeError):
    """A kernel could not be built or loaded."""

    @classmethod
    def describing(cls, failure: str, error: BaseException) -> "KernelError":
        """A compiler's message can run to pages, and says most at its two ends."""
        while error.__cause__ is not None:
            error = error.__cause__
        text = " ".join(str(error).split())
        text = text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
        return cls(f"{failure} ({type(error).__name__}: {text})")


class Kernels(Protocol):
    """The passes for one `Spec`, with its `dtype` set, and one set of operands.

    They trust their input: tensors are contiguous, checked, and in the order of the operands.
    """

    def allocate(self, like: Tensor, sources: int, targets: int, edges: int) -> list[Tensor]:
        """The output, then what the backward pass reads if any operand needs a gradient. Works on fake tensors."""

    def forward(self, tensors: Mapping[str, Tensor], topology: "Topology") -> list[Tensor]:
        """What `allocate` gives, with every element written."""

    def backward(
        self, tensors: Mapping[str, Tensor], saved: Sequence[Tensor], grad: Tensor, topology: "Topology"
    ) -> dict[str, Tensor]:
        """The gradient of each operand that needs one, in its shape and dtype."""


class FusedBackend(Protocol):
    def plan(self, spec: Spec, operands: Mapping[str, Operand]) -> Kernels:
        """Compiles nothing yet."""

    def copy_edges(self, source: Tensor, target: Tensor, size: tuple[int, int], earlier: Tensor | None) -> Any:
        """The edges as int32 [2, edges]: `earlier` itself if they equal it, and None if an index is not in `size`.

        This is the only function that may see unchecked indices. It waits for the device once.
        """

    def group(self, index: Tensor, end: int, rows: int, loops: int) -> tuple[Tensor, ...]:
        """The backend's CSR of such a copy, stably sorted by `index[end]`. New `loops` replace the given ones."""

    def dropout(self, values: Tensor, seed: Tensor, rate: float, columns: int) -> Tensor:
        """Contiguous values, with number k times the factor of edge id k // columns and head k % columns."""


def sum_dtype(dtype: torch.dtype | None) -> torch.dtype:
    """The precision in which values of `dtype` are added up."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def dropout_constants(rate: float) -> tuple[int, float]:
    """The threshold of the hash, and the factor of what is kept."""
    return round(rate * 2**DRAW_BITS), 1 / (1 - rate) if rate < 1 else 0.0


def output_shape(spec: Spec, targets: int, edges: int) -> tuple[int, int]:
    if spec.output == "edges":
        return edges, spec.heads
    return targets, spec.channels * (spec.heads if spec.output == "concat" else 1)
