"""Compiles the kernels that real layer calls would launch, with no GPU.

`python -m tests.triton_compilation 90` prints a JSON line for each. It needs TRITON_INTERPRET unset.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import gat_sparse
from gat_sparse.backends.triton import grouping
from gat_sparse.ops import routing

launching = sys.modules["gat_sparse.backends.triton.launch"]
LAYERS = ("GATConv", "GATv2Conv", "TransformerConv")
COMMON = [(8, 8, torch.float32), (8, 8, torch.bfloat16), (4, 64, torch.float32)]


class AbsentGPU:
    """Enough of a driver for Triton to specialise and compile a kernel."""

    def __init__(self, architecture):
        self.target = GPUTarget("cuda", architecture, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class Warmup:
    """Turns `kernel[grid](...)` into a compilation."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return functools.partial(self.kernel.warmup, grid=grid)


def describe(compiled):
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = compiled.asm["ptx"]
    return {
        "kernel": compiled.name,
        "registers": registers,
        "spilled_bytes": stack,
        "wide_loads": len(re.findall(r"ld\.global\S*\.v(?:4\.b32|2\.b64)", ptx)),
        "atomics": len(re.findall(r"\b(?:atom|red)\.global", ptx)),
    }


def step(name, heads, channels, dtype, edge_dim=None, attention=None, training=True, **options):
    conv = getattr(gat_sparse, name)(4, channels, heads=heads, edge_dim=edge_dim, backend="triton", **options)
    x, edge_index = torch.randn(8, 4, dtype=dtype), torch.randint(8, (2, 3000))
    edge_attr = edge_dim and torch.randn(3000, edge_dim, dtype=dtype, requires_grad=True)
    with torch.set_grad_enabled(training):
        out = conv.to(dtype)(x, edge_index, edge_attr, return_attention_weights=attention)
    if training:
        (out[0].sum() + out[1][1].sum() if attention else out.sum()).backward()


def main(architecture):
    driver.set_active(AbsentGPU(architecture))
    routing._INTERPRETED = True  # lets CPU tensors through
    seen, is_common = set(), True

    def compile_only(kernel, grid, *arguments, **options):
        compiled = dispatch(Warmup(kernel), grid, *arguments, **options)
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            print(json.dumps({"common": is_common, **describe(compiled)}), flush=True)
        if kernel in (grouping._place, grouping._rank):  # torch indexes with the entries
            arguments[0][-2].zero_(), arguments[0][-1].zero_()

    dispatch, launching.dispatch = launching.dispatch, compile_only
    for name in LAYERS:
        for shape in COMMON:
            step(name, *shape)
        step(name, *COMMON[0], dropout=0.5)
        step(name, *COMMON[0], training=False)

    is_common = False
    for name in LAYERS:
        step(name, 1, 1, torch.float32, bias=False)
        step(name, 3, 7, torch.float16, edge_dim=3, attention=True, dropout=0.5)
        step(name, 6, 121, torch.float32, edge_dim=20, concat=False)
    grouping.MOST_RANKED = 0
    leaves = [torch.randn(shape, requires_grad=True) for shape in [(8, 2), (8, 2), (8, 2, 4), (3000, 2)]]
    edge_index = torch.randint(8, (2, 3000), dtype=torch.int32)
    for _ in range(2):  # the second call compares with the cached edges
        gat_sparse.graph_attention(*leaves[:3], edge_index, leaves[3], backend="triton").sum().backward()


if __name__ == "__main__":
    main(int(sys.argv[1]))
