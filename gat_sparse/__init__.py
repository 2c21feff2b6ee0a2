"""Fused, drop-in graph attention layers for PyTorch Geometric."""

from gat_sparse.functional import (
    dot_product_attention,
    edge_dot,
    edge_softmax,
    gatv2_attention,
    graph_attention,
    weighted_sum,
)
from gat_sparse.graph.graph import Graph
from gat_sparse.nn.attention import attention_per_edge, record_attention
from gat_sparse.nn.convert import convert
from gat_sparse.nn.dropout import dropout
from gat_sparse.nn.gat_conv import GATConv
from gat_sparse.nn.gatv2_conv import GATv2Conv
from gat_sparse.nn.models import GAT
from gat_sparse.nn.summary import summary
from gat_sparse.nn.transformer_conv import TransformerConv

__version__ = "0.2.0"
__all__ = [
    "GAT",
    "GATConv",
    "GATv2Conv",
    "Graph",
    "TransformerConv",
    "attention_per_edge",
    "convert",
    "dot_product_attention",
    "dropout",
    "edge_dot",
    "edge_softmax",
    "gatv2_attention",
    "graph_attention",
    "record_attention",
    "summary",
    "weighted_sum",
]
