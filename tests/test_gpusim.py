"""The GPU simulator itself. It patches Triton and torch for good, so it gets its own process."""

import shutil

import pytest

from tests.support import run_python


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_kernels_match_torch_and_planted_faults_are_reported():
    pytest.importorskip("triton")
    run_python("import runpy; runpy.run_module('tests.gpusim.selftest', run_name='__main__')", TRITON_INTERPRET=None)
