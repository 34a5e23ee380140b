"""Dropout in a model's other methods, such as `generate`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .capture.entries import taken_by, taker_of
from .capture.rates import NoDropoutError, Rates
from .capture.single import Head, SingleSamples
from .core import private
from .core.masks import Masks, seed_tensor
from .graph import functions
from .graph.call import name_of
from .run import first_use
from .settings import checked_p
from .wrapper import Wrapper

_LAYERS = functions.LAYERS_WITH_WEIGHTS | {"addmm", "dropout"}


@contextlib.contextmanager
def dropout_on(
    model: nn.Module,
    *,
    p: float | Mapping[str, float | None] | None = None,
    seed: int | None = None,
) -> Iterator[None]:
    """Inside the block, each call of the model or of a part of it draws one sample.

    That holds whichever method makes the call, and only in this thread. With a `seed`, the k-th
    call of the model gives the k-th sample of `MCDropout(model).sample` with that seed.

    Args:
        model: any module. It may be a head, or hold some.
        p: as for `MCDropout`. By default, each head has its own.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected an nn.Module")
    model, p = private.compiled_module_of(model), checked_p(p)
    root = private.unwrapped(model)
    settings = {one._module: one._settings for one in model.modules() if isinstance(one, Wrapper)}
    if root in settings and p is None:
        p = settings[root].p
    rates = Rates(p, root)
    heads = {id(root): Head(None, rates.common)} if rates.common else {}
    for module, own in settings.items():
        if p is None:
            rates.add_within(own.p, module)
        if rate := rates.common or rates.within.get(id(module)):
            heads[id(module)] = Head(own.output, rate)
    device = next((x.device for x in model.parameters() if not x.is_meta), torch.device("cpu"))
    first_use.check_for_masks(device)
    shared = root in settings and settings[root].shared_masks
    single = SingleSamples(root, rates, heads, Masks(seed_tensor(seed, device), 0, shared))
    with private.uncompiled(), taken_by(single):
        yield
    if single.calls and not single.samples and not rates.allows_zero:
        raise NoDropoutError("anything in this block")


class _LayerWatch(TorchFunctionMode):
    has_seen_one = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen_one |= name_of(func) in _LAYERS
        return func(*args, **kwargs or {})


def through_wrapper(
    wrapper: Wrapper, name: str, method: Callable[..., Any], warn: Callable[[str], None]
) -> Callable[..., Any]:
    """A method of the wrapped module, which calls that module and so bypasses the sampling."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if wrapper.training or taker_of(wrapper._module):
            return method(*args, **kwargs)
        if name == "generate":
            with dropout_on(wrapper):
                return method(*args, **kwargs)
        with _LayerWatch() as watch:
            returned = method(*args, **kwargs)
        if watch.has_seen_one:
            warn(
                f"`{name}` is the wrapped module's own method, so it has run without dropout; "
                "inside `with mcdrop.dropout_on(model):` it draws one sample"
            )
        return returned

    return call
