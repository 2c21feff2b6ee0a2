"""Imitates the machines on which Triton is installed and cannot work.

Triton and the device check remember a process's first attempt, so each machine gets a fork of this one.
`python -m tests.triton_failures` prints what happened on each, as a last line of JSON.
"""

import contextlib
import json
import multiprocessing
import os
import subprocess
import sysconfig
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import torch
import triton

from gat_sparse.ops import routing
from tests import gpusim
from tests.conftest import Target
from tests.support import FEATURES, NODES, assert_matches, awkward_graph, make_pair


def no_c_compiler(folder):
    os.environ.update(TRITON_CACHE_DIR=folder, PATH=folder)
    os.environ.pop("CC", None)
    return real_driver()


def no_python_headers(folder):
    os.environ["TRITON_CACHE_DIR"] = folder
    paths = sysconfig.get_paths() | {"include": folder}
    sysconfig.get_paths = lambda **_: paths
    return real_driver()


def no_libcuda(_folder):
    run = subprocess.check_output
    subprocess.check_output = lambda command, **rest: b"" if "ldconfig" in command[0] else run(command, **rest)
    os.environ.pop("LD_LIBRARY_PATH", None)
    return real_driver(finds_libcuda=False)


def unwritable_home(folder):
    (home := Path(folder, "home")).touch()  # permissions would not stop root
    os.environ["TRITON_HOME"] = str(home)
    os.environ.pop("TRITON_CACHE_DIR", None)
    return real_driver()


def old_card(_folder):
    return gpusim.simulating(35)


def unknown_card(_folder):
    return gpusim.simulating(190)


@contextlib.contextmanager
def old_driver(_folder):
    refusal = RuntimeError("Triton Error [CUDA]: device kernel image is invalid")
    with gpusim.simulating(), mock.patch.object(triton.runtime.driver.active.utils, "load_binary", side_effect=refusal):
        yield


@contextlib.contextmanager
def wrong_arithmetic(_folder):
    decode = gpusim.ptx.decode
    with gpusim.simulating(), mock.patch.object(gpusim.ptx, "decode", lambda ptx: decode(ptx.replace("ex2.", "abs."))):
        yield


@contextlib.contextmanager
def real_driver(finds_libcuda=True):
    """Triton sets its driver up as on a GPU, with the simulator as libcuda."""
    if finds_libcuda:
        os.environ["TRITON_LIBCUDA_PATH"] = str(gpusim.library_folder())
    with mock.patch.object(triton.backends.backends["nvidia"].driver, "is_active", return_value=True):
        yield


MACHINES = no_c_compiler, no_python_headers, no_libcuda, unwritable_home
MACHINES += old_card, unknown_card, old_driver, wrong_arithmetic


def train_on(machine):
    x, edge_index = torch.randn(NODES, FEATURES), awkward_graph()
    with tempfile.TemporaryDirectory() as folder, machine(folder), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for layer in ("GATConv", "TransformerConv"):
            ours, theirs = make_pair(layer, Target("auto", "cpu"), dtype=torch.float32)
            assert_matches(ours, theirs, x, edge_index)
        choice, ours.backend, refusal = ours.choose_backend(x), "triton", None
        try:
            ours(x, edge_index)
        except RuntimeError as error:
            refusal = str(error)
    said = [str(warning.message) for warning in caught if "gat_sparse" in str(warning.message)]
    return {"choice": choice, "warnings": said, "refusal": refusal}


def main():
    routing._TRITON_TAKES_CPU, routing._CPU_BACKEND = True, "triton"
    gpusim.library_folder()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        outcomes = {machine.__name__: pool.apply_async(train_on, [machine]).get(120) for machine in MACHINES}
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main()
