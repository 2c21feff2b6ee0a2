"""A plan's two kernels, and the Python around each call of them."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gat_sparse.backends.interface import Operand, Spec, dropout_constants
from gat_sparse.backends.numba import splits
from gat_sparse.backends.numba.backward import backward, walks_by_source
from gat_sparse.backends.numba.emit import FLOAT64, INT32, INT64
from gat_sparse.backends.numba.forward import forward
from gat_sparse.backends.numba.kernel import Kernel
from gat_sparse.backends.numba.memory import use_huge_pages
from gat_sparse.backends.numba.problem import Problem

if TYPE_CHECKING:
    from gat_sparse.graph.topology import Topology

FEW_EDGES = 6  # a target's mean number, up to which a walk costs less than two saved rows

_NUMBERS = dict.fromkeys(["sources", "targets", "edges", "chunk", "task_size", "threshold"], INT64)
_NUMBERS |= {"kept_scale": FLOAT64, "constant": FLOAT64}
_address: Any = Tensor.data_ptr
_new_like: Any = functools.partial(torch.empty_like, memory_format=torch.contiguous_format)


class _Compiled:
    """Shared by the plans that differ only in what the kernels take as numbers."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.saved_widths = [
            sum(width for end, width in problem.buffers.values() if end == wanted)
            for wanted in ("sources", "targets", "loops")
        ]

    def _kernel(self, write: Any, reals: Sequence[str], ends: Sequence[str]) -> Kernel:
        problem = self.problem
        pointers = {name: INT64 if name == "seed" else problem.element for name in (*problem.operands, *reals)}
        pointers |= {f"{end}_{part}": INT32 for end in ends for part in ("ptr", "entries")}
        return Kernel(functools.partial(write, problem), pointers, _NUMBERS)

    @functools.cached_property
    def forward(self) -> Kernel:
        return self._kernel(forward, ["out", "saved"] if self.problem.wanted else ["out"], ["target"])

    @functools.cached_property
    def backward(self) -> Kernel:
        reals = ["grad", "saved", *(f"d_{name}" for name in self.problem.wanted)]
        return self._kernel(backward, reals, ["target", "source"] if walks_by_source(self.problem) else ["target"])


@functools.cache
def _compiled(spec: Spec, operands: tuple[tuple[str, Operand], ...]) -> tuple[_Compiled, _Compiled]:
    """For graphs with few edges, and with many."""
    few, many = (_Compiled(Problem(spec, dict(operands), has_few_edges)) for has_few_edges in (True, False))
    return many if few.problem.saves_sum == many.problem.saves_sum else few, many


class Kernels:
    """An `interface.Kernels`. Kernels have one precision, so half types are widened on the way in."""

    def __init__(self, spec: Spec, operands: Mapping[str, Operand]) -> None:
        self.spec, self.names = spec, tuple(operands)
        general: Any = spec._replace(constant=0.0, dropout=0.0)
        self.compiled = _compiled(general, tuple(operands.items()))
        problem = self.problem = self.compiled[0].problem
        self.numbers = *dropout_constants(spec.dropout), spec.constant
        self.dtype, self.wanted, self.by_source = problem.dtype, problem.wanted, walks_by_source(problem)
        dtypes = {spec.dtype, *(kind.dtype for name, kind in operands.items() if name != "seed")}
        self.converts = dtypes != {self.dtype}
        self.saved_widths = self.compiled[0].saved_widths
        self.more_by_target = self.compiled[1].saved_widths[1] - self.saved_widths[1]

    def allocate(self, like: Tensor, sources: int, targets: int, edges: int, dtype: Any = None) -> list[Tensor]:
        out = like.new_empty(
            (targets if self.problem.sums else edges, self.problem.out_width), dtype=dtype or self.spec.dtype
        )
        if not self.wanted:
            return [out]
        by_source, by_target, by_loop = self.saved_widths
        # The last factor is `edges > FEW_EDGES * targets`, in a form on which a compiled program needs no guard.
        by_target += self.more_by_target * (2 * edges // (edges + FEW_EDGES * targets + 1))
        size = sources * by_source + targets * by_target + (by_loop and torch.sym_min(sources, targets) * by_loop)
        return [out, like.new_empty(size, dtype=self.dtype)]

    def _widened(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor if name == "seed" else tensor.to(self.dtype) for name, tensor in tensors.items()}

    def forward(self, tensors: Mapping[str, Tensor], topology: "Topology") -> list[Tensor]:
        csr, counts = topology.csr("numba", False, self.spec.loops), (*topology.size, topology.edges)
        wide = self._widened(tensors) if self.converts else tensors
        outputs = self.allocate(topology.index, *counts, self.dtype)
        use_huge_pages(*outputs)
        pointers = map(_address, (*map(wide.get, self.names), *outputs, *csr))
        self.compiled[counts[2] > FEW_EDGES * counts[1]].forward(
            *pointers, *counts, splits.CHUNK, splits.TASK_SIZE, *self.numbers
        )
        return [outputs[0].to(self.spec.dtype), *outputs[1:]] if self.converts else outputs

    def backward(
        self, tensors: Mapping[str, Tensor], saved: Sequence[Tensor], grad: Tensor, topology: "Topology"
    ) -> dict[str, Tensor]:
        csr = topology.csr("numba", False, self.spec.loops)
        if self.by_source:
            csr += topology.csr("numba", True, self.spec.loops)
        wide, grad = (self._widened(tensors), grad.to(self.dtype)) if self.converts else (tensors, grad)
        gradients = list(map(_new_like, map(wide.get, self.wanted)))
        use_huge_pages(*gradients)
        pointers = map(_address, (*map(wide.get, self.names), grad, *saved, *gradients, *csr))
        kernel = self.compiled[topology.edges > FEW_EDGES * topology.size[1]].backward
        kernel(*pointers, *topology.size, topology.edges, splits.CHUNK, splits.TASK_SIZE, *self.numbers)
        if self.converts:
            gradients = [
                gradient.to(tensors[name].dtype) for name, gradient in zip(self.wanted, gradients, strict=True)
            ]
        return dict(zip(self.wanted, gradients, strict=True))
