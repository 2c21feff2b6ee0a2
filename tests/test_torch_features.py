"""Compilation, autocast, checkpointing, transforms and export."""

import functools

import pytest
import torch
import torch._dynamo.testing
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from gat_sparse import Graph
from tests.conftest import Target
from tests.support import (
    FEATURES,
    NODES,
    assert_close,
    assert_matches,
    leaves,
    make_pair,
    needs_compiled_kernels,
    needs_pyg_2_6,
    outcome,
    place,
    probe,
    small_graph,
)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


def inputs(edge_dim=None, nodes=NODES, extra_edges=0):
    edge_index = torch.cat([small_graph(nodes, nodes), torch.randint(nodes, (2, extra_edges))], 1)
    return torch.randn(nodes, FEATURES), edge_index, edge_dim and torch.randn(edge_index.size(1), edge_dim)


def auto_pair(layer, device, **options):
    return make_pair(layer, Target("auto", device), dtype=torch.float32 if device == "cuda" else None, **options)


@pytest.mark.full
@pytest.mark.parametrize("form", ["edge_index", "edge features", "Graph"])
@torch._dynamo.config.patch(error_on_recompile=True)
@needs_compiled_kernels
def test_compiles_whole_on_the_fused_kernels_and_only_once(layer, form, fused):
    edge_dim = 3 if form == "edge features" else None
    ours, theirs = make_pair(layer, fused, edge_dim=edge_dim)
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager" if fused.simulated else "inductor")
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=counter)
    for nodes in (NODES, 31, 17):
        x, edge_index, edge_attr = inputs(edge_dim, nodes, nodes)
        edges = Graph(edge_index.to(fused.device), nodes) if form == "Graph" else edge_index
        assert_close(outcome(ours, x, edges, edge_attr, call=compiled), outcome(theirs, x, edge_index, edge_attr))
    assert "gat_sparse.attend" in counter.graphs[-1].code


@needs_compiled_kernels
def test_compiles_with_returned_attention(layer, target):
    ours, theirs = make_pair(layer, target, edge_dim=3)
    compiled, arguments = torch.compile(ours, fullgraph=True, backend="aot_eager"), inputs(3)
    found = outcome(ours, *arguments, call=compiled, return_attention_weights=True)
    assert_close(found, outcome(theirs, *arguments, return_attention_weights=True))


@needs_compiled_kernels
def test_compiled_code_checks_edges_and_drops_afresh(fused):
    ours, _ = make_pair("GATConv", fused, dropout=0.5, edge_dim=3)
    compiled, arguments = torch.compile(ours, fullgraph=True, backend="aot_eager"), place(inputs(3), ours)
    assert not torch.equal(compiled(*arguments), compiled(*arguments))
    arguments[1].data[1, 0] = 1000
    with pytest.raises(IndexError, match="target index 1000"):
        compiled(*arguments)


@needs_compiled_kernels
def test_compiled_backward_outlives_edges_made_inside(fused):
    ours, theirs = make_pair("GATConv", fused)
    compiled = torch.compile(lambda x, edges: ours(x, edges.flip(0)), fullgraph=True, backend="aot_eager")
    x, edge_index, _ = inputs()
    assert_close(outcome(ours, x, edge_index, call=compiled), outcome(theirs, x, edge_index.flip(0)))


@needs_compiled_kernels
def test_compiled_backward_with_saved_tensors_copied(fused):
    ours, theirs = make_pair("GATConv", fused)
    compiled, arguments = torch.compile(ours, fullgraph=True, backend="aot_eager"), inputs()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        assert_close(outcome(ours, *arguments, call=compiled), outcome(theirs, *arguments))


def test_compiles_on_every_supported_torch(layer):
    ours, theirs = auto_pair(layer, "cpu", edge_dim=3)
    arguments = inputs(3)
    assert_close(outcome(ours, *arguments, call=torch.compile(ours, backend="aot_eager")), outcome(theirs, *arguments))


def operator_calls(conv, *arguments, **options):
    calls = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            if operator.namespace == "gat_sparse":
                calls.append((operator, arguments))
            return operator(*arguments, **(options or {}))

    arguments = place(arguments, conv)
    with Watch():
        leaves(conv(*arguments, **options))[0].sum().backward()
    return calls


@pytest.mark.full
@pytest.mark.parametrize("attention", [None, True])
def test_opcheck(layer, attention, fused):
    ours, _ = make_pair(layer, fused, edge_dim=3, dropout=0.5)
    calls = operator_calls(ours, *inputs(3), return_attention_weights=attention)
    steps = 2 if attention else 1
    assert [operator.name() for operator, _ in calls] == ["gat_sparse::attend"] * steps + [
        "gat_sparse::attend_backward"
    ] * steps
    for operator, (values, *rest) in calls[:steps]:
        torch.library.opcheck(
            operator, ([value.detach().requires_grad_(value.requires_grad) for value in values], *rest)
        )
    for call in calls[steps:]:
        with torch.no_grad():
            torch.library.opcheck(*call, test_utils=("test_schema", "test_faketensor"))


@torch.no_grad()
def spoilt(arguments):
    """Each call in which one tensor is cut short, retyped or left out, or one number is too large."""
    for k, argument in enumerate(arguments):
        changes = [argument + 1] if type(argument) is int else []
        parts = argument if isinstance(argument, list) else [argument] if isinstance(argument, torch.Tensor) else []
        for j, part in enumerate(parts):
            for bad in [part[:-1], part[..., :-1], part.short().bool()] if part.dim() else []:
                changes.append([*parts[:j], bad, *parts[j + 1 :]] if isinstance(argument, list) else bad)
        changes += [argument[1:]] if isinstance(argument, list) else []
        yield from ((*arguments[:k], change, *arguments[k + 1 :]) for change in changes)


def test_the_operators_do_not_trust_their_caller(layer, fused):
    calls = operator_calls(make_pair(layer, fused, edge_dim=3)[0], *inputs(3))
    assert len(calls) == 2
    for operator, arguments in calls:
        for changed in spoilt(arguments):
            with pytest.raises(ValueError), torch.no_grad():
                operator(*changed)


@pytest.mark.parametrize("change", ["half", "double", "shrink", "input"])
def test_tensors_changed_before_the_backward_pass_never_reach_a_kernel(layer, change, fused):
    ours, _ = make_pair(layer, fused, dtype=torch.float32, edge_dim=3)
    x, edge_index, edge_attr = place(inputs(3), ours)
    loss = ours(x, edge_index, edge_attr).sum()
    if change == "shrink":
        for parameter in ours.parameters():
            parameter.data = parameter.data[..., :1]
    elif change == "input":
        x.data, edge_attr.data = x.data[:2], edge_attr.data[:2]
    else:
        getattr(ours, change)()
    with pytest.raises(RuntimeError):
        loss.backward()


@needs_pyg_2_6
def test_dispatch_modes_see_the_operator(layer, fused):
    ours, theirs = make_pair(layer, fused)
    with FlopCounterMode(display=False):
        assert_matches(ours, theirs, *inputs())
    traced, other = make_fx(ours)(*place(inputs()[:2], ours)), inputs()[:2]
    assert_close(traced(*place(other, ours)), theirs(*place(other, theirs)))


@pytest.mark.parametrize("edge_dim", [None, 3])
def test_autocast(layer, edge_dim, target):
    dtype = torch.bfloat16
    ours, theirs = make_pair(layer, target, dtype=torch.float32, edge_dim=edge_dim)
    arguments = inputs(edge_dim)
    exact = outcome(theirs, *arguments)
    found, pygs = (
        outcome(conv, *arguments, call=torch.autocast(target.device, dtype)(conv.forward))
        for conv in (ours, theirs.to(target.device, torch.float32))
    )
    for name, truth in exact.items():
        assert found[name].dtype == pygs[name].dtype, name
        error, pygs_error = ((other[name].cpu() - truth).norm() for other in (found, pygs))
        assert error <= 2 * pygs_error + 2 * torch.finfo(dtype).eps * truth.norm(), name


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_dropout(layer, reentrant, target):
    ours, _ = make_pair(layer, target, dropout=0.5)
    arguments, runs = inputs()[:2], []
    for call in (ours, functools.partial(checkpoint, ours, use_reentrant=reentrant)):
        torch.manual_seed(1)
        runs.append(outcome(ours, *arguments, call=call))
    assert_close(*runs)


def test_training_on_forces(layer, target, either_scatter):
    """The loss depends on the gradient of an energy, as a force field's does."""
    pair, arguments = make_pair(layer, target, edge_dim=3), inputs(3)

    def forces(conv, x, edge_index, edge_attr):
        energy = conv(x, edge_index, edge_attr * x[edge_index[0], :3]).tanh().sum()
        return torch.autograd.grad(energy, x, create_graph=True)

    assert_close(*(outcome(conv, *arguments, call=functools.partial(forces, conv)) for conv in pair))


def test_second_derivatives_under_hooks_on_saved_tensors(layer):
    def penalty(conv):
        def call(x, edge_index):
            with torch.autograd.graph.save_on_cpu():
                return torch.autograd.grad(conv(x, edge_index).square().sum(), x, create_graph=True)

        return outcome(conv, *arguments, call=call)

    arguments = inputs()[:2]
    assert_close(*map(penalty, auto_pair(layer, "cpu")))


def test_second_derivatives_use_the_same_dropout_mask(layer, fused):
    ours, _ = make_pair(layer, fused, dropout=0.5)
    x, edge_index, _ = place(inputs(), ours)
    loss = ours(x, edge_index).square().sum()
    assert_close(*(torch.autograd.grad(loss, x, retain_graph=True, create_graph=again)[0] for again in (True, False)))


def through_duals(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, x.sin()])),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).square().sum())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),))[1],
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x).square().sum())(x),
    "forward_ad": through_duals,
    "vectorised jacobian": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "vmap of backward": lambda f, x: (
        lambda out: torch.vmap(lambda g: torch.autograd.grad(out, x, g)[0])(torch.stack([out, -out]).detach())
    )(f(x)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(layer, transform, device, either_scatter):
    pair, (x, edge_index, _) = auto_pair(layer, device), inputs()
    found, expected = (
        TRANSFORMS[transform](functools.partial(conv, edge_index=place(edge_index, conv)), place(x, conv))
        for conv in pair
    )
    assert expected.abs().max() > 0
    assert_close(found, expected)


@pytest.mark.parametrize("transform", ["grad", "jvp", "forward_ad"])
def test_compiled_transforms_give_no_silent_zeros(transform):
    pair, (x, edge_index, _) = auto_pair("GATConv", "cpu"), inputs()
    ours, theirs = (functools.partial(conv.requires_grad_(False), edge_index=edge_index) for conv in pair)
    x, compiled = x.double(), torch.compile(TRANSFORMS[transform], backend="aot_eager")
    assert_close(compiled(ours, x), TRANSFORMS[transform](theirs, x))


def test_a_vectorised_jacobian_under_dropout(layer, fused):
    ours, _ = make_pair(layer, fused, dropout=0.5)
    x, edge_index, _ = place(inputs(), ours)
    out = ours(x, edge_index)
    grads = torch.randn(2, *out.shape).to(out)
    one_by_one = torch.stack([torch.autograd.grad(out, x, grad, retain_graph=True)[0] for grad in grads])
    assert_close(torch.autograd.grad(out, x, grads, is_grads_batched=True)[0], one_by_one)


def dynamic_shapes():
    nodes, edges = (getattr(torch.export.Dim, "DYNAMIC", None) or torch.export.Dim(name) for name in ("n", "e"))
    return {0: nodes}, {1: edges}, {0: edges}


@pytest.mark.parametrize("how", ["export", "trace"])
def test_recorded_programs_serve_other_graphs(layer, how, either_scatter):
    ours, theirs = auto_pair(layer, "cpu", edge_dim=3)
    example, other = (tuple(leaf.detach() for leaf in place(given, ours)) for given in (inputs(3), inputs(3, 31, 9)))
    if how == "export":
        program = torch.export.export(ours, example, dynamic_shapes=dynamic_shapes()).module()
    else:
        program = torch.jit.trace(ours, example)
    assert "gat_sparse.attend" not in program.code and "torch_scatter" not in program.code
    assert_close(program(*other), theirs(*other))


@pytest.mark.full
def test_onnx(layer, either_scatter):
    onnxruntime = pytest.importorskip("onnxruntime")
    ours, theirs = make_pair(layer, Target("auto", "cpu"), dtype=torch.float32, edge_dim=3)
    exported = torch.onnx.export(ours.eval(), inputs(3), dynamic_shapes=dynamic_shapes(), verbose=False)
    session, other = onnxruntime.InferenceSession(exported.model_proto.SerializeToString()), inputs(3, 31, 9)
    feed = {port.name: leaf.numpy() for port, leaf in zip(session.get_inputs(), leaves(other), strict=True)}
    assert_close(torch.from_numpy(session.run(None, feed)[0]), theirs(*place(other, theirs)))


@pytest.mark.parametrize("through", ["output", "attention"])
def test_a_gradient_of_zeros_that_has_no_memory(layer, through, fused):
    def signs(conv):
        def call(*arguments):
            out, (_, attention) = conv(*arguments, return_attention_weights=True)
            signed, other = (out, attention) if through == "output" else (attention, out)
            return signed.sgn().sum() + other.square().sum()

        return outcome(conv, *arguments, call=call)

    arguments = inputs()
    assert_close(*map(signs, make_pair(layer, fused, dtype=torch.float32)))


def test_a_gradient_that_is_a_wrapper_subclass(layer, fused):
    def gradient(conv):
        x, edge_index, _ = place(arguments, conv)
        out = conv(x, edge_index)
        return torch.autograd.grad(out, x, TwoTensor(probe(out), probe(out)))[0].b

    arguments = inputs()
    assert_close(*map(gradient, make_pair(layer, fused, dtype=torch.float32)))


def test_edges_changed_before_the_backward_pass(fused):
    ours, theirs = make_pair("GATConv", fused, edge_dim=3)

    def call(x, edge_index, edge_attr):
        edge_index = edge_index.clone()
        out = ours(x, edge_index, edge_attr)
        edge_index.data.copy_(edge_index.flip(1))
        return out

    arguments = inputs(3)
    assert_close(outcome(ours, *arguments, call=call), outcome(theirs, *arguments))


def test_a_frozen_layer_lets_its_input_change_in_place(layer, fused):
    def residual(conv):
        return outcome(conv.requires_grad_(False), *arguments, call=lambda x, edges: (h := 2 * x).add_(conv(h, edges)))

    arguments = torch.randn(NODES, 8), small_graph()
    assert_close(*map(residual, make_pair(layer, fused, 8, dtype=torch.float32)))
