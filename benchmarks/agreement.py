"""Whether a contender computes what PyG does: its output and its gradients."""

from typing import NamedTuple

import torch
from torch import Tensor

# Of the output and of a gradient, in fp32 and in bf16. Gradients get more room: rounding puts a few logits on the
# other side of LeakyReLU's kink, and a share s of them moves a gradient by about sqrt(s).
TOLERANCES = {False: (1e-4, 1e-2), True: (3e-2, 0.25)}
# A gradient that cancels, as a key's bias does under softmax, is all rounding error. So none is measured against
# less than this share of the largest.
SMALLEST_SCALE = 1e-2


class Outcome(NamedTuple):
    output: Tensor
    gradients: dict[str, Tensor]


def backpropagate(output: Tensor, loss: Tensor, leaves: dict[str, Tensor]) -> Outcome:
    """A leaf that the loss does not reach gets zeros."""
    gradients = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True) if leaves else ()
    return Outcome(output.detach().float(), dict(zip(leaves, gradients, strict=True)))


def check(found: Outcome, expected: Outcome, bf16: bool = False) -> dict[str, float]:
    """The relative differences of the output and of the worst gradient. Raises if either is too large."""
    output_tolerance, gradient_tolerance = TOLERANCES[bf16]
    differences = {"difference": _difference("output", found.output, expected.output, 0, output_tolerance)}
    if expected.gradients:
        least = SMALLEST_SCALE * max(float(gradient.norm()) for gradient in expected.gradients.values())
        differences["gradient_difference"] = max(
            _difference(f"gradient of {name}", gradient, expected.gradients[name], least, gradient_tolerance)
            for name, gradient in found.gradients.items()
        )
    return differences


def _difference(what: str, found: Tensor, expected: Tensor, least_scale: float, tolerance: float) -> float:
    difference = float((found - expected).norm() / expected.norm().clamp(min=least_scale))
    if not difference <= tolerance:  # NaN fails too
        raise ValueError(f"its {what} differs from PyG's by {difference:.1e}")
    return difference
