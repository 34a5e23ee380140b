"""Two kinds of interval: around a regression's target, and around the Monte Carlo mean."""

import math
from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor

from ..capture.gaussian import Gaussian
from ..core.checks import checked_fraction, checked_integer
from ..prediction import Prediction
from ..settings import z_of
from .inputs import checked, matched, positive, regression


def model_precision(p: float, length_scale: float, examples: int, weight_decay: float) -> float:
    """τ = (1 − p) l² / (2Nλ), where p is the dropout rate. 1/τ is the targets' noise variance.

    λ multiplies the sum of squared weights in a loss of half the mean squared error. With
    `mse_loss` on one output, it is a quarter of the `weight_decay` given to SGD or Adam.
    """
    keep = 1 - checked_fraction("p", p, zero_allowed=True)
    examples = checked_integer("examples", examples, 1, 1 << 62)
    scale, decay = positive("length_scale", length_scale), positive("weight_decay", weight_decay)
    return keep * scale**2 / (2 * examples * decay)


def _noise(own: Tensor | None, precision: Any, like: Tensor) -> Tensor:
    """The targets' variance for each entry of `like`: 1/τ, or else the model's `own`."""
    if precision is None and own is None:
        raise ValueError('precision is required, unless the head has output="gaussian"')
    if precision is None:
        return cast(Tensor, own)
    if isinstance(precision, Real):
        return torch.full_like(like, 1 / positive("precision", precision))
    given = checked("precision", precision)
    if (given <= 0).any():
        raise ValueError(f"precision holds {given.min().item()}; expected numbers above 0")
    if given.numel() == 1:
        given = given.reshape(())
    elif like.dim() and given.shape in ((len(like),), (len(like), 1)):
        given = given.reshape(-1, *[1] * (like.dim() - 1))
    else:
        given = matched("precision", given, like.shape)
    return (1 / given.double()).to(like).expand_as(like)


def _spread(prediction: Prediction, precision: Any) -> Tensor:
    prediction = regression(prediction)
    own = None if prediction.aleatoric_std is None else prediction.aleatoric_std.square()
    return (prediction.std.square() + _noise(own, precision, prediction.std)).sqrt()


def prediction_interval(
    prediction: Prediction, precision: Any = None, confidence: float = 0.95
) -> tuple[Tensor, Tensor]:
    """E ∓ z√(σ² + 1/τ): where a regression's target should lie. It does not shrink with T.

    The precision τ is one number, or one for each row or entry. Without it, 1/τ is the square of a
    "gaussian" prediction's `aleatoric_std`.
    """
    margin = z_of(confidence) * _spread(prediction, precision)
    return prediction.mean - margin, prediction.mean + margin


def log_likelihood(prediction: Any, targets: Any, precision: Any = None) -> Tensor:
    """Each row's log density of its targets, with the `precision` of `prediction_interval`.

    Under a `Prediction` that is a normal with variance σ² + 1/τ. Under the draws of `sample` it is
    the mixture of T normals, each with variance 1/τ or its own.
    """
    if isinstance(prediction, Prediction):
        spread = checked("prediction", _spread(prediction, precision))
        centres = checked("prediction", prediction.mean[None]).double()
    else:
        means, variances = prediction if isinstance(prediction, Gaussian) else (prediction, None)
        centres = checked("prediction", means).double()
        spread = checked("prediction", _noise(variances, precision, centres[0])).sqrt()
    targets = matched("targets", targets, centres.shape[1:])
    densities: Tensor = torch.distributions.Normal(centres, spread.double()).log_prob(targets)
    rows = densities.reshape(*densities.shape[:2], -1).sum(-1)
    return rows.logsumexp(0) - math.log(len(centres))


def required_samples(
    std: Any, tolerance: float, *, relative_to: Any = None, confidence: float = 0.99
) -> int:
    """T = ⌈(zσ/ε)²⌉, at which each mean is within ε of its limit with that confidence.

    `std` comes from a trial run, and its worst entry decides. ε is `tolerance`, or that fraction
    of the means in `relative_to`.
    """
    ratios = std = checked("std", std).double()
    if (std < 0).any():
        raise ValueError("std holds a negative value")
    if relative_to is not None:
        ratios = torch.where(std > 0, std / matched("relative_to", relative_to, std.shape).abs(), 0)
    needed = (z_of(confidence) * ratios.max() / positive("tolerance", tolerance)).square()
    if needed.isinf():
        raise ValueError("relative_to holds a zero, which no T comes within a fraction of")
    return max(2, math.ceil(needed))
