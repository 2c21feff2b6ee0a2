"""The models and training recipes of Veličković et al. (2018), for our layer or PyG's."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, ModuleList
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader

import gat_sparse

DROPOUT, PATIENCE = 0.6, 100


def drop(x: Tensor, training: bool) -> Tensor:
    """Leaves CSR features sparse."""
    return gat_sparse.dropout(x, DROPOUT, training)


class CitationNetwork(Module):
    def __init__(
        self, conv: Any, features: int, classes: int, output_heads: int, drop_projected: bool, dropout: Any = drop
    ) -> None:
        super().__init__()
        self.drop = dropout
        self.hidden = conv(features, 8, heads=8, dropout=DROPOUT)
        self.output = conv(64, classes, heads=output_heads, concat=False, dropout=DROPOUT)
        if drop_projected:  # as the authors' code does, though their paper does not say so
            for layer in (self.hidden, self.output):
                layer.lin.register_forward_hook(lambda lin, _inputs, projected: drop(projected, lin.training))

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        hidden = F.elu(self.hidden(self.drop(x, training=self.training), edge_index))
        return self.output(self.drop(hidden, training=self.training), edge_index)


class InductiveNetwork(Module):
    def __init__(self, conv: Any, features: int, labels: int, channels: int = 256) -> None:
        super().__init__()
        self.hidden = ModuleList([conv(n, channels, heads=4, residual=True) for n in (features, 4 * channels)])
        self.output = conv(4 * channels, labels, heads=6, concat=False, residual=True)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for conv in self.hidden:
            x = F.elu(conv(x, edge_index))
        return self.output(x, edge_index)


def stop_early(model: Module, epoch: Callable[[], tuple[float, float]], most_epochs: int) -> None:
    """Trains until neither validation loss nor score has improved for a while. Keeps the last best in both."""
    best_loss, best_score, waited, weights = math.inf, -math.inf, 0, model.state_dict()
    for _ in range(most_epochs):
        loss, score = epoch()
        if loss <= best_loss and score >= best_score:
            weights = copy.deepcopy(model.state_dict())
        waited = 0 if loss <= best_loss or score >= best_score else waited + 1
        best_loss, best_score = min(loss, best_loss), max(score, best_score)
        if waited == PATIENCE:
            break
    model.load_state_dict(weights)


class Transductive:
    """One graph, with masks for training, validation and testing."""

    def __init__(self, conv: Any, graph: Data, dataset: str = "cora", **options: Any) -> None:
        pubmed = dataset == "pubmed"
        self.graph, classes = graph, int(graph.y.max()) + 1
        self.model = CitationNetwork(
            conv, graph.num_features, classes, 8 if pubmed else 1, dataset == "citeseer", **options
        ).to(graph.y.device)
        rate, decay = (0.01, 1e-3) if pubmed else (0.005, 5e-4)
        self.optimizer = torch.optim.Adam(self.model.parameters(), rate, weight_decay=decay, fused=True)

    def _loss_and_accuracy(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        logits, labels = self.model(self.graph.x, self.graph.edge_index)[mask], self.graph.y[mask]
        return F.cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean()

    @torch.no_grad()
    def _evaluate(self, mask: Tensor) -> tuple[float, float]:
        self.model.eval()
        loss, accuracy = self._loss_and_accuracy(mask)
        return float(loss), float(accuracy)

    def epoch(self) -> tuple[float, float]:
        self.model.train()
        self.optimizer.zero_grad()
        self._loss_and_accuracy(self.graph.train_mask)[0].backward()
        self.optimizer.step()
        return self._evaluate(self.graph.val_mask)

    def run(self, most_epochs: int) -> float:
        """Test accuracy, in percent."""
        stop_early(self.model, self.epoch, most_epochs)
        return 100 * self._evaluate(self.graph.test_mask)[1]


class Inductive:
    """Separate graphs for training, validation and testing, with several labels a node."""

    def __init__(self, conv: Any, splits: Sequence[Sequence[Data]], device: torch.device, **options: Any) -> None:
        self.splits, self.device, example = splits, device, splits[0][0]
        self.model = InductiveNetwork(conv, example.num_features, example.y.size(1), **options).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.005, fused=True)

    def _predict(self, batch: Data) -> tuple[Tensor, Tensor]:
        batch = batch.to(self.device)
        return self.model(batch.x, batch.edge_index), batch.y

    @torch.no_grad()
    def _evaluate(self, graphs: Sequence[Data]) -> tuple[float, float]:
        """The loss and micro-F1."""
        self.model.eval()
        logits, labels = map(torch.cat, zip(*map(self._predict, DataLoader(graphs, 2)), strict=True))
        score = 2 * (labels * (logits > 0)).sum() / ((logits > 0).sum() + labels.sum())
        return float(F.binary_cross_entropy_with_logits(logits, labels)), float(score)

    def epoch(self) -> tuple[float, float]:
        self.model.train()
        for batch in DataLoader(self.splits[0], 2, shuffle=True):
            self.optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(*self._predict(batch)).backward()
            self.optimizer.step()
        return self._evaluate(self.splits[1])

    def run(self, most_epochs: int) -> float:
        """Test micro-F1."""
        stop_early(self.model, self.epoch, most_epochs)
        return self._evaluate(self.splits[2])[1]
