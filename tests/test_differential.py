"""Odd but legal programs: wherever PyG answers, we give its answer.

An oddity is a small function that changes a `Case`. Each runs alone, and then in seeded combinations. A program is
built anew for each side, so an oddity may edit anything in place.
"""

import copy
import functools
import math
import pickle
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.utils import parametrize, prune
from torch_geometric import EdgeIndex
from torch_geometric import nn as pyg
from torch_geometric.explain.algorithm.utils import set_masks
from torch_geometric.typing import OptTensor

import gat_sparse
from gat_sparse.private import HAS_RESIDUAL, has_step_hooks
from tests.support import assert_close, probe

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LAYERS = ["GATConv", "GATv2Conv", "TransformerConv"]
# Kernels are compiled for each shape, so there are few.
NODES, FEATURES, HEADS, CHANNELS, EDGE_DIM = 9, 5, 2, 4, 3
WIDTH = HEADS * CHANNELS
# Unsorted, with duplicates, single and duplicate loops, a node that only sends, and a lone one.
EDGES = [[4, 0, 3, 7, 2, 5, 1, 3, 6, 5, 0, 2, 4, 6, 1, 7], [1, 1, 3, 0, 1, 6, 2, 3, 4, 6, 5, 0, 4, 1, 0, 2]]

STAGES = SETUP, VALUES, STORAGE, EDIT, AFTER = range(5)
ODDITIES = {}

seed_cpu = torch.default_generator.manual_seed  # `torch.manual_seed` takes longer than a case


class Case:
    """One program: how the layer is made, what it is given, and what happens between forward and backward."""

    def __init__(self, layer, dtype, edge_features):
        self.layer, self.dtype, self.tolerance = layer, dtype, 1e-10
        self.options = {"in_channels": FEATURES, "out_channels": CHANNELS, "heads": HEADS}
        self.sources, self.targets = NODES, None
        self.edge_index = torch.tensor(EDGES)
        self.attr_shape = None
        self.keywords, self.overrides, self.seen, self.leaves = {}, [], {}, {}
        self.context, self.finite, self.second_order = nullcontext, True, False
        if edge_features:
            self.use_edge_features()

    def use_edge_features(self, *shape):
        if shape or self.attr_shape is None:
            self.attr_shape = shape or (EDGE_DIM,)
            self.options["edge_dim"] = self.attr_shape[-1]

    def randn(self, *shape):
        return torch.randn(shape, dtype=self.dtype)

    def leaf(self, name, tensor):
        """Makes the gradient by `tensor` a part of the answer."""
        if tensor is not None and tensor.is_floating_point():
            self.leaves[name] = tensor.requires_grad_()
        return tensor

    def linear(self, inputs=FEATURES, outputs=WIDTH):
        return torch.nn.Linear(inputs, outputs, dtype=self.dtype)

    def map_x(self, change):
        self.x = tuple(x if x is None else change(x) for x in self.x) if self.targets is not None else change(self.x)

    def pick(self, *names):
        """The first of these that the layer has."""
        return next(name for name in names if getattr(self.conv, name, None) is not None)

    @property
    def source_lin(self):
        return self.pick("lin", "lin_src", "lin_l", "lin_value")

    @property
    def att(self):
        return self.pick("att_src", "att")

    @property
    def size(self):
        return self.sources, self.sources if self.targets is None else self.targets

    @property
    def x_source(self):
        return self.x if self.targets is None else self.x[0]


def oddity(stage, needs=()):
    """Registers a function for a stage. `needs` has one or more functions that prepare the case in the setup."""
    needs = [needs] if callable(needs) else needs

    def register(function, name=None):
        ODDITIES[name or function.__name__] = [(SETUP, need) for need in needs] + [(stage, function)]
        return function

    return register


def variants(stage, needs=(), **values):
    """Registers a function once for each named value of its second argument."""

    def register(function):
        for name, value in values.items():
            oddity(stage, needs)(lambda case, value=value: function(case, value), f"{function.__name__}_{name}")
        return function

    return register


edge_features = Case.use_edge_features


# Constructor arguments.


@variants(
    SETUP,
    nothing={},
    one_head={"heads": 1, "out_channels": WIDTH},
    averaged_heads={"concat": False},
    no_bias={"bias": False},
    no_loops={"add_self_loops": False},
    residual={"residual": True},
    shared_weights={"share_weights": True},
    beta={"beta": True},
    no_root={"root_weight": False},
    negative_slope={"negative_slope": -0.5},
    integer_slope={"negative_slope": 2},
    integer_flags={"concat": 0, "bias": 1},
    mean={"aggr": "mean"},
    max={"aggr": "max"},
    aggr_module={"aggr": pyg.aggr.SumAggregation()},
    reversed_flow={"flow": "target_to_source"},
    two_sizes={"in_channels": (FEATURES, FEATURES)},
    sizes_in_a_list={"in_channels": [FEATURES, FEATURES]},
    lazy={"in_channels": -1},
    lazy_pair={"in_channels": (-1, -1)},
    lazy_residual={"in_channels": -1, "residual": True},
    numpy_heads={"heads": np.int64(HEADS)},
    numpy_channels={"out_channels": np.int32(CHANNELS), "in_channels": (np.int64(FEATURES),) * 2},
    numpy_slope={"negative_slope": np.float32(0.25)},
    numpy_dropout={"dropout": np.float32(0)},
    numpy_flags={"concat": np.False_, "bias": np.True_},
    numpy_loops={"add_self_loops": np.True_},
    full_dropout={"dropout": 1},
)
def given(case, options):
    case.options |= copy.deepcopy(options)


@variants(SETUP, number=0.5, integer=2, numpy=np.float64(0.5), none=None, add="add", max="max", min="min", mul="mul")
def fill_value(case, value):
    case.use_edge_features()
    case.options["fill_value"] = value


@variants(SETUP, numpy=np.int64(EDGE_DIM), lazy=-1)
def edge_dim(case, value):
    case.use_edge_features(EDGE_DIM)
    case.options["edge_dim"] = value


@oddity(SETUP)
def single_precision(case):
    case.dtype = torch.float32


@oddity(SETUP)
def bfloat16(case):
    case.dtype, case.tolerance = torch.bfloat16, 0.1


# Graphs and shapes.


@oddity(SETUP)
def one_node(case):
    case.sources, case.edge_index = 1, torch.zeros(2, 2, dtype=torch.long)


@oddity(SETUP)
def no_nodes(case):
    case.sources = 0


@variants(SETUP, none=0, one=1, two=2)
def few_edges(case, count):
    case.edge_index = case.edge_index[:, :count]


@oddity(SETUP)
def only_loops(case):
    case.edge_index = torch.tensor([[2, 0, 2, 5]] * 2)


@variants(SETUP, equal=NODES, fewer_targets=5, more_targets=12, no_targets=0)
def pair(case, targets):
    case.targets = targets


def no_added_loops(case):
    if case.layer != "TransformerConv":
        case.options["add_self_loops"] = False


def bipartite(case):
    case.targets = 5


@oddity(VALUES, bipartite)
def targets_are_a_slice(case):
    case.x = case.x[0], case.x[0][: case.targets]


@oddity(VALUES, lambda case: pair(case, NODES))
def one_tensor_twice(case):
    case.x = case.x[0], case.x[0]


@oddity(STORAGE, bipartite)
def pair_in_a_list(case):
    case.x = list(case.x)


@oddity(VALUES, bipartite)
def no_target_features(case):
    case.x = case.x[0], None


@variants(VALUES, bipartite, ints=int, numpy=np.int64, tensors=torch.tensor)
def size_of(case, number):
    case.keywords["size"] = tuple(map(number, case.size))


@oddity(VALUES, bipartite)
def size_instead_of_targets(case):
    case.x, case.keywords["size"] = (case.x[0], None), list(case.size)


@oddity(VALUES, (bipartite, no_added_loops))
def size_half_given(case):
    case.x, case.keywords["size"] = (case.x[0], None), (None, case.targets)


@oddity(SETUP)
def flat_edge_attr(case):
    case.attr_shape, case.options["edge_dim"] = (), 1


@oddity(SETUP)
def edge_attr_with_three_dimensions(case):
    case.use_edge_features(1, EDGE_DIM)


@variants(SETUP, flat=(), rows=(EDGE_DIM,), by_head=(HEADS, CHANNELS), broadcast=(1, 1))
def no_edge_dim(case, shape):
    case.attr_shape, case.options["edge_dim"] = shape, None


@oddity(VALUES, edge_features)
def no_edge_attr(case):
    case.edge_attr = None


# Dtypes and values.


@variants(VALUES, int32=torch.int32, int16=torch.int16, int8=torch.int8, uint8=torch.uint8)
def edge_index_of(case, dtype):
    case.edge_index = case.edge_index.to(dtype)


# The mean that fills the loops is fp32, and promotes the rest.
@variants(VALUES, (edge_features, single_precision), int64=torch.int64, uint8=torch.uint8)
def edge_attr_of(case, dtype):
    case.edge_attr = torch.randint(4, case.edge_attr.shape).to(dtype)


@variants(VALUES, lambda case: no_edge_dim(case, (1, 1)), int64=torch.int64, bool=torch.bool, float32=torch.float32)
def unprojected_edge_attr_of(case, dtype):
    case.edge_attr, case.tolerance = torch.randint(2, case.edge_attr.shape).to(dtype), max(case.tolerance, 1e-4)


@oddity(VALUES, (lambda case: fill_value(case, 1.0), lambda case: no_edge_dim(case, ())))
def ignored_edge_mask(case):
    case.edge_attr = case.edge_attr > 0


@oddity(VALUES)
def large_features(case):
    case.map_x(lambda x: x * 8)


@oddity(VALUES)
def zero_features(case):
    case.map_x(torch.zeros_like)


NON_FINITE = {"inf": math.inf, "minus_inf": -math.inf, "nan": math.nan}


@variants(VALUES, **NON_FINITE)
def source_holds(case, value):
    case.x_source[5, 1], case.finite = value, False


@variants(VALUES, bipartite, **NON_FINITE)
def target_holds(case, value):
    case.x[1][1:3, 1], case.finite = value, False


@variants(VALUES, edge_features, **NON_FINITE)
def edge_holds(case, value):
    case.edge_attr.flatten()[:1], case.finite = value, False


@oddity(VALUES, edge_features)
def dropped_loop_holds_nan(case):
    case.edge_attr[case.edge_index[0] == case.edge_index[1]], case.finite = math.nan, False


# How the inputs are stored.


class Tagged(Tensor):
    pass


def strided(tensor):
    return torch.stack([tensor, tensor], dim=-1)[..., 1]


STORAGES = {
    "strided": strided,
    "by_columns": lambda tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1),
    "offset": lambda tensor: torch.cat([tensor, tensor])[len(tensor) :],
    "subclass": lambda tensor: tensor.as_subclass(Tagged),
}
FLOAT_STORAGES = STORAGES | {"expanded": lambda tensor: tensor[:1].expand_as(tensor), "constant": Tensor.detach}


@variants(STORAGE, **FLOAT_STORAGES)
def x_is(case, store):
    case.map_x(store)


@variants(STORAGE, edge_features, **FLOAT_STORAGES)
def edge_attr_is(case, store):
    case.edge_attr = store(case.edge_attr)


@variants(STORAGE, **STORAGES, parameter=lambda index: Parameter(index, requires_grad=False))
def edge_index_is(case, store):
    case.edge_index = store(case.edge_index)


@oddity(STORAGE)
def inputs_are_parameters(case):
    case.map_x(lambda x: case.leaf(f"parameter {len(case.leaves)}", Parameter(x.detach())))
    if case.edge_attr is not None:
        case.edge_attr = case.leaf("edge_attr", Parameter(case.edge_attr.detach()))


@variants(STORAGE, coo=Tensor.to_sparse_coo, csr=Tensor.to_sparse_csr)
def sparse_x(case, store):
    case.map_x(lambda x: store(x.detach().relu()))


@variants(STORAGE, unsorted=None, by_row="row", by_column="col")
def edge_index_class(case, order):
    case.edge_index = EdgeIndex(case.edge_index.contiguous(), sparse_size=case.size)
    if order:
        case.edge_index, moved = case.edge_index.sort_by(order, stable=True)
        case.edge_index.fill_cache_()
        case.edge_attr = None if case.edge_attr is None else case.edge_attr[moved]


LAYOUTS = {"coo": Tensor.coalesce, "uncoalesced": lambda adj: adj, "csr": lambda adj: adj.coalesce().to_sparse_csr()}


def transposed(case, values):
    shape = (*case.size[::-1], *values.shape[1:])
    return torch.sparse_coo_tensor(case.edge_index.flip(0), values, shape, check_invariants=True)


@variants(STORAGE, **LAYOUTS)
def adjacency(case, store):
    case.edge_index, case.edge_attr = store(transposed(case, case.randn(case.edge_index.size(1)))), None


def drop_duplicates(case):
    case.edge_index = case.edge_index.unique(dim=1).flip(1)


# PyG averages duplicates apart for the loops and then merges them, so neither reading of them gives its answer.
@variants(STORAGE, (edge_features, drop_duplicates), **LAYOUTS)
def features_in_adjacency(case, store):
    case.edge_index, case.edge_attr = store(transposed(case, case.edge_attr.detach())), None


@oddity(STORAGE, (edge_features, no_added_loops))
def learned_features_in_adjacency(case):
    case.edge_index, case.edge_attr = transposed(case, case.edge_attr).coalesce(), None


@variants(STORAGE, (edge_features, no_added_loops), coo=LAYOUTS["coo"], csr=LAYOUTS["csr"])
def features_beside_adjacency(case, store):
    adj = transposed(case, case.randn(case.edge_index.size(1)))
    case.edge_index, case.edge_attr = store(adj), case.edge_attr[: len(adj.coalesce().values())]


# Edits after construction.


@variants(
    EDIT,
    slope={"negative_slope": 0.7},
    loops_off={"add_self_loops": False},
    averaging={"concat": False, "bias": None, "root_weight": False},
    flow={"flow": "target_to_source"},
    dropout={"dropout": 1.0},
    dropout_in_eval={"dropout": 0.5, "training": False},
    share_weights={"share_weights": True},
    root_off={"root_weight": False},
    bias_off={"bias": None},
    unread_flags={"residual": True, "beta": True, "in_channels": 1, "edge_dim": None},
    aggr_name={"aggr": "max"},
    aggr_module={"aggr_module": pyg.aggr.MeanAggregation()},
)
def set_later(case, attributes):
    for name, value in attributes.items():
        if hasattr(case.conv, name):
            setattr(case.conv, name, copy.deepcopy(value))


@oddity(EDIT, no_added_loops)
def loops_turned_on(case):
    case.conv.add_self_loops = True


@oddity(EDIT)
def heads_merged(case):
    case.conv.heads, case.conv.out_channels = 1, WIDTH
    for name, parameter in list(case.conv.named_parameters(recurse=False)):
        if name.startswith("att"):
            setattr(case.conv, name, Parameter(parameter.detach().view(1, 1, WIDTH)))


@variants(EDIT, edge_features, scalar=(), vector=(EDGE_DIM,), row=(1, EDGE_DIM), by_node=(NODES, EDGE_DIM))
def learned_fill_value(case, shape):
    case.conv.fill_value = Parameter(case.randn(*shape))


@oddity(EDIT, edge_features)
def fill_value_changed(case):
    case.conv.fill_value = "add"


PROJECTIONS = ["lin", "lin_l", "lin_r", "lin_key", "lin_query", "lin_value", "lin_skip", "res"]


@variants(EDIT, **{name: name for name in PROJECTIONS})
def new_module(case, name):
    put_module(case.conv, name, case.linear())


def put_module(conv, name, module):
    delattr(conv, name)  # an absent module may be registered as a parameter
    setattr(conv, name, module)


@variants(EDIT, lambda case: given(case, {"share_weights": True}), left="lin_l", right="lin_r")
def shared_module_replaced(case, name):
    setattr(case.conv, name, case.linear())


@oddity(EDIT, lambda case: given(case, {"share_weights": True}))
def sharing_ended(case):
    case.conv.share_weights, case.conv.lin_r = False, case.linear()


@oddity(EDIT)
def projections_tied(case):
    setattr(case.conv, case.pick("lin_dst", "lin_r", "lin_key"), getattr(case.conv, case.source_lin))


@oddity(EDIT)
def lin_split_in_two(case):
    case.conv.lin, case.conv.lin_src, case.conv.lin_dst = None, case.linear(), case.linear()


@oddity(EDIT, lambda case: given(case, {"in_channels": (FEATURES, FEATURES)}))
def lin_added_to_a_pair(case):
    case.conv.lin = case.linear()


@oddity(EDIT)
def projection_is_a_network(case):
    name = case.source_lin
    setattr(case.conv, name, torch.nn.Sequential(getattr(case.conv, name), torch.nn.Tanh()))


@oddity(EDIT)
def projection_returns_heads(case):
    name, by_head = case.source_lin, torch.nn.Unflatten(1, (case.conv.heads, case.conv.out_channels))
    setattr(case.conv, name, torch.nn.Sequential(getattr(case.conv, name), by_head))


@oddity(EDIT)
def projection_gains_a_bias(case):
    getattr(case.conv, case.source_lin).bias = Parameter(case.randn(WIDTH))


@oddity(EDIT, edge_features)
def lin_edge_gains_a_bias(case):
    case.conv.lin_edge.bias = Parameter(case.randn(WIDTH))


@oddity(EDIT, edge_features)
def lin_edge_is_a_network(case):
    case.conv.lin_edge = torch.nn.Sequential(case.linear(EDGE_DIM), torch.nn.Tanh())


@oddity(EDIT, flat_edge_attr)
def lin_edge_is_an_embedding(case):
    case.conv.lin_edge, case.conv.fill_value = torch.nn.Embedding(4, WIDTH, dtype=case.dtype), 3
    case.edge_attr = torch.randint(3, case.edge_attr.shape)


@oddity(EDIT, edge_features)
def lin_edge_removed(case):
    case.conv.lin_edge = None


@oddity(EDIT, lambda case: no_edge_dim(case, (EDGE_DIM,)))
def lin_edge_added(case):
    put_module(case.conv, "lin_edge", case.linear(EDGE_DIM))
    if case.layer == "GATConv":
        case.conv.att_edge = Parameter(case.randn(1, HEADS, CHANNELS))


@oddity(EDIT, lambda case: given(case, {"residual": True}))
def residual_removed(case):
    case.conv.res = None


@oddity(EDIT, lambda case: given(case, {"beta": True}))
def gate_removed(case):
    case.conv.lin_beta = None


@oddity(EDIT)
def gate_added(case):
    put_module(case.conv, "lin_beta", case.linear(3 * WIDTH, 1))


@variants(EDIT, same=(1, HEADS, CHANNELS), squeezed=(HEADS, CHANNELS), for_all_heads=(1, 1, CHANNELS))
def new_att(case, shape):
    setattr(case.conv, case.att, Parameter(case.randn(*shape)))


@variants(EDIT, edge_features, dst="att_dst", edge="att_edge")
def att_tied_to(case, name):
    setattr(case.conv, name, case.conv.att_src)


@variants(EDIT, same=(WIDTH,), scalar=(), row=(1, WIDTH), by_node=(NODES, WIDTH))
def new_bias(case, shape):
    setattr(case.conv, case.pick("bias"), Parameter(case.randn(*shape)))


@oddity(EDIT)
def parameters_are_strided(case):
    for parameter in case.conv.parameters():
        parameter.data = strided(parameter.data)


@oddity(EDIT)
def att_is_computed(case):
    name = case.att
    delattr(case.conv, name)
    setattr(case.conv, name, case.leaf("raw att", case.randn(1, HEADS, CHANNELS)).tanh())


@variants(EDIT, single_precision, att=("att_src", "att"), att_dst=("att_dst",), bias=("bias",))
def double_precision(case, names):
    parameter = getattr(case.conv, case.pick(*names))
    parameter.data = parameter.data.double()


@variants(EDIT, edge_features, att=("att_src", "att"), att_edge=("att_edge",), bias=("bias",))
def lower_precision(case, names):
    parameter = getattr(case.conv, case.pick(*names))
    parameter.data, case.tolerance = parameter.data.float(), max(case.tolerance, 1e-4)


@variants(EDIT, everything="", projections="lin", att="att", bias="bias")
def frozen(case, prefix):
    for name, parameter in case.conv.named_parameters():
        parameter.requires_grad_(not name.startswith(prefix))


@oddity(EDIT)
def pruned(case):
    prune.l1_unstructured(getattr(case.conv, case.source_lin), "weight", 0.5)


@oddity(EDIT)
def att_pruned(case):
    prune.l1_unstructured(case.conv, case.att, 0.5)


@oddity(EDIT)
def parametrised(case):
    parametrize.register_parametrization(getattr(case.conv, case.source_lin), "weight", torch.nn.Tanh())


@oddity(EDIT)
def att_parametrised(case):
    parametrize.register_parametrization(case.conv, case.att, torch.nn.Tanh())


@oddity(EDIT)
def parameters_reset(case):
    case.conv.reset_parameters()


@variants(EDIT, deepcopy=copy.deepcopy, pickle=lambda conv: pickle.loads(pickle.dumps(conv)))
def copied_by(case, duplicate):
    case.conv = duplicate(case.conv)


@oddity(EDIT)
def called_before_data_edits(case):
    case.conv(case.x, case.edge_index, case.edge_attr, **case.keywords)
    case.edge_index.data.copy_(case.edge_index.roll(1, dims=1))  # `data` leaves the version counters alone
    for parameter in case.conv.parameters():
        parameter.data.mul_(0.5)


# Hooks.


@variants(EDIT, **{step: step for step in ("propagate", "edge_update", "message", "aggregate")})
def hook_after(case, step):
    def hook(module, inputs, output):
        case.seen[f"{step} hook"] = output
        return output.tanh()

    getattr(case.conv, f"register_{step}_forward_hook")(hook)


@variants(EDIT, **{step: step for step in ("propagate", "edge_update", "message", "aggregate")})
def hook_before(case, step):
    def hook(module, inputs):
        *_, named = inputs
        for name in ("alpha", "x_j", "value_j", "value", "index", "edge_attr"):
            if isinstance(named.get(name), Tensor):
                case.seen[f"{name} before {step}"] = named[name]
        case.seen[f"calls of {step}"] = case.seen.get(f"calls of {step}", 0) + 1

    getattr(case.conv, f"register_{step}_forward_pre_hook")(hook)


@oddity(EDIT)
def hook_removed(case):
    case.conv.register_message_forward_hook(lambda module, inputs, output: output * 2).remove()


@oddity(EDIT)
def hooks_on_submodules(case):
    def hook(name, module, inputs, output):
        case.seen[f"calls of {name}"] = case.seen.get(f"calls of {name}", 0) + 1
        case.seen[f"output of {name}"] = output
        return output * 0.5

    for name, module in case.conv.named_children():
        if name != "aggr_module":
            module.register_forward_hook(functools.partial(hook, name))


@oddity(EDIT)
def hook_on_the_aggregation(case):
    case.conv.aggr_module.register_forward_hook(lambda module, inputs, output: output.tanh())


@oddity(EDIT)
def hook_on_gradients(case):
    getattr(case.conv, case.source_lin).register_full_backward_pre_hook(lambda module, grads: (grads[0] * 2,))


@oddity(EDIT)
def step_patched_on_the_instance(case):
    case.conv.update = lambda inputs: inputs.tanh()


def drop_loops(case):
    case.edge_index = case.edge_index[:, case.edge_index[0] != case.edge_index[1]]


@oddity(EDIT, drop_loops)
def explain_mask(case):
    set_masks(case.conv, case.leaf("mask", case.randn(case.edge_index.size(1))), case.edge_index)


# Subclasses. PyG reads the steps' signatures, so they are spelt out for each layer.


class Forward:
    def forward(self, x, edge_index, edge_attr=None, **keywords):
        return super().forward(x, edge_index, edge_attr if edge_attr is None else edge_attr * 2, **keywords)


class Message:
    def message(self, x_j: Tensor, alpha: Tensor) -> Tensor:
        return super().message(x_j.tanh(), alpha)


class MessageWithTargets:
    def message(self, x_i: Tensor, x_j: Tensor, alpha: Tensor) -> Tensor:
        return (x_j - x_i) * alpha[..., None]


class TransformerMessage:
    def message(self, query_i, key_j, value_j, edge_attr: OptTensor, index, ptr: OptTensor, size_i) -> Tensor:
        return super().message(query_i.tanh(), key_j, value_j, edge_attr, index, ptr, size_i)


class EdgeUpdate:
    def edge_update(self, alpha_j, alpha_i, edge_attr: OptTensor, index, ptr: OptTensor, dim_size) -> Tensor:
        attention = super().edge_update(alpha_j, alpha_i, edge_attr, index, ptr, dim_size)
        return attention.square() if edge_attr is None else attention * edge_attr.reshape(len(index), -1)[:, :1]


class EdgeUpdateV2:
    def edge_update(self, x_j, x_i, edge_attr: OptTensor, index, ptr: OptTensor, dim_size) -> Tensor:
        attention = super().edge_update(x_j, x_i, None, index, ptr, dim_size)
        return attention.square() if edge_attr is None else attention * edge_attr.reshape(len(index), -1)[:, :1]


class Aggregate:
    def aggregate(self, inputs: Tensor, index: Tensor, ptr: OptTensor = None, dim_size=None) -> Tensor:
        return super().aggregate(inputs.tanh(), index, ptr, dim_size)


class Update:
    def update(self, inputs: Tensor) -> Tensor:
        return inputs.tanh()


class Nothing:
    pass


@variants(
    SETUP,
    nothing=[Nothing] * 3,
    forward=[Forward] * 3,
    message=[Message, Message, TransformerMessage],
    message_with_targets=[MessageWithTargets] * 3,
    edge_update=[EdgeUpdate, EdgeUpdateV2, Nothing],
    aggregate=[Aggregate] * 3,
    update=[Update] * 3,
)
def overriding(case, by_layer):
    case.overrides.append(by_layer[LAYERS.index(case.layer)])


@oddity(SETUP)
def edge_weights_for_an_override(case):
    overriding(case, [EdgeUpdate, EdgeUpdateV2, Nothing])
    no_edge_dim(case, ())


@functools.cache
def subclass(base, overrides):
    class Custom(*overrides, base):
        pass

    # PyG files the code that it generates under the class's name, so each needs its own.
    Custom.__name__ = "_".join([base.__module__.split(".")[0], *(part.__name__ for part in (base, *overrides))])
    return Custom


# The call, and what follows it.


@oddity(SETUP)
def attention_returned(case):
    case.keywords["return_attention_weights"] = True


@variants(SETUP, no_grad=torch.no_grad, inference_mode=torch.inference_mode)
def under(case, context):
    case.context = context


@oddity(SETUP)
def under_autocast(case):
    case.dtype, case.tolerance = torch.float32, 0.1
    case.context = functools.partial(torch.autocast, "cpu", torch.bfloat16)


@oddity(SETUP)
def gradient_penalty(case):
    case.second_order = True


@oddity(AFTER, attention_returned)
def loss_on_attention_alone(case):
    case.terms = [case.attention]


@oddity(AFTER, attention_returned)
def gradient_by_attention(case):
    case.terms, case.leaves["attention"] = [case.out], case.attention


@oddity(AFTER, attention_returned)
def gradient_by_attention_in_the_loss(case):
    case.leaves["attention"] = case.attention


@oddity(AFTER)
def expanded_gradient(case):
    case.terms = [term.sum() for term in case.terms]


@oddity(AFTER)
def backward_twice(case):
    torch.autograd.grad(case.out.sum(), case.leaves["x"], retain_graph=True)


@oddity(AFTER)
def output_edited(case):
    case.out.mul_(2).tanh_()


@oddity(AFTER)
def edge_index_edited(case):
    case.edge_index.zero_()


@oddity(AFTER, edge_features)
def edge_attr_edited(case):
    case.edge_attr.detach().zero_()


@oddity(AFTER)
def x_edited(case):
    case.x_source.detach().zero_()


ODDITIES["x_edited"].insert(0, (EDIT, lambda case: frozen(case, "lin")))  # or PyG needs it for their gradients


@oddity(AFTER)
def bias_edited(case):
    case.conv.bias.detach().zero_()


@oddity(AFTER)
def attributes_edited(case):
    set_later(case, {"negative_slope": 0.9, "heads": 1, "dropout": 0.5, "add_self_loops": False})


@oddity(AFTER)
def called_again(case):
    again = case.conv(case.x, case.edge_index.roll(1, dims=1), case.edge_attr, **case.keywords)
    case.terms.append(again[0] if isinstance(again, tuple) else again)


# Running a program.


def pyg_is_wrong(case):
    """Where PyG answers and we do better on purpose."""
    conv, index = case.conv, case.edge_index
    sparse = index.layout != torch.strided
    loops = case.layer != "TransformerConv" and conv.add_self_loops
    if conv.flow == "target_to_source" and case.targets not in (None, case.sources):
        return True  # it gives one row for each source
    if case.edge_attr is not None:
        if loops and (sparse or (conv.flow == "target_to_source" and isinstance(conv.fill_value, str))):
            return True
        if len(case.edge_attr) != (len(index.to_sparse_coo().coalesce().values()) if sparse else index.size(1)):
            return True
    if has_step_hooks(conv) and (case.dtype == torch.bfloat16 or case.context is not nullcontext):
        return True  # half types are summed in fp32, so hooks see fp32 messages
    if not conv.explain:
        return False
    # A subclass can inherit generated code that ignores masks, and under this flow explaining swaps a pair's parts.
    return bool(case.overrides or conv.flow == "target_to_source" or sparse or (index[0] == index[1]).any())


def apply(case, names, stage):
    for name in names:
        for when, function in ODDITIES[name]:
            if when == stage:
                seed_cpu(len(name))
                function(case)


def make_inputs(case):
    seed_cpu(1)
    first, second = case.edge_index
    case.edge_index = case.edge_index[:, (first < case.size[0]) & (second < case.size[1])]
    case.x = case.randn(case.sources, FEATURES)
    if case.targets is not None:
        case.x = case.x, case.randn(case.targets, FEATURES)
    case.edge_attr = None if case.attr_shape is None else case.randn(case.edge_index.size(1), *case.attr_shape)


def make_layer(case, way, backend):
    cls = getattr(gat_sparse if way == "built" else pyg, case.layer)
    cls = subclass(cls, tuple(case.overrides)) if case.overrides else cls
    seed_cpu(2)
    conv = cls(**case.options, **({"backend": backend} if way == "built" else {})).to(case.dtype)
    if getattr(conv, "bias", None) is not None:
        torch.nn.init.normal_(conv.bias)
    return gat_sparse.convert(copy.deepcopy(conv), backend) if way == "converted" else conv


def prepare(program, way, backend=None):
    layer, dtype, with_features, names = program
    case = Case(layer, dtype, with_features)
    apply(case, names, SETUP)
    make_inputs(case)
    apply(case, names, VALUES)
    case.leaf("x", case.x_source)
    case.leaf("target x", None if case.targets is None else case.x[1])
    case.leaf("edge_attr", case.edge_attr)
    apply(case, names, STORAGE)
    case.conv = make_layer(case, way, backend)
    apply(case, names, EDIT)
    if way == "edited, then converted":
        gat_sparse.convert(case.conv, backend)
    return case


def run(case, names, backward=True):
    """Everything that a user can see of the program, by name."""
    seed_cpu(3)
    with case.context():
        returned = case.conv(case.x, case.edge_index, case.edge_attr, **case.keywords)
    case.out, (index, case.attention) = returned if isinstance(returned, tuple) else (returned, (None, None))
    visible = {"output": case.out, "index": index, "attention": case.attention} | case.seen
    answer = {name: value.clone() if isinstance(value, Tensor) else value for name, value in visible.items()}
    case.terms = [term for term in (case.out, case.attention) if term is not None]
    answer["subclasses"] = [isinstance(value, EdgeIndex | Tagged) for value in (case.out, index, case.attention)]
    answer["requires_grad"] = [term.requires_grad for term in case.terms]
    case.leaves |= dict(case.conv.named_parameters())
    apply(case, names, AFTER)
    loss = sum((term * probe(term)).sum() for term in case.terms)
    leaves = {name: leaf for name, leaf in case.leaves.items() if leaf.requires_grad}
    if backward and loss.requires_grad and case.finite:
        if case.second_order:
            loss = torch.autograd.grad(loss, case.leaves["x"], create_graph=True)[0].square().sum()
        gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
        answer |= {f"gradient by {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return answer


def plain(tensor):
    tensor = tensor.as_tensor() if isinstance(tensor, EdgeIndex) else tensor
    return tensor.detach().to_dense().as_subclass(Tensor)


def sparse_parts(adj):
    if adj.layout == torch.sparse_csr:
        return adj.shape[:2], adj.crow_indices(), adj.col_indices(), adj.values()
    return adj.shape[:2], adj._indices(), adj._values()


def compare(name, found, expected, case):
    if not isinstance(found, Tensor) or not isinstance(expected, Tensor):
        found, expected = ("a tensor" if isinstance(value, Tensor) else value for value in (found, expected))
        assert found == expected, f"{found}, but PyG has {expected}"
        return
    if name == "index" and found.layout == expected.layout != torch.strided:
        # PyG's matrix can claim more dimensions than its values have, so only the parts can be read.
        for ours, theirs in zip(sparse_parts(found), sparse_parts(expected), strict=True):
            compare("a part", ours, theirs, case)
        return
    ours, theirs = ((tensor.dtype, tensor.layout, tuple(tensor.shape)) for tensor in (found, expected))
    assert ours == theirs, f"{ours}, but PyG has {theirs}"
    found, expected = plain(found), plain(expected)
    if not case.finite and expected.numel():  # whether a bad row holds NaN or inf depends on the order of sums
        ours, theirs = (tensor.isfinite().reshape(len(tensor), -1).all(1) for tensor in (found, expected))
        assert ours.equal(theirs), f"finite rows are {ours.int().tolist()}, but PyG's are {theirs.int().tolist()}"
        found, expected = found[theirs], expected[theirs]
    tolerance = max(case.tolerance, 0 if case.dtype == torch.float64 else 2e-4)
    if tolerance < 0.1 or not name.startswith("gradient"):  # rounding to 8 bits moves logits across LeakyReLU's kink
        assert_close(found, expected, tolerance)


def pygs_answer(program):
    """The case and its answer, or None if PyG refuses the program or gets it wrong."""
    try:
        case = prepare(program, "pyg")
        if pyg_is_wrong(case):
            return None
        *rest, names = program
        wide = [name for name in names if name != "edge_index_of_int32"]
        answer = run(case, names, backward=wide == names)
        if wide != names:  # torch's scatter_add has wrong gradients for an expanded int32 index
            answer = run(prepare((*rest, wide), "pyg"), wide) | answer
        return case, answer
    except Exception:
        return None


def differences(program, case, expected, way, backend):
    layer, dtype, with_features, names = program
    if way != "built" and type(case.conv) is not getattr(pyg, layer):
        way = "built"  # `convert` keeps the class of a subclass
    label = f"{layer}, {dtype}, {'with' if with_features else 'no'} edge features, {way}, {backend}, {names}"
    try:
        found = run(prepare(program, way, backend), names)
    except Exception as error:
        return [f"{label}: raises {error!r}"]
    lines = []
    for name in found | expected:
        try:
            compare(name, found.get(name, "nothing"), expected.get(name, "nothing"), case)
        except AssertionError as error:
            lines.append(f"{label}: {name}: {' '.join(str(error).split())[:200]}")
    return lines


WAYS = [("built", "auto"), ("edited, then converted", "auto"), ("converted", "scatter"), ("converted", "auto")]


if not HAS_RESIDUAL:
    # PyG 2.5 has no residual, and copies lazy layers into fp32. Its generated code breaks on some subclasses.
    absent = ("residual", "_res", "lazy", "edge_index_is_subclass", "with_targets", "for_an_override")
    ODDITIES = {name: steps for name, steps in ODDITIES.items() if not any(part in name for part in absent)}


@pytest.mark.parametrize("name", ODDITIES)
def test_alone(name):
    answered, found = False, []
    for layer in LAYERS:
        for with_features, names, ways in [
            (False, [name], WAYS[:1]),
            (False, [name, "attention_returned"], WAYS[1:3]),
            (True, [name], WAYS[::3]),
        ]:
            program = layer, torch.float64, with_features, names
            if answer := pygs_answer(program):
                answered = True
                for way, backend in ways:
                    found += differences(program, *answer, way, backend)
    assert answered, "PyG refuses this on every layer, so it tests nothing"
    assert not found, "\n".join(found)


@pytest.mark.parametrize("seed", range(180))
def test_combined(seed):
    draw = random.Random(seed)
    for _ in range(100):
        dtype, names = draw.choice([torch.float64, torch.float32]), draw.sample(list(ODDITIES), draw.randint(2, 5))
        program = LAYERS[seed % 3], dtype, draw.random() < 0.5, names
        if answer := pygs_answer(program):
            break
    assert answer, "PyG refused every program"
    found = differences(program, *answer, "built", draw.choice(["auto", "auto", "scatter"]))
    found += differences(program, *answer, *draw.choice(WAYS[1:]))
    assert not found, "\n".join(found)


@pytest.mark.parametrize(("way", "backend"), WAYS)
def test_the_plain_program_reaches_the_backend(layer, way, backend):
    case = prepare((layer, torch.float64, True, []), way, backend)
    assert case.conv.choose_backend(case.x).backend == {"auto": "numba", "scatter": "scatter"}[backend]


@pytest.mark.parametrize("name", ["given_averaged_heads", "hook_on_gradients", "frozen_bias", "single_precision"])
def test_a_difference_is_noticed(name):
    answer = pygs_answer(("GATConv", torch.float64, False, []))
    assert differences(("GATConv", torch.float64, False, [name]), *answer, "built", "scatter")
