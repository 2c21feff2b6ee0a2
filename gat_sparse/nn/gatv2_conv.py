from typing import Any

from torch import Tensor
from torch_geometric import nn as pyg
from torch_geometric.typing import OptTensor

from gat_sparse.backends.scatter import logits_of, widen
from gat_sparse.distributed.call import begin_call
from gat_sparse.distributed.shard import Shard
from gat_sparse.graph.edges import Adjacency
from gat_sparse.nn.base import OptInt, stock_layer
from gat_sparse.nn.checks import Features
from gat_sparse.nn.linear import project
from gat_sparse.nn.looped import LoopedConv
from gat_sparse.scores import GATv2


@stock_layer
class GATv2Conv(LoopedConv, pyg.GATv2Conv):
    """Dynamic graph attention (Brody et al., 2022), interchangeable with `torch_geometric.nn.GATv2Conv`.

    For each head, over the edges j -> i::

        logit[j, i] = att . LeakyReLU(lin_l(x[j]) + lin_r(x[i]) + lin_edge(edge_attr[j, i]))
        out[i] = sum_j softmax_j(logit[j, i]) lin_l(x[j])

    With `share_weights`, `lin_r` is `lin_l`. `bias` applies to those two as well as to the output. The
    other arguments are those of `GATConv`.
    """

    def forward(
        self,
        x: Features,
        edge_index: Adjacency | Shard,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """As `GATConv.forward`, but targets must have features."""
        if (out := self._repeat(x, edge_index, edge_attr, return_attention_weights)) is not None:
            return out
        call = begin_call(self, x, edge_index, edge_attr, None, return_attention_weights, self.add_self_loops)
        one_projection = self.share_weights and isinstance(x, Tensor) and not isinstance(edge_index, Shard)
        call.add_root(getattr(self, "res", None))
        call.project("value", self.lin_l, call.x_src)
        if not one_projection:
            call.project("query", self.lin_r, call.x_dst)

        if call.backend == "scatter":
            left, right = call.rows("value"), call.rows("value" if one_projection else "query")
            return self._pass_messages(call, (left, right), [self.att], x=(widen(left), widen(right)))

        call.tensors["att"] = self.att
        if call.edge_attr is not None:
            call.project_edges(self.lin_edge)
        return call.finish(call.attend(GATv2, self.negative_slope, self.bias))

    def edge_update(
        self, x_j: Tensor, x_i: Tensor, edge_attr: OptTensor, index: Tensor, ptr: OptTensor, dim_size: OptInt
    ) -> Tensor:
        if edge_attr is not None:
            edge_attr = edge_attr.unsqueeze(1) if edge_attr.dim() == 1 else edge_attr
            x_j = x_j + project(self.lin_edge, edge_attr, "edge_attr").reshape(-1, self.heads, self.out_channels)
        return self._normalise(logits_of(GATv2, x_j, x_i, self.att, self.negative_slope), index, dim_size)

    def _unprojected_edge_attr(self) -> str | None:
        raise ValueError("edge_attr was given to a GATv2Conv made without edge_dim: pass edge_dim to its constructor")
