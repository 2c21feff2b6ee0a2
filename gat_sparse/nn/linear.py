"""Calling a layer's projections, with short cuts through their weights where nobody could tell."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import UninitializedParameter
from torch_geometric.nn import Linear

from gat_sparse.backends.scatter import check_linear, node_scores
from gat_sparse.private import ORDINARY, has_hooks, own_parameters

LINEARS = (Linear, torch.nn.Linear)


def plain_parameters(linear: Any) -> tuple[Tensor, Tensor | None] | None:
    """The weight and the bias, unless the projection is lazy, hooked, pruned, parametrised or wrapped."""
    if type(linear) not in LINEARS or has_hooks(linear):
        return None
    parameters = own_parameters(linear)
    weight: Any = parameters.get("weight")
    return (weight, parameters["bias"]) if type(weight) in ORDINARY and "bias" in parameters else None


def initialise(linear: Any, x: Tensor) -> bool:
    """Does now what a lazy projection would do when called. Returns whether it was lazy."""
    lazy = type(linear) is Linear and type(own_parameters(linear).get("weight")) is UninitializedParameter
    if lazy:
        linear.initialize_parameters(linear, (x,))
    return lazy


def project(linear: Module, x: Tensor, name: str = "x") -> Tensor:
    plain = plain_parameters(linear)
    if plain is None:
        return linear(x)
    check_linear(x, plain[0], name)
    return F.linear(x, *plain)


def project_joined(linear: Module, parts: list[Tensor], may_split: bool) -> Tensor:
    """`linear(cat(parts))` for parts of one shape. One output is up to three times as fast without the `cat`."""
    plain, first = plain_parameters(linear) if may_split else None, parts[0]
    # Half types would round each product, and only `cat` promotes.
    fits = first.element_size() >= 4 and all(part.dtype == first.dtype for part in parts)
    if plain is None or plain[1] is not None or plain[0].shape != (1, len(parts) * first.size(-1)) or not fits:
        return linear(torch.cat(parts, -1))
    products = [part @ weight for part, weight in zip(parts, plain[0].reshape(len(parts), -1), strict=True)]
    return sum(products[1:], products[0]).unsqueeze(-1)


def fold(linear: Module, att: Tensor, heads: int) -> Tensor | None:
    """The weight, [heads, features], that gives `att` dotted with each head of `linear(x)`, if there is one."""
    plain = plain_parameters(linear)
    if plain is None or plain[1] is not None or att.dtype != plain[0].dtype:
        return None
    weight = plain[0]
    return (weight.reshape(heads, -1, weight.size(1)) * att.unsqueeze(-1)).sum(-2).reshape(heads, -1).to(weight.dtype)


def edge_scores(linear: Module, attr: Tensor, att: Tensor, heads: int, channels: int) -> Tensor:
    return node_scores(project(linear, attr, "edge_attr").reshape(-1, heads, channels), att)
