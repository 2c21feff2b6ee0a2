"""The models, written with PyG's layers as its users write them. Nothing here knows of gat_sparse."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import GAT, AttentiveFP, GATConv, HeteroConv, TransformerConv, global_mean_pool

from benchmarks.models import data


class PaperCitations(nn.Module):
    """The GAT paper's transductive model, which drops its dense input too."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden = GATConv(1433, 8, heads=8, dropout=0.6)
        self.output = GATConv(64, 7, concat=False, dropout=0.6)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = F.elu(self.hidden(F.dropout(x, 0.6, self.training), edge_index))
        return self.output(F.dropout(x, 0.6, self.training), edge_index)


class PaperProteins(nn.Module):
    """The GAT paper's inductive model."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.ModuleList([GATConv(50, 256, heads=4), GATConv(1024, 256, heads=4, residual=True)])
        self.output = GATConv(1024, 121, heads=6, concat=False)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for conv in self.hidden:
            x = F.elu(conv(x, edge_index))
        return self.output(x, edge_index)


class MoleculeRegressor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gnn = GAT(9, 128, num_layers=3, heads=4, edge_dim=4)
        self.head = nn.Linear(128, 1)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor, batch: Tensor) -> Tensor:
        return self.head(global_mean_pool(self.gnn(x, edge_index, edge_attr=edge_attr), batch))


class Relational(nn.Module):
    """Two rounds of a bipartite GAT for each relation."""

    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            HeteroConv(
                {relation: GATConv((128, 128), 32, heads=4, add_self_loops=False) for relation in data.RELATIONS}
            )
            for _ in range(2)
        )
        self.head = nn.Linear(128, 1)

    def forward(self, x: dict[str, Tensor], edge_index: dict[Any, Tensor]) -> Tensor:
        for conv in self.convs:
            x = {table: rows.relu() for table, rows in conv(x, edge_index).items()}
        return self.head(x["customer"])


class TemporalEmbedding(nn.Module):
    """One Transformer layer over a node's recent interactions, as in TGN."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = TransformerConv(100, 50, heads=2, dropout=0.1, edge_dim=100)
        self.head = nn.Linear(100, 2)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        return self.head(self.conv(x, edge_index, edge_attr).relu())


class GatedTransformer(nn.Module):
    """Three Transformer layers with gated skips and layer norm, as in UniMP."""

    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList(TransformerConv(width, 32, heads=2, beta=True) for width in (10, 64, 64))
        self.norms = nn.ModuleList(nn.LayerNorm(64) for _ in self.convs)
        self.head = nn.Linear(64, 2)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(x, edge_index)).relu()
        return self.head(x)


class DeepResidual(nn.Module):
    """Fifteen GAT layers with linear skips, batch norm and dropout, as tuned for heterophilous graphs."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Linear(7, 64)
        self.convs = nn.ModuleList(GATConv(64, 64, add_self_loops=False, bias=False) for _ in range(15))
        self.skips = nn.ModuleList(nn.Linear(64, 64) for _ in self.convs)
        self.norms = nn.ModuleList(nn.BatchNorm1d(64) for _ in self.convs)
        self.head = nn.Linear(64, 2)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        x = self.embed(x)
        for conv, skip, norm in zip(self.convs, self.skips, self.norms, strict=True):
            x = F.dropout(norm(conv(x, edge_index) + skip(x)).relu(), 0.2, self.training)
        return self.head(x)


class TrafficForecaster(nn.Module):
    """Attention mixes the histories of nearby sensors, then an LSTM reads the whole network step by step."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = GATConv(12, 12, heads=8, concat=False)
        self.lstm = nn.LSTM(228, 128, batch_first=True)
        self.head = nn.Linear(128, 228 * 9)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        history = self.conv(x, edge_index).view(-1, 228, 12).transpose(1, 2)
        return self.head(self.lstm(history)[0][:, -1])


class MoleculeTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList(TransformerConv(width, 24, heads=4, edge_dim=13) for width in (30, 96, 96, 96))
        self.head = nn.Linear(96, 1)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor, batch: Tensor) -> Tensor:
        for conv in self.convs:
            x = F.gelu(conv(x, edge_index, edge_attr))
        return self.head(global_mean_pool(x, batch))


class Model(NamedTuple):
    name: str
    build: Callable[[], nn.Module]
    load: Callable[[data.Source], data.Dataset]
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy


CITATIONS = Model("citation GAT", lambda: GAT(1433, 64, 2, 7, heads=8, dropout=0.6), data.cora)
TUNED = [
    CITATIONS,
    Model(
        "molecule GAT",
        MoleculeRegressor,
        functools.partial(data.molecules, count=32, features=9, edge_features=4),
        F.mse_loss,
    ),
    Model("sampled GAT", lambda: GAT(128, 256, 3, 40, dropout=0.5), data.sampled),
    Model("relational HeteroConv", Relational, data.orders, F.mse_loss),
    Model("temporal Transformer", TemporalEmbedding, data.interactions),
    Model("paper's Cora model", PaperCitations, data.cora),
    Model("paper's PPI model", PaperProteins, data.proteins, F.binary_cross_entropy_with_logits),
    Model("gated Transformer", GatedTransformer, data.tolokers),
    Model("deep residual GAT", DeepResidual, data.minesweeper),
    Model("traffic GAT and LSTM", TrafficForecaster, data.traffic, F.mse_loss),
    Model(
        "AttentiveFP",
        lambda: AttentiveFP(39, 200, 1, edge_dim=10, num_layers=2, num_timesteps=2, dropout=0.2),
        functools.partial(data.molecules, count=200, features=39, edge_features=10),
        F.mse_loss,
    ),
]
# No tuning is aimed at these, so that they show what a new model gets.
UNTUNED = [
    Model(
        "GATv2 with jumping knowledge",
        lambda: GAT(7, 48, 4, 2, heads=3, v2=True, jk="cat", dropout=0.1),
        data.minesweeper,
    ),
    Model(
        "molecule Transformer",
        MoleculeTransformer,
        functools.partial(data.molecules, count=128, features=30, edge_features=13),
        F.mse_loss,
    ),
    Model("wide-headed GAT", lambda: GAT(10, 120, 2, 2, heads=5, norm="layer_norm"), data.tolokers),
]

MODELS = {model.name: model for model in TUNED + UNTUNED}
