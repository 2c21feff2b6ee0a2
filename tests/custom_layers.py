"""Layers written the way researchers write them. They are apart from the tests, whose asserts pytest recompiles."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import OptTensor
from torch_geometric.utils import scatter, softmax

HEADS, CHANNELS = 2, 10
WIDTH = HEADS * CHANNELS


class Doubled(torch.autograd.Function):
    """Its gradient is not that of its forward pass, so that a bypass shows."""

    @staticmethod
    def forward(ctx, rows):
        return rows * 1

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def hook(tensor):
    """Reading `grad_fn` first keeps torch from crashing on a view whose base has been edited."""
    if tensor.grad_fn is not None:
        tensor.register_hook(torch.neg)


class Base(MessagePassing):
    """`message` gets [edges, heads, channels] rows. What a test should compare goes in `seen`."""

    def __init__(self, **options):
        super().__init__(**{"aggr": "add", "node_dim": 0} | options)
        self.lin, self.inner = nn.Linear(5, WIDTH), nn.Linear(CHANNELS, CHANNELS)
        self.joint, self.act = nn.Linear(2 * CHANNELS, 1), nn.LeakyReLU(0.3)
        self.att = nn.Parameter(torch.randn(1, HEADS, CHANNELS) / 3)
        self.pair_att = nn.Parameter(torch.randn(1, HEADS, 2 * CHANNELS) / 3)
        self.seen = []

    def project(self, x):
        return self.lin(x).view(-1, HEADS, CHANNELS).clone()

    def forward(self, x, edge_index):
        rows = tuple(map(self.project, x)) if isinstance(x, tuple) else self.project(x)
        self.source = rows[0] if isinstance(x, tuple) else rows
        out = self.propagate(edge_index, x=rows)
        seen, self.seen, self.source = self.seen, [], None
        return out, *seen

    def keep(self, value):
        self.seen.append(value)
        return value


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, edge_index):
        return self.layer(x, edge_index).relu()


class Dot(Base):
    def message(self, x_i, x_j, index, size_i):
        logits = (x_i * x_j).sum(dim=-1) / math.sqrt(x_i.size(-1))
        return softmax(logits, index, num_nodes=size_i).unsqueeze(-1) * x_j


class Concatenated(Base):
    def message(self, edge_index_i, x_i, x_j, size_i):
        x_j = x_j.view(-1, HEADS, CHANNELS)
        if x_i is None:
            score = (x_j * self.att).sum(dim=-1)
        else:
            score = (torch.cat([x_i, x_j], dim=-1) * self.pair_att).sum(dim=-1)
        score = softmax(F.leaky_relu(score, 0.2), edge_index_i, num_nodes=size_i)
        self.last = score.detach()
        return x_j * F.dropout(score, 0.3, self.training).view(-1, HEADS, 1)


class Dynamic(Base):
    def message(self, x_i, x_j, index, ptr: OptTensor, size_i):
        both = x_i + x_j
        both = self.act(both)
        return x_j * softmax((both * self.att).sum(-1), index, ptr, size_i)[:, :, None]


class ProjectsEachEdge(Base):
    shift = None

    def message(self, x_i, x_j, index, size_i):
        key = self.inner(x_j).view(-1, HEADS, CHANNELS)
        if self.shift is not None:
            key += self.shift
        out = self.inner(x_j)
        out *= softmax((x_i * key).sum(-1), index, None, size_i).view(-1, HEADS, 1)
        return out


class OwnSum(Base):
    def score(self, left, right):
        return self.joint(torch.cat((left, right), 2))

    def message(self, x_i, x_j):
        return (x_j * self.score(x_i, x_j).sigmoid()).flatten(1)

    def aggregate(self, inputs, index, dim_size):
        return scatter(inputs, index, 0, dim_size)


class ExtendsDot(Dot):
    def message(self, x_i, x_j, index, size_i):
        return super().message(x_i, x_j, index, size_i) * 0.5


RECOGNISED = [Dot, Concatenated, Dynamic, ProjectsEachEdge, OwnSum, ExtendsDot]


class EditsRowsForUpdate(Base):
    def message(self, x_j, x_i):
        x_i *= 2
        return x_j

    def update(self, inputs, x_i):
        return inputs + x_i.sum(0)


class OwnGather(Dot):
    def _index_select(self, src, index):
        return src.index_select(0, index.flip(0))


class EditsIndex(Base):
    def forward(self, x, edge_index):
        return self.propagate(edge_index.clone(), x=self.project(x).detach())

    def message(self, x_j, edge_index):
        edge_index.copy_(edge_index.roll(1, 0))
        return x_j * self.att


class EditsFactors(Base):
    """Without gradients, torch lets a factor change once it has been used."""

    def forward(self, x, edge_index):
        return self.propagate(edge_index, x=self.project(x).detach()) * self.att

    def message(self, x_i, x_j):
        att, weights = self.att.detach().clone(), x_i.sum(-1, True).sin()
        terms = (x_i + x_j) * att
        out = x_j * att * weights
        att.zero_()
        weights.zero_()
        return out * terms.sum(-1, True)


class ReturnsFromLoop(Base):
    def message(self, x_j, x_i):
        score = (x_j * x_i).sum(-1, True)
        for _ in self.seen:
            return score
        x_j.register_hook(torch.neg)
        return x_j * score


class ReadsLocals(Base):
    def message(self, x_j):
        return locals()["x_j"].sin()


class Indexes(Base):
    def forward(self, x, edge_index):
        rows, (first, second) = self.project(x), edge_index.clone()
        left = rows[first]
        right = rows[second]
        return (left * right).sum(-1), rows[first - 1].sum(-1)


class MasksEverything(Base):
    def message(self, x_j, index, size_i):
        logits = x_j.sum(-1) + torch.where(index == 1, -math.inf, 0)[:, None]
        return x_j * softmax(logits, index, None, size_i).unsqueeze(-1)


TRAPS = [
    EditsFactors,
    EditsRowsForUpdate,
    OwnGather,
    EditsIndex,
    ReturnsFromLoop,
    ReadsLocals,
    Indexes,
    MasksEverything,
]
__all__ = ["Base", "Doubled", "F", "checkpoint", "hook", "softmax", "torch"]  # for generated layers
