"""Trains on the karate club and draws the first layer's attention: python docs/examples/plot_attention.py"""

import torch
import torch.nn.functional as F
from torch_geometric.datasets import KarateClub

import gat_sparse
from gat_sparse import plot

torch.manual_seed(0)
club = KarateClub()[0]
model = gat_sparse.GAT(club.num_features, 16, num_layers=2, out_channels=4, heads=4, v2=True)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
for _ in range(200):
    optimizer.zero_grad()
    F.cross_entropy(model(club.x, club.edge_index), club.y).backward()
    optimizer.step()

with gat_sparse.record_attention(model) as log:
    model.eval()(club.x, club.edge_index)
edge_index, attention = log["convs.0"][0]
plot.neighbourhood(edge_index, attention, node=0, labels=club.y).savefig("neighbourhood.png", dpi=70)
plot.entropy(edge_index, attention).savefig("entropy.png", dpi=70)
