"""Data-parallel training on small graphs: torchrun --nproc-per-node=2 docs/examples/distributed.py"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import global_mean_pool

import gat_sparse

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--save", help="where to keep the weights and the last gradients")
arguments = parser.parse_args()

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, processes = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
features = torch.randn(128, 20, 16)
graphs = [Data(x, torch.randint(20, (2, 60)), y=x[:, 0].mean()) for x in features]
loader = DataLoader(graphs[rank::processes], batch_size=32 // processes)
model = DistributedDataParallel(gat_sparse.GAT(16, 32, num_layers=2, out_channels=1, heads=4).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for epoch in range(arguments.epochs):
    for batch in loader:
        batch = batch.to(device)
        optimizer.zero_grad()
        prediction = global_mean_pool(model(batch.x, batch.edge_index), batch.batch)
        loss = F.mse_loss(prediction.squeeze(1), batch.y)
        loss.backward()
        optimizer.step()
    if rank == 0:
        print(f"epoch {epoch}: loss {loss.item():.4f}")

if rank == 0 and arguments.save:
    gradients = {name: parameter.grad for name, parameter in model.module.named_parameters()}
    torch.save({"weights": model.module.state_dict(), "gradients": gradients}, arguments.save)
dist.destroy_process_group()
