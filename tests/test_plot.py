import pytest
import torch

from gat_sparse import plot

EDGES = torch.tensor([[1, 2, 2, 0, 1], [0, 0, 0, 0, 1]])
ATTENTION = torch.tensor([[0.1, 1.0], [0.3, 0.0], [0.4, 0.0], [0.2, 0.0], [1.0, 1.0]])


def test_neighbourhood_draws_each_sender_once_by_its_attention():
    axes = plot.neighbourhood(EDGES, ATTENTION, 0, head=0, labels=torch.tensor([0, 1, 1])).axes[0]
    assert list(axes.collections[1].get_linewidths()) == pytest.approx([6.5, 0.5 + 6 / 7])
    assert "self-loop: 0.20" in axes.get_title()
    assert "self-loop: 1.00" in plot.neighbourhood(EDGES, ATTENTION, 1).axes[0].get_title()


def test_entropy_separates_a_choosy_head_from_a_spread_one():
    def occupied(axes):
        return [bar.get_x() + bar.get_width() / 2 for bar in axes.containers[0] for _ in range(int(bar.get_height()))]

    spread, choosy = map(occupied, plot.entropy(EDGES, ATTENTION).axes)
    assert spread == pytest.approx([0, 1.846], abs=0.04)
    assert choosy == pytest.approx([0, 0], abs=0.04)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="pair that the layer returned"):
        plot.entropy(EDGES[:, :3], ATTENTION)
    with pytest.raises(ValueError, match="node 2 has no incoming edges"):
        plot.neighbourhood(EDGES, ATTENTION, 2)
