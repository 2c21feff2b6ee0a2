"""Showing which layers of a model run on the kernels."""

import contextlib
from typing import Any

import torch
from torch.nn import Module
from torch_geometric.nn import MessagePassing

from gat_sparse.deferred.forward import is_attached
from gat_sparse.deferred.run import Report, reports
from gat_sparse.nn.base import AttentionConv
from gat_sparse.nn.convert import reason_to_skip
from gat_sparse.ops.routing import Choice


def _describe(layer: Any, report: Report, choice: Choice | None) -> str:
    if choice is not None and choice.backend != "scatter":
        return f"fused, on {choice.backend}"
    if choice is None and not is_attached(layer):
        return f"unchanged: {reason_to_skip(layer) or 'it is not converted'}"
    reasons = "; ".join(dict.fromkeys([*([choice.reason] if choice else []), *report.reasons]))
    if not report.kernels:
        return f"unchanged: {reasons or 'none of its operations was recognised'}"
    return f"partly fused: {reasons}" if reasons else "fused: it stores at most scores for each edge"


def summary(model: Module, /, *inputs: Any, **options: Any) -> None:
    """Calls `model` once, without gradients, and prints a line for each message-passing layer.

    A line says whether the layer was fused, partly fused or unchanged in that call, and why.
    """
    layers = {name: module for name, module in model.named_modules() if isinstance(module, MessagePassing)}
    called: dict[int, Choice | None] = {}
    found: dict[int, Report] = {}

    def note_call(layer: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        is_ours = isinstance(layer, AttentionConv)
        called[id(layer)] = layer.choose_backend(arguments[0] if arguments else named["x"]) if is_ours else None

    with contextlib.ExitStack() as stack, torch.no_grad():
        stack.callback(reports.reset, reports.set(found))
        for layer in layers.values():
            stack.enter_context(layer.register_forward_pre_hook(note_call, with_kwargs=True))
        model(*inputs, **options)

    for name, layer in layers.items():
        was_called = id(layer) in called or id(layer) in found
        text = _describe(layer, found.get(id(layer), Report()), called.get(id(layer))) if was_called else "not called"
        print(f"{name or 'the model'} ({type(layer).__name__}): {text}")
    if not layers:
        print("the model has no message-passing layers")
