"""Every private name of torch and PyG that the package relies on, and every difference between their releases.

tests/test_private.py pins the behaviour of each.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.nn import Module
from torch.nn.modules import module as torch_module
from torch_geometric.nn import GATConv, MessagePassing

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Releases.

COMPILES_KERNELS = torch.__version__ >= "2.10"  # earlier compilers cannot trace a layer whole, or tell it from export
HAS_RESIDUAL = "residual" in inspect.signature(GATConv.__init__).parameters  # from PyG 2.6
WAITS_FOR_DEVICE = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()  # an operator's tags

# What torch is doing to the current call.


def is_observed() -> bool:
    """Whether a compiler or a dispatch mode must see the call as one operator."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_recording() -> bool:
    """Whether operations are being recorded into a program that must run without this package."""
    # Under torch.compile, torch 2.11 takes `is_exporting()` to be true, so we read the flag behind it.
    return (COMPILES_KERNELS and torch.compiler._is_exporting_flag) or torch.jit.is_tracing()


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


outside_transforms = torch._C._DisableFuncTorch
TORCH_LIBRARY = torch._C.__file__  # symbols of its OpenMP runtime are found through it

# Tensors.

ORDINARY = frozenset([Tensor, torch.nn.Parameter])  # any other subclass may have no memory
version_of = attrgetter("_version")
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor


def has_values(tensor: Tensor) -> bool:
    """Whether Python can read the elements."""
    return not (tensor.is_meta or is_fake(tensor) or torch._C._functorch.is_batchedtensor(tensor))


def readable(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors as kernels read them: contiguous, with their values in memory."""
    if any(map(Tensor._is_zerotensor, tensors)) or any(map(Tensor.is_neg, tensors)):  # `sgn` gives the first kind
        tensors = [torch.empty_like(tensor).copy_(tensor) for tensor in tensors]
    return list(map(Tensor.contiguous, tensors))


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def standalone(fresh: Tensor) -> Tensor:
    """A tensor that nobody else holds, as one that is no view: an edit in place would cost a view its hooks."""
    return torch.ops.aten._unsafe_view(fresh, fresh.shape) if is_view(fresh) else fresh


def stored_indices(matrix: Tensor) -> Tensor:
    """Those of a COO matrix, coalesced or not."""
    return matrix._indices()


def expand_ptr(ptr: Tensor, columns: Tensor) -> Tensor:
    """The row of each entry of a CSR matrix."""
    return torch._convert_indices_from_csr_to_coo(ptr, columns, out_int32=columns.dtype == torch.int32)[0]


# CUDA. Their public forms cost as much as a launch.


def current_device() -> int:
    return torch._C._cuda_getDevice()


def current_stream_handle(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


# Modules.


def has_hooks(module: Module, or_global: bool = True) -> bool:
    """Whether a call of the module does more than its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or (or_global and _has_global_hooks())
    )


def _has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def own_parameters(module: Module) -> dict[str, Any]:
    """Looking one up here is ten times as fast as reading the attribute."""
    return module._parameters


def state_of(module: Module) -> tuple[list[Any], list[Any]]:
    """Live views of what a call depends on, beyond the module's plain attributes.

    The first hold its parameters and submodules, and theirs. The others change in length when a hook is
    registered or removed, or a submodule's `forward` is replaced.
    """
    children = [child for child in module._modules.values() if child is not None]
    members = [module._modules.values(), *(owner._parameters.values() for owner in (module, *children))]
    hooks = [value for name, value in vars(torch_module).items() if name.startswith("_global_") and "hooks" in name]
    for owner in (module, *children):
        hooks += [
            value
            for name, value in list(vars(owner).items())
            if name.endswith("ward_hooks") or name.endswith("ward_pre_hooks")
        ]
    return members, [registry for registry in hooks if isinstance(registry, dict)] + [vars(child) for child in children]


def thin_apply(function: Any) -> Callable[[Any, Any], Any]:
    """`function.apply(first, *tensors)` outside `torch.func`, without torch's Python around it."""
    apply = super(torch.autograd.Function, function).apply
    return lambda first, tensors: apply(first, *map(torch._C._functorch.unwrap_if_dead, tensors))


class _OwnPropagate:
    def __get__(self, _: Any, cls: Any) -> Any:
        return cls.propagate


@contextlib.contextmanager
def _as_if_generated(layer: Any) -> Iterator[None]:
    """PyG 2.5 generates code in the constructor, unless the steps look as if that had been done."""
    stand_in = SimpleNamespace(__module__=f"{layer.__module__}_{type(layer).__name__}")
    layer.__dict__.update(propagate=stand_in, edge_updater=stand_in)
    yield
    del layer.__dict__["propagate"], layer.__dict__["edge_updater"]


def _unpin(layer: Any) -> None:
    """PyG leaves its own `propagate` on a layer that has been explained."""
    pinned = getattr(layer.__dict__.get("propagate"), "__func__", None)
    if pinned in (type(layer).propagate, MessagePassing.propagate) or getattr(pinned, "__module__", "").endswith(
        "_propagate"
    ):
        del layer.propagate


class GeneralMessagePassing(MessagePassing):
    """Keeps the general `propagate`. PyG generates one for each class, which in a subclass ignores explainers."""

    propagate = MessagePassing.propagate
    _orig_propagate = _jinja_propagate = _OwnPropagate()

    def __init__(self, *arguments: Any, **options: Any) -> None:
        with _as_if_generated(self):
            super().__init__(*arguments, **options)

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        pass

    @property
    def explain(self) -> bool | None:
        return self._explain

    @explain.setter
    def explain(self, explain: bool | None) -> None:
        MessagePassing.explain.fset(self, explain)
        _unpin(self)

    def edge_updater(self, edge_index: Any, size: Any = None, **kwargs: Any) -> Tensor:
        """As in the generated code, `size` counts, and hooks get the arguments of `edge_update`."""
        found = self._collect(self._edge_user_args, edge_index, self._check_input(edge_index, size), kwargs)
        arguments = self.inspector.collect_param_data("edge_update", found)
        for hook in self._edge_update_forward_pre_hooks.values():
            edge_index, size, arguments = hook(self, (edge_index, size, arguments)) or (edge_index, size, arguments)
        out = self.edge_update(**arguments)
        for hook in self._edge_update_forward_hooks.values():
            changed = hook(self, (edge_index, size, arguments), out)
            out = out if changed is None else changed
        return out

    def _collect(self, args: Any, edge_index: Any, size: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """As in the generated code, a pair is (sources, targets) under either flow, and weights are no features."""
        collect = MessagePassing._collect  # `self` may be a `StandIn`, which `super` would refuse
        if self.flow == "target_to_source":
            kwargs = {name: value[::-1] if isinstance(value, tuple) else value for name, value in kwargs.items()}
        if isinstance(edge_index, Tensor) and edge_index.layout == torch.sparse_coo:
            # The general code marks the matrix as coalesced after using it, which autograd takes for an edit.
            values = edge_index.values()
            kwargs = (
                kwargs if kwargs.get("edge_attr") is not None or values.dim() == 1 else kwargs | {"edge_attr": values}
            )
            return collect(self, args, edge_index.indices().flip(0), size, kwargs) | {"adj_t": edge_index}
        found = collect(self, args, edge_index, size, kwargs)
        if kwargs.get("edge_attr", True) is None and getattr(found.get("edge_attr"), "ndim", 0) == 1:
            found["edge_attr"] = None
        return found

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        self._upgrade_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _upgrade_state(self, state_dict: dict[str, Any], prefix: str) -> None:
        """May edit torch's copy of a checkpoint before the layer and its submodules load from it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        inspect_steps(self)  # a pickle holds the signatures of the release that wrote it


def inspect_steps(layer: Any) -> None:
    """Makes a layer forget what `MessagePassing` recorded about the steps of another class or release."""
    _unpin(layer)
    blank = MessagePassing.__new__(type(layer))
    with _as_if_generated(blank):
        MessagePassing.__init__(blank)
    blank.explain = layer.explain
    for name in ("inspector", "_user_args", "_fused_user_args", "_edge_user_args"):
        setattr(layer, name, getattr(blank, name))


def has_step_hooks(layer: Any) -> bool:
    return bool(
        layer._propagate_forward_pre_hooks
        or layer._propagate_forward_hooks
        or layer._edge_update_forward_pre_hooks
        or layer._edge_update_forward_hooks
        or layer._message_forward_pre_hooks
        or layer._message_forward_hooks
        or layer._aggregate_forward_pre_hooks
        or layer._aggregate_forward_hooks
    )


def has_message_hooks(layer: Any) -> bool:
    return bool(layer._message_forward_hooks)


def has_explainer_hook(layer: Any) -> bool:
    """`AttentionExplainer` reads the attention through one."""
    modules = [getattr(hook, "__module__", None) or "" for hook in layer._message_forward_hooks.values()]
    return any(module.startswith("torch_geometric.explain") for module in modules)


def explainer_mask(layer: Any) -> Tensor | None:
    """The factor for each input edge's message."""
    mask = layer._edge_mask
    return mask.sigmoid() if mask is not None and layer._apply_sigmoid else mask


def swap_attention(layer: Any, attention: Tensor | None) -> Tensor | None:
    """Replaces the weights that PyG's `TransformerConv` holds during a call, where explainers read them."""
    held, layer._alpha = layer._alpha, attention
    return held


# The code with which `MessagePassing` gathers rows and passes them from step to step.

_PLUMBING = ("collect", "edge_collect", "_collect", "_lift", "_index_select", "_index_select_safe", "_check_input")
_STEPS = ("message", "explain_message", "aggregate", "message_and_aggregate", "update", "edge_update")
_GENERATED = ("_propagate", "_edge_updater")  # how the names of generated modules end


def is_plumbing(function: Any) -> bool:
    """Whether it is such code of PyG's or ours, and not a layer's own."""
    name, module = getattr(function, "__name__", None), getattr(function, "__module__", None) or ""
    if name not in ("propagate", "edge_updater", *_PLUMBING):
        return False
    is_generated = module.endswith(_GENERATED) and "CollectArgs" in function.__globals__
    return is_generated or module in (MessagePassing.__module__, __name__)


def own_plumbing(layer: Any) -> bool:
    return any(
        name in layer.__dict__ or (hasattr(type(layer), name) and not is_plumbing(getattr(type(layer), name)))
        for name in _PLUMBING
    )


class StandIn:
    """Takes a layer's place as `self` in that code, to intercept its gathers and steps. The layer is not touched."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.node_counts: list[Any] = [None, None]  # by row of `edge_index`, once the arguments are collected

    def gather(self, nodes: Tensor, index: Tensor) -> Any:
        raise NotImplementedError

    def step(self, method: Any) -> Any:
        raise NotImplementedError

    def gather_now(self, nodes: Tensor, index: Tensor) -> Tensor:
        return self.layer._index_select(nodes, index)

    def _index_select(self, nodes: Tensor, index: Tensor) -> Any:
        return self.gather(nodes, index)

    def _check_input(self, edge_index: Any, size: Any) -> list[Any]:
        self.node_counts = self.layer._check_input(edge_index, size)
        return self.node_counts

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.layer, name)
        if name in _PLUMBING:
            return found.__func__.__get__(self)
        return self.step(found) if name in _STEPS else found
