"""`auto` gives PyG's result where Triton cannot work, and a named backend says why it cannot."""

import json
import shutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gat_sparse import Graph, dropout, graph_attention
from gat_sparse.backends.interface import KernelError
from gat_sparse.ops import device_check, routing
from tests.conftest import HAS_GPU, Target
from tests.support import FEATURES, NODES, assert_close, awkward_graph, make_pair, outcome, place, run_python

triton = pytest.importorskip("triton")
CAUSES = {
    "no_c_compiler": "Failed to find C compiler",
    "no_python_headers": "returned non-zero exit status",
    "no_libcuda": "libcuda.so cannot found",
    "unwritable_home": "Not a directory",
    "old_card": "sm_35",
    "unknown_card": "sm_190",
    "old_driver": "kernel image is invalid",
    "wrong_arithmetic": "disagree with the scatter path",
}


@pytest.mark.full
@pytest.mark.skipif(HAS_GPU or not shutil.which("cc"), reason="needs the simulator")
def test_on_a_broken_machine_auto_warns_once_and_a_named_backend_raises():
    outcomes = json.loads(run_python("from tests.triton_failures import main; main()").splitlines()[-1])
    assert outcomes.keys() == CAUSES.keys()
    for machine, found in outcomes.items():
        (backend, reason), cause = found["choice"], CAUSES[machine]
        assert backend == "scatter" and cause in reason and cause in found["refusal"], found
        assert len(found["warnings"]) == 1 and cause in found["warnings"][0], found


@pytest.fixture
def auto(gpu, monkeypatch):
    """A target on which `auto` means Triton, and has not been used yet."""
    monkeypatch.setattr(routing, "_CPU_BACKEND", "triton")
    monkeypatch.setattr(device_check, "_faults", {})
    monkeypatch.setattr(device_check, "_given_up", {})
    return Target("auto", gpu.device)


@pytest.fixture
def break_kernel(auto, monkeypatch):
    """From the call on, as if the disk were full when that kernel is compiled. The device has passed its check."""
    from gat_sparse.backends.triton import launch

    def fail(*_arguments, **_options):
        raise OSError("No space left on device")

    def break_kernel(name):
        kernel = {key[0].__name__: key[0] for key in launch._built}[name]
        monkeypatch.setattr(launch, "_built", {key: built for key, built in launch._built.items() if key[0] != kernel})
        monkeypatch.setattr(kernel.__globals__[name], "warmup", fail)

    assert routing.choose("auto", torch.empty(0, device=auto.device)).backend == "triton"
    return break_kernel


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kernel", ["rank", "aggregate", "backpropagate"])
def test_a_kernel_that_fails_later_hands_over_mid_step(kernel, compiled, auto, break_kernel):
    torch.compiler.reset()
    ours, theirs = make_pair("GATv2Conv", auto, dtype=torch.float32)
    call = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    x, edge_index = torch.randn(NODES, FEATURES), awkward_graph()
    break_kernel(kernel)
    with pytest.warns(RuntimeWarning, match=f"scatter path.*{kernel}.*No space left") as caught:
        for _ in range(2):
            assert_close(outcome(ours, x, edge_index, call=call), outcome(theirs, x, edge_index))
    assert sum("scatter path" in str(warning.message) for warning in caught) == 1
    backend, reason = ours.choose_backend(x.to(auto.device))
    assert backend == "scatter" and "No space left" in reason

    ours.backend = "triton"
    with pytest.raises(KernelError, match="No space left"):
        outcome(ours, x, edge_index.clone(), call=call)


@pytest.mark.parametrize(("kernel", "compiled"), [("backpropagate", False), ("aggregate", True)])
def test_handing_over_keeps_the_dropout_mask(kernel, compiled, auto, break_kernel):
    torch.compiler.reset()
    graph = Graph(awkward_graph().to(auto.device), NODES)
    leaves = [torch.randn(NODES, *shape, device=auto.device, requires_grad=True) for shape in ([2], [2], [2, 4])]
    call = torch.compile(graph_attention, backend="aot_eager") if compiled else graph_attention

    def step():
        torch.manual_seed(1)
        out = call(*leaves, graph, dropout=0.5)
        return dict(enumerate([out, *torch.autograd.grad(out.square().sum(), leaves)]))

    expected = step()
    break_kernel(kernel)
    with pytest.warns(RuntimeWarning, match="scatter path"):
        assert_close(step(), expected)


def test_dropout_hands_over(auto, break_kernel):
    break_kernel("drop")
    with pytest.warns(RuntimeWarning, match="scatter path"):
        out = dropout(torch.ones(100, dtype=torch.float16, device=auto.device))
    assert out.unique().tolist() == [0, 2]


def test_the_check_runs_once_and_leaves_no_trace(auto, monkeypatch):
    checks, seen, find = [], [], device_check._find_disagreement
    monkeypatch.setattr(device_check, "_find_disagreement", lambda device: checks.append(device) or find(device))

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            seen.append(operator)
            return operator(*arguments, **(options or {}))

    x = torch.empty(0, device=auto.device)
    states = [torch.get_rng_state, *([torch.cuda.get_rng_state] if HAS_GPU else [])]
    before = [state() for state in states]
    with torch.inference_mode(), torch.autocast(auto.device), Watch():
        assert [routing.choose(name, x).backend for name in ("auto", "triton", "auto")] == ["triton"] * 3
    assert checks == [x.device] and not seen
    assert all(torch.equal(state(), earlier) for state, earlier in zip(states, before, strict=True))


@pytest.mark.filterwarnings("ignore:gat_sparse takes its slower")
@pytest.mark.parametrize("fault", [None, "no compiler"])
def test_the_first_use_can_be_compiled(fault, auto, monkeypatch):
    torch.compiler.reset()
    if fault:
        monkeypatch.setattr(device_check, "_find_disagreement", lambda _device: fault)
    ours, theirs = make_pair("GATConv", auto, dtype=torch.float32, add_self_loops=False)
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    call, arguments = (
        torch.compile(ours, fullgraph=True, backend=counter),
        (torch.randn(NODES, FEATURES), awkward_graph()),
    )
    for _ in range(2):
        assert_close(outcome(ours, *arguments, call=call), outcome(theirs, *arguments))
    assert counter.frame_count == 1 and ("gat_sparse.attend" in counter.graphs[0].code) == (fault is None)


def test_the_check_waits_for_a_capture_to_end(monkeypatch):
    checks, device = [], torch.device("cuda", 7)
    monkeypatch.setattr(device_check, "_faults", {})
    monkeypatch.setattr(device_check, "_find_disagreement", checks.append)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert "CUDA graph" in device_check.obstacle(device, True)
    assert device_check.obstacle(device, False) is None and not checks
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    assert device_check.obstacle(device, True) is None and checks == [device]


def test_running_out_of_memory_is_no_verdict(auto, monkeypatch):
    def fail(_device):
        raise torch.OutOfMemoryError

    ours, _ = make_pair("GATConv", auto, dtype=torch.float32)
    x = place(torch.randn(NODES, FEATURES), ours)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(device_check, "_find_disagreement", fail)
        ours.choose_backend(x)
    assert ours.choose_backend(x).backend == "triton"
