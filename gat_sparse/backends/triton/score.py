"""Makes a `Score`'s plain functions callable from kernels."""

import functools
import hashlib
import inspect
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import triton
import triton.language as tl

from gat_sparse.backends.triton.tiles import Tile
from gat_sparse.scores import Score


def _where(condition: Tile, chosen: Tile, other: Tile) -> Tile:
    return tl.where(condition, chosen, other)


def _leaky_relu(values: Tile, slope: Tile) -> Tile:
    return tl.where(values > 0, values, values * slope)


@dataclass(frozen=True)
class JitScore:
    """A score's functions, and the `ops` that they are given."""

    digest: str  # Triton's disk cache does not follow a call through a constant, but it does read the repr
    per_head: bool
    term: Any = field(repr=False)
    logit: Any = field(repr=False)
    derivative: Any = field(repr=False)
    where: Any = field(repr=False)
    leaky_relu: Any = field(repr=False)

    @property
    def ops(self) -> Any:
        return self if triton.knobs.runtime.interpret else tl.constexpr(self)


def _jit(function: Any) -> Any:
    """Triton looks annotations up among a function's globals, and takes only its own types."""
    scope = {**function.__globals__, "tl": tl, "Lanes": Tile, "Any": Tile}
    return triton.jit(FunctionType(function.__code__, scope, closure=function.__closure__))


@functools.cache
def jit_score(score: type[Score]) -> JitScore:
    functions: list[Any] = [score.term, score.logit, score.derivative, _where, _leaky_relu]
    digest = hashlib.sha256("".join(map(inspect.getsource, functions)).encode()).hexdigest()[:16]
    return JitScore(digest, score.per_head, *map(_jit, functions))
