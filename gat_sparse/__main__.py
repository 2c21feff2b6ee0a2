"""The demo: trains a small GAT, then sets our layer beside PyG's. It downloads nothing."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.datasets import KarateClub

import gat_sparse
from gat_sparse.measure import peak_bytes, time_in_turns

EPOCHS = 100
NODES, EDGES, FEATURES, HEADS, CHANNELS = 10_000, 500_000, 64, 8, 8


def train_on_karate_club(device: torch.device) -> None:
    club = KarateClub()[0].to(device)
    model = gat_sparse.GAT(club.num_features, 64, num_layers=2, out_channels=4, heads=8).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    print("Training a two-layer GAT on the karate club, from one labelled member of each of its 4 groups.")
    for epoch in range(1, EPOCHS + 1):
        optimizer.zero_grad()
        logits = model(club.x, club.edge_index)
        loss = F.cross_entropy(logits[club.train_mask], club.y[club.train_mask])
        loss.backward()
        optimizer.step()
        if epoch in (1, 10, EPOCHS):
            accuracy = (logits.argmax(1) == club.y)[~club.train_mask].float().mean()
            print(f"  epoch {epoch:3}: loss {loss.item():.4f}, {accuracy:.0%} of the other members placed right")


def compare_with_pyg(device: torch.device) -> None:
    x = torch.randn(NODES, FEATURES, device=device, requires_grad=True)
    edge_index = torch.randint(NODES, (2, EDGES), device=device)
    grad = torch.randn(NODES, HEADS * CHANNELS, device=device)
    ours = gat_sparse.GATConv(FEATURES, CHANNELS, heads=HEADS).to(device)
    theirs = pyg.GATConv(FEATURES, CHANNELS, heads=HEADS).to(device)
    ours.load_state_dict(theirs.state_dict())

    def step(conv: torch.nn.Module) -> tuple[Tensor, Tensor]:
        out = conv(x, edge_index)
        return out.detach(), torch.autograd.grad(out, [x, *conv.parameters()], grad)[0]

    backend = ours.choose_backend(x).backend
    print(f"\nA training step of {ours} on {NODES:,} nodes and {EDGES:,} random edges ({device}, {backend}):")
    for name, found, expected in zip(("output", "gradient"), step(ours), step(theirs), strict=True):
        print(f"  {name}: relative difference from PyG {(found - expected).norm() / expected.norm():.0e}")
    steps = {"PyG": functools.partial(step, theirs), "gat_sparse": functools.partial(step, ours)}
    times = time_in_turns(steps, device, seconds=1)
    memory = {name: peak_bytes(run, device) / 1e6 for name, run in steps.items()}
    for name in steps:
        print(f"  {name:>10}: {times[name]:8.2f} ms {memory[name]:7.1f} MB")
    print(
        f"  {times['PyG'] / times['gat_sparse']:.0f}x faster in {memory['PyG'] / memory['gat_sparse']:.0f}x less memory"
    )


def main() -> None:
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train_on_karate_club(device)
    compare_with_pyg(device)


if __name__ == "__main__":
    main()
