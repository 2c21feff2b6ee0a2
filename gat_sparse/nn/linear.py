"""Calling a layer's projections, with short cuts through their weights where nobody could tell."""

from collections.abc import Iterable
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


def check_input(weight: Tensor, x: Tensor, name: str) -> None:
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
    check_input(plain.weight, x, name)
    return F.linear(x, plain.weight, plain.bias)


def project_all(projections: list[Projection], fused: bool) -> list[Any]:
    """`linear(x)` for each pair, or None if either is None. A repeated pair is computed once."""
    results: list[Any] = [None] * len(projections)
    for k, (linear, x) in enumerate(projections):
        if linear is None or x is None or results[k] is not None:
            continue
        places = [j for j in range(k, len(projections)) if projections[j][1] is x and results[j] is None]
        if fused and is_plain(linear) and projection.available(x):
            found = _project_alike([projections[j][0] for j in places], x)
        else:
            found = [(linear, project(linear, x))]
        for done, out in found:
            for j in places:
                if projections[j][0] is done:
                    results[j] = out
    return results


def _project_alike(linears: list[Any], x: Tensor) -> Iterable[tuple[Module, Tensor]]:
    """Applies the first together with the other plain ones of its shape."""
    first = linears[0]
    alike, weights, biases = [first], [first.weight], [] if first.bias is None else [first.bias]
    check_input(weights[0], x, "x")
    for linear in linears[1:]:
        if linear not in alike and is_plain(linear):
            weight, bias = linear.weight, linear.bias
            if weight.shape == weights[0].shape and (bias is None) == (len(biases) == 0):
                alike.append(linear)
                weights.append(weight)
                biases += [] if bias is None else [bias]
    return zip(alike, projection.project(x, weights, biases), strict=True)


def project_to_scores(linear: Module, x: Tensor, att: Tensor, name: str, fused: bool) -> Tensor:
    """`att` dotted with each head of `linear(x)`, which is not built if `att` can be folded into the weight."""
    _, heads, channels = att.shape
    plain: Linear = linear
    if not is_plain(linear) or plain.bias is not None:
        return node_scores(linear(x).unflatten(-1, (heads, channels)), att)
    check_input(plain.weight, x, name)
    folded = (plain.weight.unflatten(0, (heads, channels)) * att.view(heads, channels, 1)).sum(1).to(plain.weight.dtype)
    return projection.project(x, [folded], [])[0] if fused and projection.available(x) else F.linear(x, folded)


# Wider edge features are cheaper to project with one matrix product than edge by edge in a kernel.
NARROW_EDGE_FEATURES = 16


def edge_rows(linear: Module, attr: Tensor | None) -> tuple[str, Tensor | None, Tensor | None]:
    """The edge kind, `edge` and `edge_weight` that stand for `linear(attr)` in the fused operation."""
    if attr is None:
        return "none", None, None
    plain: Linear = linear
    if is_plain(linear) and plain.bias is None and 0 < attr.size(1) <= NARROW_EDGE_FEATURES:
        check_input(plain.weight, attr, "edge_attr")
        return "features", attr, plain.weight.t()
    return "rows", project(linear, attr, "edge_attr"), None
