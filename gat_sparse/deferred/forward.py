"""Attaches rewriting to one layer, whose class, parameters and checkpoints stay as they are."""

from typing import Any

import torch

from gat_sparse.deferred.run import start
from gat_sparse.private import is_recording


class Forward:
    """A layer's `forward`. It refers to the layer, so pickles and deep copies get their own."""

    def __init__(self, layer: Any, backend: str) -> None:
        self.layer, self.backend = layer, backend

    @property
    def __wrapped__(self) -> Any:
        """The class's `forward`, where `inspect.signature` looks for it."""
        return type(self.layer).forward.__get__(self.layer)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__code__", "__name__"):  # `torch.export` reads these
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *arguments: Any, _copy_: Any = None, **options: Any) -> Any:
        layer = self.layer if _copy_ is None else _copy_
        if not (torch.compiler.is_compiling() or is_recording()):
            run = start(layer, self.backend, (*arguments, *options.values()))
            if run is not None:
                return run.real(run.call(type(layer).forward.__get__(layer), *arguments, **options))
        return type(layer).forward(layer, *arguments, **options)

    def detach(self) -> Any:
        """Gives the layer back as it was. TorchScript asks for that, since it compiles the source itself."""
        layer = self.layer
        del layer.forward, layer.__prepare_scriptable__
        vars(layer).pop("_rebinding").remove()
        return layer


def _rebind(layer: Any, arguments: Any, options: dict[str, Any]) -> Any:
    """A shallow copy, such as a replica of `DataParallel`, must not run the layer that it was copied from."""
    forward = layer.forward
    if not isinstance(forward, Forward) or forward.layer is layer:
        return None
    if not torch.compiler.is_compiling():
        _set_forward(layer, forward.backend)
    return arguments, {**options, "_copy_": layer}  # torch looked up `forward` before it ran this hook


def _set_forward(layer: Any, backend: str) -> None:
    layer.forward = Forward(layer, backend)
    layer.__prepare_scriptable__ = layer.forward.detach


def is_attached(layer: Any) -> bool:
    return type(vars(layer).get("forward")) is Forward


def attach(layer: Any, backend: str) -> None:
    if not is_attached(layer):
        layer._rebinding = layer.register_forward_pre_hook(_rebind, with_kwargs=True)
    _set_forward(layer, backend)
