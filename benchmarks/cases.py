"""What is timed."""

import dataclasses
from dataclasses import dataclass
from typing import Any

LAYERS = ("GATConv", "GATv2Conv", "TransformerConv")


@dataclass(frozen=True)
class Case:
    graph: str
    layer: str = "GATConv"  # or "GAT", a whole two-layer model
    features: int = 64
    heads: int = 8
    channels: int = 8
    inference: bool = False
    autocast: bool = False  # to bf16
    dropout: float = 0.0
    edge_dim: int = 0
    attention: bool = False
    averaged: bool = False
    batch: int = 0
    edges: str = "seen"  # an edge_index that is "seen" or "new"; or "Graph", "EdgeIndex", "csr"
    compiled: bool = False  # our layer; the compiled peer is always there
    threads: int = 0  # 0 leaves torch's setting

    @property
    def shape(self) -> str:
        return f"{self.features} -> {self.heads}x{self.channels}"

    @property
    def variant(self) -> str:
        words = {"autocast": "bf16", "attention": "returned attention", "averaged": "averaged heads"}
        changed = [field for field in dataclasses.fields(self)[5:] if getattr(self, field.name) != field.default]
        values = {field.name: getattr(self, field.name) for field in changed}
        return ", ".join(
            words.get(name, name) if value is True else f"{name} {value}" for name, value in values.items()
        )

    def __str__(self) -> str:
        return f"{self.layer} {self.shape} on {self.graph}" + (f" ({self.variant})" if self.variant else "")


HEADLINE_GRAPHS = ("Cora", "molecules-32", "tolokers", "arxiv-like")
HEADLINE = [Case(graph, layer) for graph in HEADLINE_GRAPHS for layer in LAYERS]

QUICK = HEADLINE + [
    Case(graph, **change)
    for graph in ("Cora", "tolokers", "arxiv-like")
    for change in ({"inference": True}, {"edges": "new"})
]

_SHAPES = [(64, 1, 7), (64, 1, 64), (64, 2, 24), (256, 4, 64), (256, 6, 121), (256, 4, 256)]
_OPTIONS: list[dict[str, Any]] = [
    {"dropout": 0.6},
    {"edge_dim": 4},
    {"attention": True},
    {"averaged": True},
    {"autocast": True},
    {"edges": "Graph"},
    {"edges": "EdgeIndex"},
    {"edges": "csr"},
    {"compiled": True},
    {"threads": 1},
]
FULL = [
    *QUICK,
    *(Case("minesweeper", "GATConv", *shape) for shape in _SHAPES),
    Case("minesweeper", "GATv2Conv", *_SHAPES[0]),
    Case("minesweeper", "TransformerConv", *_SHAPES[3]),
    *(Case("tolokers", "GATConv", *shape) for shape in _SHAPES[:2]),
    *(Case("tolokers", **option) for option in _OPTIONS),
    Case("tolokers", "GATv2Conv", edge_dim=4),
    Case("tolokers", "TransformerConv", inference=True),
    *(Case("Cora", **option) for option in ({"batch": 16}, _OPTIONS[2], *_OPTIONS[7:9])),
    *(Case(graph, layer) for graph in ("molecules-1", "molecules-256") for layer in LAYERS),
    *(Case("molecules-32", layer, edge_dim=4) for layer in LAYERS[:2]),
    Case("molecules-1", inference=True),
    Case("blocks"),
    Case("star"),
    Case("star", threads=1),
    Case("arxiv-like", threads=1),
    *(Case(graph, "GAT") for graph in ("Cora", "molecules-32")),
    Case("CiteSeer", "GATConv", 100, 3, 20),
    Case("social-like", "GATConv", 48, 5, 12, dropout=0.1),
    Case("CiteSeer", "GATv2Conv", 32, 2, 48, edge_dim=2),
    Case("social-like", "TransformerConv", 96, 3, 32, inference=True),
    Case("molecules-100", "TransformerConv", 40, 4, 10, edge_dim=11),
]

# Added after tuning had finished, to show what an untuned case gets.
UNTUNED = [
    Case("minesweeper", "GATv2Conv", 36, 5, 13, dropout=0.3),
    Case("social-like", "TransformerConv", 48, 6, 10, edge_dim=9),
    Case("CiteSeer", "GATConv", 150, 2, 75, averaged=True),
    Case("social-like", "GATConv", 20, 16, 4, inference=True),
    Case("molecules-48", "GATv2Conv", 96, 3, 32, edge_dim=14),
]

# Run once for each kind of vector registers.
PROCESSORS = [
    *(Case(graph) for graph in HEADLINE_GRAPHS),
    Case("tolokers", "GATv2Conv"),
    *(Case(graph, "GATConv", 64, *shape) for graph in ("social-like", "arxiv-like") for shape in ((3, 20), (1, 47))),
]

LARGE_GRAPHS = ("reddit-like", "products-like")
GPU = [
    *(Case(graph, layer, autocast=low) for graph in HEADLINE_GRAPHS for layer in LAYERS for low in (False, True)),
    *(Case(graph, edges="Graph") for graph in ("Cora", "tolokers", "arxiv-like")),
    *(case for graph in LARGE_GRAPHS for case in (Case(graph, autocast=True), *(Case(graph, name) for name in LAYERS))),
]
# For Turbo-GNN, which has no GAT and no heads narrower than 32 channels.
GPU_WIDE = [
    Case(graph, layer, 128, 4, 32) for graph in ("tolokers", "arxiv-like", "reddit-like") for layer in LAYERS[1:]
]

TOY = [Case("toy", layer, 4, 2, 4) for layer in LAYERS]
GPU_TOY = [*TOY, Case("Cora", "GATConv", 4, 2, 4)]

# First steps. All on one small graph, so that compilation is what takes the time.
COLD = [
    *(Case("Cora", layer) for layer in LAYERS),
    *(Case("Cora", layer, 64, 4, 32, dropout=0.1, edge_dim=16) for layer in LAYERS),
    Case("Cora", "GATConv", 64, 1, 7),
    Case("Cora", "GATConv", 256, 6, 121, averaged=True),
    Case("Cora", "GATv2Conv", 100, 1, 100),
    Case("Cora", "TransformerConv", 256, 4, 256),
]

SUITES = {"headline": HEADLINE, "quick": QUICK, "full": FULL + UNTUNED, "processors": PROCESSORS, "toy": TOY}
