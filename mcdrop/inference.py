"""Predictions from a whole model."""

from typing import Any

from torch import nn

from .collector import Collector, active
from .prediction import Prediction
from .sampler import MCDropout
from .watch import has_hooks


def predict(
    model: nn.Module,
    /,
    *args: Any,
    samples: int | None = None,
    seed: int | None = None,
    row_offset: int = 0,
    **kwargs: Any,
) -> Prediction:
    """Calls `model(*args, **kwargs)` once, and returns the prediction of the head inside it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected an nn.Module")
    if model.training:
        raise RuntimeError(
            "the model is in train mode, where heads do not sample; call model.eval()"
        )
    if isinstance(model, MCDropout) and not has_hooks(model):
        return model.predict(*args, samples=samples, seed=seed, row_offset=row_offset, **kwargs)
    outer, collector = active.collector, Collector(samples, seed, row_offset)
    active.collector = collector
    try:
        model(*args, **kwargs)
    finally:
        active.collector = outer
    if not collector.predictions:
        raise RuntimeError(
            "the model called no FusedMCHead in eval mode; wrap its last layers, as in "
            'model.fc = mcdrop.FusedMCHead(model.fc, output="softmax"), and call model.eval()'
        )
    if len(collector.predictions) > 1:
        raise RuntimeError(
            f"the model made {len(collector.predictions)} calls to a FusedMCHead; call "
            "head.predict(features) on the one that you want"
        )
    return collector.predictions[0]
