"""The differentiable exchange of a halo: the rows of the remote sources that a rank's edges need."""

from typing import Any

import torch
from torch import Tensor

from gat_sparse.backends.numba.memory import use_huge_pages
from gat_sparse.distributed.peers import Peers


class Halo:
    """Rank r is sent `sent[r]` rows, which `index` lists rank by rank, and gives `received[r]`."""

    def __init__(self, peers: Peers, owned: int, index: Tensor, sent: list[int], received: list[int]) -> None:
        self.peers, self.owned, self.index, self.sent, self.received = peers, owned, index, sent, received
        self.exchanges = self.bytes_sent = 0
        self.is_thin = 4 * sum(peers.gather(sum(received))) < sum(peers.gather(owned))  # the same on every rank

    def extend(self, rows: Tensor) -> Tensor:
        """The own nodes' rows, then the halo's, in the last dimension but one. Ranks must agree on their form."""
        if self.peers.size == 1:
            return rows
        if rows.dim() == 3:
            return self.extend(rows.transpose(0, 1).flatten(1)).unflatten(1, rows.shape[::2]).transpose(0, 1)
        return _Exchange.apply(rows, self, False)

    def _with_own(self, rows: Tensor, more: int) -> Tensor:
        """A copy of the own nodes' rows, with room for `more`."""
        out = rows.new_empty(self.owned + more, rows.size(1))
        if out.is_cpu and type(out) is Tensor:
            use_huge_pages(out)
        out[: self.owned] = rows[: self.owned]
        return out

    def fetch(self, rows: Tensor) -> Tensor:
        out = self._with_own(rows, sum(self.received))
        outgoing = rows.index_select(0, self.index)
        self.peers.all_to_all(outgoing, self.sent, self.received, out[self.owned :])
        self.bytes_sent += outgoing.nbytes
        return out

    def give_back(self, rows: Tensor) -> Tensor:
        """The transpose of `fetch`: owners add up the gradients of their rows' copies."""
        out, outgoing = self._with_own(rows, 0), rows[self.owned :]
        if self.is_thin:
            outgoing = outgoing.clone()  # the group's thread lets go of it late, and a view would keep all the rows
        incoming = self.peers.all_to_all(outgoing, self.received, self.sent)
        self.bytes_sent += outgoing.nbytes
        for index, part in zip(self.index.split(self.sent), incoming.split(self.sent), strict=True):
            out.index_add_(0, index, part)  # a rank lists no row twice, so a GPU adds in a fixed order
        return out


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, halo: Halo, transposed: bool) -> Tensor:
        halo.exchanges += 1
        ctx.halo, ctx.transposed, ctx.number = halo, transposed, halo.exchanges
        return halo.give_back(rows) if transposed else halo.fetch(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        with ctx.halo.peers.agreement(f"the backward pass of exchange {ctx.number}") as facts:
            facts["the gradient's width"] = grad.size(1)
        return _Exchange.apply(grad, ctx.halo, not ctx.transposed), None, None
