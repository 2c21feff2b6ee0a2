"""Pins what the package takes from torch's and PyG's private names, so that a new release fails here first."""

import ctypes
import re

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric import nn as pyg
from torch_geometric.explain import AttentionExplainer, Explainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

from gat_sparse import GATConv, TransformerConv, private
from tests.support import ROOT, needs_compiled_kernels

X, EDGES = torch.ones(3, 2), torch.tensor([[0, 1], [1, 2]])


def seen_inside(run, question):
    """What `question` answers inside a function that `run` calls."""
    answers = []

    class Asks(torch.nn.Module):
        def forward(self, x):
            answers.append(question(x))
            return x.sum()

    run(Asks())
    return answers[0]


def test_no_other_module_uses_them():
    pattern = re.compile(r"\b(torch|torch_geometric|forward_ad|Tensor|MessagePassing|pyg)(\.\w+)*\._[a-zA-Z]")
    paths = [path for path in (ROOT / "gat_sparse").rglob("*.py") if path.name != "private.py"]
    assert len(paths) > 20 and [path.name for path in paths if pattern.search(path.read_text())] == []


def test_modes():
    assert not (private.is_observed() or private.is_transforming() or private.is_recording())
    with FlopCounterMode(display=False):
        assert private.is_observed()
    with forward_ad.dual_level():
        assert private.is_transforming()
    assert seen_inside(lambda f: torch.func.grad(f)(X), lambda _: private.is_transforming())
    assert seen_inside(lambda f: torch.jit.trace(f, X), lambda _: private.is_recording())


@needs_compiled_kernels
def test_export_records_and_compile_does_not():
    class Marks(torch.nn.Module):
        def forward(self, x):
            return x + int(private.is_recording())

    assert torch.equal(torch.export.export(Marks(), (X,)).module()(X), X + 1)
    assert torch.equal(torch.compile(Marks(), backend="eager")(X), X)


def test_tensors_made_outside_transforms_have_memory():
    def address(_):
        with private.outside_transforms():
            return torch.ones(2).data_ptr()

    assert seen_inside(lambda f: torch.func.grad(f)(X), address)


def test_has_values():
    with FakeTensorMode():
        fake = torch.ones(2)
    assert private.has_values(X) and not private.has_values(fake) and not private.has_values(X.to("meta"))
    assert not seen_inside(lambda f: torch.vmap(f)(X), private.has_values)


def test_batched_gradients_are_known():
    x, answers = X.clone().requires_grad_(), []
    (out := 2 * x).register_hook(lambda grad: answers.append(private.is_batched_gradient(grad)))
    torch.autograd.grad(out, x, torch.ones(4, 3, 2), is_grads_batched=True)
    assert answers == [True] and not private.is_batched_gradient(X)


def test_readable_tensors_hold_their_values():
    odd = [torch._efficientzerotensor(3), torch.complex(X, X).conj().imag, X.t()]
    for tensor, expected in zip(private.readable(odd), (0, -1, 1), strict=True):
        assert list((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())) == [expected] * tensor.numel()


def test_versions_count_edits():
    x = X.clone()
    assert private.version_of(x) < private.version_of(x.add_(1))


def test_a_standalone_tensor_keeps_its_hooks_through_an_edit():
    x = X.clone().requires_grad_()
    view = (2 * x).view(-1)
    out = private.standalone(view)
    out.register_hook(torch.neg)
    out.mul_(3).sum().backward()
    assert private.is_view(view) and not private.is_view(out) and torch.equal(x.grad, -6 * X)


def test_sparse_indices():
    unsorted = torch.tensor([[2, 0, 2], [1, 1, 1]])
    assert torch.equal(private.stored_indices(torch.sparse_coo_tensor(unsorted, torch.ones(3))), unsorted)
    assert private.expand_ptr(torch.tensor([0, 2, 2, 3]), unsorted[1]).tolist() == [0, 0, 2]


def test_the_torch_library_loads():
    assert ctypes.CDLL(private.TORCH_LIBRARY).PyInit__C


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_handles():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.current_stream_handle(private.current_device()) == stream.cuda_stream


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_module_hooks(kind):
    linear = torch.nn.Linear(2, 2)
    for register in (
        getattr(linear, f"register_{kind}_hook"),
        getattr(torch.nn.modules.module, f"register_module_{kind}_hook"),
    ):
        assert not private.has_hooks(linear)
        with register(lambda *_: None):
            assert private.has_hooks(linear)
    assert private.own_parameters(linear)["weight"] is linear.weight


@pytest.mark.parametrize("when", ["forward", "forward_pre"])
@pytest.mark.parametrize("step", ["propagate", "edge_update", "message", "aggregate"])
def test_step_hooks(step, when):
    conv = pyg.GATConv(2, 2)
    assert not private.has_step_hooks(conv)
    getattr(conv, f"register_{step}_{when}_hook")(lambda *_: None)
    assert private.has_step_hooks(conv) and not private.has_explainer_hook(conv)
    assert private.has_message_hooks(conv) == ((step, when) == ("message", "forward"))


def test_explainers():
    conv, answers = pyg.TransformerConv(2, 2), []
    conv.register_forward_pre_hook(lambda *_: answers.append(private.has_explainer_hook(conv)))
    conv.register_message_forward_hook(lambda *_: answers.append(private.swap_attention(conv, conv._alpha).shape))
    config = {"mode": "regression", "task_level": "graph", "return_type": "raw"}
    Explainer(conv, AttentionExplainer(), "model", config, edge_mask_type="object")(X, EDGES)
    assert answers[-2:] == [True, (2, 1)]
    set_masks(conv, torch.zeros(2), EDGES)
    assert private.explainer_mask(conv).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("ours", [GATConv, TransformerConv])
def test_generated_code_is_never_inherited_or_pinned(ours):
    getattr(pyg, ours.__name__)(2, 2)  # generates it
    conv = type("Sub", (ours,), {})(2, 2)
    set_masks(conv, torch.zeros(2), EDGES)
    clear_masks(conv)
    assert "propagate" not in vars(conv) and type(conv).propagate is pyg.MessagePassing.propagate


def test_thin_apply_differentiates():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, factor, x):
            return x * factor

        @staticmethod
        def backward(ctx, grad):
            return None, 5 * grad

    x = X.clone().requires_grad_()
    assert torch.equal(torch.autograd.grad(private.thin_apply(Scale)(2, [x]), x, X)[0], 5 * X)


def test_the_state_of_a_module_is_live():
    conv = pyg.GATConv(2, 2)
    members, registries = private.state_of(conv)
    before = sum(map(len, registries))
    conv.lin.register_full_backward_hook(print), conv.register_message_forward_pre_hook(print)
    conv.lin.weight = weight = torch.nn.Parameter(X)
    assert sum(map(len, registries)) == before + 2 and any(held is weight for view in members for held in view)


@pytest.mark.parametrize("general", [False, True])
def test_a_stand_in_sees_every_gather_and_step(general):
    conv, seen = pyg.AGNNConv(), []

    class Watcher(private.StandIn):
        def gather(self, nodes, index):
            seen.append("gather")
            return self.gather_now(nodes, index)

        def step(self, method):
            seen.append(method.__name__)
            return method

    propagate, watcher = pyg.MessagePassing.propagate if general else type(conv).propagate, Watcher(conv)
    assert private.is_plumbing(propagate) and not private.is_plumbing(conv.message)
    assert torch.equal(propagate(watcher, EDGES, x=X, x_norm=X), conv.propagate(EDGES, x=X, x_norm=X))
    assert seen == ["gather"] * 3 + ["message", "aggregate", "update"] and watcher.node_counts == [3, 3]


def test_a_layer_with_its_own_plumbing_is_known():
    own = type("Own", (pyg.AGNNConv,), {"_lift": lambda *_: None, "__module__": pyg.AGNNConv.__module__})
    assert private.own_plumbing(own()) and not private.own_plumbing(pyg.AGNNConv())
    assert not private.own_plumbing(GATConv(2, 2))
