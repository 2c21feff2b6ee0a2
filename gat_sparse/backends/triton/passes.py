"""The forward and backward passes of one configuration: which tensors exist, and which kernels run."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gat_sparse.backends.interface import Operand, Spec, dropout_constants, output_shape
from gat_sparse.backends.triton import backward, config, features, forward
from gat_sparse.backends.triton.launch import aligned, ceil_div, launch
from gat_sparse.backends.triton.score import jit_score
from gat_sparse.backends.triton.walks import Walks

if TYPE_CHECKING:
    from gat_sparse.graph.topology import Topology

AVERAGED_BLOCK = 512


class Passes:
    """An `interface.Kernels`."""

    def __init__(self, spec: Spec, operands: Mapping[str, Operand]) -> None:
        self.spec, score = spec, spec.score
        self.wanted = wanted = {name: operand.dtype for name, operand in operands.items() if operand.needs_grad}
        per_head, by_edge = score is not None and score.per_head, spec.output == "edges"
        self.has_features = has_features = "edge_features" in operands
        feature_count = operands["edge_features"].width if has_features else 0
        self.numbers = feature_count, float(spec.constant), *dropout_constants(spec.dropout)
        has_rows = "value" in operands or (score is not None and not per_head)
        self.config = config.configure(
            config.TUNING,
            spec.heads,
            spec.channels if has_rows else 1,
            None if score is None else jit_score(score),  # type: ignore[arg-type]
            spec.output,
            softmax=bool(spec.softmax),
            loops=bool(spec.loops),
            has_edge=has_features or "edge" in operands,
            edge_in_message=bool(spec.edge_in_message),
            has_features=has_features,
        )
        self.score_width = spec.heads * self.config.score_channels
        self.stores_edge = has_features and per_head  # or else the kernels project the features

        from_value = "query" not in operands and ("value" in wanted or "att_target" in wanted)
        self.needs_d_query = score is not None and ("query" in wanted or from_value)
        self.walks_by_target = self.needs_d_query and not per_head  # or else `dout_dscore` gives it
        self.walks_by_source = any(name.startswith(("value", "key", "att")) for name in wanted)
        self.needs_d_features = any(name in wanted for name in ("edge_features", "loop_features", "edge_weight"))
        summed = ("att", "att_source", "att_target", *(["bias"] if spec.output == "concat" else []))
        self.shares = {name: k for k, name in enumerate(name for name in summed if name in wanted)}

        # What the sums by target leave for the backward pass. With output by edge, that pass takes them itself.
        self.sums = ["stats", "out"] if spec.softmax else []
        self.sums += ["dout_dscore"] if self.needs_d_query and per_head else []
        projected = ["edge"] * self.stores_edge + ["loop_edge"] * (has_features and bool(spec.loops))
        self.saved = projected + ([] if by_edge else self.sums) if wanted else []
        needed = ["stats"] if by_edge and spec.softmax else ["out"] if spec.output == "mean" else []
        self.temporary = [name for name in projected + needed if name not in self.saved]

    def _empty(self, name: str, like: Tensor, sources: int, targets: int, edges: int) -> Tensor:
        spec = self.spec
        if name == "result":
            return like.new_empty(output_shape(spec, targets, edges), dtype=spec.dtype)
        if name == "stats":  # `row_max` and `inv_sum`, packed
            return like.new_empty((targets, spec.heads), dtype=torch.int64)
        if name == "edge":
            shape = edges, self.score_width
        elif name == "loop_edge":
            shape = targets if spec.fill else torch.sym_min(sources, targets), self.score_width
        else:
            shape = targets, spec.heads * self.config.message_channels
        return like.new_empty(shape, dtype=torch.float32)

    def allocate(self, like: Tensor, sources: int, targets: int, edges: int) -> list[Tensor]:
        return [self._empty(name, like, sources, targets, edges) for name in ("result", *self.saved)]

    def _made(self, names: Sequence[str], topology: "Topology") -> dict[str, Tensor]:
        return {name: self._empty(name, topology.index, *topology.size, topology.edges) for name in names}

    def _for_kernels(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Kernels project the features if they are given the weight, and read it a feature at a time."""
        read = dict(tensors)
        if self.stores_edge:
            del read["edge_features"], read["edge_weight"]
        elif self.has_features:
            read["edge_weight"] = aligned(read["edge_weight"].t().contiguous())
        return read

    def forward(self, tensors: Mapping[str, Tensor], topology: "Topology") -> list[Tensor]:
        spec, walks = self.spec, Walks(self.config, topology, self.numbers)
        if self.walks_by_source:  # sorting needs scratch memory, and less is in use now than in the backward pass
            walks.csr(True)
        made = self._made(("result", *self.saved, *self.temporary), topology)
        given = {**dict(zip(tensors, map(aligned, tensors.values()), strict=True)), **made}
        if self.has_features:
            features.project(given, spec.fill, topology)
        read = self._for_kernels(given)

        if spec.output == "concat":
            walks.along_rows(forward.aggregate, read, False)
        else:
            finishing: dict[str, Tensor] = {name: read.pop(name) for name in ("result", "bias") if name in read}
            if spec.output == "mean" or spec.softmax:
                walks.along_rows(forward.aggregate, read, False)
            if spec.output == "edges":
                walks.over_edges(forward.attention_weights, read | finishing, 0, topology.edges)
            else:
                arguments, count = {"out": made["out"], **finishing}, made["result"].numel()
                constants = spec.heads, spec.channels, AVERAGED_BLOCK
                launch(forward.average_heads, (ceil_div(count, AVERAGED_BLOCK), 1), arguments, (count,), constants)
        return [made["result"], *map(made.__getitem__, self.saved)]

    def backward(
        self, tensors: Mapping[str, Tensor], saved: Sequence[Tensor], grad: Tensor, topology: "Topology"
    ) -> dict[str, Tensor]:
        spec, wanted, shares, walks = self.spec, self.wanted, self.shares, Walks(self.config, topology, self.numbers)
        names, held = (*tensors, *self.saved, "grad"), (*tensors.values(), *saved, grad)
        read = self._for_kernels(dict(zip(names, map(aligned, held), strict=True)))
        read.pop("bias", None)

        # Kernels that sum a parameter's gradient all have this many programs, so that one reduction serves them.
        programs = max(1, min(self.config.programs, walks.blocks(max(topology.size))))
        slots = topology.edges + (min(topology.size) if spec.loops else 0)
        of_rows, of_edges = self._gradients_of_rows(read, topology, programs), self._gradients_of_edges(grad, slots)
        self._preprocess(walks, read, of_rows, programs)
        if self.walks_by_target:
            walks.along_rows(backward.backpropagate, {**read, "d_query": of_rows["d_query"]}, False, False, None, None)
        if self.walks_by_source:
            places = shares.get("att", shares.get("att_source")), shares.get("att_target")
            fixed = 0 if places == (None, None) else programs
            walks.along_rows(backward.backpropagate, read | of_rows | of_edges, True, True, *places, programs=fixed)
        elif of_edges:
            walks.over_edges(backward.edge_gradients, read | of_edges, 0, slots)

        found = {name[2:]: gradient for name, gradient in (of_rows | of_edges).items() if name[2:] in wanted}
        if shares:
            for name, total in zip(shares, of_rows["shares"].sum(1).unbind(), strict=True):
                found[name] = (total.view(-1) if name == "bias" else total).to(wanted[name])
        if "bias" in wanted and spec.output == "mean":
            found["bias"] = grad.sum(0, dtype=torch.float32).to(wanted["bias"])
        del of_rows
        if self.needs_d_features:
            d_edge_of = functools.partial(self._d_edge, walks, read, of_edges.get("d_edge"))
            found |= features.linear_backward(tensors, wanted, spec.fill, walks, d_edge_of)
        return found

    def _gradients_of_rows(self, read: Mapping[str, Tensor], topology: "Topology", programs: int) -> dict[str, Tensor]:
        made = {f"d_{name}": torch.empty_like(read[name]) for name in ("value", "key", "query") if name in self.wanted}
        empty = functools.partial(topology.index.new_empty, dtype=torch.float32)
        if self.needs_d_query and "d_query" not in made:
            made["d_query"] = empty((topology.size[1], self.score_width))
        if self.shares:
            made["shares"] = empty((len(self.shares), programs, 1, self.spec.heads, self.spec.channels))
        return made

    def _gradients_of_edges(self, like: Tensor, slots: int) -> dict[str, Tensor]:
        empty = like.new_zeros if self.spec.loops else like.new_empty  # no walk comes to a given loop
        made = {}
        if "edge" in self.wanted or (self.stores_edge and self.needs_d_features):
            made["d_edge"] = empty((slots, self.score_width), dtype=self.wanted.get("edge", torch.float32))
        if "edge_logits" in self.wanted:
            made["d_edge_logits"] = empty((slots, self.spec.heads), dtype=self.wanted["edge_logits"])
        return made

    def _preprocess(self, walks: Walks, read: dict[str, Tensor], of_rows: Mapping[str, Tensor], programs: int) -> None:
        """Adds `summary` to `read`, in place of the sums that it is made from."""
        spec, config, topology = self.spec, self.config, walks.topology
        if spec.output == "edges" and self.sums:  # `delta` is the weighted sum of the gradient
            read |= self._made(self.sums, topology)
            walks.along_rows(forward.aggregate, {**read, "messages": read["grad"]}, False)
        if spec.softmax:
            read["summary"] = topology.index.new_empty((topology.size[1], 2, spec.heads), dtype=torch.int64)
        if self.sums or "bias" in self.shares:
            arguments = {**read, **of_rows, "ptr": walks.csr(False)[0]}
            grid, constants = (programs, config.head_groups), (config, self.shares.get("bias"))
            launch(backward.backward_preprocess, grid, arguments, (topology.size[1],), constants, config.warps)
        for name in self.sums:
            del read[name]

    def _d_edge(self, walks: Walks, read: Mapping[str, Tensor], whole: Tensor | None, first: int, stop: int) -> Tensor:
        """The gradient of `edge` for a range of ids."""
        if whole is not None:
            return whole[first:stop]
        d_edge = read["grad"].new_empty((stop - first, self.score_width), dtype=torch.float32)
        walks.over_edges(backward.edge_gradients, {**read, "d_edge": d_edge}, first, stop)
        return d_edge
