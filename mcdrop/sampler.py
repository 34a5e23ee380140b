"""A chain's results and gradients in plain PyTorch, in chunks of samples of bounded memory.

This serves whatever the kernels cannot take, with the same masks.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .chain import Chain, Sampling, run_samples, run_steps
from .prediction import entropy_of

CHUNK_ELEMENTS = 1 << 21


def _chunks(x: Tensor, chain: Chain, samples: int) -> Iterator[range]:
    widest = max([x.shape[-1], *(weight.shape[0] for weight in chain.weights)])
    size = max(1, CHUNK_ELEMENTS // max(1, math.prod(x.shape[:-1]) * widest))
    return (range(first, min(first + size, samples)) for first in range(0, samples, size))


def _draws(
    x: Tensor, chain: Chain, seed: Tensor, sampling: Sampling
) -> Iterator[tuple[range, Tensor]]:
    once, sampled = chain.split()
    x = run_steps(x, once)
    for chunk in _chunks(x, sampled, sampling.samples):
        yield chunk, run_samples(x, sampled, seed, sampling, chunk)


def sample(x: Tensor, chain: Chain, seed: Tensor, sampling: Sampling, draws: Tensor) -> None:
    for chunk, values in _draws(x, chain, seed, sampling):
        draws[chunk.start : chunk.stop] = values


def predict(
    x: Tensor, chain: Chain, seed: Tensor, sampling: Sampling, results: Sequence[Tensor]
) -> None:
    mean, squares, optimistic, pessimistic, *entropies = (field.zero_() for field in results)
    for chunk, values in _draws(x, chain, seed, sampling):
        # Chan's rule. Equal samples leave the squares at exactly zero.
        share = len(chunk) / chunk.stop
        centred = values - values[0]
        offset = centred.mean(0)
        deviation = values[0] + offset - mean
        mean += share * deviation
        squares += (centred - offset).square().sum(0) + chunk.start * share * deviation * deviation
        if entropies:
            own = entropy_of(values, sampling.output, sampling.class_axis).mean(0)
            entropies[1] += share * (own - entropies[1])

    std = squares.div_(sampling.samples).sqrt_()
    margin = sampling.z / math.sqrt(sampling.samples)
    torch.add(mean, std, alpha=margin, out=optimistic)
    torch.sub(mean, std, alpha=margin, out=pessimistic)
    if entropies:
        entropy, information = entropies
        entropy.copy_(entropy_of(mean, sampling.output, sampling.class_axis))
        spread = std.sum(sampling.class_axis) if sampling.output == "softmax" else std
        information.copy_((entropy - information).clamp_min(0) * (spread != 0))


def backward(
    x: Tensor,
    chain: Chain,
    seed: Tensor,
    sampling: Sampling,
    moments: Sequence[Tensor],
    grads: Sequence[Tensor],
) -> list[Tensor]:
    """The gradients of `x` and of `chain.tensors()`, recomputed from the seed.

    `grads` are those of the draws, or of a prediction's fields, whose mean and std are `moments`.
    """

    def of_draws(chunk: range, values: Tensor) -> Tensor:
        if not moments:
            return grads[0][chunk.start : chunk.stop]
        mean, std = moments
        by_mean, by_std, by_optimistic, by_pessimistic, *by_entropies = grads
        by_std = by_std + sampling.z / math.sqrt(sampling.samples) * (
            by_optimistic - by_pessimistic
        )
        total = by_mean + by_optimistic + by_pessimistic
        total = total + torch.where(std > 0, by_std / std, 0) * (values - mean)
        if by_entropies:
            by_entropy, by_information = by_entropies
            total = total + through_entropy(mean, by_entropy + by_information)
            total = total - through_entropy(values, by_information)
        return total / sampling.samples

    def through_entropy(probabilities: Tensor, grad: Tensor) -> Tensor:
        entropy, pull = torch.func.vjp(
            lambda p: entropy_of(p, sampling.output, sampling.class_axis), probabilities
        )[:2]
        pulled: Tensor = pull(grad.expand_as(entropy))[0]
        return pulled

    def rebuilt(part: Chain, tensors: Sequence[Tensor]) -> Chain:
        return Chain.from_tensors(part.steps, tensors, [bias is not None for bias in part.biases])

    dtype = grads[0].dtype
    once, sampled = chain.to(dtype).split()
    features, pull_once = torch.func.vjp(
        lambda x, *tensors: run_steps(x, rebuilt(once, tensors)), x.to(dtype), *once.tensors()
    )[:2]
    totals = [torch.zeros_like(tensor) for tensor in (features, *sampled.tensors())]
    for chunk in _chunks(features, sampled, sampling.samples):

        def draw(x: Tensor, *tensors: Tensor, chunk: range = chunk) -> Tensor:
            return run_samples(x, rebuilt(sampled, tensors), seed, sampling, chunk)

        values, pull = torch.func.vjp(draw, features, *sampled.tensors())[:2]
        for total, part in zip(totals, pull(of_draws(chunk, values))):
            total += part

    by_x, *by_once = pull_once(totals[0])
    first, second = rebuilt(once, by_once), rebuilt(sampled, totals[1:])
    joined = Chain(chain.steps, [*first.weights, *second.weights], [*first.biases, *second.biases])
    return [grad.to(x.dtype).contiguous() for grad in (by_x, *joined.tensors())]
