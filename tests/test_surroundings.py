"""Threads, forks, several processes, and machines unlike this one."""

import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.conftest import Target
from tests.support import FEATURES, ROOT, assert_close, make_pair, place, run_python

# Large enough for the kernels to use several threads.
CHECK = """
import sys, torch, gat_sparse
from torch_geometric import nn as pyg
torch.set_num_threads(2)
def check(heads=2, channels=4):
    ours, theirs = gat_sparse.GATConv(5, channels, heads, backend="numba"), pyg.GATConv(5, channels, heads)
    ours.load_state_dict(theirs.state_dict())
    x, edges = torch.randn(500, 5, requires_grad=True), torch.randint(500, (2, 20_000))
    found, expected = (torch.autograd.grad(conv(x, edges).square().sum(), x)[0] for conv in (ours, theirs))
    assert (found - expected).norm() < 1e-4 * expected.norm()
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses fork or /proc")


@pytest.mark.parametrize("backend", ["numba", "scatter"])
def test_calls_from_several_threads(layer, backend):
    ours, _ = make_pair(layer, Target(backend, "cpu"))
    x, shared = place((torch.randn(500, FEATURES), torch.randint(500, (2, 20_000))), ours)

    def step(edge_index):
        out, (_, attention) = ours(x, edge_index, return_attention_weights=True)
        return {"out": out, "attention": attention, "grad": torch.autograd.grad(out.square().sum(), x)[0]}

    graphs = [shared if k % 2 else torch.randint(500, (2, 20_000)) for k in range(16)]
    with ThreadPoolExecutor(4) as pool:
        for edge_index, found in zip(graphs, list(pool.map(step, graphs)), strict=True):
            assert_close(found, step(edge_index.clone()))


@linux_only
def test_forked_workers_after_the_parent_ran_a_kernel():
    code = """
check()
class Checks(torch.utils.data.Dataset):
    def __len__(self): return 2
    def __getitem__(self, index): return check() or index
print(sum(torch.utils.data.DataLoader(Checks(), num_workers=2, multiprocessing_context="fork", timeout=120)).item())

import os, signal
if os.fork() == 0:  # keeps two threads, which torch's own operations would not survive
    signal.alarm(120)
    from gat_sparse.backends.numba import survey
    edges = torch.from_numpy(__import__("numpy").zeros(500_000, "int64"))
    os._exit(survey(edges, edges, (1, 1), torch.empty(2, 500_000, dtype=torch.int32), False) != (True, True))
print(os.wait()[1])
"""
    assert run_python(CHECK + code).split() == ["1", "0"]


@linux_only
def test_needs_no_numba_threading_layer_and_keeps_the_thread_count():
    code = """
check()
from numba.np.ufunc import parallel
print(parallel._is_initialized, "omppool" in open("/proc/self/maps").read(), torch.get_num_threads())
from gat_sparse.backends.numba import threads
threads._start_team = None  # as with a torch that has no OpenMP
check()
"""
    assert run_python(CHECK + code).split() == ["False", "False", "2"]


def test_two_processes_fill_the_kernel_cache_and_a_third_compiles_nothing(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda heads: run_python(CHECK + f"check({heads})", NUMBA_CACHE_DIR=str(tmp_path)), (1, 2)))
    log = run_python(CHECK + "check(1); check(2)", NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1")
    assert "data loaded" in log and "saved" not in log


def test_an_install_with_no_writable_cache(tmp_path):
    # Files stand where the cache folders would be made, which stops root as well.
    package = shutil.copytree(
        ROOT / "gat_sparse", tmp_path / "gat_sparse", ignore=shutil.ignore_patterns("__pycache__")
    )
    (blocked := package / "backends/numba/__pycache__").touch()
    nowhere = {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked), "NUMBA_CACHE_DIR": None, "NUMBA_DEBUG_CACHE": "1"}
    log = run_python(CHECK + "check(); print(gat_sparse.__file__)", cwd=tmp_path, **nowhere)
    assert log.strip() == str(package / "__init__.py")


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="names x86 processors")
@pytest.mark.parametrize("processor", ["haswell", "generic"])
def test_processors_without_avx512(processor):
    assert run_python(CHECK + "check(3, 7); print('ok')", NUMBA_CPU_NAME=processor, NUMBA_CPU_FEATURES="") == "ok\n"


def test_two_distributed_processes_give_the_gradients_of_one(tmp_path):
    def gradients(processes):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
        example = [ROOT / "docs/examples/distributed.py", "--epochs=1", f"--save={tmp_path / 'model.pt'}"]
        variables = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT)}
        subprocess.run([*launcher, *address, *example], env=variables, check=True, timeout=600)
        return torch.load(tmp_path / "model.pt")["gradients"]

    alone = gradients(1)
    assert all(gradient.any() for gradient in alone.values())
    assert_close(gradients(2), alone)
