"""Fused, drop-in graph attention layers for PyTorch Geometric."""

from gat_sparse.functional import graph_attention
from gat_sparse.graph.graph import Graph
from gat_sparse.nn.attention import attention_per_edge, record_attention
from gat_sparse.nn.convert import convert
from gat_sparse.nn.dropout import dropout
from gat_sparse.nn.gat_conv import GATConv
from gat_sparse.nn.gatv2_conv import GATv2Conv
from gat_sparse.nn.models import GAT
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
    "dropout",
    "graph_attention",
    "record_attention",
]
