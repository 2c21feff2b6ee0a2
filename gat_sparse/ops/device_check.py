"""Whether the Triton kernels work on a device. Being installed does not show that.

Triton also needs a C compiler, Python's headers, libcuda, a cache that it can write, and a card and a driver that
its release can target.
"""

import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from gat_sparse import backends
from gat_sparse.backends.interface import KernelError, Spec
from gat_sparse.graph.edges import Edges
from gat_sparse.graph.topology import Topology
from gat_sparse.ops import reference
from gat_sparse.ops.plan import Plan
from gat_sparse.private import constant_when_compiled
from gat_sparse.scores import Additive

NODES, EDGES, HEADS, CHANNELS = 40, 900, 8, 8
TOLERANCE = 1e-4  # of a tensor's largest value; fp32 is about a hundred times closer

_faults: dict[torch.device, str | None] = {}  # what the first use found
_given_up: dict[torch.device, str] = {}  # where "auto" takes the scatter path, and why
_lock = threading.RLock()


@constant_when_compiled
def obstacle(device: torch.device, is_auto: bool) -> str | None:
    """Why the kernels should not run on `device`, if they should not. The first call tries them."""
    if device not in _faults:
        if device.type == "cuda" and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return "the kernels cannot be tried for the first time inside a CUDA graph" if is_auto else None
        # A new thread has none of the caller's modes: no autocast, no hooks on saved tensors, no dispatch mode.
        with _lock, ThreadPoolExecutor(1) as thread:
            if device not in _faults:
                _faults[device] = thread.submit(_find_fault, device).result()
    fault = _faults[device]
    if is_auto and fault is not None:
        _give_up(device, fault)
    return _given_up.get(device) if is_auto else fault


def attempt(backend: str, falls_back: bool, device: torch.device, run: Callable[..., Any], *arguments: Any) -> Any:
    """`run(*arguments)`, or None if the reference must take its place."""
    if falls_back and backend == "triton" and device in _given_up:
        return None
    try:
        return run(*arguments)
    except KernelError as error:
        if not falls_back:
            raise
        _give_up(device, str(error))
        return None


def _give_up(device: torch.device, cause: str) -> None:
    """From now on "auto" takes the scatter path on `device`."""
    with _lock:
        if device not in _given_up:
            _given_up[device] = cause
            warnings.warn(f"gat_sparse takes its slower scatter path on {device}: {cause}", RuntimeWarning, 2)


def _find_fault(device: torch.device) -> str | None:
    try:
        return _find_disagreement(device)
    except torch.OutOfMemoryError:  # this says nothing about the kernels
        raise
    except KernelError as error:
        return str(error)
    except Exception as error:
        return str(KernelError.describing("the Triton kernels do not run", error))


def _find_disagreement(device: torch.device) -> str | None:
    """Sets a training step of GAT, with a hub at each end, beside the scatter path's on the CPU in fp64."""
    backend, generator, size = backends.load("triton"), torch.Generator().manual_seed(0), (NODES, NODES)
    ends = torch.randint(NODES, (2, EDGES), generator=generator)
    ends[0, : EDGES // 3], ends[1, -EDGES // 3 :] = 1, 2
    rows, att = (NODES, HEADS * CHANNELS), (1, HEADS, CHANNELS)
    shapes = {"value": rows, "att_source": att, "att_target": att, "bias": rows[1:], "grad": rows}
    exact = {name: torch.randn(shape, generator=generator, dtype=torch.float64) for name, shape in shapes.items()}
    grad = exact.pop("grad")
    tensors = {name: tensor.to(device, torch.float32) for name, tensor in exact.items()}

    # Falling back from a later failure takes these kernels, so they are all loaded now. Dropout goes first: for a
    # card that LLVM does not know it fails in the assembler, where a kernel with shuffles would abort the process.
    backend.dropout(tensors["value"], ends.new_zeros(1, device=device), 0.5, HEADS)
    for dtype in (torch.int32, torch.int64):
        source, target = ends.to(device, dtype)
        index = backend.copy_edges(source, target, size, None)
        if index is None or not torch.equal(index.cpu().long(), ends):
            return "the Triton kernels copy edges wrongly"

    spec, topology = Spec("triton", Additive, HEADS, CHANNELS, 0.2, loops=True), Topology(index, size)
    kernels = Plan(spec, tensors, (True,) * len(tensors), index.device).kernels
    out, *saved = kernels.forward(tensors, topology)
    found = {"the output": out, **kernels.backward(tensors, saved, grad.to(out), topology)}

    leaves = [tensor.requires_grad_() for tensor in exact.values()]
    out = reference.attend(spec, Edges(ends[0], ends[1], size), exact)
    for name, expected in zip(("the output", *exact), (out, *torch.autograd.grad(out, leaves, grad)), strict=True):
        error = ((found[name].cpu() - expected).abs().max() / expected.abs().max()).item()
        if not error <= TOLERANCE:
            where = name if expected is out else f"the gradient of {name}"
            return f"the Triton kernels disagree with the scatter path, by {error:.1e} in {where}"
    return None
