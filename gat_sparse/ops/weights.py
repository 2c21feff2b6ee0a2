"""Attention whose weights the caller sees, with the output depending on them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gat_sparse.backends.interface import ROLES, Spec, sum_dtype
from gat_sparse.graph.edges import Edges
from gat_sparse.ops.attend import attend
from gat_sparse.ops.operands import output_dtype
from gat_sparse.private import is_observed


def expose(weights: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The weights in `dtype`, and in full precision again but as a function of those."""
    shown = weights.to(dtype)
    return shown, weights if shown is weights else shown + (weights - shown).detach()


def _pick(tensors: dict[str, Tensor], roles: Sequence[str], others: Sequence[str]) -> dict[str, Tensor]:
    names = [*others, *(role + part for role in roles for part in ("", "_weight", "_bias"))]
    names += [ROLES[role] if ROLES[role] in tensors else "x_source" for role in roles if f"{role}_weight" in tensors]
    return {name: tensor for name, tensor in tensors.items() if name in names}


def attend_in_two_steps(spec: Spec, edges: Edges, tensors: dict[str, Tensor], dropped: bool) -> tuple[Tensor, Tensor]:
    """The output, and the weights after dropout if `dropped`, or else before it. Loops must be listed."""
    of_edges = ("edge", "edge_features", "edge_weight")
    roles = ("key", "query") if "key" in tensors or "key_weight" in tensors else ("value", "query")
    scored = _pick(tensors, roles, ("att", "att_source", "att_target", *of_edges))
    dtype = output_dtype(spec, scored)
    first = spec._replace(output="edges", edge_in_message=False, dropout=spec.dropout * dropped, dtype=sum_dtype(dtype))
    shown, weights = expose(attend(first, edges, scored), dtype)
    is_exact = not (spec.dropout or is_observed())  # two steps round differently, and asking should change no bit
    if is_exact and not torch.is_grad_enabled():
        return attend(spec, edges, tensors), shown

    summed = _pick(tensors, ("value", "root"), ("bias", *of_edges) if spec.edge_in_message else ("bias",))
    dropout, dtype = spec.dropout * (not dropped), output_dtype(spec, tensors)
    second = spec._replace(score=None, softmax=False, dropout=dropout, dtype=dtype)
    out = attend(second, edges, {**summed, "edge_logits": weights})
    if is_exact:
        with torch.no_grad():
            out.copy_(attend(spec, edges, tensors))
    return out, shown
