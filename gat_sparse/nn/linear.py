"""Calling a layer's projections, with short cuts through their weights where nobody could tell."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as torch_module
from torch_geometric.nn import Linear

from gat_sparse.backends.scatter import node_scores
from gat_sparse.ops import projection

Projection = tuple[Module | None, Tensor | None]


def has_hooks(module: Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def is_plain(linear: Module) -> bool:
    """False for lazy, hooked, pruned, parametrised and wrapped projections."""
    if type(linear) is not Linear or "forward" in linear.__dict__:
        return False
    return not (has_hooks(linear) or torch_module._has_any_global_hook())


def autocasts(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def check_input(linear: Linear, x: Tensor, name: str) -> None:
    weight = linear.weight
    if x.device != weight.device:
        raise ValueError(f"{name} is on {x.device}, but the layer is on {weight.device}")
    if x.dtype != weight.dtype and (not autocasts(x) or torch.float64 in (x.dtype, weight.dtype)):
        raise TypeError(f"{name} is {x.dtype}, but the layer is {weight.dtype}")
    if not torch.jit.is_tracing() and x.size(-1) != weight.size(1):
        raise ValueError(f"{name} has {x.size(-1)} features, but the layer expects {weight.size(1)}")


def project(linear: Module, x: Tensor, name: str = "x") -> Tensor:
    if not is_plain(linear):
        return linear(x)
    plain: Linear = linear
    check_input(plain, x, name)
    return F.linear(x, plain.weight, plain.bias)


def project_all(projections: list[Projection], fused: bool) -> list[Any]:
    """`linear(x)` for each pair, or None if either is None. A repeated pair is computed once."""
    wanted: list[tuple[Any, Tensor]] = []
    places = []
    for linear, x in projections:
        place = None
        if linear is not None and x is not None:
            place = next((k for k, (other, of) in enumerate(wanted) if other is linear and of is x), len(wanted))
            wanted += [(linear, x)] if place == len(wanted) else []
        places.append(place)
    found = _project_together(wanted) if fused and projection.available(wanted[0][1]) else {}
    results = [found[k] if k in found else project(linear, x) for k, (linear, x) in enumerate(wanted)]
    return [None if place is None else results[place] for place in places]


def _project_together(wanted: list[tuple[Any, Tensor]]) -> dict[int, Tensor]:
    """The plain projections of the first input, if our own products suit them."""
    x = wanted[0][1]
    linears = {k: linear for k, (linear, of) in enumerate(wanted) if of is x and is_plain(linear)}
    weights, biases = [linear.weight for linear in linears.values()], [linear.bias for linear in linears.values()]
    if not (linears and projection.suits(x, weights, biases)):
        return {}
    for linear in linears.values():
        check_input(linear, x, "x")
    return dict(zip(linears, projection.Project.apply(x, *weights, *biases), strict=True))


def project_to_scores(linear: Module, x: Tensor, att: Tensor, name: str) -> Tensor:
    """`att` dotted with each head of `linear(x)`, which is not built if `att` can be folded into the weight."""
    _, heads, channels = att.shape
    plain: Linear = linear
    if not is_plain(linear) or plain.bias is not None:
        return node_scores(linear(x).unflatten(-1, (heads, channels)), att)
    check_input(plain, x, name)
    folded = (plain.weight.unflatten(0, (heads, channels)) * att.view(heads, channels, 1)).sum(1)
    return F.linear(x, folded.to(plain.weight.dtype))


# Wider edge features are cheaper to project with one matrix product than edge by edge in a kernel.
NARROW_EDGE_FEATURES = 16


def edge_rows(linear: Module, attr: Tensor | None) -> tuple[str, Tensor | None, Tensor | None]:
    """The edge kind, `edge` and `edge_weight` that stand for `linear(attr)` in the fused operation."""
    if attr is None:
        return "none", None, None
    plain: Linear = linear
    if is_plain(linear) and plain.bias is None and 0 < attr.size(1) <= NARROW_EDGE_FEATURES:
        check_input(plain, attr, "edge_attr")
        return "features", attr, plain.weight.t()
    return "rows", project(linear, attr, "edge_attr"), None
