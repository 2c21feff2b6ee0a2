"""Threads, forks, several processes, and machines unlike this one."""

import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gat_sparse.backends.numba import processor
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
    from gat_sparse.backends.numba import copy_edges
    edges = torch.from_numpy(__import__("numpy").zeros(500_000, "int64"))
    os._exit(int(copy_edges(edges, edges, (1, 1), None).numpy().any()))
print(os.wait()[1])
"""
    assert run_python(CHECK + code).split() == ["1", "0"]


@linux_only
@pytest.mark.parametrize("openmp", [True, False])
def test_a_steady_step_on_sixteen_threads_creates_none(openmp):
    code = f"""
import os
from gat_sparse.backends.numba import threads
if not {openmp}:
    threads._forget_team()  # as with a torch that does not export its own
torch.set_num_threads(16)
conv, x, edges = gat_sparse.GATConv(64, 8, 8), torch.randn(2000, 64), torch.randint(2000, (2, 9000))
seen = []
for _ in range(4):
    conv(x, edges.clone()).backward(x)
    seen.append(set(os.listdir("/proc/self/task")))
check()
print(len(seen[1]) >= 16, seen[1] == seen[2] == seen[3])
"""
    assert run_python(CHECK + code, OMP_WAIT_POLICY="passive").split() == ["True", "True"]


@linux_only
def test_the_process_and_the_disk_are_left_as_they_were(tmp_path):
    code = """
import numba
check()
from numba.np.ufunc import parallel
print(parallel._is_initialized, torch.get_num_threads())
numba.config.DISABLE_JIT = False
try:
    numba.cfunc("void(CPointer(float32))")(lambda pointer: (pointer + 1, None)[1])
except numba.TypingError:
    print("Numba is as it was")
"""
    package = shutil.copytree(
        ROOT / "gat_sparse", tmp_path / "gat_sparse", ignore=shutil.ignore_patterns("__pycache__")
    )
    before = sorted(package.rglob("*"))
    variables = {"NUMBA_DISABLE_JIT": "1", "PYTHONDONTWRITEBYTECODE": "1", "NUMBA_CACHE_DIR": str(package)}
    assert run_python(CHECK + code, cwd=tmp_path, **variables).splitlines() == ["False 2", "Numba is as it was"]
    assert sorted(package.rglob("*")) == before


LESSER = {"haswell": "+avx,+avx2,+fma", "x86-64": ""}


@pytest.mark.full
@pytest.mark.skipif("avx2" not in processor.FEATURES, reason="imitates lesser x86 processors")
@pytest.mark.parametrize("name", LESSER)
def test_lesser_processors(name):
    code = """
        import sys, pytest
        from gat_sparse.backends.numba import processor
        print(processor.VECTOR_BYTES)
        chosen = "numba and (any_shape or wide or dense_formula or products or bag_of_words)"
        files = [f"tests/test_{name}.py" for name in ("parity", "dropout", "projection")]
        sys.exit(pytest.main(["-q", "-k", chosen, *files]))
    """
    printed = run_python(code, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=LESSER[name], PYTEST_XDIST_WORKER=None)
    assert printed.startswith("32" if LESSER[name] else "16")


@pytest.mark.full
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
