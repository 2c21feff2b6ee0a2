"""Which operands the kernels can take, and in what shapes."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from gat_sparse.backends.interface import ROLES, Spec, output_shape

# The first dimension of each operand that has one for the graph, by its place in `extents`.
SOURCES, TARGETS, EDGES, LOOPS, SLOTS = range(5)
ROWS = {"value": SOURCES, "key": SOURCES, "x_source": SOURCES, "query": TARGETS, "x_target": TARGETS}
ROWS |= {"edge_features": EDGES, "loop_features": LOOPS, "edge": SLOTS, "edge_logits": SLOTS}


def extents(spec: Spec, size: tuple[int, int], edges: int) -> tuple[int, ...]:
    loops = min(size) if spec.loops else 0
    return *size, edges, loops, edges + loops


def output_dtype(spec: Spec, tensors: Mapping[str, Tensor]) -> torch.dtype:
    """Edge features have no say, since autocast would have lowered their projection."""
    dtypes = [tensor.dtype for name, tensor in tensors.items() if not name.startswith(("edge", "loop", "seed"))]
    return spec.dtype or functools.reduce(torch.promote_types, dtypes or [tensors["edge_logits"].dtype])


def reads_sources_as_targets(spec: Spec, names: Collection[str]) -> bool:
    """Whether a target's row is taken from the source of the same number."""
    projects = "query_weight" in names or "root_weight" in names
    has_query = spec.score is None or "query" in names or "query_weight" in names
    return not has_query or (projects and "x_target" not in names)


def _shapes(spec: Spec, tensors: Mapping[str, Tensor]) -> dict[str, tuple[Any, ...]]:
    """The shape of each operand that this call must have. None stands for the graph's count."""

    def features(*names: str) -> int:
        return next((tensors[name].size(-1) for name in names if name in tensors and tensors[name].dim()), 0)

    score, width, att = spec.score, spec.heads * spec.channels, (1, spec.heads, spec.channels)
    scored = spec.heads if score is not None and score.per_head else width
    widths = {"value": width, "key": scored, "query": scored, "root": output_shape(spec, 0, 0)[1]}
    given = {role for role in ROLES if role in tensors or f"{role}_weight" in tensors}
    roles = set() if spec.output == "edges" else {"value"} | (given & {"root"})
    shapes: dict[str, tuple[Any, ...]] = {"seed": (1,)} if spec.dropout else {}
    if score is not None:
        for role, name in (("key", "att_source"), ("query", "att_target")):
            roles.add(role if role in given else "value")
            if role not in given and score.per_head:
                shapes[name] = att
        if score.has_att:
            shapes["att"] = att
    for role in ROLES:
        if role in roles and f"{role}_weight" in tensors:
            end = ROLES[role] if ROLES[role] in tensors else "x_source"
            shapes[end], shapes[f"{role}_weight"] = (None, features(end)), (widths[role], features(end))
            if f"{role}_bias" in tensors:
                shapes[f"{role}_bias"] = (widths[role],)
        elif role in roles and role != "root":
            shapes[role] = None, widths[role]

    if "edge_features" in tensors:
        count = features("edge_features")
        shapes["edge_features"], shapes["edge_weight"] = (None, count), (scored, count)
        if spec.loops and spec.fill is None:
            shapes["loop_features"] = None, count
    elif "edge" in tensors:
        shapes["edge"] = None, scored
    if score is None or "edge_logits" in tensors:
        shapes["edge_logits"] = None, spec.heads
    if "bias" in tensors and spec.output != "edges":
        shapes["bias"] = (widths["root"],)
    return shapes


def _is_sound(spec: Spec, names: Collection[str]) -> bool:
    has_edge, per_head = "edge" in names or "edge_features" in names, spec.score is not None and spec.score.per_head
    return (
        min(spec.heads, spec.channels) > 0
        and 0 <= spec.dropout <= 1
        and not (spec.score is not None and per_head and spec.score.has_att)
        and spec.output in (("concat", "mean") if spec.loops else ("concat", "mean", "edges"))
        and spec.fill in (None, "add", "mean")
        and not (spec.edge_in_message and (per_head or spec.output == "edges"))
        and not (has_edge and spec.score is None and not spec.edge_in_message)
    )


def misfit(spec: Spec, tensors: Mapping[str, Tensor], device: torch.device) -> str | None:
    """Why the kernels cannot take these operands on any graph, if they cannot."""
    shapes = _shapes(spec, tensors)
    if not _is_sound(spec, tensors) or set(shapes) != set(tensors):
        return f"no kernel has the operands {list(tensors)} and these settings"
    for name, tensor in tensors.items():
        shape = shapes[name]
        skip = int(shape[0] is None)
        if tensor.dim() != len(shape) or tensor.shape[skip:] != shape[skip:] or shape[-1] == 0:
            return f"{name} has shape {list(tensor.shape)}"
        if tensor.device != device or tensor.layout != torch.strided:
            return f"{name} is not a dense tensor on {device}"
        if name == "seed":
            fits = tensor.dtype == torch.int64
        elif name.startswith(("x_", *(f"{role}_" for role in ROLES))):
            fits = spec.backend == "numba" and tensor.dtype in (torch.float32, torch.float64)
            fits = fits and tensor.dtype == tensors.get("x_source", tensors.get("x_target", tensor)).dtype
        else:
            fits = tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
            fits = fits or (tensor.dtype == torch.float64 and spec.backend == "numba")
        if not fits:
            return f"{name} is {tensor.dtype}"
    return None


def check_rows(spec: Spec, tensors: Mapping[str, Tensor], size: tuple[int, int], edges: int) -> None:
    """A hook or an adapter can make a projection return anything."""
    counts = extents(spec, size, edges)
    for name, tensor in tensors.items():
        if name in ROWS and tensor.size(0) != counts[ROWS[name]]:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but {counts[ROWS[name]]} rows are needed")
    if reads_sources_as_targets(spec, tensors) and size[0] != size[1]:
        raise ValueError(f"{size[0]} sources cannot stand in for {size[1]} targets")
