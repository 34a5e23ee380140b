"""From chunks of samples to a prediction, and back to their gradients, in memory flat in T."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .prediction import entropy_of

OUTPUTS = ("identity", "softmax", "sigmoid")
ENDINGS = ("softmax", "log_softmax", "sigmoid")
# A chunk's largest tensor: about a CPU's cache, or enough to fill a GPU.
CPU_CHUNK_ELEMENTS, GPU_CHUNK_ELEMENTS, CHUNK_SAMPLES = 1 << 20, 1 << 24, 128


class Sampling(NamedTuple):
    """What a call asks for."""

    output: str | None
    """None leaves it to the module's own ending. `settled` fills it in."""
    samples: int
    shared_masks: bool
    z: float
    class_axis: int | None
    """`settled` makes it negative, so that it holds with a sample axis in front."""
    draws: bool
    """The samples themselves, and not their statistics."""

    @property
    def axis(self) -> int:
        return -1 if self.class_axis is None else self.class_axis

    def settled(
        self, shape: Sequence[int], usual_axis: int, ending: str | None, ending_axis: int | None
    ) -> "Sampling":
        """For a module whose output has this shape and this ending."""
        output, rank = output_of(self.output, ending), len(shape)
        if output != "softmax":
            axis = usual_axis if self.class_axis is None else self.class_axis
            return self._replace(output=output, class_axis=axis % rank - rank if rank else None)
        axes = [] if self.class_axis is None else [self.class_axis]
        if ending:
            implicit = 0 if rank in (1, 3) else 1  # torch's rule for a softmax with no dim
            axes.append(implicit if ending_axis is None else ending_axis)
        axes = axes or [usual_axis if rank > 1 else -1]
        for axis in axes:
            if not -rank <= axis < rank:
                raise ValueError(f"the class axis is {axis}, but the output has {rank} axes")
            if (axis - axes[-1]) % rank:
                raise ValueError(
                    f"class_axis is {axis}, but the module's softmax is over {axes[-1]}"
                )
        if shape[axes[0]] == 1:
            raise ValueError(
                'a softmax over one class is always 1; use output="sigmoid" for a single logit, or '
                'output="identity" for regression'
            )
        return self._replace(output=output, class_axis=axes[0] % rank - rank)

    def result_shapes(self, shape: Sequence[int]) -> list[list[int]]:
        if self.draws:
            return [[self.samples, *shape]]
        entropy = list(shape)
        if self.output == "softmax":
            del entropy[self.axis]
        return [list(shape)] * 4 + [entropy] * (0 if self.output == "identity" else 2)


class Outcome(NamedTuple):
    """What kind of thing the module itself returns."""

    output: str
    ending: str | None
    dtype: torch.dtype
    is_bare: bool
    """A tensor, and not a container with one."""

    def restore(self, score: Tensor) -> Tensor:
        """A score as that kind of thing, in a tensor that the caller may write to."""
        if self.output == "identity":
            return score.to(self.dtype, copy=True)
        limits = torch.finfo(score.dtype)
        score = score.clamp(limits.tiny, 1 - limits.eps / 2)
        if self.ending not in ("softmax", "sigmoid"):
            score = score.log() if self.output == "softmax" else score.logit()
        return score.to(self.dtype)


def output_of(given: str | None, ending: str | None) -> str:
    own = ending and ending.removeprefix("log_")
    if own and given not in (None, own):
        raise ValueError(f"output is {given!r}, but the module ends in {ending}; leave it out")
    output = own or given
    if output is None:
        raise ValueError(
            'output is required: "softmax" for one class out of several, "sigmoid" for independent '
            'labels, or "identity" for regression'
        )
    return output


def result_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def activate(logits: Tensor, sampling: Sampling) -> Tensor:
    logits = logits.to(result_dtype(logits.dtype))
    if sampling.output == "softmax":
        return logits.softmax(sampling.axis)
    return logits.sigmoid() if sampling.output == "sigmoid" else logits


def chunk_size(sample_elements: int, device: torch.device) -> int:
    elements = CPU_CHUNK_ELEMENTS if device.type == "cpu" else GPU_CHUNK_ELEMENTS
    return max(1, min(CHUNK_SAMPLES, elements // max(1, sample_elements)))


def cut(samples: range, size: int) -> Iterable[range]:
    return (samples[first : first + size] for first in range(0, len(samples), size))


def summarise(chunks: Iterable[Tensor], sampling: Sampling) -> list[Tensor]:
    """The fields of a prediction, or the draws, from all the samples in order."""
    count, results = 0, list[Tensor]()
    for values in chunks:
        results = results or [values.new_zeros(s) for s in sampling.result_shapes(values.shape[1:])]
        if sampling.draws:
            results[0][count : count + len(values)] = values
        else:
            _merge(results, count, values, sampling)
        count += len(values)
    if sampling.draws:
        return results

    mean, squares, optimistic, pessimistic, *entropies = results
    std = squares.div_(count).sqrt_()
    margin = sampling.z / math.sqrt(sampling.samples)
    torch.add(mean, std, alpha=margin, out=optimistic)
    torch.sub(mean, std, alpha=margin, out=pessimistic)
    if entropies:
        entropy, information = entropies
        entropy.copy_(entropy_of(mean, sampling.output, sampling.axis))
        spread = std.sum(sampling.axis) if sampling.output == "softmax" else std
        information.copy_((entropy - information).clamp_min(0) * (spread != 0))
    return results


def _merge(results: list[Tensor], count: int, values: Tensor, sampling: Sampling) -> None:
    """Chan's rule. Until the end, the second result holds the sum of squared deviations, and the
    last the samples' mean entropy. Equal samples leave the squares at exactly zero.
    """
    mean, squares, _, _, *entropies = results
    share, centre = len(values) / (count + len(values)), values[0]
    if len(values) > 1:
        centred = values - centre
        offset = centred.mean(0)
        squares += centred.sub_(offset).square_().sum(0)
        centre = centre + offset
    deviation = centre - mean
    mean.add_(deviation, alpha=share)
    squares.addcmul_(deviation, deviation, value=count * share)
    if entropies:
        entropies[1].lerp_(entropy_of(values, sampling.output, sampling.axis).mean(0), share)


def gradients(
    draw: Callable[..., Tensor],
    tensors: Sequence[Tensor],
    size: int,
    sampling: Sampling,
    moments: Sequence[Tensor],
    grads: Sequence[Tensor],
) -> list[Tensor]:
    """The gradients of `tensors`, where `draw(samples, *tensors)` recomputes a chunk of `size`.

    `grads` are those of the draws, or of a prediction's fields, whose mean and std are `moments`.
    """

    def through_entropy(probabilities: Tensor, grad: Tensor) -> Tensor:
        entropy, pull = torch.func.vjp(
            lambda p: entropy_of(p, sampling.output, sampling.axis), probabilities
        )[:2]
        pulled: Tensor = pull(grad.expand_as(entropy))[0]
        return pulled

    def of_draws(samples: range, values: Tensor) -> Tensor:
        if sampling.draws:
            return grads[0][samples.start : samples.stop]
        mean, std = moments
        by_mean, by_std, by_optimistic, by_pessimistic, *by_entropies = grads
        margin = sampling.z / math.sqrt(sampling.samples)
        by_std = by_std + margin * (by_optimistic - by_pessimistic)
        total = by_mean + by_optimistic + by_pessimistic
        total = total + torch.where(std > 0, by_std / std, 0) * (values - mean)
        if by_entropies:
            by_entropy, by_information = by_entropies
            total = total + through_entropy(mean, by_entropy + by_information)
            total = total - through_entropy(values, by_information)
        return total / sampling.samples

    totals = [
        tensor.new_zeros(tensor.shape, dtype=result_dtype(tensor.dtype)) for tensor in tensors
    ]
    for samples in cut(range(sampling.samples), size):
        values, pull = torch.func.vjp(functools.partial(draw, samples), *tensors)[:2]
        for total, part in zip(totals, pull(of_draws(samples, values))):
            total += part
    return [total.to(tensor.dtype) for total, tensor in zip(totals, tensors)]
