import json

import pytest

from tests.support import run_python

pytest.importorskip("triton")
ROW_KERNELS = {"aggregate", "summarise", "backpropagate"}


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_variant_compiles_and_common_shapes_are_lean(architecture):
    code = f"from tests.triton_compilation import main; main({architecture})"
    kernels = [json.loads(line) for line in run_python(code, TRITON_INTERPRET=None).splitlines()]
    assert {kernel["kernel"] for kernel in kernels} == ROW_KERNELS | {
        "weigh",
        "_survey",
        "_rank",
        "_sort_keys",
        "_place",
    }
    for kernel in kernels:
        assert kernel["atomics"] == 0, kernel
        if kernel["common"]:
            assert kernel["spilled_bytes"] == 0, kernel
            assert kernel["wide_loads"] > 0 or kernel["kernel"] not in ROW_KERNELS, kernel
