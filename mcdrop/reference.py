"""The definition of what a head computes, for tests: all samples at once, in plain PyTorch.

The masks are the kernels' own. The prefix runs in the module's dtype, and the chain in `dtype`.
"""

import math

import torch
from torch import Tensor

from .chain import Sampling, run_samples
from .head import FusedMCHead
from .prediction import Prediction, entropy_of


def _draw(
    head: FusedMCHead,
    x: Tensor,
    samples: int | None,
    seed: int,
    row_offset: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Sampling]:
    x, chain, key, sampling = head._prepare(x, samples, seed, row_offset)
    return run_samples(
        x.to(dtype), chain.to(dtype), key, sampling, range(sampling.samples)
    ), sampling


def sample(
    head: FusedMCHead,
    x: Tensor,
    *,
    seed: int,
    samples: int | None = None,
    row_offset: int = 0,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    """What `head.sample` returns."""
    return _draw(head, x, samples, seed, row_offset, dtype)[0]


def predict(
    head: FusedMCHead,
    x: Tensor,
    *,
    seed: int,
    samples: int | None = None,
    row_offset: int = 0,
    dtype: torch.dtype = torch.float64,
) -> Prediction:
    """What `head.predict` returns."""
    draws, sampling = _draw(head, x, samples, seed, row_offset, dtype)
    mean, std = draws.mean(0), draws.std(0, correction=0)
    margin = sampling.z * std / math.sqrt(sampling.samples)
    if sampling.output == "identity":
        return Prediction(mean, std, mean + margin, mean - margin)
    entropy = entropy_of(mean, sampling.output, sampling.class_axis)
    expected = entropy_of(draws, sampling.output, sampling.class_axis).mean(0)
    information = (entropy - expected).clamp_min(0)
    return Prediction(mean, std, mean + margin, mean - margin, entropy, information)
