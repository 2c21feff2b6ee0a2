"""Simulated counts of a training step, and what each kernel takes of a GPU. No time is measured.

`python -m tests.triton_counts [knob=value ...]` prints them, with instructions and bytes an edge,
under any changes to the launch rule.
"""

import itertools
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton

import gat_sparse
from benchmarks.graphs import power_law
from gat_sparse.backends.triton import config, grouping, launch
from gat_sparse.ops import routing
from tests import gpusim

LAYERS = ("GATConv", "GATv2Conv", "TransformerConv")
GRAPHS = {15: (2000, 30_000, 0.6), 42: (800, 39_000, 0.6)}  # by edges a node, loops included; both have hubs
CASES = [(torch.float32, 8, 8), (torch.bfloat16, 8, 8), (torch.float32, 4, 32, 16)]  # the last has edge features
REGISTERS_AN_SM, MOST_PROGRAMS_AN_SM, MOST_WARPS_AN_SM = 65_536, 32, 64  # of sm_80 and sm_90


def _inner_loops(sass):
    labels = {found[1]: found.start() for found in re.finditer(r"^(\.L_x_\d+):", sass, re.M)}
    jumps = [(labels[found[1]], found.start()) for found in re.finditer(r"BRA.*\((\.L_x_\d+)\)", sass)]
    loops = [(start, stop) for start, stop in jumps if start < stop]
    return [sass[start:stop] for start, stop in loops if not any(start < a and b < stop for a, b in loops)]


def resources(compiled):
    """What the assembler made of a kernel."""
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, cubin], text=True, stderr=subprocess.DEVNULL)
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx, warps = compiled.asm["ptx"], compiled.metadata.num_warps
    # Registers are handed out 8 a thread at a time, from four separate files.
    fitting = REGISTERS_AN_SM // 4 // (32 * 8 * -(-registers // 8)) * 4
    return {
        "kernel": compiled.name,
        "registers": registers,
        "warps an SM": min(fitting // warps * warps, MOST_PROGRAMS_AN_SM * warps, MOST_WARPS_AN_SM),
        "spilled bytes": stack,
        "spills in inner loops": sum(len(re.findall(r"\b(?:LDL|STL)\b", loop)) for loop in _inner_loops(sass)),
        "wide loads": len(re.findall(r"ld\.global\S*\.v(?:4\.b32|2\.b64|2\.b32|4\.b16)", ptx)),
        "atomics": len(re.findall(r"\b(?:atom|red)\.global", ptx)),
    }


def count_step(layer, edge_index, nodes, dtype=torch.float32, heads=8, channels=8, edge_dim=None):
    """A step on edges that the cache has seen: its launches, its counts an edge, and the kernels that it ran."""
    conv = getattr(gat_sparse, layer)(4, channels, heads=heads, edge_dim=edge_dim, backend="triton").to(dtype)
    x = torch.randn(nodes, 4, dtype=dtype, requires_grad=True)
    edge_attr = edge_dim and torch.randn(edge_index.size(1), edge_dim, dtype=dtype)
    gpusim.check_races(False)
    conv(x, edge_index, edge_attr).sum().backward()
    gpusim.take_counts()
    conv(x, edge_index, edge_attr).sum().backward()
    kernels = [compiled for compiled in launch._built.values() if gpusim.has_run(compiled)]
    counts = gpusim.take_counts().values()
    edges = edge_index.size(1) + (0 if layer == "TransformerConv" else nodes - (edge_index[0] == edge_index[1]).sum())
    return {
        "launches": sum(count["launches"] for count in counts),
        "instructions": sum(count["instructions"] for count in counts) / int(edges),
        "bytes": 32 * sum(count["loaded_sectors"] + count["stored_sectors"] for count in counts) / int(edges),
        "kernels": list(map(resources, kernels)),
    }


def graph_of(density):
    torch.manual_seed(0)
    return power_law(*GRAPHS[density], torch.device("cpu")), GRAPHS[density][0]


def live_lanes(edge_index, nodes):
    """The share of the slots in the steps at 8x8 that hold an edge, leaving out the tails of long rows."""
    tiles = config.configure(config.TUNING, 8, 8, None, "concat", softmax=True)
    ptr, _, order = grouping.group(edge_index.int(), 1, nodes, nodes)
    lengths = ptr.diff().minimum(tiles.chunk + -ptr[:-1] % tiles.chunk)[order[:nodes]]
    steps = (lengths.view(-1, tiles.tile_rows).amax(1) / tiles.unroll).ceil()
    return float(lengths.sum() / (steps.sum() * tiles.unroll * tiles.tile_rows))


def main(changes):
    config.TUNING = config.TUNING._replace(**{name: int(value) for name, value in (c.split("=") for c in changes)})
    routing._TRITON_TAKES_CPU = True
    print(f"Simulated with Triton {triton.__version__} for sm_90, at {' and '.join(map(str, GRAPHS))} edges a node")
    with gpusim.simulating():
        print("live lanes at 8x8:", *(f"{live_lanes(*graph_of(density)):.0%}" for density in GRAPHS))
        for layer, case in itertools.product(LAYERS, CASES):
            steps = [count_step(layer, *graph_of(density), *case) for density in GRAPHS]
            names = ("launches", "instructions", "bytes")
            print(layer, *case, *(f"{name} {steps[0][name]:.0f}, {steps[1][name]:.0f};" for name in names))
            for kernel in steps[0]["kernels"]:
                if kernel["kernel"] in ("aggregate", "backpropagate"):
                    print("   ", kernel)


if __name__ == "__main__":
    main(sys.argv[1:])
