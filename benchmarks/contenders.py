"""The implementations that are compared. Each gets the weights of one PyG layer."""

import copy
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch_geometric.typing
from torch import Tensor
from torch.nn import Module
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg
from torch_geometric.utils import add_self_loops, remove_self_loops, to_torch_csr_tensor

import gat_sparse
from benchmarks.cases import Case

Size = tuple[int, int]
PYG, COMPILED, OURS, BASELINE = "PyG", "PyG compiled", "gat_sparse", "baseline"


class Contender(NamedTuple):
    module: Module
    prepare: Callable[[Tensor], Any]  # turns edge_index into what `call` takes; timed only for new edges
    call: Callable[[Any, Any, Tensor | None], Tensor]  # (x, edges, edge_attr)


def make_pyg(case: Case) -> Module:
    options: dict[str, Any] = {"heads": case.heads, "dropout": case.dropout, "edge_dim": case.edge_dim or None}
    if case.layer == "GAT":
        return pyg.GAT(case.features, case.heads * case.channels, 2, case.channels, **options)
    return getattr(pyg, case.layer)(case.features, case.channels, concat=not case.averaged, **options)


def _pyg_interface(case: Case, size: Size, module: Module, ours: bool, compiled: bool) -> Contender:
    run = torch.compile(module, dynamic=True) if compiled else module

    def prepare(edge_index: Tensor) -> Any:
        if case.edges == "Graph" and ours:
            return gat_sparse.Graph(edge_index, size)
        if case.edges == "EdgeIndex":
            return EdgeIndex(edge_index, sparse_size=size).sort_by("col")[0]
        return to_torch_csr_tensor(edge_index.flip(0), size=size[::-1]) if case.edges == "csr" else edge_index

    def call(x: Any, edges: Any, edge_attr: Tensor | None) -> Tensor:
        if case.batch and not ours and x.dim() == 3:  # PyG takes one set of features at a time
            return torch.stack([call(item, edges, edge_attr) for item in x])
        if case.attention:
            return run(x, edges, edge_attr=edge_attr, return_attention_weights=True)[0]
        return run(x, edges, edge_attr=edge_attr)

    return Contender(module, prepare, call)


def without_torch_scatter(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """PyG as most users have it, whatever is installed here."""

    def call(*arguments: Any, **keywords: Any) -> Tensor:
        installed, torch_geometric.typing.WITH_TORCH_SCATTER = torch_geometric.typing.WITH_TORCH_SCATTER, False
        try:
            return function(*arguments, **keywords)
        finally:
            torch_geometric.typing.WITH_TORCH_SCATTER = installed

    return call


def _with_loops(edge_index: Tensor, size: Size) -> Tensor:
    return add_self_loops(remove_self_loops(edge_index)[0], num_nodes=min(size))[0]


def _dgl(case: Case, size: Size, layer: Any) -> Contender:
    import dgl

    options = {"attn_drop": case.dropout, "allow_zero_in_degree": True}
    module = getattr(dgl.nn, case.layer)(case.features, case.channels, case.heads, **options).to(layer.bias.device)
    if case.layer == "GATConv":
        weights = {"fc.weight": layer.lin.weight, "attn_l": layer.att_src, "attn_r": layer.att_dst}
        module.load_state_dict(module.state_dict() | weights)
    else:
        module.fc_src.load_state_dict(layer.lin_l.state_dict())
        module.fc_dst.load_state_dict(layer.lin_r.state_dict())
        module.load_state_dict(module.state_dict() | {"attn": layer.att})

    def prepare(edge_index: Tensor) -> Any:
        ends = tuple(_with_loops(edge_index, size))
        return dgl.graph(ends, num_nodes=size[0]) if size[0] == size[1] else dgl.create_block(ends, *size)

    def call(x: Any, graph: Any, _edge_attr: Tensor | None) -> Tensor:
        out = module(graph, x)
        return out.mean(1) if case.averaged else out.flatten(1)

    return Contender(module, prepare, call)


def _turbo(case: Case, size: Size, layer: Any) -> Contender:
    import turbo_gnn

    def prepare(edge_index: Tensor) -> Any:
        edge_index = _with_loops(edge_index, size) if case.layer == "GATv2Conv" else edge_index
        adjacency = turbo_gnn.AdjacencyForwardBackwardWithNodeBuckets
        return adjacency.from_edge_list(edge_index, size[0], index_dtype=torch.int32).to(edge_index.device)

    def call(x: Tensor, graph: Any, _edge_attr: Tensor | None) -> Tensor:
        def heads(linear: Module) -> Tensor:
            return linear(x).view(-1, case.heads, case.channels)

        if case.layer == "GATv2Conv":
            return (
                turbo_gnn.gatv2_aggr(graph, heads(layer.lin_r), heads(layer.lin_l), layer.att[0]).flatten(1)
                + layer.bias
            )
        rows = {"Q": heads(layer.lin_query), "K": heads(layer.lin_key), "V": heads(layer.lin_value)}
        out = turbo_gnn.graph_transformer_aggr(graph, x, **rows, scale=case.channels**-0.5)
        return out.flatten(1) + layer.lin_skip(x)

    return Contender(layer, prepare, call)


def make(name: str, case: Case, size: Size, reference: Module) -> Contender | None:
    """None if the contender is not installed or has no such layer or option."""
    module = copy.deepcopy(reference)
    on_gpu = next(module.parameters()).is_cuda
    plain = not (case.edge_dim or case.attention or case.batch or case.autocast)
    match name:
        case "gat_sparse" | "scatter" | "triton":
            gat_sparse.convert(module, "auto" if name == OURS else name)
            return _pyg_interface(case, size, module, True, case.compiled)
        case "PyG" | "PyG compiled":
            contender = _pyg_interface(case, size, module, False, name != PYG)
            return contender._replace(call=without_torch_scatter(contender.call))
        case "PyG with torch_scatter" if importlib.util.find_spec("torch_scatter") and case == Case(case.graph):
            # Only the plain case: PyG's attention layers hardly use it, so more would repeat PyG's rows.
            return _pyg_interface(case, size, module, False, False)
        case "DGL" if importlib.util.find_spec("dgl") and plain and case.layer in ("GATConv", "GATv2Conv"):
            return _dgl(case, size, module)
        case "Turbo-GNN" if importlib.util.find_spec("turbo_gnn") and plain and on_gpu and not case.dropout:
            if case.layer in ("GATv2Conv", "TransformerConv") and case.channels in (32, 64, 128, 256):
                return _turbo(case, size, module)
    return None
