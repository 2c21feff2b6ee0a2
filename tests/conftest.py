import os
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from gat_sparse.backends import scatter
from gat_sparse.backends.numba import memory, splits
from gat_sparse.ops import routing

HAS_GPU = torch.cuda.is_available()


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def simulated(self):
        return self == ("triton", "cpu")

    @property
    def exact_dtype(self):
        """The most precise dtype that the backend has."""
        return torch.float32 if self.backend == "triton" else torch.float64


DEVICES = ["cpu", "cuda"] if HAS_GPU else ["cpu"]
TRITON = Target("triton", DEVICES[-1])
FUSED = [Target("numba", "cpu"), *([TRITON] if routing._HAS_TRITON else [])]
TARGETS = FUSED + [Target("scatter", device) for device in DEVICES]


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(2)


def _is_simulated(item):
    parameters = getattr(getattr(item, "callspec", None), "params", {}).values()
    return any(isinstance(value, Target) and value.simulated for value in parameters)


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the marks
def pytest_collection_modifyitems(items):
    for item in filter(_is_simulated, items):
        item.add_marker(pytest.mark.full)


@pytest.fixture
def simulator(monkeypatch):
    """Triton's compiled kernels run on CPU tensors. A test that asks for this itself must be marked `full`."""
    pytest.importorskip("triton")
    if HAS_GPU or not shutil.which("cc"):
        pytest.skip("the simulator needs a C compiler, and a process that uses no real GPU")
    from tests import gpusim

    monkeypatch.setattr(routing, "_TRITON_TAKES_CPU", True)
    with gpusim.simulating():
        yield gpusim


@pytest.fixture(autouse=True)
def simulated_target(request):
    if _is_simulated(request.node):
        request.getfixturevalue("simulator")


@pytest.fixture
def sizes_only(request, monkeypatch):
    """Leaves out the simulated walks, for a test of memory that has too many edges and reads no result."""
    if _is_simulated(request.node):
        request.getfixturevalue("simulator").check_races(False)
        routing.choose("triton", torch.empty(0))  # the first use needs them
        for module in ("features", "walks"):
            monkeypatch.setattr(f"gat_sparse.backends.triton.{module}.launch", lambda *_: None)


@pytest.fixture(params=[TRITON], ids="-".join)
def gpu(request):
    """The Triton backend, on a GPU or else simulated."""
    pytest.importorskip("triton")
    return request.param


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
