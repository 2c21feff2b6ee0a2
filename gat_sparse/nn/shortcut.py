"""Lets a layer skip the choice of route and operands, for as long as nothing that decided them has changed."""

from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from gat_sparse.backends.interface import Spec
from gat_sparse.graph.edges import check_edges, read_edges
from gat_sparse.graph.graph import Graph
from gat_sparse.graph.topology import LIMIT
from gat_sparse.ops.attend import attend
from gat_sparse.private import ORDINARY, is_recording, is_transforming, state_of

_ARRAYS = {Tensor, np.ndarray}
_kind_of, _requires_grad = attrgetter("dtype", "device", "layout", "ndim"), attrgetter("requires_grad")


class Shortcut:
    """A call on one `x`, without edge features, whose other operands were all parameters of the layer."""

    def __init__(self, layer: Any, spec: Spec, tensors: dict[str, Tensor], x: Tensor) -> None:
        self.spec, self.reverse = spec, layer.flow == "target_to_source"
        self.operands: dict[str, Any] = {**tensors, "x_source": None}
        self._parameters = [tensor for name, tensor in tensors.items() if name != "x_source"]
        self._children = list(layer.children())
        self._members, self._registries = state_of(layer)
        # Holding them keeps their ids from being reused.
        self._held = [value for value in list(self._values(layer)) if type(value) is not Shortcut]
        self._state = None  # other threads can see this object before it has a state, of which it is a part
        layer.__dict__["_shortcut"] = self
        self._state = self._read_state(layer, x)

    def __deepcopy__(self, _: Any) -> None:
        """A parametrised layer is copied without its `__getstate__`."""

    def _values(self, layer: Any) -> Any:
        return chain(layer.__dict__.values(), *self._members)

    def _read_state(self, layer: Any, x: Tensor) -> Any:
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), is_transforming(), is_recording()
        objects = *map(id, self._values(layer)), *map(len, self._registries), *map(_requires_grad, self._parameters)
        return modes, objects, _kind_of(x), type(layer), layer._steps(), *map(type, self._children)

    def take(self, layer: Any, x: Any, adjacency: Any) -> Tensor | None:
        """The output, unless this call may differ from the remembered one."""
        if type(x) not in ORDINARY or self._read_state(layer, x) != self._state:
            return None
        nodes, is_dense = x.size(0), type(adjacency) is Tensor and adjacency.layout == torch.strided
        if not (adjacency.numel() + nodes < LIMIT if is_dense else type(adjacency) is Graph):
            return None
        edges = read_edges(adjacency, nodes, nodes, self.reverse)[0]
        return attend(self.spec, check_edges(edges, "numba", x.device), {**self.operands, "x_source": x})


def remember(layer: Any, spec: Spec, tensors: dict[str, Tensor], x: Tensor) -> None:
    """Makes a shortcut if one can follow the layer. A subclass may compute its attributes, and arrays change unseen."""
    is_own = all(type(tensor) is Parameter or name == "x_source" for name, tensor in tensors.items())
    if (
        is_own
        and "x_source" in tensors
        and "_stock_steps" in vars(type(layer))
        and not _ARRAYS.intersection(map(type, list(vars(layer).values())))
    ):
        Shortcut(layer, spec, tensors, x)
