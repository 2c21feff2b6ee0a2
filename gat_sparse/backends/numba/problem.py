"""What a plan's kernels are written for, and where they keep each role's rows."""

from collections.abc import Mapping
from typing import Any

import torch

from gat_sparse.backends.interface import Operand, Spec, output_shape
from gat_sparse.backends.numba.emit import FLOAT32, FLOAT64, Number, Pointer
from gat_sparse.backends.numba.layout import Layout, Row

_ATTS = {"key": "att_source", "query": "att_target"}


class Problem:
    """`origin` says of value, key and query whether each is "given", "projected", "derived" from the value by
    head, or the "value" itself. `buffers` has the end and the width of each array that the forward pass fills.
    """

    def __init__(self, spec: Spec, operands: Mapping[str, Operand], has_few_edges: bool) -> None:
        self.spec, self.operands, self.score = spec, operands, spec.score
        is_double = any(operand.dtype == torch.float64 for operand in operands.values())
        self.dtype, self.element = (torch.float64, FLOAT64) if is_double else (torch.float32, FLOAT32)
        self.layout = layout = Layout(spec.heads, spec.channels, self.element)
        self.head_width, self.out_width = layout.groups * layout.period, output_shape(spec, 0, 0)[1]
        self.per_head, self.sums = spec.score is not None and spec.score.per_head, spec.output != "edges"
        self.features = operands["edge_features"].width if "edge_features" in operands else 0
        self.feature_layout = Layout(spec.heads, self.features or 1, self.element, layout)
        self.feature_route = self._route_features() if self.features else None
        # How many edges share a vector for their softmax. Fewer than four, or long rows, gain nothing by it.
        is_short = layout.vectors <= 4 and "edge" not in operands and self.feature_route in (None, "by head")
        self.batch = 4 if spec.softmax and is_short and layout.lanes >= 4 * layout.period and self.features <= 16 else 1
        self.wanted = [name for name, operand in operands.items() if operand.needs_grad]

        self.origin: dict[str, str] = {}
        for role in ("value", "key", "query") if spec.score is not None else ("value",):
            if role in operands or f"{role}_weight" in operands:
                self.origin[role] = "given" if role in operands else "projected"
            elif role != "value":
                self.origin[role] = "derived" if self.per_head else "value"
        # `delta` and a per-head query's gradient follow from two saved sums, or from a walk if that is cheaper.
        self.saves_sum = bool(self.wanted) and self.sums and spec.softmax and not (self.per_head and has_few_edges)
        self.sums_dout_dscore = self.saves_sum and self.per_head and self.needs_grad("query")

        # Each pass makes its own copy of given rows, since the caller's are kept anyway.
        self.copied = [role for role, origin in self.origin.items() if origin == "given" and not self._is_plain(role)]
        computed = [role for role, origin in self.origin.items() if origin in ("projected", "derived")]
        buffers = {role: (self.end(role), self.width(role)) for role in computed}
        self.sums_features = self.feature_route == "by target" and spec.edge_in_message
        if self.sums_features or self.saves_sum:
            buffers["sum"] = "targets", layout.width
        if self.sums_features:
            buffers["feature_sum"] = "targets", self.feature_layout.width
        if self.feature_route == "by target" and spec.score is not None:
            buffers["feature_query"] = "targets", self.feature_layout.width
        if self.sums_dout_dscore:
            buffers["dout_dscore"] = "targets", layout.width
        if spec.softmax and (self.wanted or not self.sums):
            buffers["statistics"] = "targets", 2 * self.head_width
        if self.features and spec.loops and spec.fill is not None:
            buffers["loop_features"] = "loops", self.features
        # Those of whole vectors come first, and so stay aligned.
        self.buffers = dict(sorted(buffers.items(), key=lambda item: -min(item[1][1] & -item[1][1], 16)))

    def _route_features(self) -> str:
        """Features are projected "by head" or "by edge", unless `features.py` can do that "by target"."""
        if self.score is None or self.score.is_linear:
            return "by target"
        return "by head" if self.per_head else "by edge"

    @staticmethod
    def end(role: str) -> str:
        return "sources" if role in ("value", "key") else "targets"

    def is_per_head(self, role: str) -> bool:
        return self.per_head and role != "value"

    def width(self, role: str) -> int:
        return self.head_width if self.is_per_head(role) else self.layout.width

    def vectors(self, role: str) -> int:
        return 1 if self.is_per_head(role) else self.layout.vectors

    def positions(self, role: str) -> Any:
        """Where each of the caller's columns is kept."""
        if role == "root" or self.is_per_head(role):
            return range(self.out_width if role == "root" else self.spec.heads)
        return self.layout.positions

    def edge_weight_shape(self) -> tuple[Any, int, int]:
        """Where its rows start, the step between their features, and the number of those, once it is packed."""
        if self.feature_route == "by head":
            return self.feature_layout.positions, self.feature_layout.width, 1
        return self.layout.positions, self.layout.width, self.features

    def _is_plain(self, role: str) -> bool:
        return self.head_width == self.spec.heads if self.is_per_head(role) else self.layout.is_plain

    def input_of(self, role: str) -> str:
        """The `x` of a projected role."""
        return "x_target" if self.end(role) == "targets" and "x_target" in self.operands else "x_source"

    def att_of(self, role: str) -> str:
        return _ATTS[role]

    def projected(self, x: str) -> list[str]:
        roles = ("value", "key", "query", "root")
        return [role for role in roles if f"{role}_weight" in self.operands and self.input_of(role) == x]

    def needs_grad(self, role: str) -> bool:
        origin = self.origin.get(role)
        if origin == "projected":
            return not {self.input_of(role), f"{role}_weight", f"{role}_bias"}.isdisjoint(self.wanted)
        if origin in ("derived", "value"):
            return self.needs_grad("value") or _ATTS[role] in self.wanted
        return role in self.wanted

    def row(self, role: str, rows: Pointer, node: Number, group: Number) -> Row:
        """One group of a node's row, in an array that is laid out for `role`."""
        if self.is_per_head(role):
            return self.layout.padded_per_head(rows + (node * self.head_width + group * self.layout.period))
        return self.layout.row(rows, node, group)
