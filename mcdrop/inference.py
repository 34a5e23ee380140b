"""Predictions from a whole model."""

from typing import Any

from torch import nn

from .collector import Collector, active
from .prediction import Prediction
from .sampler import MCDropout
from .watch import has_hooks


def collect(
    model: nn.Module, collector: Collector, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[Prediction]:
    """Calls the model, and returns what its one call to a head gave the collector."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected an nn.Module")
    if model.training:
        raise RuntimeError(
            "the model is in train mode, where heads do not sample; call model.eval()"
        )
    outer, active.collector = active.collector, collector
    try:
        if collector.grid and isinstance(model, MCDropout) and not has_hooks(model):
            # Its forward might add a plain pass.
            model._run((args, kwargs), False, None, collector.seed, collector.row_offset, collector)
        else:
            model(*args, **kwargs)
    finally:
        active.collector = outer
    calls = len(collector.predictions) // max(1, len(collector.grid))
    if calls == 0:
        raise RuntimeError(
            "the model called no FusedMCHead in eval mode; wrap its last layers, as in "
            'model.fc = mcdrop.FusedMCHead(model.fc, output="softmax"), and call model.eval()'
        )
    if calls > 1:
        raise RuntimeError(
            f"the model made {calls} calls to a FusedMCHead; call head.predict(features) on the "
            "one that you want"
        )
    return collector.predictions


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
    if isinstance(model, MCDropout) and not model.training and not has_hooks(model):
        return model.predict(*args, samples=samples, seed=seed, row_offset=row_offset, **kwargs)
    return collect(model, Collector(samples, seed, row_offset), args, kwargs)[0]
