"""Predictions and draws from a whole model."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .capture.entries import taker_of
from .collector import Collector, active
from .core import private
from .core.checks import checked_integer
from .core.masks import ROW_LIMIT, seed_tensor
from .sampler import MCDropout, check_no_tolerance

Model = Callable[..., Any]
"""A module, or anything that calls one, such as a pipeline."""


def _names_of_heads(model: Model) -> dict[str, str]:
    """By their keys. The names are those from before torch.compile."""
    names = dict[str, str]()
    if not isinstance(model, nn.Module):
        return names
    for name, module in private.compiled_module_of(model).named_modules():
        if isinstance(module, MCDropout):
            names[module._engine.key] = private.without_compiled_parts(name)
    return names


def collect(
    model: Model, collector: Collector, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> list[tuple[str, Any]]:
    """Calls the model, and returns what the collector found: one thing for each head that ran."""
    if not callable(model):
        raise TypeError(f"model is a {type(model).__name__}; expected an nn.Module or a function")
    if isinstance(model, nn.Module) and model.training:
        raise RuntimeError(
            "the model is in train mode, where heads do not sample; call model.eval()"
        )
    if not torch.compiler.is_dynamo_compiling() and taker_of(model):
        raise RuntimeError("inside dropout_on each call is one sample; predict outside the block")
    outer, active.collector = active.collector, collector
    try:
        collector.returned = model(*args, **kwargs)
    finally:
        active.collector = outer
    if not collector.found:
        raise RuntimeError(
            "the model called no FusedMCHead in eval mode; wrap its last layers, as in "
            'model.fc = mcdrop.FusedMCHead(model.fc, output="softmax"), and call model.eval()'
        )
    if len(collector.found) > len(dict(collector.found)):
        calls = max(collections.Counter(key for key, _ in collector.found).values())
        raise RuntimeError(
            f"the model made {calls} calls to one FusedMCHead; call head.predict(features) on the "
            "features that you want, or give a pipeline one batch at a time"
        )
    return collector.found


def _results(
    model: Model, collector: Collector, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    seed, row_offset = collector.seed, collector.row_offset
    if isinstance(model, MCDropout) and not model.training and not private.has_hooks(model):
        kwargs = {**kwargs, "samples": collector.samples, "seed": seed, "row_offset": row_offset}
        if collector.draws:
            return model.sample(*args, **kwargs)
        return model.predict(*args, tolerance=collector.tolerance, **kwargs)
    if private.may_be_compiled() and not torch.compiler.is_compiling():
        offset = checked_integer("row_offset", row_offset, 0, ROW_LIMIT - 1)
        own_seed = None if seed is None else seed_tensor(seed, torch.device("cpu"))
        collector.as_tensors = own_seed, torch.full((), offset, dtype=torch.int64, device="cpu")
    found = collect(model, collector, args, kwargs)
    if len(found) == 1:
        return found[0][1]
    names = _names_of_heads(model)
    if any(key not in names for key, _ in found):
        raise RuntimeError(
            "the model called several heads, and one is no submodule of it, so it has no name; "
            "register it, or call head.predict(features)"
        )
    return {names[key]: prediction for key, prediction in found}


def predict(
    model: Model,
    /,
    *args: Any,
    samples: int | None = None,
    seed: int | None = None,
    row_offset: int = 0,
    tolerance: float | str | None = None,
    **kwargs: Any,
) -> Any:
    """Calls `model(*args, **kwargs)` once, and returns what `predict` gives for the head inside it.

    If several heads run, it returns a dict of that, by each head's name in the model. The model may
    also be anything else that calls one head once, such as a pipeline.
    """
    return _results(model, Collector(samples, seed, row_offset, tolerance=tolerance), args, kwargs)


def sample(
    model: Model,
    /,
    *args: Any,
    samples: int | None = None,
    seed: int | None = None,
    row_offset: int = 0,
    **kwargs: Any,
) -> Any:
    """The T draws of the head inside the model, `[T, *shape]`, from the masks of `predict`."""
    check_no_tolerance(kwargs)
    return _results(model, Collector(samples, seed, row_offset, draws=True), args, kwargs)
