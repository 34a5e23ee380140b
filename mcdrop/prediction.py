"""The statistics of a head's samples."""

from typing import NamedTuple

import torch
from torch import Tensor


class Prediction(NamedTuple):
    """Tensors shaped like the module's output: float32, or float64 for float64 input.

    For a softmax, `entropy` and `mutual_information` lack the class axis.
    """

    mean: Tensor
    """E, the mean of the T samples."""
    std: Tensor
    """σ, with divisor T."""
    optimistic: Tensor
    """E + zσ/√T. A score: it is not clamped."""
    pessimistic: Tensor
    """E − zσ/√T."""
    entropy: Tensor | None = None
    """The entropy of E in nats. None for identity."""
    mutual_information: Tensor | None = None
    """That entropy less the samples' mean entropy (BALD). None for identity."""


def entropy_of(probabilities: Tensor, output: str | None, class_axis: int) -> Tensor:
    """In nats, with a finite gradient at 0 and 1."""

    def term(p: Tensor) -> Tensor:
        return p * p.clamp_min(torch.finfo(p.dtype).tiny).log()

    if output == "softmax":
        return -term(probabilities).sum(class_axis)
    return -(term(probabilities) + term(1 - probabilities))
