"""Getting at attention weights."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import Module

from gat_sparse.graph.graph import Graph, read_edge_index
from gat_sparse.graph.loops import place_inputs
from gat_sparse.nn.base import AttentionConv


def attention_per_edge(edge_index: Tensor | Graph, returned: tuple[Tensor, Tensor]) -> Tensor:
    """A layer's attention in the order of its input: row k belongs to `edge_index[:, k]`.

    `returned` is the `(edge_index, attention)` that the layer gave. A self-loop in the input gets the
    attention of the loop that replaced it, and duplicates of it share that evenly.
    """
    edge_index = edge_index.edge_index if isinstance(edge_index, Graph) else read_edge_index(edge_index)
    index, attention = returned
    index, edge_index = read_edge_index(index).long(), edge_index.long()
    if torch.equal(index, edge_index):
        return attention
    number, copies, _ = place_inputs(edge_index[0], edge_index[1], 0)
    if (number >= index.size(1)).any() or not torch.equal(index[:, number], edge_index):
        raise ValueError("this attention was not computed on this edge_index")
    return attention[..., number, :] / copies[:, None]


@contextlib.contextmanager
def record_attention(model: Module) -> Iterator[dict[str, list[tuple[Tensor, Tensor]]]]:
    """Collects the `(edge_index, attention)` of every call to one of our layers in `model`, by layer name.

    The weights are detached, and the layers stay on their fused kernels.
    """
    layers = {name: module for name, module in model.named_modules() if isinstance(module, AttentionConv)}
    if not layers:
        raise ValueError("the model has no gat_sparse layers: call gat_sparse.convert(model) first")
    logs: dict[str, list[tuple[Tensor, Tensor]]] = {name: [] for name in layers}
    earlier = {name: layer._attention_log for name, layer in layers.items()}
    for name, layer in layers.items():
        layer._attention_log = logs[name]
    try:
        yield logs
    finally:
        for name, layer in layers.items():
            layer._attention_log = earlier[name]
