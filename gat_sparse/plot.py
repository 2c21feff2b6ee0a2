"""Pictures of attention. Needs the extra `plot`.

Both functions take the `(edge_index, attention)` that a layer returns or `record_attention` collects.
"""

import math
from typing import Any

import matplotlib.pyplot as plt
import networkx as nx
import torch
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from torch import Tensor

__all__ = ["entropy", "neighbourhood"]

LABELLED_NEIGHBOURS = 40
SHADES = LinearSegmentedColormap.from_list("attention", ["silver", "tab:blue", "midnightblue"])


def _checked(edge_index: Tensor, attention: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if edge_index.dim() != 2 or attention.dim() != 2 or edge_index.shape != (2, len(attention)):
        raise ValueError(
            f"edge_index {list(edge_index.shape)} and attention {list(attention.shape)} must be [2, edges] and "
            "[edges, heads]: pass the pair that the layer returned, which includes its self-loops"
        )
    source, target = edge_index.cpu().long()
    return source, target, attention.detach().cpu().double()


def neighbourhood(
    edge_index: Tensor, attention: Tensor, node: int, head: int | None = None, labels: Tensor | None = None
) -> Figure:
    """The edges into `node`, as wide and dark as their attention: that of `head`, or the mean of all.

    Duplicate edges are drawn as one, with their sum. `labels`, a class for each node, colours the nodes.
    """
    source, target, attention = _checked(edge_index, attention)
    incoming = target == node
    if not incoming.any():
        raise ValueError(f"node {node} has no incoming edges")
    senders, numbers = source[incoming].unique(return_inverse=True)
    per_edge = attention[incoming].mean(1) if head is None else attention[incoming, head]
    weights = dict(zip(senders.tolist(), numbers.bincount(per_edge).tolist(), strict=True))
    most = max(weights.values()) or 1.0
    own = weights.pop(node, None)

    rim = sorted(weights, key=weights.__getitem__, reverse=True)
    graph = nx.DiGraph([(sender, node) for sender in rim])
    graph.add_node(node)
    angles = {sender: math.tau * k / len(rim) for k, sender in enumerate(rim)}
    places = {node: (0.0, 0.0)} | {sender: (math.sin(angle), math.cos(angle)) for sender, angle in angles.items()}
    readable = len(rim) <= LABELLED_NEIGHBOURS
    size = 520 if readable else 30

    figure, axes = plt.subplots(figsize=(6.4, 5.4), layout="constrained")
    shades = plt.cm.ScalarMappable(plt.Normalize(0, most), SHADES)
    colours: Any = "lightgrey" if labels is None else [plt.get_cmap("Set3")(int(labels[n]) % 12) for n in graph]
    nx.draw_networkx_nodes(graph, places, ax=axes, node_size=size, node_color=colours, edgecolors="grey")
    nx.draw_networkx_edges(
        graph,
        places,
        [(sender, node) for sender in rim],
        ax=axes,
        width=[0.5 + (6 if readable else 2) * weights[sender] / most for sender in rim],
        edge_color=[shades.cmap(shades.norm(weights[sender])) for sender in rim],
        arrows=False,
    )
    if readable:
        nx.draw_networkx_labels(graph, places, ax=axes, font_size=8)
    heads = "mean of the heads" if head is None else f"head {head}"
    axes.set_title(f"Attention into node {node}, {heads}" + ("" if own is None else f"\nself-loop: {own:.2f}"))
    axes.set(aspect="equal")
    axes.set_axis_off()
    figure.colorbar(shades, ax=axes, label="attention", shrink=0.7)
    return figure


def entropy(edge_index: Tensor, attention: Tensor) -> Figure:
    """For each head, a histogram of the entropy of the nodes' attention, over that of uniform attention.

    A head that has learned to choose lies to the left of the outline. Take the attention in evaluation mode.
    """
    _, target, attention = _checked(edge_index, attention)
    if not len(target):
        raise ValueError("there are no edges to plot")
    _, numbers, degrees = target.unique(return_inverse=True, return_counts=True)
    heads = attention.size(1)
    learned = attention.new_zeros(len(degrees), heads).index_add(0, numbers, torch.special.entr(attention)) / math.log(
        2
    )
    uniform = degrees.double().log2()
    bins = torch.linspace(-0.03, max(float(uniform.max()), float(learned.max()), 1) + 0.03, 31).tolist()

    columns = min(heads, 4)
    rows = math.ceil(heads / columns)
    size = 1.2 + 2.4 * columns, 0.8 + 2 * rows
    figure, grid = plt.subplots(rows, columns, figsize=size, sharey=True, squeeze=False, layout="constrained")
    for head, axes in enumerate(grid.flat):
        if head >= heads:
            axes.set_visible(False)
            continue
        axes.hist(learned[:, head].numpy(), bins, label="learned")
        axes.hist(uniform.numpy(), bins, histtype="step", color="black", label="uniform")
        axes.set_title(f"head {head}", fontsize=10)
    grid[0, 0].legend(frameon=False)
    figure.supxlabel("entropy of a node's attention (bits)")
    figure.supylabel("nodes")
    return figure
