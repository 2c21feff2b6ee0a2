"""Compiles the kernels that real calls would launch, for any architecture and with no GPU.

`python -m tests.triton_compilation 80` prints a JSON line for each, with the processor seconds that it took.
"""

import json
import os
import sys
from collections import defaultdict
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import gat_sparse
from gat_sparse import backends, private
from gat_sparse.backends.triton import grouping, launch
from gat_sparse.ops import device_check, routing
from tests.triton_counts import LAYERS, resources


class AbsentGPU:
    """Enough of a driver for Triton to specialise and compile a kernel."""

    def __init__(self, architecture):
        self.target = GPUTarget("cuda", architecture, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, _device):
        return 0


def step(name, heads, channels, dtype, edge_dim=None, attention=None, **options):
    conv = getattr(gat_sparse, name)(4, channels, heads=heads, edge_dim=edge_dim, backend="triton", **options)
    x, graph = torch.randn(8, 4, dtype=dtype), gat_sparse.Graph(torch.randint(8, (2, 300)), 8)
    edge_attr = edge_dim and torch.randn(300, edge_dim, dtype=dtype, requires_grad=True)
    out = conv.to(dtype)(x, graph, edge_attr, return_attention_weights=attention)
    (out[0].sum() + out[1][1].sum() if attention else out.sum()).backward()


def common_steps():
    for name in LAYERS:
        step(name, 8, 8, torch.float32)
        step(name, 4, 64, torch.bfloat16, dropout=0.5)
        step(name, 4, 32, torch.float32, edge_dim=16)


def rare_steps():
    """The largest kernels, and every kernel that the others leave out."""
    step("GATConv", 3, 7, torch.float16, edge_dim=3, attention=True, dropout=0.5)
    step("TransformerConv", 6, 121, torch.float32, edge_dim=272, concat=False, dropout=0.5)
    backend, index = backends.load("triton"), torch.zeros(2, grouping.MOST_RANKED + 1, dtype=torch.int32)
    backend.group(index, 1, 8, 8)
    backend.copy_edges(*index, (8, 8), None)
    backend.dropout(torch.ones(4, 2), torch.zeros(1, dtype=torch.int64), 0.5, 2)


def main(architecture):
    triton.runtime.driver.set_active(AbsentGPU(architecture))
    routing._TRITON_TAKES_CPU, device_check._faults[torch.device("cpu")] = True, None
    private.current_stream_handle, build = lambda _device: 0, launch.build

    def describe(*arguments):
        before = sum(os.times()[:4])
        compiled = build(*arguments)
        seconds = sum(os.times()[:4]) - before
        has_rows = any(getattr(argument, "channels", 1) > 1 for argument in arguments[1])
        facts = {"common": steps is common_steps, "has rows": has_rows, "seconds": round(seconds, 2)}
        print(json.dumps(facts | resources(compiled)))
        return defaultdict(mock.Mock)

    with mock.patch.object(launch, "build", describe), mock.patch.object(CompiledKernel, "__getitem__"):
        for steps in (common_steps, rare_steps):
            steps()


if __name__ == "__main__":
    main(int(sys.argv[1]))
