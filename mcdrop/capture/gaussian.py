"""A "gaussian" output, which is sampled as two identity outputs: its mean and its variance."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Normal

from ..core.meaning import result_dtype

GAUSSIAN = "gaussian"


class Gaussian(NamedTuple):
    """What `sample` returns for "gaussian": `[T, *shape]` each."""

    mean: Tensor
    variance: Tensor


def is_pair(value: Any) -> bool:
    is_two = isinstance(value, tuple | list) and len(value) == 2
    return is_two and all(isinstance(one, Tensor) for one in value)


def problem_with(value: Any) -> str:
    """Why it does not stand for a Gaussian, if it does not."""
    if isinstance(value, Normal):
        return ""
    if isinstance(value, Tensor):
        is_even = value.dim() and value.shape[-1] % 2 == 0 and value.is_floating_point()
        return "" if is_even else f"is {value.dtype} with shape {tuple(value.shape)}"
    if not is_pair(value):
        return f"is a {type(value).__name__}"
    mean, spread = value
    sizes = zip(reversed(mean.shape), reversed(spread.shape))
    if spread.dim() <= mean.dim() and all(b in (a, 1) for a, b in sizes):
        return ""
    return f"has the shapes {tuple(mean.shape)} and {tuple(spread.shape)}"


def split(value: Any) -> Gaussian:
    """The variance is in at least float32, where half precision would overflow."""
    if isinstance(value, Normal):
        mean, spread = value.loc, value.scale
    elif isinstance(value, Tensor):
        half = value.shape[-1] // 2
        mean, spread = value[..., :half], value[..., half:]
    else:
        mean, spread = value
    if spread.dtype is not result_dtype(spread.dtype):
        spread = spread.float()
    variance = spread.square() if isinstance(value, Normal) else spread.exp()
    return Gaussian(mean, variance if variance.shape == mean.shape else variance.expand(mean.shape))


def in_place_of(value: Any, mean: Tensor, variance: Tensor) -> Any:
    """Another mean and variance, in the form that the module has returned."""
    if isinstance(value, Normal):
        scale = variance.sqrt().to(value.scale.dtype)
        return Normal(mean.to(value.loc.dtype, copy=True), scale, validate_args=False)
    if isinstance(value, Tensor):
        return torch.cat([mean, variance.log()], -1).to(value.dtype)
    pair = mean.to(value[0].dtype, copy=True), variance.log().to(value[1].dtype)
    return type(value)(*pair) if hasattr(value, "_fields") else type(value)(pair)
