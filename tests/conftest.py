import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton and gat_sparse are imported

from gat_sparse import backends  # noqa: E402
from gat_sparse.backends import scatter  # noqa: E402
from gat_sparse.backends.numba import memory, splits  # noqa: E402
from gat_sparse.ops import routing  # noqa: E402


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def interpreted(self):
        return self == ("triton", "cpu")

    @property
    def exact_dtype(self):
        """The most precise dtype that the backend has."""
        return torch.float32 if self.backend == "triton" else torch.float64


DEVICES = ["cpu", "cuda"] if HAS_GPU else ["cpu"]
FUSED = [Target("numba", "cpu"), *([Target("triton", DEVICES[-1])] if routing._HAS_TRITON else [])]
TARGETS = FUSED + [Target("scatter", device) for device in DEVICES]


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(2)


def pytest_collection_modifyitems(items):
    for item in items:
        if Target("triton", "cpu") in [
            v for v in getattr(getattr(item, "callspec", None), "params", {}).values() if isinstance(v, Target)
        ]:
            item.add_marker(pytest.mark.full)


@pytest.fixture(params=TARGETS, ids="-".join)
def target(request):
    return request.param


@pytest.fixture(params=FUSED, ids="-".join)
def fused(request):
    return request.param


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=["GATConv", "GATv2Conv", "TransformerConv"])
def layer(request):
    return request.param


@pytest.fixture(params=["with_torch_scatter", "without_torch_scatter"])
def either_scatter(request, monkeypatch):
    if request.param == "with_torch_scatter":
        pytest.importorskip("torch_scatter")
    else:
        monkeypatch.setattr(scatter, "torch_scatter", None)
        monkeypatch.setattr("torch_geometric.typing.WITH_TORCH_SCATTER", False)


@pytest.fixture(autouse=True)
def seeded_and_poisoned(monkeypatch):
    """All new memory starts as NaN, or as the largest integer, so that what a kernel fails to write shows."""
    torch.manual_seed(0)
    monkeypatch.setattr(memory, "KEPT_BYTES", 0)
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public form imports the compiler
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture
def short_chunks(monkeypatch):
    """Splits the hubs of the small test graphs, and their rows between tasks."""
    monkeypatch.setattr(splits, "CHUNK", 70)
    monkeypatch.setattr(splits, "TASK_SIZE", 4096)


@pytest.fixture(scope="session")
def data_root(tmp_path_factory):
    """A writable copy of the real datasets."""
    folder = os.environ.get("GAT_SPARSE_DATA")
    if not folder:
        pytest.skip("set GAT_SPARSE_DATA to a folder of PyG datasets")
    copy = tmp_path_factory.mktemp("data")
    for raw in Path(folder).glob("*/raw"):
        shutil.copytree(raw, copy / raw.parent.name / "raw", copy_function=shutil.copyfile)
    return str(copy)
