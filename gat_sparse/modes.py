"""What torch is doing to the current call, and whether a tensor is one that kernels can read."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

ORDINARY = (Tensor, torch.nn.Parameter, type(None))  # any other subclass may have no memory


def is_observed() -> bool:
    """Whether a compiler or a dispatch mode must see the call as one operator."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_recording() -> bool:
    """Whether operations are being recorded into a program that must run without this package."""
    # Under torch.compile, torch 2.11 takes `is_exporting()` to be true, so we read the flag behind it.
    return torch.compiler._is_exporting_flag or torch.jit.is_tracing()
