"""The whole operation through the scatter path's functions, differentiable to any order."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gat_sparse import backends
from gat_sparse.backends import scatter
from gat_sparse.backends.interface import ROLES, Spec, sum_dtype
from gat_sparse.graph.edges import Edges
from gat_sparse.graph.loops import list_edges, loop_features
from gat_sparse.graph.topology import Topology
from gat_sparse.ops.operands import output_dtype
from gat_sparse.private import ORDINARY, is_batched_gradient, is_transforming, outside_transforms


def attend(spec: Spec, edges: Edges, tensors: Mapping[str, Tensor], kept: Tensor | None = None) -> Tensor:
    """`kept` is the dropout factor by edge id, if it is already drawn."""
    found: dict[str, Any] = dict(tensors)
    for role, end in ROLES.items():
        if f"{role}_weight" in found:
            x, weight = found[end if end in found else "x_source"], found[f"{role}_weight"]
            scatter.check_linear(x, weight, "x")
            found[role] = F.linear(x, weight, found.get(f"{role}_bias"))
    found = {name: scatter.widen(tensor) for name, tensor in found.items()}
    listed, edge_id = list_edges(edges, spec.loops)
    source, target, targets = listed.source.long(), listed.target.long(), edges.size[1]

    def by_head(rows: Tensor) -> Tensor:
        return rows.view(-1, spec.heads, spec.channels)

    def live(values: Tensor) -> Tensor:
        return values if edge_id is None else values[edge_id]

    value = by_head(found["value"]) if "value" in found else None
    edge = live(found["edge"]) if "edge" in found else None
    if "edge_features" in found:
        features = found["edge_features"]
        if spec.loops:
            filled = found["loop_features"] if spec.fill is None else loop_features(edges, features, spec.fill)
            features = torch.cat([features, filled])
        edge = F.linear(live(features), found["edge_weight"])

    weights = live(found["edge_logits"]) if "edge_logits" in found else None
    if spec.score is not None:
        shaped = (lambda scores: scores) if spec.score.per_head else by_head

        def of_nodes(role: str, att: str) -> Any:
            if role in found:
                return shaped(found[role])
            return scatter.node_scores(value, found[att]) if att in found and value is not None else value

        key, query = of_nodes("key", "att_source")[source], of_nodes("query", "att_target")[target]
        key = key if edge is None else key + shaped(edge)
        logits = scatter.logits_of(spec.score, key, query, found.get("att"), spec.constant)
        weights = logits if weights is None else logits + weights
    assert weights is not None
    if spec.softmax:
        weights = scatter.softmax_by(weights, target, targets, masked="edge_logits" in found)
    out = F.dropout(weights, spec.dropout) if kept is None else weights * live(kept)

    if spec.output != "edges":
        assert value is not None
        message = value[source] + by_head(edge) if spec.edge_in_message and edge is not None else value[source]
        out = scatter.sum_by(out.unsqueeze(-1) * message, target, targets)
        out = out.flatten(1) if spec.output == "concat" else out.mean(1)
        out = sum((found[name] for name in ("root", "bias") if name in found), out)
    return out.to(output_dtype(spec, tensors))


def is_needed(grad: Tensor) -> bool:
    """Whether this backward pass is itself differentiated, batched or on a subclass, which kernels cannot follow."""
    return torch.is_grad_enabled() or is_transforming() or type(grad) not in ORDINARY or is_batched_gradient(grad)


def dropout_factors(spec: Spec, topology: Topology, tensors: Mapping[str, Tensor]) -> Tensor | None:
    """Those of a fused call, by edge id."""
    if "seed" not in tensors:
        return None
    slots = topology.edges + (min(topology.size) if spec.loops else 0)
    with outside_transforms():
        ones = tensors["seed"].new_ones((slots, spec.heads), dtype=sum_dtype(spec.dtype))
        return backends.load(spec.backend).dropout(ones, tensors["seed"], spec.dropout, spec.heads)


def gradients(
    spec: Spec, topology: Topology, tensors: Mapping[str, Tensor], wanted: Sequence[str], grad: Tensor
) -> dict[str, Tensor]:
    """Those of a fused call, under the dropout mask that it drew."""
    edges, kept = Edges(*topology.ends(), topology.size), dropout_factors(spec, topology, tensors)

    def run(fresh: dict[str, Tensor]) -> Tensor:
        return attend(spec, edges, {**tensors, **fresh}, kept)

    # Aliases, or vjp, give each input its own partial derivative, even where one was computed from another.
    with torch.autocast(grad.device.type, enabled=False):
        if torch.is_grad_enabled() and not is_transforming():  # vjp refuses to run under hooks on saved tensors
            aliases = {name: tensors[name].view_as(tensors[name]).requires_grad_() for name in wanted}
            found = torch.autograd.grad(
                run(aliases), list(aliases.values()), grad, create_graph=True, allow_unused=True
            )
            return {
                name: torch.zeros_like(tensors[name]) if part is None else part
                for name, part in zip(wanted, found, strict=True)
            }
        return torch.func.vjp(run, {name: tensors[name] for name in wanted})[1](grad)[0]
