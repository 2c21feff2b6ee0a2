"""What a step costs: launches, simulated instructions, registers, memory and compiled variants."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.graphs import ATOMS, molecules
from gat_sparse import Graph
from gat_sparse.measure import peak_bytes
from tests.support import FEATURES, NODES, assert_matches, awkward_graph, make_pair, outcome, place, run_python

triton = pytest.importorskip("triton")

from benchmarks import gpu_kernels  # noqa: E402
from gat_sparse.backends.triton import config, grouping, launch  # noqa: E402
from tests import triton_counts  # noqa: E402

# Older releases repeat a load in the PTX for each channel of a thread, and leave it to the assembler to merge them.
COUNTS_EACH_LOAD_ONCE = config.RELEASE >= (3, 9)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "dtype", "most"),
    [("GATConv", torch.float32, 80), ("GATConv", torch.bfloat16, 80), ("GATv2Conv", torch.float32, 160)],
    ids=str,
)
@pytest.mark.skipif(not COUNTS_EACH_LOAD_ONCE, reason="this Triton's PTX repeats loads that its assembler merges")
def test_instructions_an_edge(name, dtype, most, simulator):
    for density in triton_counts.GRAPHS:
        assert triton_counts.count_step(name, *triton_counts.graph_of(density), dtype)["instructions"] <= most


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gat_takes_four_launches_on_short_rows_and_fills_an_sm(dtype, simulator):
    step = triton_counts.count_step("GATConv", torch.randint(100, (2, 1000)), 100, dtype)
    warps = {kernel["kernel"]: kernel["warps an SM"] for kernel in step["kernels"]}
    assert step["launches"] == 4
    forward, backward = (20, 16) if config.NEEDS_MORE_REGISTERS else (28, 20)
    assert warps["aggregate"] >= forward and warps["backpropagate"] >= backward
    assert not any(kernel["spilled bytes"] for kernel in step["kernels"])


@pytest.mark.parametrize("hub", [3, 220])
def test_a_known_graph_gives_the_bits_of_a_new_one(layer, hub, gpu):
    ours, _ = make_pair(layer, gpu)
    arguments = torch.randn(NODES, FEATURES), Graph(awkward_graph(hub=hub).to(gpu.device), NODES)
    first, *later = (outcome(ours, *arguments) for _ in range(3))
    assert all(torch.equal(first[name], found[name]) for found in later for name in first)


def test_a_sorted_graph_orders_its_rows_and_matches_pyg(layer, gpu, monkeypatch):
    monkeypatch.setattr(grouping, "MOST_RANKED", 0)
    edge_index = torch.cat([awkward_graph(300, 300), torch.randint(300, (2, 500))], 1)
    ptr, _, order = grouping.group(edge_index.int().to(gpu.device), 1, 300, 0)
    assert order[:300].sort().values.tolist() == list(range(300))
    assert all((lengths.diff() <= 0).all() for lengths in ptr.diff()[order[:300]].split(grouping.WINDOW))
    assert_matches(*make_pair(layer, gpu), torch.randn(300, FEATURES), edge_index)


@pytest.mark.parametrize(("knob", "value"), [(knob, values[-1]) for knob, values in gpu_kernels.SWEEP.items()])
def test_the_sweep_changes_the_kernels_and_not_the_results(knob, value, gpu, monkeypatch):
    pair = make_pair("GATConv", gpu, out_channels=8, heads=8)
    arguments = torch.randn(NODES, FEATURES), awkward_graph(hub=700)

    def kernels():
        monkeypatch.setattr(launch, "_built", {})
        assert_matches(*pair, *arguments)
        return {compiled.hash for compiled in launch._built.values() if compiled.name == "aggregate"}

    shipped = kernels()
    with gpu_kernels._tuned({knob: value}):
        assert kernels().isdisjoint(shipped)


def test_graph_sizes_add_no_variants_after_the_second(layer, gpu, monkeypatch):
    """The first is grouped by ranking and the second by sorting. Triton specialises on 1 and on multiples of 16."""
    monkeypatch.setattr(grouping, "MOST_RANKED", 100)
    ours, _ = make_pair(layer, gpu, edge_dim=3)

    def step(nodes, edges, skip=0):
        edge_index = torch.randint(nodes, (2, edges + skip), device=gpu.device)[:, skip:]
        x, edge_attr = place((torch.randn(nodes, FEATURES), torch.randn(edges + skip, 3)), ours)
        for _ in range(2):
            ours(x, edge_index, edge_attr[skip:]).sum().backward()

    step(16, 32), step(32, 640)
    monkeypatch.setattr(launch, "build", lambda kernel, *_: pytest.fail(f"{kernel.__name__} was built again"))
    for size in [(1, 1), (2, 1), (7, 33, 1), (16, 64), (17, 101, 3), (3, 500), (129, 7)]:
        step(*size)


def test_variants_do_not_depend_on_the_graph_that_built_them(gpu, monkeypatch):
    """Launches do not repeat Triton's specialisation, so it must find nothing to specialise on."""
    monkeypatch.setattr(grouping, "MOST_RANKED", 40)
    ours, _ = make_pair("GATv2Conv", gpu, edge_dim=3, concat=False)

    def hashes(*sizes):
        monkeypatch.setattr(launch, "_built", {})
        for nodes, edges in sizes:
            given = torch.randn(nodes, FEATURES), torch.randint(nodes, (2, edges)), torch.randn(edges, 3)
            outcome(ours, *given), outcome(ours, *given, return_attention_weights=True)
        return {compiled.hash for compiled in launch._built.values()}

    ours.choose_backend(torch.empty(0, device=gpu.device))
    assert hashes((1, 1), (1, 64)) == hashes((16, 16), (32, 64)) == hashes((7, 13), (9, 51))


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv"])
def test_filling_loops_with_a_mean_sorts_nothing_on_a_known_graph(name, gpu):
    ours, _ = make_pair(name, gpu, edge_dim=3)
    edge_index = awkward_graph()
    arguments = place((torch.randn(NODES, FEATURES), edge_index, torch.randn(edge_index.size(1), 3)), ours)
    ours(*arguments).sum().backward()
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        ours(*arguments).sum().backward()
    called = {event.name for event in profiler.events()}
    assert "aten::mm" in called and not [name for name in called if "sort" in name or "index_put" in name]


def test_compiling_in_the_background(gpu):
    if not hasattr(triton, "AsyncCompileMode"):
        pytest.skip("this Triton compiles only in the foreground")
    pair = make_pair("GATConv", gpu, out_channels=2, heads=1)  # a shape that nothing else compiles
    with ThreadPoolExecutor(1) as pool, triton.AsyncCompileMode(pool):
        assert_matches(*pair, torch.randn(NODES, FEATURES), awkward_graph())
    assert_matches(*pair, torch.randn(NODES, FEATURES), awkward_graph())


def peak_of(conv, nodes, edge_index, edge_dim):
    """A training step's, on edges that are new to the cache, beyond its inputs and their gradients."""
    given = torch.randn(nodes, FEATURES), edge_index, edge_dim and torch.randn(edge_index.size(1), edge_dim)
    x, edge_index, edge_attr = place(given, conv)
    peak = peak_bytes(lambda: conv(x, edge_index, edge_attr).sum().backward(), x.device)
    return peak - (edge_attr.nbytes if edge_dim else 0)


@pytest.mark.usefixtures("sizes_only")
def test_64_edge_features_take_at_most_128_bytes_an_edge(layer, gpu):
    ours, _ = make_pair(layer, gpu, out_channels=32, heads=4, edge_dim=64)
    assert peak_of(ours, 2000, torch.randint(2000, (2, 300_000)), 64) <= 128 * 300_000


@pytest.mark.usefixtures("sizes_only")
@pytest.mark.parametrize(("heads", "channels", "edge_dim"), [(4, 64, None), (4, 64, 16), (8, 8, 3), (2, 50, 272)])
def test_molecules_need_no_more_memory_than_in_pyg(layer, heads, channels, edge_dim, gpu):
    ours, theirs = make_pair(layer, gpu, out_channels=channels, heads=heads, edge_dim=edge_dim)
    problem = 128 * ATOMS, molecules(128), edge_dim
    assert peak_of(ours, *problem) <= peak_of(theirs.to(gpu.device, torch.float32), *problem)


@pytest.mark.full
def test_the_interpreter_takes_cpu_tensors():
    code = """
        import torch
        from tests.conftest import Target
        from tests.support import FEATURES, assert_matches, make_pair, small_graph

        edge_index, pair = small_graph(9, 9), make_pair("GATv2Conv", Target("triton", "cpu"), edge_dim=2)
        assert_matches(*pair, torch.randn(9, FEATURES), edge_index, torch.randn(edge_index.size(1), 2))
        print(pair[0].choose_backend(torch.empty(0)).backend)
    """
    assert run_python(code, TRITON_INTERPRET="1").split() == ["triton"]
