"""What only a GPU can show."""

import contextlib
import warnings

import pytest
import torch

from gat_sparse import Graph, graph_attention
from tests.conftest import HAS_GPU, Target
from tests.support import FEATURES, NODES, assert_close, assert_matches, awkward_graph, make_pair, outcome, place

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA GPU")
GPU = Target("triton", "cuda")


@contextlib.contextmanager
def counted_syncs():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("called a synchronizing" in str(warning.message) for warning in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def step_inputs(conv, edge_dim):
    edge_index = awkward_graph()
    return place(
        (torch.randn(NODES, FEATURES), edge_index, edge_dim and torch.randn(edge_index.size(1), edge_dim)), conv
    )


def test_auto_picks_triton_except_in_fp64(layer):
    ours, theirs = make_pair(layer, Target("auto", "cuda"))
    x = torch.randn(NODES, FEATURES, device="cuda")
    assert ours.choose_backend(x).backend == "triton"
    assert ours.choose_backend(x.double()) == ("scatter", "the Triton kernels have no fp64")
    assert_matches(ours, theirs, x, awkward_graph())


@pytest.mark.parametrize("edge_dim", [None, 3])
def test_one_sync_for_edge_index_and_none_for_a_graph(layer, edge_dim):
    ours, _ = make_pair(layer, GPU, edge_dim=edge_dim, dropout=0.5)
    x, edge_index, edge_attr = step_inputs(ours, edge_dim)
    graph, fresh = Graph(edge_index, NODES), edge_index.clone()
    ours(x, edge_index, edge_attr).sum().backward()
    edge_index.copy_(edge_index.flip(0))
    for edges, expected in ((graph, 0), (fresh, 1), (fresh, 1), (edge_index, 1)):
        with counted_syncs() as syncs:
            ours(x, edges, edge_attr).sum().backward()
        assert syncs() == expected


@pytest.mark.parametrize(("edge_dim", "dropout"), [(None, 0.0), (3, 0.0), (None, 0.5)])
def test_a_training_step_replays_in_a_cuda_graph(layer, edge_dim, dropout):
    ours, _ = make_pair(layer, GPU, edge_dim=edge_dim, dropout=dropout)
    x, edge_index, edge_attr = step_inputs(ours, edge_dim)

    def step(graph):
        out = ours(x, graph, edge_attr)
        return out.detach(), torch.autograd.grad(out.square().sum(), x)[0]

    warm, cold = Graph(edge_index, NODES), Graph(edge_index, NODES)
    step(warm)
    for graph in (warm, cold):
        with torch.cuda.graph(recording := torch.cuda.CUDAGraph()):
            out, grad = step(graph)
        with torch.no_grad():
            x.normal_()
        expected = step(graph)
        recording.replay()
        first = out.clone()
        recording.replay()
        if dropout:
            assert not torch.equal(out, first)
        else:
            assert torch.equal(out, expected[0]) and torch.equal(grad, expected[1])


def test_a_plain_edge_index_is_never_captured():
    ours, _ = make_pair("GATConv", GPU)
    arguments = step_inputs(ours, None)
    ours(*arguments)
    with pytest.raises(RuntimeError, match=r"gat_sparse\.Graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        ours(*arguments)


def test_a_grouping_made_on_one_stream_serves_another():
    ours, _ = make_pair("GATConv", GPU)
    x, edge_index, _ = step_inputs(ours, None)
    graph = Graph(edge_index, NODES)
    with torch.no_grad():
        expected = ours(x, edge_index)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)
            ours(x, graph)
        with torch.cuda.stream(torch.cuda.Stream()):
            found = ours(x, graph)
    torch.cuda.synchronize()
    assert torch.equal(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device_not_the_current_one(layer):
    assert_matches(*make_pair(layer, Target("triton", "cuda:1")), torch.randn(NODES, FEATURES), awkward_graph())


@pytest.mark.parametrize(("heads", "channels"), [(8, 8), (1, 7), (4, 64)])
def test_many_programs_match_pyg_and_repeat(layer, heads, channels):
    nodes = 70_000
    edge_index = (torch.rand(2, 200_000) ** 3 * nodes).long()
    ours, theirs = make_pair(layer, GPU, FEATURES, channels, heads=heads)
    for conv in (ours, theirs):
        conv.negative_slope = 0.999  # among so many edges, fp32 puts some on the other side of the kink
    x = torch.randn(nodes, FEATURES)
    found, again = outcome(ours, x, edge_index), outcome(ours, x, edge_index)
    assert all(torch.equal(found[name], again[name]) for name in found)
    assert_close(found, outcome(theirs.cuda(), x, edge_index), 2e-4)


def test_addresses_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB of free GPU memory")
    sources = 2**32 // 1024 + 8
    values = torch.zeros(sources, 4, 256, dtype=torch.bfloat16, device="cuda")
    values[-2], values[-1] = 1, 3
    edge_index = torch.tensor([[sources - 2, sources - 1], [0, 0]], device="cuda")
    scores = torch.zeros(sources, 4, device="cuda")
    out = graph_attention(scores, scores[:1], values.requires_grad_(), edge_index)
    out.sum().backward()
    assert (out == 2).all() and (values.grad[-2:] == 0.5).all() and not values.grad[:-2].any()
