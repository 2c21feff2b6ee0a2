"""Any input either matches PyG or raises a clear error."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import FEATURES, RESIDUAL, assert_close, make_pair, outcome

FAULTS = [None] * 6 + ["negative", "too large", "attr rows", "float index", "transposed"]


@st.composite
def problems(draw):
    sources = draw(st.integers(1, 12))
    targets = draw(st.none() | st.integers(1, 12))
    edge = st.tuples(st.integers(0, sources - 1), st.integers(0, (targets or sources) - 1))
    return {
        "sources": sources,
        "targets": targets,
        "edges": draw(st.lists(edge, min_size=3, max_size=30)) * draw(st.sampled_from([1, 1, 7])),
        "index_dtype": draw(st.sampled_from([torch.int64, torch.int32])),
        "stride": draw(st.integers(1, 3)),
        "single": draw(st.booleans()),
        "attention": draw(st.sampled_from([None, True])),
        "options": draw(
            st.fixed_dictionaries(
                {"concat": st.booleans(), "bias": st.booleans(), "edge_dim": st.sampled_from([None, 3])}
            )
        ),
        "loop_options": draw(
            st.fixed_dictionaries(
                {
                    "add_self_loops": st.booleans(),
                    **{name: st.booleans() for name in RESIDUAL},
                    "negative_slope": st.floats(-1, 2, width=16),
                }
            )
        ),
        "fault": draw(st.sampled_from(FAULTS)),
        "seed": draw(st.integers(0, 1000)),
    }


def check(layer, target, problem):
    torch.manual_seed(problem["seed"])
    options = problem["options"] | (
        {} if layer == "TransformerConv" else problem["loop_options"] | {"fill_value": 0.25}
    )
    ours, theirs = make_pair(layer, target, dtype=torch.float32 if problem["single"] else None, **options)
    x = torch.randn(problem["sources"], FEATURES)
    x = x if problem["targets"] is None else (x, torch.randn(problem["targets"], FEATURES))
    edge_index, stride, fault = torch.tensor(problem["edges"]).t(), problem["stride"], problem["fault"]
    edge_attr = options["edge_dim"] and torch.randn(edge_index.size(1), 3)
    strided = edge_index.to(target.device, problem["index_dtype"]).repeat_interleave(stride, 1)[:, ::stride]
    call = {"return_attention_weights": problem["attention"]}
    if fault is None or (fault == "attr rows" and edge_attr is None):
        return assert_close(
            outcome(ours, x, strided, edge_attr, **call), outcome(theirs, x, edge_index, edge_attr, **call)
        )

    if fault in ("negative", "too large"):
        end = problem["seed"] % 2
        strided[end, -1] = -1 if fault == "negative" else (end and problem["targets"]) or problem["sources"]
    strided = {"float index": strided.float(), "transposed": strided.t()}.get(fault, strided)
    edge_attr = torch.randn(edge_index.size(1) + 1, 3) if fault == "attr rows" else edge_attr
    with pytest.raises(
        (IndexError, TypeError, ValueError), match="edge_attr" if fault == "attr rows" else "edge_index"
    ):
        outcome(ours, x, strided, edge_attr, **call)


@pytest.mark.usefixtures("short_chunks")
def test_matches_pyg_or_raises(layer, target):
    examples = 8 if target.backend == "triton" else 80
    rules = settings(
        max_examples=examples, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )

    @rules
    @given(problems())
    def run(problem):
        check(layer, target, problem)

    run()
