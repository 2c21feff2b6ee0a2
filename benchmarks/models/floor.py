"""A model with attention's edge work taken out. Its node projections stay, as PyG runs them."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import GATConv, GATv2Conv, TransformerConv


def _projections(conv: Any, sources: Tensor, targets: Tensor) -> list[Tensor]:
    if isinstance(conv, TransformerConv):
        return [conv.lin_query(targets), conv.lin_key(sources), conv.lin_value(sources)]
    if isinstance(conv, GATv2Conv):
        left, right = conv.lin_l, conv.lin_r
    else:
        left, right = (conv.lin_src, conv.lin_dst) if conv.lin is None else (conv.lin, conv.lin)
    return [left(sources)] if left is right and sources is targets else [left(sources), right(targets)]


def _forward(conv: Any, x: Any, *_edges: Any, **_options: Any) -> Tensor:
    sources, targets = (x, x) if isinstance(x, Tensor) else x
    # Summing the projections, cut or padded to the targets, keeps each one in the backward pass.
    fitted = [
        rows if len(rows) == len(targets) else F.pad(rows, (0, 0, 0, len(targets) - len(rows)))
        for rows in _projections(conv, sources, targets)
    ]
    out = functools.reduce(torch.add, fitted)
    if not conv.concat:
        out = out.view(-1, conv.heads, conv.out_channels).mean(1)
    if not isinstance(conv, TransformerConv):
        out = out if conv.res is None else out + conv.res(targets)
        return out if conv.bias is None else out + conv.bias
    if not conv.root_weight:
        return out
    skip = conv.lin_skip(targets)
    if conv.lin_beta is None:
        return out + skip
    return out.lerp(skip, conv.lin_beta(torch.cat([out, skip, out - skip], 1)).sigmoid())


def remove_edge_work(model: Module) -> None:
    for module in model.modules():
        if type(module) in (GATConv, GATv2Conv, TransformerConv):
            module.forward = functools.partial(_forward, module)
