"""The papers' formulas on a dense [targets, edges] incidence matrix, with no scatter and no shared code."""

import math

import torch
import torch.nn.functional as F


def dense_attention(logits, messages, target, targets, kept=1.0):
    incident = torch.arange(targets)[:, None] == target
    scores = logits[None].masked_fill(~incident[..., None], -math.inf)
    empty = (scores == -math.inf).all(1, keepdim=True)
    weights = scores.masked_fill(empty, 0).softmax(1) * ~empty
    return torch.einsum("teh,ehc->thc", weights * kept, messages), weights.sum(0)


def dense_layer(conv, x, edge_index, edge_attr=None, kept=1.0):
    """What `conv` should give with concatenated heads, mean-filled loops and no residual or gate."""
    name, nodes = type(conv).__name__, len(x)

    def heads(linear, features):
        return F.linear(features, linear.weight, linear.bias).view(-1, conv.heads, conv.out_channels)

    if getattr(conv, "add_self_loops", False):
        keep = edge_index[0] != edge_index[1]
        edge_index = edge_index[:, keep]
        if edge_attr is not None:
            incident = (torch.arange(nodes)[:, None] == edge_index[1]).double()
            edge_attr = edge_attr[keep]
            edge_attr = torch.cat([edge_attr, incident @ edge_attr / incident.sum(1, keepdim=True).clamp(min=1)])
        edge_index = torch.cat([edge_index, torch.arange(nodes).repeat(2, 1)], 1)
    j, i = edge_index
    edge = 0 if edge_attr is None else heads(conv.lin_edge, edge_attr)

    if name == "GATConv":
        h = heads(conv.lin, x)
        terms = h[j] * conv.att_src + h[i] * conv.att_dst + (0 if edge_attr is None else edge * conv.att_edge)
        logits, messages, rest = F.leaky_relu(terms.sum(-1), conv.negative_slope), h[j], conv.bias
    elif name == "GATv2Conv":
        messages = heads(conv.lin_l, x)[j]
        hidden = F.leaky_relu(messages + heads(conv.lin_r, x)[i] + edge, conv.negative_slope)
        logits, rest = (hidden * conv.att).sum(-1), conv.bias
    else:
        logits = (heads(conv.lin_query, x)[i] * (heads(conv.lin_key, x)[j] + edge)).sum(-1) / conv.out_channels**0.5
        messages, rest = heads(conv.lin_value, x)[j] + edge, conv.lin_skip(x)

    out, weights = dense_attention(logits, messages, i, nodes, kept)
    return out.flatten(1) + rest, (edge_index, weights if name == "TransformerConv" else weights * kept)
