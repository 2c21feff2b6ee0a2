"""Each mistake gets an error that names its cause, on every backend."""

import pytest
import torch

import gat_sparse
from gat_sparse import GATConv, Graph
from tests.conftest import Target
from tests.support import FEATURES, make_pair, place

X, EDGES = torch.ones(4, FEATURES), torch.tensor([[0, 1, 2], [1, 2, 3]])
MATRIX = torch.eye(4).to_sparse()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, EDGES.t()), ValueError, r"\[3, 2\]: pass edge_index.t\(\)"),
        ((X, EDGES[[0, 1, 1]]), ValueError, r"\[2, edges\], not \[3, 3\]"),
        ((X, EDGES[0]), ValueError, r"\[2, edges\], not \[3\]"),
        ((X, EDGES.float()), TypeError, r"torch.float\d\d: pass edge_index.long"),
        ((X, EDGES.bool()), TypeError, "torch.bool"),
        ((X, EDGES.tolist()), TypeError, "edge_index must be a tensor"),
        ((X, EDGES + 1), IndexError, "target index 4, but there are 4"),
        ((X, EDGES - 1), IndexError, "source index -1, but there are 4"),
        ((X, torch.tensor([[0, 9], [1, 9]])), IndexError, "index 9, but there are 4"),
        ((X, torch.tensor([[0], [2**32 + 1]])), IndexError, "index 4294967297"),
        (((X, X[:2]), EDGES), IndexError, "target index 3, but there are 2"),
        ((X[:0], EDGES), IndexError, "there are 0"),
        ((X[:3], MATRIX), ValueError, "adjacency has 4 source"),
        ((X, MATRIX.to_sparse_csc()), ValueError, "COO or CSR"),
        ((X[0], EDGES), ValueError, "x must have shape"),
        ((X[:, :2], EDGES), ValueError, "x has 2 features, but the layer expects 5"),
        ((X.long(), EDGES), TypeError, "x must be floating-point"),
        ((None, EDGES), TypeError, "x must be a tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(layer, arguments, error, message, target):
    ours, _ = make_pair(layer, target)
    with pytest.raises(error, match=message):
        ours(*place(arguments, ours))


@pytest.mark.parametrize("rows", [1, 2, 4])
def test_edge_attr_with_the_wrong_number_of_rows(layer, rows, target):
    ours, _ = make_pair(layer, target, edge_dim=2)
    with pytest.raises(ValueError, match=f"edge_attr has {rows} rows, but there are 3 edges"):
        ours(*place((X, EDGES, torch.ones(rows, 2)), ours))


def test_edge_attr_that_pyg_refuses_too(target):
    gatv2, transformer = make_pair("GATv2Conv", target)[0], make_pair("TransformerConv", target, edge_dim=2)[0]
    with pytest.raises(ValueError, match="made without edge_dim"):
        gatv2(*place((X, EDGES, torch.ones(3, 2)), gatv2))
    with pytest.raises(ValueError, match="needs edge_attr"):
        transformer(*place((X, EDGES), transformer))


def test_mismatched_dtypes_and_devices(layer, target):
    ours, _ = make_pair(layer, target, dtype=torch.float32, edge_dim=2)
    x, edges, attr = place((X, EDGES, torch.ones(3, 2)), ours)
    for arguments, error, message in [
        ((x.half(), edges, attr), TypeError, "x is torch.float16"),
        ((x, edges, attr.double()), TypeError, "edge_attr is torch.float64"),
        ((x, edges, attr[:, :1]), ValueError, "edge_attr has 1 features"),
        ((x, edges.to("meta"), attr), ValueError, "edge_index is on meta"),
        ((x, edges, attr.to("meta")), ValueError, "edge_attr is on meta"),
        (((x, x.to("meta")), edges, attr), ValueError, "x is on meta"),
    ]:
        with pytest.raises(error, match=message):
            ours(*arguments)


@pytest.mark.parametrize(
    "option", [{"dropout": 2}, {"heads": 0}, {"aggr": ["sum", "max"]}, {"backend": "cuda"}], ids=str
)
def test_bad_options_fail_at_construction(layer, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        getattr(gat_sparse, layer)(4, 4, **option)


def test_bad_fill_value_and_size():
    with pytest.raises(ValueError, match="fill_value"):
        GATConv(4, 4, fill_value="zzz")
    with pytest.raises(ValueError, match=r"size is \(4, 9\)"):
        GATConv(FEATURES, 4)(X, EDGES, size=(4, 9))


def test_a_negative_number_of_targets_never_reaches_a_kernel(fused):
    weights, values, no_edges = (part.to(fused.device) for part in (torch.ones(0), torch.ones(3, 1, 2), EDGES[:, :0]))
    with pytest.raises(ValueError, match="must not be negative"):
        gat_sparse.weighted_sum(weights, values, no_edges, -2, backend=fused.backend)


def test_a_broken_csr_matrix():
    broken = torch.sparse_csr_tensor(
        torch.tensor([0, 9, 1, 2, 3]), EDGES[0], torch.ones(3), (4, 4), check_invariants=False
    )
    with pytest.raises(ValueError, match="crow_indices"):
        GATConv(FEATURES, 4)(X, broken)


def test_a_projection_of_the_wrong_shape_never_reaches_a_kernel(fused):
    ours, _ = make_pair("GATv2Conv", fused)
    ours.lin_l.register_forward_hook(lambda _module, _inputs, output: output[:2])
    with pytest.raises(ValueError, match=r"value has shape \[2, 8\]"):
        ours(*place((X, EDGES), ours))


def test_sizes_past_the_limit_never_reach_a_kernel(fused):
    ours, _ = make_pair("GATConv", fused)
    x, edges = place((X, EDGES), ours)
    with pytest.raises(RuntimeError, match="too large"):
        ours(x, edges[:, :1].expand(2, 2**31))
    with pytest.raises(RuntimeError, match="too large"):
        ours((x, None), edges, size=(4, 2**31))
    with pytest.raises(ValueError, match="too large"):
        Graph(edges, 2**31)


def test_a_named_backend_says_why_it_declines():
    ours, _ = make_pair("GATConv", Target("triton", "cpu"), dtype=torch.float64)
    with pytest.raises(RuntimeError, match=r'backend="triton" cannot serve this call: .*(fp64|on cpu|not installed)'):
        ours(X.double(), EDGES)


def test_other_devices_take_the_scatter_path():
    conv, x = GATConv(FEATURES, 4, add_self_loops=False).to("meta"), X.to("meta")
    assert conv.choose_backend(x) == ("scatter", "the tensors are on meta")
    assert conv(x, EDGES.to("meta")).shape == (4, 4)
