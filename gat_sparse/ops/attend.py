"""The entry point that layers call."""

import torch
from torch import Tensor

import gat_sparse.ops.library  # noqa: F401  (registers the operators)
from gat_sparse.backends.interface import sum_dtype
from gat_sparse.graph.edges import Edges
from gat_sparse.modes import ORDINARY, is_observed
from gat_sparse.ops import passes, reference
from gat_sparse.ops.autograd import Attend
from gat_sparse.ops.problem import Inputs, Settings


def check_dropout(dropout: float) -> None:
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be between 0 and 1, not {dropout}")


def _check_shapes(inputs: Inputs, edges: Edges, settings: Settings) -> None:
    """The last line of defence: a hook or an adapter can make a projection return anything."""
    (sources, targets), heads = edges.size, settings.heads
    width = max(1, inputs.value.size(-1) // heads) * heads
    per_node = heads if settings.score == "additive" else width
    slots = edges.source.size(0) + (min(sources, targets) if settings.loops else 0)
    edge_dim = per_node if inputs.edge_weight is None else inputs.edge_weight.size(0)
    att = 1, heads, width // heads
    shapes = (
        (sources, width),
        (sources, per_node),
        (targets, per_node),
        att,
        att,
        (slots, edge_dim),
        (edge_dim, width),
        (width,),
    )
    device = edges.source.device
    for name, tensor, shape in zip(Inputs._fields, inputs, shapes, strict=True):
        if tensor is not None:
            if tensor.shape != shape:
                raise ValueError(f"the attention's {name} has shape {list(tensor.shape)}, not {list(shape)}")
            if tensor.device != device:
                raise ValueError(f"the attention's {name} is on {tensor.device}, but edge_index is on {device}")
            if not tensor.is_floating_point() or tensor.layout != torch.strided:
                raise TypeError(f"the attention's {name} must be dense and floating-point, not {tensor.dtype}")


def attend(inputs: Inputs, edges: Edges, settings: Settings) -> tuple[Tensor, Tensor | None]:
    """The aggregate, of shape [targets, heads * channels], and the attention by position if asked for.

    `edges` must have been through `lookup.checked`.
    """
    _check_shapes(inputs, edges, settings)
    if settings.backend == "scatter":
        return reference.attend(inputs, edges, settings)

    dtype = settings.dtype
    if settings.backend == "numba":  # its kernels have one precision
        wide = sum_dtype(inputs.value.dtype)
        inputs = Inputs._make(
            [tensor if tensor is None or tensor.dtype == wide else tensor.to(wide) for tensor in inputs]
        )
        settings = settings if dtype == wide else settings._replace(dtype=wide)
    seed = None
    if settings.dropout > 0:
        seed = torch.randint(2**63 - 1, (1,), device=inputs.value.device)
    training = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)

    subclassed = any(type(tensor) not in ORDINARY for tensor in inputs)
    if is_observed() or edges.topology is None or subclassed:
        arguments = *inputs, seed, *settings, edges.source, edges.target, *edges.size, training
        result, attention, *_ = torch.ops.gat_sparse.attend(*arguments)
    elif training:
        result, attention = Attend.apply(*inputs, seed, edges.topology, settings)
    else:
        result, attention, *_ = passes.forward(inputs, seed, edges.topology, settings, False)
    return result.to(dtype), None if settings.attention == "none" else attention
