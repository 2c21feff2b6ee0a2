"""Compilation for cards that the simulator does not imitate, and what Triton's disk cache can tell apart."""

import json

import pytest

from gat_sparse.scores import Dot
from tests.support import run_python

pytest.importorskip("triton")
WALKS = {"aggregate", "backward_preprocess", "backpropagate"}
OTHERS = {"attention_weights", "average_heads", "edge_gradients", "replace_loops", "drop"}
GROUPING = {"validate", "rank", "sort_keys", "place", "order_rows"}


@pytest.mark.full
@pytest.mark.parametrize("architecture", [80, 120])
def test_every_kernel_compiles_quickly_and_common_shapes_are_lean(architecture):
    code = f"from tests.triton_compilation import main; main({architecture})"
    kernels = [json.loads(line) for line in run_python(code, TRITON_ALWAYS_COMPILE="1").splitlines()]
    assert {kernel["kernel"] for kernel in kernels} == WALKS | OTHERS | GROUPING
    for kernel in kernels:
        assert kernel["atomics"] == 0 and kernel["seconds"] <= 5, kernel
        if kernel["common"]:
            assert kernel["spills in inner loops"] == 0, kernel
            assert kernel["wide loads"] > 0 or not kernel["has rows"], kernel


@pytest.mark.parametrize("function", ["term", "logit", "derivative"])
def test_the_disk_cache_sees_a_change_to_a_score(function, monkeypatch):
    from gat_sparse.backends.triton.score import jit_score

    def edited(total, constant):
        return total - constant

    before = repr(jit_score(Dot))
    assert repr(jit_score.__wrapped__(Dot)) == before
    monkeypatch.setattr(Dot, function, edited)
    assert repr(jit_score.__wrapped__(Dot)) != before
