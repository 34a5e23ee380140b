"""Whether the native kernels can take a chain, and the job that does so by the better route."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.masks import Masks
from ..core.moments import Request
from ..core.native import DTYPES, IS_BUILT, NOT_BUILT, _native, route_variable
from ..graph.chain import LAYERS, Chain, Description, Tensors, describe
from . import costs, first_use
from .fused import FusedAfterPrefix, FusedJob
from .job import Job as Job
from .library import LibraryJob
from .steps import steps_job

ROUTES = ("fused", "library")

Preferences = tuple[str | None, bool]
"""The value of MCDROP_ROUTE, and whether torch may take a float32 product in TF32."""


def tensor_obstacle(dtype: torch.dtype, device: torch.device) -> str:
    if route_variable() == "pytorch":
        return 'MCDROP_ROUTE is "pytorch"'
    return first_use.obstacle(device) if dtype in DTYPES else f"there is no kernel for {dtype}"


@functools.lru_cache(maxsize=256)
def length_obstacle(chain: Chain) -> str:
    if not IS_BUILT:
        return NOT_BUILT
    names = [step.name for step in chain.steps]
    layers = sum(map(names.count, LAYERS))
    norms = names.count("layer_norm") + names.count("batch_norm")
    steps = len(names) - layers + names.count("layer_norm")
    if (adds := names.count("add")) > _native.MAX_ADDENDS:
        return f"the kernel adds {_native.MAX_ADDENDS} tensors, and the head has {adds}"
    if max(layers, norms) <= _native.MAX_LAYERS and steps <= _native.MAX_STEPS:
        return ""
    return (
        f"the kernel takes {_native.MAX_LAYERS} layers and {_native.MAX_STEPS} dropouts, norms, "
        f"residuals and activations, and the head has {max(layers, norms)} and {steps}"
    )


def obstacle(chain: Chain, dtype: torch.dtype, device: torch.device) -> str:
    """Why the kernels cannot take the chain on such an input, or nothing if they can."""
    return length_obstacle(chain) or tensor_obstacle(dtype, device)


def preferences(x: Tensor) -> Preferences:
    """They can change between calls, so whatever keeps a job has them in its key."""
    tf32 = x.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return route_variable(), tf32


def _cheaper_route(
    chain: Chain, samples: int, tf32: bool, x: Description, tensors: Sequence[Description | None]
) -> str:
    shape, dtype, device, _ = x
    widths = chain.widths(x, tensors)
    rows, positions, units = chain.layout.sizes(chain.sample_shape(shape))
    if not rows * positions * units:
        return "fused"
    prefix, work = costs.work_of(chain, widths, rows * positions, samples, dtype.itemsize)
    if device.type == "cuda":
        return costs.route_on_gpu(work, costs.gpu_of(device), tf32)
    return costs.route_on_cpu(prefix, work, costs.bfloat16_rate() if dtype is torch.bfloat16 else 0)


@functools.lru_cache(maxsize=256)
def _job(
    preferred: Preferences,
    chain: Chain,
    output: str,
    request: Request,
    shared_masks: bool,
    x: Description,
    *tensors: Description | None,
) -> Job:
    route, tf32 = preferred
    if route and route not in ROUTES:
        raise ValueError(
            f'MCDROP_ROUTE is {route!r}; expected "fused", "library" or "pytorch", or no value to '
            "let mcdrop choose"
        )
    kind: type[Job] = FusedJob
    if (route or _cheaper_route(chain, request.samples, tf32, x, tensors)) == "library":
        kind = LibraryJob
    elif x[2].type == "cuda" and chain.is_sampled and chain.prefix_length():
        kind = FusedAfterPrefix
    return kind(chain, output, request, shared_masks, x, *tensors, allow_tf32=tf32)


def job_for(chain: Chain, output: str, request: Request, shared: bool, operands: Tensors) -> Job:
    """`operands` are the chain's input and then its tensors."""
    x, *tensors = operands
    assert x is not None
    descriptions = [None if tensor is None else describe(tensor) for tensor in tensors]
    return _job(preferences(x), chain, output, request, shared, describe(x), *descriptions)


def chain_in_kernel(chain: Chain, operands: Sequence[Any], masks: Masks, samples: range) -> Tensor:
    """Those samples of the chain's output, with the units last in memory."""
    job = job_for(chain, "identity", Request(len(samples), 0, True), masks.shared, operands)
    return job.draws(operands[0], operands[1:], masks, samples.start)


def steps_in_kernel(
    chain: Chain, operands: Sequence[Any], masks: Masks, samples: range, in_place: bool = False
) -> Tensor:
    """What `chain_in_kernel` gives, and with the same obstacles.

    `in_place` allows the result to be written over a sampled input, whose memory no other operand
    may then share in another order.
    """
    descriptions = [None if operand is None else describe(operand) for operand in operands]
    job = steps_job(chain, len(samples), masks.shared, *descriptions)
    if job is None:
        return chain_in_kernel(chain, operands, masks, samples)
    return job.take(operands, masks, samples.start, in_place)
