"""The scatter path of GATConv and GATv2Conv: messages weighted by `alpha`, and explainers among self-loops."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.typing import OptTensor

from gat_sparse.backends.scatter import softmax_by, widen
from gat_sparse.graph.loops import place_inputs
from gat_sparse.nn.base import AttentionConv, OptInt
from gat_sparse.nn.call import Call
from gat_sparse.private import explainer_mask, has_explainer_hook, is_recording


class LoopedConv(AttentionConv):
    def _pass_messages(self, call: Call, rows: tuple[Tensor, Any], atts: list[Tensor], **to_edge_update: Any) -> Any:
        call.dtype = call.dtype or functools.reduce(torch.promote_types, [att.dtype for att in atts], rows[0].dtype)
        index, size = call.adjacency_for_steps()
        alpha = self._run_step(self.edge_updater, index, size=size, edge_attr=call.edge_attr, **to_edge_update)
        alpha = call.expose(alpha)
        arguments = {"x": tuple(None if part is None else widen(part) for part in rows), "alpha": alpha}
        if call.adds_loops and (self.explain or has_explainer_hook(self)):
            has_given_loops = len(call.edge_id) < len(call.given_edges.source) + min(call.given_edges.size)
            if has_given_loops and self._sums() and not (self._override() or call.is_matrix):
                index, arguments["alpha"], arguments["edge_id"] = _in_input_order(call, index, alpha)
            else:
                arguments["edge_id"] = call.edge_id.repeat(call.batch or 1)
        out = call.join_heads(self._run_step(self.propagate, index, size=size, **arguments))
        call.bias = self.bias
        return call.finish(out)

    def _normalise(self, logits: Tensor, index: Tensor, dim_size: int | None) -> Tensor:
        return F.dropout(softmax_by(logits, index, dim_size), self.dropout, self.training)

    @staticmethod
    def _is_empty(index: Tensor) -> bool:
        """A traced program cannot branch on it."""
        return not (torch.compiler.is_compiling() or is_recording()) and index.numel() == 0

    def message(self, x_j: Tensor, alpha: Tensor) -> Tensor:
        return x_j * alpha[..., None]

    def explain_message(self, inputs: Tensor, dim_size: OptInt, edge_id: OptTensor = None) -> Tensor:
        mask = explainer_mask(self)
        if not isinstance(edge_id, Tensor) or mask is None:
            return super().explain_message(inputs, dim_size)
        return inputs * F.pad(mask, (0, dim_size or 0), value=1.0).index_select(0, edge_id)[:, None, None]


def _in_input_order(call: Call, index: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same sum of messages, listed so that explainers find input edge k at number k. Also each one's edge id."""
    edges, batch = call.given_edges, call.batch or 1
    given, loops, listed = edges.source.size(0), min(edges.size), alpha.size(0) // batch
    number, copies, given_loops = place_inputs(edges.source, edges.target, loops)
    added = (given_loops == 0).nonzero().squeeze(1)
    number = torch.cat([number, listed - loops + added])
    number = (number + listed * torch.arange(batch, device=added.device).unsqueeze(1)).flatten()
    edge_id = torch.cat([torch.arange(given, device=added.device), given + added])
    copies = F.pad(copies, (0, added.size(0)), value=1)
    return (
        index.gather(1, number.expand(2, -1)),
        alpha.index_select(0, number) / copies.repeat(batch)[:, None],
        edge_id.repeat(batch),
    )
