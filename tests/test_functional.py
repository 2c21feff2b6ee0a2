import math

import pytest
import torch
import torch.nn.functional as F

from gat_sparse import graph_attention
from tests.oracle import dense_attention
from tests.support import assert_close, awkward_graph, outcome


def holder(device="cpu", dtype=torch.float64):
    """Tells `outcome` where to put the inputs."""
    return torch.nn.PReLU().to(device, dtype)


def test_hand_computed(target):
    edge_index = torch.tensor([[0, 1, 2, 0], [0, 0, 0, 1]], device=target.device)
    values = torch.tensor([10.0, 20.0, 40.0], device=target.device).view(3, 1, 1)
    scores = torch.tensor([[0.0], [math.log(2)], [0.0]], device=target.device)
    logits = torch.tensor([1.0, 1.5, 0.0, 0.0], device=target.device).log()
    out = graph_attention(scores, torch.zeros_like(scores), values, edge_index, logits, backend=target.backend)
    assert_close(out.flatten(), torch.tensor([(10 + 3 * 20) / 4, 0, 0]))


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize("logits_shape", [None, (), (2,)])
def test_matches_the_dense_formula(logits_shape, loops, target):
    edge_index = awkward_graph(24, 10)
    edge_logits = None
    if logits_shape is not None:
        edge_logits = torch.randn(edge_index.size(1), *logits_shape)
        edge_logits[(torch.rand(len(edge_logits)) < 0.3) | (edge_index[1] == 4)] = -math.inf
    arguments = torch.randn(24, 2), torch.randn(10, 2), torch.randn(24, 2, 4), edge_index, edge_logits

    def dense(source_scores, target_scores, values, edge_index, edge_logits):
        extra = torch.zeros(edge_index.size(1), 1) if edge_logits is None else edge_logits.view(len(edge_logits), -1)
        if loops:
            keep = edge_index[0] != edge_index[1]
            edge_index = torch.cat([edge_index[:, keep], torch.arange(10).repeat(2, 1)], 1)
            extra = F.pad(extra[keep], (0, 0, 0, 10))
        j, i = edge_index
        return dense_attention(F.leaky_relu(source_scores[j] + target_scores[i], 0.1) + extra, values[j], i, 10)[0]

    options = {"negative_slope": 0.1, "add_self_loops": loops, "backend": target.backend}
    found = outcome(holder(target.device, target.exact_dtype), *arguments, call=graph_attention, **options)
    assert_close(found, outcome(holder(), *arguments, call=dense))


@pytest.mark.parametrize(
    ("name", "bad", "error"),
    [
        ("values", torch.zeros(3, 8), ValueError),
        ("source_scores", torch.zeros(4, 2), ValueError),
        ("target_scores", torch.zeros(3), ValueError),
        ("edge_logits", torch.zeros(1, 2), ValueError),
        ("edge_index", torch.tensor([[0, 1], [1, 3]]), IndexError),
        ("dropout", 2, ValueError),
    ],
)
def test_bad_arguments_are_named(name, bad, error):
    good = {"source_scores": torch.zeros(3, 2), "target_scores": torch.zeros(3, 2), "values": torch.zeros(3, 2, 4)}
    with pytest.raises(error, match=name):
        graph_attention(**{**good, "edge_index": torch.tensor([[0, 1], [1, 2]]), name: bad})


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize("weights_shape", [(), (2,)])
def test_edge_weights_multiply_the_exponentials_and_may_be_zero(weights_shape, loops, learned, target):
    edge_index = awkward_graph(24, 10, hub=20)
    weights = torch.rand(edge_index.size(1), *weights_shape)
    weights[(torch.rand(len(weights)) < 0.3) | (edge_index[1] == 4)] = 0
    arguments = (
        torch.randn(24, 2),
        torch.randn(10, 2),
        torch.randn(24, 2, 4),
        edge_index,
        torch.randn(len(weights)),
        weights,
    )

    def dense(source_scores, target_scores, values, edge_index, logits, weights):
        logits, weights = logits[:, None], (weights if learned else weights.detach()).view(len(weights), -1)
        if loops:
            keep = edge_index[0] != edge_index[1]
            edge_index = torch.cat([edge_index[:, keep], torch.arange(10).repeat(2, 1)], 1)
            logits, weights = F.pad(logits[keep], (0, 0, 0, 10)), F.pad(weights[keep], (0, 0, 0, 10), value=1)
        j, i = edge_index
        incident = (torch.arange(10)[:, None] == i)[..., None]
        terms = incident * weights * (F.leaky_relu(source_scores[j] + target_scores[i], 0.2) + logits).exp()
        total = terms.sum(1, keepdim=True)
        return torch.einsum("teh,ehc->thc", terms * (total > 0) / total.masked_fill(total == 0, 1), values[j])

    def ours(*given):
        weights = given[-1] if learned else given[-1].detach()
        return graph_attention(*given[:-1], edge_weights=weights, add_self_loops=loops, backend=target.backend)

    found = outcome(holder(target.device, target.exact_dtype), *arguments, call=ours)
    assert_close(found, outcome(holder(), *arguments, call=dense))
    assert not learned or found["input 5"][weights.to(target.device) == 0].any()
