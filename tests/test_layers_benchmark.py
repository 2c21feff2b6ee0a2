import json

import pytest

from benchmarks import layers


@pytest.mark.full
def test_every_case_agrees_and_saves_memory(tmp_path):
    layers.main(["--toy", "--seconds", "0", "--out", str(path := tmp_path / "layers.json")])
    rows = json.loads(path.read_text())["rows"]
    assert [row["case"] for row in rows] == list(layers.CASES)
    assert all(row["difference"] < 1e-4 and row["memory_share"] < 0.6 for row in rows)
