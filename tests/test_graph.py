"""`Graph`, grouping, and the cache behind a plain `edge_index`."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

from gat_sparse import GATConv, Graph, backends
from gat_sparse.graph import cache
from gat_sparse.graph.topology import Topology
from gat_sparse.measure import peak_bytes
from tests.conftest import Target
from tests.support import FEATURES, NODES, assert_close, make_pair, outcome, place, small_graph


def topology_of(edge_index, backend="numba"):
    return cache.look_up(backend, edge_index[0], edge_index[1], (NODES, NODES))


@pytest.mark.parametrize("loops", [0, 30])
@pytest.mark.parametrize("edges", [0, 700, 300_000])
def test_grouping_is_a_stable_sort(edges, loops, fused):
    edges = min(edges, 30_000) if fused.simulated else edges
    key, other = torch.randint(1500, (edges,)), torch.randint(30, (edges,))
    csr = backends.load(fused.backend).group(torch.stack([other, key]).int().to(fused.device), 1, 1502, loops)
    rows = torch.cat([key.masked_fill((key == other) & (loops > 0), 1502), torch.arange(loops)])
    rows, order = rows.sort(stable=True)
    ptr, entries = (part.cpu().long() for part in csr[:2])
    assert torch.equal(ptr[:1503], torch.searchsorted(rows, torch.arange(1503)))
    assert torch.equal(entries[: len(order)], torch.stack([torch.cat([other, torch.arange(loops)])[order], order], 1))


def test_layers_and_epochs_share_a_grouping(fused, monkeypatch):
    backend, calls = backends.load(fused.backend), []
    group = backend.group
    monkeypatch.setattr(backend, "group", lambda *arguments: calls.append(1) or group(*arguments))
    first, second = (make_pair(name, fused)[0] for name in ("GATConv", "GATv2Conv"))
    arguments = place((torch.randn(NODES, FEATURES), small_graph()), first)
    with torch.inference_mode():
        first(*arguments)
    assert len(calls) == 1
    for conv in (first, second, first):
        conv(*arguments).sum().backward()
    assert len(calls) == 2


@pytest.mark.parametrize("route", ["in place", "data", "numpy", "swap", "inference"])
def test_a_changed_edge_index_is_never_answered_from_the_cache(route, fused):
    if route == "numpy" and fused.device != "cpu":
        pytest.skip("NumPy has no view of a GPU tensor")
    ours, theirs = make_pair("GATConv", fused)
    with torch.inference_mode(route == "inference"):
        x, edge_index = torch.randn(NODES, FEATURES), small_graph().to(fused.device)
        ours(*place((x, edge_index), ours), return_attention_weights=True)
        if route == "swap":  # the same edges in another order
            edge_index.data[:, :2] = edge_index[:, [1, 0]]
        else:
            {"data": lambda: edge_index.data, "numpy": edge_index.numpy}.get(route, lambda: edge_index)()[1, -1] = (
                NODES - 1
            )
        found, expected = (c(*place((x, edge_index), c), return_attention_weights=True) for c in (ours, theirs))
        assert_close(found[0], expected[0])
        assert_close(found[1][1], expected[1][1])
        edge_index.data[0, 0] += 2**32  # equal to the cached copy in its low 32 bits
        with pytest.raises(IndexError):
            ours(*place((x, edge_index), ours))


def test_backward_uses_the_edges_of_its_forward(fused):
    ours, theirs = make_pair("GATConv", fused)
    arguments = torch.randn(NODES, FEATURES), small_graph()
    expected = outcome(theirs, *arguments)

    def overwrite_before_backward(x, edge_index):
        out = ours(x, edge_index)
        ours(x, edge_index.zero_())
        return out

    assert_close(outcome(ours, *arguments, call=overwrite_before_backward), expected)


def test_entries_die_with_their_tensor():
    edge_index = small_graph()
    topology = weakref.ref(topology_of(edge_index))
    assert topology_of(edge_index) is topology()
    del edge_index
    assert topology() is None


@pytest.mark.parametrize("batches", ["fresh", "kept", "slices"])
def test_ten_thousand_batches_leave_memory_flat(batches):
    conv, x, pool, kept = (
        GATConv(FEATURES, 4, heads=2),
        torch.randn(NODES, FEATURES),
        torch.randint(NODES, (2, 10_050)),
        [],
    )

    def alive():
        gc.collect()
        return sum(type(thing) is Topology for thing in gc.get_objects())

    before = alive()
    for k in range(10_000):
        edge_index = pool[:, k : k + 50] if batches == "slices" else pool[:, k : k + 50].clone()
        kept += [edge_index] if batches == "kept" else []
        conv(x, edge_index)
    assert alive() - before <= {"fresh": 1, "kept": cache.MOST_STORAGES, "slices": cache.MOST_PER_STORAGE}[batches]


@pytest.mark.usefixtures("sizes_only")
@pytest.mark.parametrize(("heads", "channels", "edge_dim"), [(8, 8, None), (4, 256, None), (8, 8, 3)])
def test_memory_an_edge(layer, heads, channels, edge_dim, fused):
    ours, _ = make_pair(layer, fused, FEATURES, channels, torch.float32, heads=heads, dropout=0.5, edge_dim=edge_dim)

    def peak(edges):
        given = (torch.randn(500, FEATURES), torch.randint(500, (2, edges)), edge_dim and torch.randn(edges, edge_dim))
        x, edge_index, edge_attr = place(given, ours)
        return peak_bytes(lambda: ours(x, edge_index.view(2, -1), edge_attr).sum().backward(), x.device)

    peak(100)
    allowed = (32 if fused.backend == "numba" else 64) + (4 * 4 * heads if edge_dim else 0)  # a GPU sorts with scratch
    assert 8 < (peak(600_000) - peak(200_000)) / 400_000 <= allowed


def test_a_graph_is_a_private_copy(device):
    edge_index = small_graph().int().to(device)
    graph, original = Graph(edge_index, NODES), edge_index.tolist()
    edge_index.zero_()
    graph.edge_index.zero_()
    for same in (graph, copy.deepcopy(graph), pickle.loads(pickle.dumps(graph)), graph.to("cpu")):
        assert (same.edge_index.tolist(), same.size, same.num_edges) == (original, (NODES, NODES), len(original[0]))
    assert graph.to(device) is graph


def test_a_graph_serves_both_flows(layer, target):
    ours, _ = make_pair(layer, target, flow="target_to_source")
    x, edge_index = (torch.randn(10, FEATURES), torch.randn(NODES, FEATURES)), small_graph(NODES, 10)
    assert_close(outcome(ours, x, Graph(edge_index.to(target.device), (NODES, 10))), outcome(ours, x, edge_index))


def test_a_graph_checks_its_input():
    with pytest.raises(IndexError, match="there are 3"):
        Graph(small_graph(), 3)
    with pytest.raises(ValueError, match="size must be"):
        Graph(small_graph(), -1)
    with pytest.raises(ValueError, match="adjacency has 24 source"):
        GATConv(FEATURES, 4)(torch.randn(NODES + 1, FEATURES), Graph(small_graph(), NODES))


def test_wide_edge_features_take_at_most_128_bytes_an_edge(layer):
    ours, _ = make_pair(layer, Target("numba", "cpu"), FEATURES, 32, torch.float32, heads=4, edge_dim=64)

    def peak(edges):
        given = torch.randn(500, FEATURES), torch.randint(500, (2, edges)), torch.randn(edges, 64)
        x, edge_index, edge_attr = place(given, ours)
        return peak_bytes(lambda: ours(x, edge_index, edge_attr).sum().backward(), x.device) - edge_attr.nbytes

    assert 8 < (peak(300_000) - peak(150_000)) / 150_000 <= 128
