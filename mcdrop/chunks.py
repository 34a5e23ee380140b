"""A chain's samples a chunk at a time, for what PyTorch must do to each, and their gradients."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from . import moments
from .chain import Chain, Tensors, run_steps, run_tail, with_gaps
from .kernel import Job
from .masks import Masks
from .moments import Sampling
from .shapes import Shapes


def _finish(logits: Tensor, chain: Chain, sampling: Sampling) -> Tensor:
    logits = logits.to(moments.result_dtype(logits.dtype))
    if chain.tail:
        return moments.activate(torch.vmap(lambda one: run_tail(one, chain))(logits), sampling)
    return moments.activate(logits.movedim(-1, chain.unit_axis), sampling)


def draw(
    x: Tensor, chain: Chain, tensors: Tensors, masks: Masks, sampling: Sampling, samples: range
) -> Tensor:
    """Some of the samples in PyTorch, after the output function, in at least float32."""

    def drop(values: Tensor, site: int, rate: float) -> Tensor:
        return values * masks.keep(site, rate, samples, values.shape[1:]) / (1 - rate)

    values = _finish(run_steps(x, chain, tensors, drop), chain, sampling)
    return values.expand(len(samples), *values.shape[1:])


def _size(x: Tensor, shapes: Shapes, widths: Sequence[int]) -> int:
    return moments.chunk_size(math.prod(shapes.leading) * max(widths), x.device)


def from_torch(
    x: Tensor, chain: Chain, tensors: Tensors, masks: Masks, shapes: Shapes
) -> Iterator[Tensor]:
    size = _size(x, shapes, shapes.widths[-len(chain.steps) - 1 :])
    for samples in moments.cut(range(shapes.sampling.samples), size):
        yield draw(x, chain, tensors, masks, shapes.sampling, samples)


def from_kernel(
    x: Tensor, chain: Chain, tensors: Tensors, masks: Masks, shapes: Shapes
) -> Iterator[Tensor]:
    x = x.contiguous()
    for samples in moments.cut(
        range(shapes.sampling.samples), _size(x, shapes, shapes.widths[-1:])
    ):
        logits = x.new_empty(
            (len(samples), *shapes.leading, shapes.widths[-1]), dtype=torch.float32
        )
        plain = shapes.sampling._replace(output="identity", samples=len(samples))
        job = Job(chain, x.dtype, shapes.leading, shapes.widths, plain)
        job.run(x, tensors, masks, [logits], samples.start)
        yield _finish(logits, chain, shapes.sampling)


def backward(
    x: Tensor,
    chain: Chain,
    tensors: Tensors,
    masks: Masks,
    shapes: Shapes,
    results: Sequence[Tensor],
    grads: Sequence[Tensor],
) -> list[Tensor]:
    """The gradients of `x` and of the tensors that exist, recomputed from the seed."""
    once, sampled, count = chain.split()
    present = [tensor is not None for tensor in tensors]

    def before(x: Tensor, *given: Tensor) -> Tensor:
        return run_steps(x.movedim(chain.unit_axis, -1), once, with_gaps(given, present[:count]))

    def after(samples: range, x: Tensor, *given: Tensor) -> Tensor:
        return draw(x, sampled, with_gaps(given, present[count:]), masks, shapes.sampling, samples)

    early, late = (
        [tensor.to(grads[0].dtype) for tensor in part if tensor is not None]
        for part in ([x, *tensors[:count]], tensors[count:])
    )
    features, pull = torch.func.vjp(before, *early)[:2]
    size = _size(x, shapes, shapes.widths[len(once.steps) :])
    by_features, *by_late = moments.gradients(
        after, [features, *late], size, shapes.sampling, results, grads
    )
    originals = [tensor for tensor in (x, *tensors) if tensor is not None]
    return [
        grad.to(tensor.dtype).contiguous()
        for grad, tensor in zip([*pull(by_features), *by_late], originals)
    ]
