"""Every example runs, every link leads somewhere, and the tables are those of the saved results."""

import re

import pytest

from benchmarks import report
from tests.support import ROOT, run_python

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S) for page in PAGES}


@pytest.mark.full
@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_examples(page, tmp_path):
    assert run_python("\n".join([*EXAMPLES[page], "print('done')"]), cwd=tmp_path, PYTHONPATH=str(ROOT)).endswith(
        "done\n"
    )


@pytest.mark.full
def test_the_plot_example(tmp_path):
    run_python((ROOT / "docs/examples/plot_attention.py").read_text("utf-8"), cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["entropy.png", "neighbourhood.png"]


def test_the_demo():
    printed = run_python("from gat_sparse.__main__ import main; main()")
    differences = re.findall(r"difference from PyG (\S+)", printed)
    assert len(differences) == 2 and all(float(difference) < 1e-3 for difference in differences)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_tables(page):
    text = page.read_text("utf-8")
    assert all((page.parent / link).exists() for link in re.findall(r"\]\(([^)#:]+)[)#]", text))
    assert report.filled(text) == text, "run python -m benchmarks.report"
