"""Batch norm over the nodes of all ranks. torch's `SyncBatchNorm` runs only on GPUs."""

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import BatchNorm1d, Module

from gat_sparse.backends.scatter import widen
from gat_sparse.distributed.peers import Group, Peers, describe_rows

Model = TypeVar("Model", bound=Module)


def sync_batch_norm(model: Model, group: Group = None) -> Model:
    """Makes each `BatchNorm1d` in `model`, as inside PyG's `BatchNorm`, take its statistics over all ranks.

    It works in place, and the `state_dict` still loads into the plain model.
    """
    for module in model.modules():
        if type(module) in (BatchNorm1d, SyncedBatchNorm):
            module.__class__ = SyncedBatchNorm
            vars(module)["group"] = group
    return model


class _Sum(torch.autograd.Function):
    """Over the ranks. Each uses the sum, so its gradient is such a sum too."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, peers: Peers) -> Tensor:
        ctx.peers = peers
        return peers.stack(part).sum(0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        with ctx.peers.agreement("the backward pass of batch norm") as facts:
            facts["the gradient's shape"] = list(grad.shape)
        return _Sum.apply(grad, ctx.peers), None


class SyncedBatchNorm(BatchNorm1d):
    group: Group = None

    def forward(self, x: Tensor) -> Tensor:
        if not self.training and self.running_mean is not None:
            return super().forward(x)
        peers = Peers(self.group)
        with peers.agreement("batch norm") as facts:
            if x.shape[1:] != (self.num_features,):
                raise ValueError(f"batch norm needs x of shape [nodes, {self.num_features}], not {list(x.shape)}")
            facts["x"] = describe_rows(x)
        count = sum(peers.gather(len(x)))
        if count < 2:
            raise ValueError(f"batch norm needs at least 2 nodes in all, not {count}")

        rows = widen(x)
        mean = _Sum.apply(rows.sum(0), peers) / count
        centred = rows - mean
        variance = _Sum.apply(centred.square().sum(0), peers) / count
        self._track(mean.detach(), variance.detach() * count / (count - 1))
        scale = (variance + self.eps).rsqrt()
        out = centred * (scale if self.weight is None else scale * self.weight)
        return (out if self.bias is None else out + self.bias).to(x.dtype)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        if self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked += 1
            momentum = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            for running, new in ((self.running_mean, mean), (self.running_var, variance)):
                if running is not None:
                    running.lerp_(new.to(running.dtype), momentum)
