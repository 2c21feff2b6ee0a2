"""What GATConv and GATv2Conv share: self-loops, residual, bias, and messages weighted by `alpha`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter
from torch_geometric.nn import Linear
from torch_geometric.nn.inits import glorot, zeros
from torch_geometric.typing import OptTensor

from gat_sparse.backends.scatter import softmax_by, widen
from gat_sparse.graph.loops import FillValue, check_fill_value, place_inputs
from gat_sparse.nn.base import AttentionConv, Messages, OptInt


class LoopedConv(AttentionConv):
    _returned_attention = "dropped"

    def __init__(
        self, *shared: Any, negative_slope: float, add_self_loops: bool, fill_value: FillValue, **kwargs: Any
    ) -> None:
        super().__init__(*shared, **kwargs)
        check_fill_value(fill_value)
        self.negative_slope, self.add_self_loops, self.fill_value = negative_slope, add_self_loops, fill_value

    def _make_linear(self, features: int, bias: bool = False) -> Linear:
        return Linear(features, self.heads * self.out_channels, bias, weight_initializer="glorot")

    def _make_att(self) -> Parameter:
        return Parameter(torch.empty(1, self.heads, self.out_channels))

    def _make_residual_and_bias(self, residual: bool, bias: bool) -> None:
        width = self.out_channels * (self.heads if self.concat else 1)
        features = self.in_channels if isinstance(self.in_channels, int) else self.in_channels[1]
        self.residual = residual
        self.res = Linear(features, width, False, weight_initializer="glorot") if residual else None
        self.register_parameter("bias", Parameter(torch.empty(width)) if bias else None)

    def _reset(self, linears: list[Linear | None], atts: list[Parameter | None]) -> None:
        """Draws in PyG's order, so that a seed gives the same weights."""
        for linear in [*linears, self.lin_edge, self.res]:
            if linear is not None:
                linear.reset_parameters()
        for att in atts:
            glorot(att)
        zeros(self.bias)

    def _weigh_and_sum(
        self, rows: tuple[Tensor, Tensor | None], messages: Messages, att: Tensor, **to_edge_update: Any
    ) -> tuple[Tensor, Tensor]:
        index, size, attr, position, _ = messages
        if attr is not None and position is not None:
            attr = attr.index_select(0, position)
        alpha = weights = self.edge_updater(index, size=size, edge_attr=attr, **to_edge_update)
        if position is not None and (self.explain or self._message_forward_hooks) and not self._customisation():
            index, weights, position = _in_input_order(messages, alpha)
        x = tuple(None if part is None else widen(part) for part in rows)
        out = self.propagate(index, size=size, x=x, alpha=weights, position=position)
        return out.to(self._output_dtype(rows[0], att)), alpha

    def _normalise(self, logits: Tensor, index: Tensor, dim_size: int | None) -> Tensor:
        if dim_size is None:
            dim_size = int(index.max()) + 1 if index.numel() else 0
        return F.dropout(softmax_by(logits, index, dim_size), self.dropout, self.training)

    def message(self, x_j: Tensor, alpha: Tensor) -> Tensor:
        return x_j * alpha[..., None]

    def explain_message(self, inputs: Tensor, dim_size: OptInt, position: OptTensor = None) -> Tensor:
        mask = self._edge_mask
        if position is None or mask is None:
            return super().explain_message(inputs, dim_size)
        mask = F.pad(mask.sigmoid() if self._apply_sigmoid else mask, (0, dim_size or 0), value=1.0)
        return inputs * mask[position, None, None]


def _in_input_order(messages: Messages, alpha: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same sum of messages, listed so that explainers find input edge k at number k."""
    edges = messages.edges
    given, loops = edges.source.size(0), min(edges.size)
    number, copies, given_loops = place_inputs(edges.source, edges.target, loops)
    added = (given_loops == 0).nonzero().squeeze(1)
    number = torch.cat([number, alpha.size(0) - loops + added])
    position = torch.cat([torch.arange(given, device=added.device), given + added])
    return (
        messages.edge_index[:, number],
        alpha[number] / F.pad(copies, (0, added.size(0)), value=1)[:, None],
        position,
    )
