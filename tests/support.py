"""Graphs, layer pairs and comparisons that the tests share."""

import copy
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from types import MappingProxyType

import pytest
import torch
from torch_geometric import nn as pyg

import gat_sparse
from gat_sparse.private import COMPILES_KERNELS, HAS_RESIDUAL

ROOT = Path(__file__).parent.parent
NODES, FEATURES = 24, 5
RESIDUAL = MappingProxyType({"residual": True} if HAS_RESIDUAL else {})
needs_pyg_2_6 = pytest.mark.skipif(not HAS_RESIDUAL, reason="PyG 2.5 fails on its own side of this test")
needs_compiled_kernels = pytest.mark.skipif(not COMPILES_KERNELS, reason="needs torch 2.10")


def awkward_graph(sources=NODES, targets=NODES, hub=220):
    """Has a hub at each end, duplicate edges, single and duplicate loops, and lone nodes, in random order."""
    generator = torch.Generator().manual_seed(1)

    def draw(nodes, count):
        return torch.randint(nodes - 2, (count,), generator=generator)

    source = torch.cat([draw(sources, 50), draw(sources, hub), torch.full((hub,), 2), torch.tensor([3, 3, 4, 5, 5])])
    target = torch.cat([draw(targets, 50), torch.full((hub,), 1), draw(targets, hub), torch.tensor([3, 3, 4, 6, 6])])
    return torch.stack([source, target])[:, torch.randperm(len(source), generator=generator)]


def small_graph(sources=NODES, targets=NODES):
    return awkward_graph(sources, targets, hub=3)


def make_pair(layer, target, in_channels=FEATURES, out_channels=4, dtype=None, **options):
    """Our layer on `target`, and PyG's on the CPU in fp64, with the same weights."""
    options.setdefault("heads", 2)
    theirs = getattr(pyg, layer)(in_channels, out_channels, **options)
    if getattr(theirs, "bias", None) is not None:
        torch.nn.init.normal_(theirs.bias)
    ours = getattr(gat_sparse, layer)(in_channels, out_channels, backend=target.backend, **options)
    ours.load_state_dict(theirs.state_dict(), strict=True)
    return ours.to(target.device, dtype or target.exact_dtype), theirs.double()


def place(value, module):
    """Moves inputs to a module's device and dtype. Floating-point tensors become fresh leaves."""
    weight = next(module.parameters())
    if isinstance(value, tuple):
        return tuple(place(part, module) for part in value)
    if not isinstance(value, torch.Tensor):
        return value
    if not value.is_floating_point():
        return value.to(weight.device)
    return value.detach().to(weight.device, weight.dtype).clone().requires_grad_(value.layout == torch.strided)


def leaves(value):
    if isinstance(value, tuple | list):
        return [leaf for part in value for leaf in leaves(part)]
    return [value] if isinstance(value, torch.Tensor) else []


def probe(tensor):
    """Fixed weights that turn an output into a loss."""
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(2)).to(tensor)


def outcome(module, *inputs, call=None, **options):
    """Everything that a call returns, and every gradient, by name."""
    inputs = place(inputs, module)
    module.zero_grad()
    outputs = leaves((module if call is None else call)(*inputs, **options))
    dense = [output for output in outputs if output.is_floating_point() and output.layout == torch.strided]
    sum((output * probe(output)).sum() for output in dense).backward()
    return (
        {f"output {k}": output for k, output in enumerate(outputs)}
        | {f"input {k}": leaf.grad for k, leaf in enumerate(leaves(inputs)) if leaf.requires_grad}
        | {name: copy.copy(parameter.grad) for name, parameter in module.named_parameters()}
    )


TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5}


def assert_close(found, expected, tolerance=None):
    """Errors are measured against the tensor's largest value, or against 1."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for name in expected:
            try:
                assert_close(found[name], expected[name], tolerance)
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None
    elif expected is None or found is None:
        assert found is None and expected is None
    elif not expected.is_floating_point():
        assert found.tolist() == expected.tolist()
    else:
        tolerance = tolerance or TOLERANCES[found.dtype]
        found, expected = (tensor.detach().cpu().to_dense().double() for tensor in (found, expected))
        scale = max([1.0, *expected.nan_to_num(0, 0, 0).abs().flatten().topk(min(1, expected.numel())).values.tolist()])
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True)


def assert_matches(ours, theirs, *inputs, **options):
    assert_close(outcome(ours, *inputs, **options), outcome(theirs, *inputs, **options))


def run_python(code, *arguments, cwd=ROOT, **environment):
    """Runs code in a new process and returns what it printed. A variable set to None is removed."""
    variables = {name: value for name, value in (os.environ | environment).items() if value is not None}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout
