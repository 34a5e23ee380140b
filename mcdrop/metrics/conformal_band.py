"""Split conformal calibration of a regression's band."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from ..prediction import Prediction
from ..settings import z_of
from .inputs import checked, matched, regression


def _variance(prediction: Prediction) -> Tensor:
    """With the noise if it has one, and never quite zero."""
    spreads = [x for x in (prediction.std, prediction.aleatoric_std) if x is not None]
    variance = torch.stack(spreads).double().square().sum(0)
    return variance.clamp_min(torch.finfo(variance.dtype).tiny ** 0.5)


@dataclasses.dataclass(frozen=True)
class ConformalBand:
    """A function from a `Prediction` to the low and high ends of its band."""

    factor: Tensor
    offset: Tensor
    """The band is E ∓ √(factor × variance + offset). Both have one number for each output."""
    is_gaussian: bool
    confidence: float

    def __call__(self, prediction: Prediction) -> tuple[Tensor, Tensor]:
        mean = regression(prediction).mean
        if mean.shape[1:] != self.factor.shape:
            raise ValueError(
                f"prediction has shape {tuple(mean.shape)}; the band was calibrated on rows of "
                f"shape {tuple(self.factor.shape)}"
            )
        if self.is_gaussian != (prediction.aleatoric_std is not None):
            own = "gaussian" if self.is_gaussian else "identity"
            raise ValueError(f'the band was calibrated on output="{own}", and this is another')
        factor, offset = self.factor.to(mean.device), self.offset.to(mean.device)
        margin = (factor * _variance(prediction) + offset).clamp_min(0).sqrt().to(mean.dtype)
        return mean - margin, mean + margin


def conformal(prediction: Prediction, targets: Any, *, confidence: float = 0.95) -> ConformalBand:
    """Calibrates a band on rows that the model was not trained on.

    Each output of a new row like these lies in it with at least that probability. For "gaussian"
    the band is E ∓ q√(σ² + aleatoric²), and for "identity" E ∓ √(z²σ² + q). Either q is the least
    with which ⌈(n + 1) × confidence⌉ of the n targets are inside.
    """
    z_squared, mean = z_of(confidence) ** 2, checked("prediction", regression(prediction).mean)
    rows = len(mean) if mean.dim() else 1
    rank = math.ceil((rows + 1) * confidence - 1e-9)
    if rank > rows or not mean.dim():
        needed = math.ceil(confidence / (1 - confidence) - 1e-9)
        raise ValueError(f"prediction has {rows} rows; confidence {confidence} needs {needed}")
    squares = (matched("targets", targets, mean.shape).double() - mean).square()
    variance = checked("prediction", _variance(prediction))
    if prediction.aleatoric_std is None:
        offset = (squares - z_squared * variance).kthvalue(max(1, rank), 0).values
        return ConformalBand(torch.full_like(offset, z_squared), offset, False, confidence)
    factor = (squares / variance).kthvalue(max(1, rank), 0).values
    return ConformalBand(factor, torch.zeros_like(factor), True, confidence)
