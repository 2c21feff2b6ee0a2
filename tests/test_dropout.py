import functools
import inspect
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch_geometric import nn as pyg

import gat_sparse
from gat_sparse import GATConv, backends
from tests.conftest import FUSED
from tests.oracle import dense_layer
from tests.support import FEATURES, NODES, assert_close, awkward_graph, make_pair, outcome, place, small_graph


def factors(target, edge_index, seed, heads=2, dropout=0.4, loops=False):
    """The dropout factor for each edge id."""
    ones = torch.ones(edge_index.size(1) + loops * NODES, heads, device=target.device)
    return backends.load(target.backend).dropout(ones, seed.to(target.device), dropout, heads).cpu()


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("attention", [None, True])
@pytest.mark.parametrize("edge_dim", [None, 3])
def test_matches_the_dense_formula_under_the_same_mask(layer, edge_dim, attention, fused):
    ours, theirs = make_pair(layer, fused, edge_dim=edge_dim, dropout=0.5)
    edge_index, loops = awkward_graph(), layer != "TransformerConv"
    arguments = (torch.randn(NODES, FEATURES), edge_index, edge_dim and torch.randn(edge_index.size(1), edge_dim))
    torch.manual_seed(5)
    kept = factors(fused, edge_index, torch.randint(2**63 - 1, (1,), device=fused.device), dropout=0.5, loops=loops)
    if loops:
        live = torch.cat([edge_index[0] != edge_index[1], torch.ones(NODES, dtype=torch.bool)])
        kept = kept[: live.sum()] if attention else kept[live]  # returned edges are numbered anew
    oracle = functools.partial(dense_layer, theirs, kept=kept)
    expected = outcome(theirs, *arguments, call=lambda *given: oracle(*given)[: 2 if attention else 1])
    torch.manual_seed(5)
    assert_close(outcome(ours, *arguments, return_attention_weights=attention), expected)


@pytest.mark.parametrize("heads", [1, 2, 3])
def test_equal_seeds_give_equal_masks_on_both_fused_backends(heads, gpu):
    seed = torch.tensor([0x7EDC_BA98_F654_3210])
    first, second = (factors(target, awkward_graph(), seed, heads, loops=True) for target in (FUSED[0], gpu))
    assert 0 < first.count_nonzero() < first.numel()
    assert torch.equal(first, second)


def test_draws_are_independent_across_duplicates_heads_and_seeds():
    edges = 100_000
    duplicates = torch.tensor([[0], [1]]).repeat(1, edges)
    seeds = [torch.tensor([seed]) for seed in (0, 1, 1 << 32)]
    kept = torch.cat([factors(FUSED[0], duplicates, seed) > 0 for seed in seeds], 1).double()
    assert ((kept.mean(0) - 0.6).abs() < 5 * (0.24 / edges) ** 0.5).all()
    series = torch.cat([kept[2:], kept[1:-1], kept[:-2]], 1)
    correlation = torch.corrcoef(series.t()) - torch.eye(series.size(1))
    assert correlation.abs().max() < 5 / edges**0.5


def test_follows_the_mode_and_the_attribute(layer, target):
    ours, theirs = make_pair(layer, target, dropout=0.5)
    arguments = place((torch.randn(NODES, FEATURES), small_graph()), ours)
    expected = theirs.eval()(*place(arguments, theirs))
    assert not torch.equal(ours(*arguments), ours(*arguments))
    assert_close(ours.eval()(*arguments), expected)
    ours.train().dropout = 0.0
    assert_close(ours(*arguments), expected)


def test_dropping_everything_leaves_the_bias(target):
    conv = GATConv(FEATURES, 4, heads=2, dropout=1.0, backend=target.backend).to(target.device)
    found = outcome(conv, torch.randn(NODES, FEATURES), small_graph())
    assert not found["output 0"].any() and not found["input 0"].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_the_function_drops_scales_and_differentiates(dtype, device):
    x = (torch.rand(301, 333, device=device) + 1).to(dtype).t().requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda tensor: tensor):
        out = gat_sparse.dropout(x, 0.75)
    kept = out != 0
    assert torch.equal(out, 4 * x * kept) and abs(kept.float().mean() - 0.25) < 5 * (0.19 / x.numel()) ** 0.5
    assert kept.any(0).all() and kept.any(1).all() and not torch.equal(gat_sparse.dropout(x, 0.75), out)
    assert saved == [] or (dtype, device) == (torch.float64, "cuda")
    for again in (False, True):
        assert torch.equal(torch.autograd.grad(out, x, x, retain_graph=True, create_graph=again)[0], out)


def test_the_function_takes_the_arguments_of_torchs():
    assert list(inspect.signature(gat_sparse.dropout).parameters) == list(inspect.signature(F.dropout).parameters)
    x = torch.ones(1000)
    assert gat_sparse.dropout(x, training=False) is x and gat_sparse.dropout(x, 0) is x
    assert not gat_sparse.dropout(x, 1).any() and gat_sparse.dropout(x[:0]).shape == (0,)
    assert gat_sparse.dropout(x[0], 1).shape == () and gat_sparse.dropout(x * math.nan).isnan().all()
    assert set(torch.vmap(gat_sparse.dropout, randomness="different")(x).tolist()) == {0, 2}
    assert gat_sparse.dropout(x, inplace=True) is x and set(x.tolist()) == {0, 2}
    with pytest.raises(ValueError, match="between 0 and 1"):
        gat_sparse.dropout(x, 2)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_the_function_keeps_sparse_features_sparse(layout):
    x = torch.randn(50, 60).relu()
    out = gat_sparse.dropout(x.to_sparse(layout=layout))
    kept = out.to_dense() != 0
    assert out.layout == layout and torch.equal(out.to_dense(), 2 * x * kept) and 0.4 < kept.sum() / (x > 0).sum() < 0.6


def test_the_gat_model_uses_it_and_other_modules_do_not():
    other = torch.nn.Dropout()
    converted = gat_sparse.convert(torch.nn.ModuleList([pyg.GAT(4, 4, 2, dropout=0.5), other]))[0]
    for model in (converted, gat_sparse.GAT(4, 4, 2, dropout=0.5), pickle.loads(pickle.dumps(converted))):
        assert model.dropout(torch.eye(4).to_sparse_csr()).layout == torch.sparse_csr
    assert type(other) is torch.nn.Dropout
