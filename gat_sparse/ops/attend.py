"""The entry point that layers call."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

import gat_sparse.ops.library  # noqa: F401  (registers the operators)
from gat_sparse.backends.interface import Grouping, sum_dtype
from gat_sparse.backends.scatter import is_recording
from gat_sparse.graph import cache
from gat_sparse.graph.edges import Edges
from gat_sparse.graph.topology import check_indices
from gat_sparse.ops import passes, reference
from gat_sparse.ops.autograd import Attend
from gat_sparse.ops.problem import Inputs, Settings

_ORDINARY = (Tensor, torch.nn.Parameter, type(None))


def is_observed() -> bool:
    """Whether a compiler or a dispatch mode must see the call as one operator."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def check_dropout(dropout: float) -> None:
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be between 0 and 1, not {dropout}")


def checked(edges: Edges, backend: str, device: torch.device) -> Edges:
    """Raises `IndexError` for an index out of range. Call it before any operation that uses the indices.

    Traced code has no values to check. There the fused operator checks them, and torch's own do too.
    """
    if edges.source.device != device:
        raise ValueError(f"edge_index is on {edges.source.device}, but the features are on {device}")
    if torch.compiler.is_compiling():
        return edges
    if edges.topology is not None:
        edges.topology.claim()
        return edges
    source, target = edges.source, edges.target
    if backend == "scatter":
        symbolic = source.is_meta or is_fake(source) or is_recording() or is_observed()
        if not (symbolic or torch._C._functorch.is_batchedtensor(source)):
            check_indices(source, target, edges.size)
    elif not is_observed() and type(source) is Tensor:
        return edges._replace(topology=cache.look_up(backend, source, target, edges.size))
    return edges


def cpu_grouping(edges: Edges, attr: Tensor | None, backend: str) -> Grouping | None:
    """The grouping by target with self-loops, if Python can read it, and a kernel `attr`, right now."""
    if backend != "numba" or is_observed() or edges.topology is None or type(attr) not in _ORDINARY:
        return None
    return edges.topology.grouping(backend, False, True)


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

    `edges` must have been through `checked`.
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

    subclassed = any(type(tensor) not in _ORDINARY for tensor in inputs)  # such a tensor may have no memory
    if is_observed() or edges.topology is None or subclassed:
        arguments = *inputs, seed, *settings, edges.source, edges.target, *edges.size, training
        result, attention, *_ = torch.ops.gat_sparse.attend(*arguments)
    elif training:
        result, attention = Attend.apply(*inputs, seed, edges.topology, settings)
    else:
        result, attention, *_ = passes.forward(inputs, seed, edges.topology, settings, False)
    return result.to(dtype), None if settings.attention == "none" else attention
