"""The definition of what a head computes, for tests: all samples at once, in plain PyTorch.

The masks follow the same rule as the kernels'. A chain runs in `dtype`, after a prefix in the
module's own. Any other network runs whole, once for each sample, in the module's dtype.
"""

import math

import torch
from torch import Tensor

from . import chunks, ops
from .moments import Sampling
from .network import Network
from .prediction import Prediction, entropy_of
from .sampler import MCDropout


def _draw(
    head: MCDropout,
    x: Tensor,
    samples: int | None,
    seed: int,
    row_offset: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Sampling]:
    program, sampling = head._current().program, head._sampling(samples, True)
    masks = head._masks(x.device, seed, row_offset)._replace(by_rule=True)
    if program is None:
        skeleton, given = head._split(((x,), {}))
        with torch.inference_mode(False):
            network = Network(head._request(skeleton, None), given, masks, replay=False)
            rest = (network.draw(range(one, one + 1)) for one in range(1, sampling.samples))
            return torch.cat([network.start(sampling), *rest]).to(dtype), network.sampling
    x, tensors = head._operands(program, x)
    plan = ops.plan_of(x, tensors, program.text, False, sampling)
    x = x.movedim(plan.chain.unit_axis, -1).to(dtype)
    tensors = [None if tensor is None else tensor.to(dtype) for tensor in tensors]
    sampling = plan.shapes.sampling
    return chunks.draw(x, plan.chain, tensors, masks, sampling, range(sampling.samples)), sampling


def sample(
    head: MCDropout,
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
    head: MCDropout,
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
    entropy = entropy_of(mean, sampling.output, sampling.axis)
    expected = entropy_of(draws, sampling.output, sampling.axis).mean(0)
    information = (entropy - expected).clamp_min(0)
    return Prediction(mean, std, mean + margin, mean - margin, entropy, information)
