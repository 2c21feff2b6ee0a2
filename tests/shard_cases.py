"""What tests/test_distributed.py runs on every rank of a group. A case raises if it fails."""

import copy
import datetime
import functools
import itertools
import os
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as pyg

import gat_sparse
from gat_sparse.backends.numba import splits
from gat_sparse.distributed import from_local_edges, partition, sync_batch_norm
from tests.conftest import Target
from tests.support import FEATURES, NODES, assert_close, awkward_graph, make_pair, probe, small_graph

GROUPS = (4, 3, 2)
CASES = {}
NARROW = {"out_channels": 1}  # with 2 heads, the projections are narrower than the input, and so are what is sent
LAYERS = {
    "GAT": ("GATConv", {"edge_dim": 3, "residual": True}),
    "GAT narrow": ("GATConv", NARROW | {"edge_dim": 3, "add_self_loops": False}),
    "GATv2": ("GATv2Conv", {"edge_dim": 3, "concat": False, "fill_value": "max"}),
    "GATv2 narrow": ("GATv2Conv", NARROW | {"share_weights": True}),
    "Transformer": ("TransformerConv", {"edge_dim": 3}),
    "Transformer narrow": ("TransformerConv", NARROW | {"beta": True}),
}


def case(function):
    CASES[function.__name__] = function
    return function


def run_cases():
    """The failures, by case and number of ranks. Smaller groups leave out rank 0, so their ranks are renumbered."""
    splits.CHUNK = 70  # splits the hubs
    failures = {}
    world, timeout = dist.get_world_size(), datetime.timedelta(seconds=240)
    groups = {ranks: dist.new_group(list(range(world - ranks, world)), timeout) for ranks in GROUPS}
    for ranks, group in groups.items():
        for name, function in CASES.items() if dist.get_rank() >= world - ranks else ():
            torch.manual_seed(0)
            try:
                function(group)
            except (Exception, pytest.fail.Exception):
                return failures | {(name, ranks): traceback.format_exc()}  # the ranks may be out of step now
            failures[name, ranks] = None
    return failures


def layouts(ranks):
    """Graphs with hubs, duplicates, loops and lone nodes, and the owners of their nodes."""
    graph, ids = awkward_graph(), torch.arange(NODES)
    yield graph, None
    yield graph, ids % (ranks - 1) + 1  # rank 0 owns nothing
    yield graph, torch.where(ids >= NODES - 2, 0, ids % (ranks - 1) + 1)  # rank 0 has only the lone nodes
    owner = ids % ranks
    yield graph[:, (owner[graph[1]] != 0) | (owner[graph[0]] == 0)], owner  # rank 0 sends rows, but needs none


def summed(tensor, group):
    if tensor is not None:
        dist.all_reduce(tensor := tensor.clone(), group=group)
    return tensor


def compare(ours, theirs, graph, shard, group, edge_dim=None, edges=None, pack=lambda x: x):
    """Outputs and all gradients, against PyG's on the whole graph."""
    edges = shard.edges if edges is None else edges
    x = torch.randn(NODES, FEATURES, dtype=torch.float64, requires_grad=True)
    attr = edge_dim and torch.randn(graph.size(1), edge_dim, dtype=torch.float64, requires_grad=True)
    own_x, own_attr = x.detach()[shard.nodes].requires_grad_(), edge_dim and attr.detach()[edges].requires_grad_()
    ours.zero_grad(), theirs.zero_grad()
    expected, found = theirs(pack(x), graph, edge_attr=attr), ours(pack(own_x), shard, edge_attr=own_attr)
    expected.backward(probe(expected))
    found.backward(probe(expected)[shard.nodes])
    gradients = {name: summed(parameter.grad, group) for name, parameter in ours.named_parameters()}
    assert_close(gradients, {name: parameter.grad for name, parameter in theirs.named_parameters()})
    assert_close(found, expected[shard.nodes])
    assert_close(own_x.grad, x.grad[shard.nodes])
    if edge_dim:
        assert_close(own_attr.grad, attr.grad[edges])


def pair(name, backend="scatter", **options):
    layer, defaults = LAYERS[name]
    return make_pair(layer, Target(backend, "cpu"), **defaults | options)


def layer_equals_pyg(name, backend, group):
    ours, theirs = pair(name, backend)
    for graph, owner in layouts(group.size()):
        compare(ours, theirs, graph, partition(graph, NODES, group, owner), group, ours.edge_dim)


for _name, _backend in itertools.product(LAYERS, ("numba", "scatter")):
    CASES[f"{_name} on {_backend}"] = functools.partial(layer_equals_pyg, _name, _backend)


@case
def a_converted_model_with_batch_norm(group):
    for graph, owner in layouts(group.size()):
        theirs = pyg.GAT(FEATURES, 8, 2, 2, heads=2, edge_dim=3, norm="batch_norm", jk="cat").double()
        ours = sync_batch_norm(gat_sparse.convert(copy.deepcopy(theirs), "scatter"), group)
        shard = partition(graph, NODES, group, owner)
        compare(ours, theirs, graph, shard, group, 3)
        assert_close(dict(ours.state_dict()), dict(theirs.state_dict()))
        compare(ours.eval(), theirs.eval(), graph, shard, group, 3)


@case
def ddp_with_a_rank_that_owns_nothing(group):
    graph, x = awkward_graph(), torch.randn(NODES, FEATURES, dtype=torch.float64)
    shard = partition(graph, NODES, group, torch.arange(NODES) % (group.size() - 1))
    theirs = pyg.GAT(FEATURES, 8, 3, 2, heads=2).double()
    ours = DistributedDataParallel(gat_sparse.convert(copy.deepcopy(theirs)), process_group=group, bucket_cap_mb=1e-4)
    for _ in range(3):  # DDP rebuilds its buckets after the first
        (ours(x[shard.nodes], shard).square().sum() * group.size()).backward()
        theirs(x, graph).square().sum().backward()
    for found, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(found.grad, expected.grad)


@case
def local_edges_and_metis(group):
    graph = awkward_graph()
    owner = torch.arange(NODES) % group.size()
    edges = (owner[graph[1]] == group.rank()).nonzero().squeeze(1)
    compare(*pair("GAT", "numba"), graph, from_local_edges(graph[:, edges], owner, group), group, 3, edges)
    compare(*pair("GAT", "numba"), graph, partition(graph.int(), NODES, group, "metis").to("cpu"), group, 3)


@case
def other_options(group):
    graph = awkward_graph()
    shard, reverse = partition(graph, NODES, group), partition(graph, NODES, group, flow="target_to_source")
    for name in LAYERS:
        compare(*pair(name, edge_dim=None, flow="target_to_source"), graph, reverse, group)
        compare(*pair(name, edge_dim=None, aggr="mean"), graph, shard, group)
        compare(*pair(name, edge_dim=None), graph, shard, group, pack=lambda x: (x, x.sin()))
    compare(*pair("GAT narrow", edge_dim=None), graph, shard, group, pack=lambda x: (x, None))
    compare(*pair("GATv2 narrow", "numba", flow="target_to_source"), graph, reverse, group)


@case
def batches_sparse_features_and_attention(group):
    graph, x = awkward_graph(), torch.randn(2, NODES, FEATURES, dtype=torch.float64)
    for (_, owner), name in itertools.product(list(layouts(group.size()))[:2], ("GATv2", "GATv2 narrow")):
        shard, (ours, theirs) = partition(graph, NODES, group, owner), pair(name, edge_dim=None)
        expected = torch.stack([theirs(part, graph) for part in x])[:, shard.nodes]
        assert_close(ours(x[:, shard.nodes], shard), expected)
        assert_close(ours(x[0, shard.nodes].to_sparse(), shard), expected[0])
        index, attention = theirs(x[0], graph, return_attention_weights=True)[1]
        found = ours(x[0, shard.nodes], shard, return_attention_weights=True)[1]
        own = torch.isin(index[1], shard.nodes)
        assert_close(found[0], index[:, own])
        assert_close(found[1], attention[own])


@case
def second_derivatives(group):
    graph, x = small_graph(), torch.randn(NODES, FEATURES, dtype=torch.float64)
    shard, (ours, theirs) = partition(graph, NODES, group), pair("GATv2 narrow", "numba")

    def penalty_gradient(layer, x, edges):
        (first,) = torch.autograd.grad(layer(x.requires_grad_(), edges).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    assert_close(penalty_gradient(ours, x[shard.nodes], shard), penalty_gradient(theirs, x, graph)[shard.nodes])


def _copies(group):
    """A shard and features that are the same on every rank."""
    graph = torch.cat([awkward_graph() + NODES * rank for rank in range(group.size())], 1)
    owner = torch.arange(group.size()).repeat_interleave(NODES)
    return partition(graph, len(owner), group, owner), torch.randn(NODES, FEATURES, dtype=torch.float64)


def _count_distinct(tensor, group):
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(parts, tensor.detach(), group)
    return len(torch.stack(parts).unique(dim=0))


@case
def dropout_is_independent_and_replayed(group):
    for backend in ("numba", "scatter"):
        torch.manual_seed(0)
        (shard, x), layer = _copies(group), pair("GATv2 narrow", backend, dropout=0.5)[0]
        x.requires_grad_()
        gradients = []
        for call in (layer, functools.partial(checkpoint, layer, use_reentrant=False)):
            torch.manual_seed(0)
            out = call(x, shard)
            assert _count_distinct(out, group) == _count_distinct(torch.rand(4), group) == group.size()
            gradients += torch.autograd.grad(out.square().sum(), x)
        assert torch.equal(*gradients)
        layer.dropout = 1e-12  # the same kernels, dropping nothing
        assert _count_distinct(layer(x, shard), group) == 1


@case
def the_narrower_rows_are_sent(group):
    graph = awkward_graph()
    for name, columns in {"GAT": FEATURES, "GAT narrow": 2, "Transformer narrow": 4}.items():
        shard = partition(graph, NODES, group)
        pair(name, edge_dim=None)[0](torch.randn(len(shard.nodes), FEATURES, dtype=torch.float64), shard)
        sent, remote = summed(torch.tensor([shard.bytes_sent, len(shard.remote_nodes)]), group)
        assert sent == 8 * columns * remote > 0


@case
def bad_graphs_raise_on_every_rank(group):
    graph, owner, odd = small_graph(), torch.arange(NODES) % group.size(), group.rank() == 1

    def refuses(kind, message, function, *arguments):
        with pytest.raises(kind if odd else RuntimeError, match=message):
            function(*arguments)

    refuses(
        IndexError, "index 24, but there are 24", partition, graph.where((graph != 3) | (not odd), 24), NODES, group
    )
    refuses(RuntimeError, "disagree on the graph", partition, graph.roll(int(odd), 1), NODES, group)
    refuses(RuntimeError, "disagree on the graph: rank 0 has 24 nodes", partition, graph, NODES + odd, group)
    refuses(RuntimeError, "disagree on the owners", partition, graph, NODES, group, owner.roll(int(odd)))
    refuses(ValueError, "owner holds the rank 9", partition, graph, NODES, group, owner.clamp(min=9 * odd))
    own = graph[:, owner[graph[1]] == group.rank()]
    refuses(ValueError, "rank 1 was given an edge into", from_local_edges, graph if odd else own, owner, group)


@case
def bad_calls_raise_on_every_rank(group):
    graph, odd = awkward_graph(), group.rank() == 1
    shard, other = partition(graph, NODES, group), partition(graph.flip(1), NODES, group)
    x = torch.randn(len(shard.nodes), FEATURES, dtype=torch.float64)
    attr = torch.randn(len(shard.edges), 3, dtype=torch.float64)
    for name in ("GAT", "GAT narrow"):
        layer = pair(name)[0]
        for kind, message, arguments in [
            (ValueError, r"x has \d+ rows, but this rank owns", (x[1:], shard, attr)),
            (ValueError, r"edge_attr has \d+ rows, but there are", (x, shard, attr[1:])),
            (RuntimeError, r"disagree on x: .*\[rows, 5\], but rank 1 has .*\[rows, 4\]", (x[:, 1:], shard, attr)),
            (RuntimeError, "disagree on x: .* needs a gradient", (x.clone().requires_grad_(), shard, attr)),
            (RuntimeError, "disagree on edge_attr", (x, shard, None)),
            (RuntimeError, "disagree on the shard", (x, other, attr)),
        ]:
            with pytest.raises(kind if odd else RuntimeError, match=message):
                layer(*(arguments if odd else (x, shard, attr)))
    out = layer(x, shard, attr)
    with pytest.raises(RuntimeError, match=r"disagree on the step: rank 0 has the backward pass"):
        layer(x, shard, attr) if odd else out.sum().backward()
    torch.manual_seed(0)  # the ranks have drawn different amounts
    compare(*pair("GAT"), graph, shard, group, 3)  # and the group is still of use


def survive(phase):
    """The last rank dies before a pass. Returns the error that this rank then gets."""
    shard, layer = partition(awkward_graph(), NODES), pair("GATv2 narrow")[0]
    out = layer(x := torch.randn(len(shard.nodes), FEATURES, dtype=torch.float64), shard)
    survivors = dist.new_group(list(range(dist.get_world_size() - 1)))
    dist.barrier()
    if dist.get_rank() == dist.get_world_size() - 1:
        os._exit(1)
    with pytest.raises(RuntimeError) as caught:
        layer(x, shard) if phase == "forward" else out.sum().backward()
    dist.barrier(survivors)  # so none learns of it only because another survivor left
    return str(caught.value)
