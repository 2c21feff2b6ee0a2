"""What one attention call computes."""

from typing import NamedTuple

import torch
from torch import Tensor


class Inputs(NamedTuple):
    """The differentiable inputs. `backends.interface.Buffers` says what each holds."""

    value: Tensor
    key: Tensor | None = None
    query: Tensor | None = None
    att: Tensor | None = None
    att_target: Tensor | None = None
    edge: Tensor | None = None
    edge_weight: Tensor | None = None
    bias: Tensor | None = None


class Settings(NamedTuple):
    """`score` and `edge_kind` are as in `backends.interface.Spec`."""

    backend: str
    score: str
    edge_kind: str
    heads: int
    slope: float
    dropout: float
    loops: bool
    attention: str  # which weights to return, by position: "none", "dropped" or "undropped"
    dtype: torch.dtype  # of the output
