"""Putting the layers of an existing model on the kernels."""

import warnings
from typing import Any, TypeVar

from torch.nn import Module
from torch_geometric import nn as pyg
from torch_geometric.nn.aggr import SumAggregation

from gat_sparse.deferred.forward import attach, is_attached
from gat_sparse.nn.base import AttentionConv
from gat_sparse.nn.dropout import adopt_dropout
from gat_sparse.nn.gat_conv import GATConv
from gat_sparse.nn.gatv2_conv import GATv2Conv
from gat_sparse.nn.transformer_conv import TransformerConv
from gat_sparse.ops.routing import check_backend
from gat_sparse.private import inspect_steps

Model = TypeVar("Model", bound=Module)

_REPLACEMENTS = {pyg.GATConv: GATConv, pyg.GATv2Conv: GATv2Conv, pyg.TransformerConv: TransformerConv}


def adopt(layer: Any, backend: str) -> None:
    """Changes the class of one of PyG's layers, and so keeps its parameters, hooks and mode."""
    layer.__class__ = _REPLACEMENTS[type(layer)]
    layer.backend = backend
    inspect_steps(layer)


def reason_to_skip(layer: Any) -> str | None:
    """Why `convert` does not rewrite this `MessagePassing` layer, if it does not."""
    if "forward" in vars(layer) and not is_attached(layer):
        return "its forward is replaced on the instance"
    if type(layer.aggr_module) is not SumAggregation and type(layer).aggregate is pyg.MessagePassing.aggregate:
        return f"aggr is {layer.aggr}, not a plain sum"
    return None


def convert(model: Model, backend: str = "auto") -> Model:
    """Speeds up the message-passing layers of `model`, in place. `summary` shows what became of each.

    PyG's `GATConv`, `GATv2Conv` and `TransformerConv` become ours. Any other layer that sums its messages
    keeps its class and code, and uses the kernels for the operations that are recognised. The modules and
    their parameters stay the same objects, so a live optimizer carries on. Warns if there is no such layer.
    """
    check_backend(backend)
    found = False
    for module in model.modules():
        if isinstance(module, pyg.GAT):
            adopt_dropout(module, backend)
        if type(module) in _REPLACEMENTS:
            adopt(module, backend)
        elif not isinstance(module, AttentionConv):
            if not isinstance(module, pyg.MessagePassing) or reason_to_skip(module) is not None:
                continue
            attach(module, backend)
        found = True
    if not found:
        warnings.warn("convert found no message-passing layer that sums its messages, and did nothing", stacklevel=2)
    return model
