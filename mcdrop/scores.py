"""What a head returns in eval mode: the module's output, with scores for what is sampled."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .capture import gaussian
from .capture.bound import Form
from .capture.outputs import at, names_in, replaced
from .core.moments import Request
from .prediction import Prediction
from .settings import Settings


def prediction_of_draws(draws: Tensor, request: Request) -> Prediction:
    """As much of one as the scores need."""
    mean = draws.mean(0)
    std = (draws - mean).square().mean(0).sqrt()
    std = std.where((draws != draws[0]).any(0), 0)  # for a logit that is always −∞
    return Prediction(mean, std, mean + request.margin * std, mean - request.margin * std)


def with_scores(
    plain: Any, settings: Settings, form: Form, predictions: Sequence[Prediction]
) -> Any:
    """A Gaussian gets the whole variance: that of its means, and its mean variance."""
    index = 0
    for name in names_in(settings.output) if predictions else ():
        own, path = predictions[index], form.paths[index]
        score = getattr(own, settings.behavior)
        if name == gaussian.GAUSSIAN:
            variance = own.std.square() + predictions[index + 1].mean
            path, index = path[:-1], index + 2
            score = gaussian.in_place_of(at(plain, path), score, variance)
        else:
            score, index = form.meanings[index].from_score(score, form.dtypes[index]), index + 1
        plain = replaced(plain, path, score)
    return plain
