"""What is settled once for a configuration, so that a call checks only what can change."""

from collections.abc import Mapping
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor

from gat_sparse import backends
from gat_sparse.backends.interface import Operand, Spec
from gat_sparse.ops import operands

MOST_PLANS = 1024  # a schedule can change the dropout rate on every step

_kind_of, _shape_of = attrgetter("dtype", "device", "layout", "ndim"), attrgetter("shape")
_first, _rest = itemgetter(0), itemgetter(slice(1, None))
_plans: dict[tuple[Any, ...], "Plan"] = {}


class Plan:
    """The kernels for operands like `tensors`, unless there is a `misfit`."""

    def __init__(self, spec: Spec, tensors: Mapping[str, Tensor], needs: tuple[bool, ...], device: torch.device):
        self.names, self.misfit = tuple(tensors), operands.misfit(spec, tensors, device)
        if self.misfit is not None:
            return
        self.spec = spec = spec._replace(
            heads=int(spec.heads), channels=int(spec.channels), dtype=operands.output_dtype(spec, tensors)
        )
        described = {
            name: Operand(tensor.dtype, int(tensor.size(-1)), need)
            for (name, tensor), need in zip(tensors.items(), needs, strict=True)
        }
        self.kernels = backends.load(spec.backend).plan(spec, described)
        self.wanted = tuple(name for name in tensors if described[name].needs_grad)
        self.square = operands.reads_sources_as_targets(spec, tensors)

        # Picks each operand's number of rows from the graph's extents, followed by the parameters' own.
        self.parameter_rows = tuple(tensor.size(0) for tensor in tensors.values())
        self.row_places = [operands.ROWS.get(name, operands.SLOTS + 1 + k) for k, name in enumerate(tensors)]

        # First derivatives do not read these, so torch would let them change in place before the backward pass.
        unread = [name for name in tensors if name.endswith("bias")]
        if not any(name.startswith("x_") for name in self.wanted):
            unread += [name for name in tensors if name.endswith("_weight") and name != "edge_weight"]
        read = [name for name in tensors if name not in unread]
        self.held = unread + read
        self.unread, self.read = (list(map(self.names.index, names)) for names in (unread, read))  # their places


def find_plan(
    spec: Spec, tensors: Mapping[str, Tensor], needs: tuple[bool, ...], size: tuple[int, int], index: Tensor
) -> Plan:
    """`needs` says which operands need a gradient. `index` is on the edges' device, and ends in their number."""
    shapes = tuple(map(_shape_of, tensors.values()))
    key = spec, needs, index.device, *tensors, *map(_kind_of, tensors.values()), *map(_rest, shapes)
    plan = _plans.get(key)
    if plan is not None and (size[0] == size[1] or not plan.square):
        counts = operands.extents(spec, size, index.shape[-1]) + plan.parameter_rows
        if list(map(_first, shapes)) == list(map(counts.__getitem__, plan.row_places)):
            return plan

    plan = Plan(spec, tensors, needs, index.device)
    if plan.misfit is None:
        operands.check_rows(spec, tensors, size, index.shape[-1])
        if len(_plans) >= MOST_PLANS:
            _plans.clear()
        _plans[key] = plan
    return plan
