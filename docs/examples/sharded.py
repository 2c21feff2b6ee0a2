"""Full-graph training on one graph that is split: torchrun --nproc-per-node=2 docs/examples/sharded.py"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch_geometric.utils import grid, scatter

import gat_sparse
from gat_sparse.distributed import partition, sync_batch_norm

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--save", help="where to keep the weights and the last gradients")
arguments = parser.parse_args()

on_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()

# Every rank makes the same mesh. The task is to tell the sign of a feature's mean around a node.
torch.manual_seed(0)
edge_index, position = grid(60, 60)
x = torch.randn(len(position), 16)
y = (scatter(x[edge_index[0], 0], edge_index[1], reduce="mean") > 0).long()
labelled = torch.rand(len(x)) < 0.5
total_labelled = int(labelled.sum())

shard = partition(edge_index, len(x)).to(device)
x, y, labelled = (data[shard.nodes].to(device) for data in (x, y, labelled))

model = gat_sparse.GAT(16, 32, num_layers=2, out_channels=2, heads=4, norm="batch_norm").to(device)
# Batch norm must see the whole graph, or the result would depend on the partition.
parallel = DistributedDataParallel(sync_batch_norm(model))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)

for epoch in range(arguments.epochs):
    optimizer.zero_grad()
    out = parallel(x, shard)
    # This rank's part of the mean over all labels. A mean of its own would overweight a rank that has few.
    loss = F.cross_entropy(out[labelled], y[labelled], reduction="sum") / total_labelled
    (loss * ranks).backward()  # DDP averages the ranks' gradients, and we want their sum
    optimizer.step()

    total = loss.detach()
    dist.all_reduce(total)
    if rank == 0:
        print(f"epoch {epoch}: loss {total.item():.4f}")

# The weights know nothing of the partition, so one process can load them, into PyG's GAT too.
if rank == 0 and arguments.save:
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.save({"weights": model.state_dict(), "gradients": gradients}, arguments.save)
dist.destroy_process_group()
