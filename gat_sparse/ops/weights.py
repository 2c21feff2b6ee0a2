"""Attention whose weights the caller sees, with the output depending on them."""

import torch
from torch import Tensor

from gat_sparse.backends.interface import Spec, sum_dtype
from gat_sparse.graph.edges import Edges
from gat_sparse.ops.attend import attend
from gat_sparse.ops.operands import output_dtype


def expose(weights: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The weights in `dtype`, and in full precision again but as a function of those."""
    shown = weights.to(dtype)
    return shown, weights if shown is weights else shown + (weights - shown).detach()


def attend_in_two_steps(spec: Spec, edges: Edges, tensors: dict[str, Tensor], dropped: bool) -> tuple[Tensor, Tensor]:
    """The output, and the weights after dropout if `dropped`, or else before it. Loops must be listed."""
    scored = {name: tensor for name, tensor in tensors.items() if name != "bias"}
    if "key" in scored and "query" in scored:
        del scored["value"]
    dtype = output_dtype(spec, scored)
    first = spec._replace(output="edges", edge_in_message=False, dropout=spec.dropout * dropped, dtype=sum_dtype(dtype))
    shown, weights = expose(attend(first, edges, scored), dtype)

    names = ("value", "bias", "edge", "edge_features", "edge_weight") if spec.edge_in_message else ("value", "bias")
    summed = {name: tensors[name] for name in names if name in tensors}
    dropout, dtype = spec.dropout * (not dropped), output_dtype(spec, tensors)
    second = spec._replace(score=None, softmax=False, dropout=dropout, dtype=dtype)
    return attend(second, edges, {**summed, "edge_logits": weights}), shown
