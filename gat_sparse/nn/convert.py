"""Swapping PyG's attention layers for ours inside an existing model."""

import warnings
from typing import Any, TypeVar

from torch.nn import Module
from torch_geometric import nn as pyg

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


def convert(model: Model, backend: str = "auto") -> Model:
    """Turns each of PyG's `GATConv`, `GATv2Conv` and `TransformerConv` in `model` into ours, in place.

    The modules and their parameters stay the same objects, so a live optimizer carries on. A subclass
    may compute something else, so it is left alone, with a warning that names it.
    """
    check_backend(backend)
    skipped = []
    for name, module in model.named_modules():
        if type(module) in _REPLACEMENTS:
            adopt(module, backend)
        elif isinstance(module, pyg.GAT):
            adopt_dropout(module, backend)
        elif isinstance(module, tuple(_REPLACEMENTS)) and not isinstance(module, AttentionConv):
            skipped.append(f"{name or 'the model'} ({type(module).__name__})")
    if skipped:
        warnings.warn(f"convert left these subclasses of PyG's layers alone: {', '.join(skipped)}", stacklevel=2)
    return model
