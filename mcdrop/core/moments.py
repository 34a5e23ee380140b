"""From chunks of samples to a prediction, and back to their gradients, in memory flat in T."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .meaning import Meaning

# A chunk's largest tensor: about a CPU's cache, or enough to fill a GPU.
CPU_CHUNK_ELEMENTS, GPU_CHUNK_ELEMENTS, CHUNK_SAMPLES = 1 << 20, 1 << 24, 128

Results = list[list[Tensor]]
"""For each output, the fields of its prediction, or its draws alone."""


class Request(NamedTuple):
    """What a caller wants of the samples."""

    samples: int
    z: float
    draws: bool
    """The samples themselves, and not their statistics."""

    @property
    def margin(self) -> float:
        return self.z / math.sqrt(self.samples)

    def result_shapes(self, shape: Sequence[int], meaning: Meaning) -> list[list[int]]:
        if self.draws:
            return [[self.samples, *shape]]
        entropy = list(shape)
        if meaning.output == "softmax":
            del entropy[meaning.axis]
        return [list(shape)] * 4 + [entropy] * (0 if meaning.output == "identity" else 2)

    def grouped(self, tensors: Iterable[Tensor], meanings: Sequence[Meaning]) -> Results:
        """The results, from all their tensors in a row."""
        rest, results = list(tensors), []
        for meaning in meanings:
            count = 1 if self.draws else 4 if meaning.output == "identity" else 6
            results.append(rest[:count])
            rest = rest[count:]
        return results


def chunk_elements(device: torch.device) -> int:
    return CPU_CHUNK_ELEMENTS if device.type == "cpu" else GPU_CHUNK_ELEMENTS


def chunk_size(sample_elements: int, device: torch.device) -> int:
    return max(1, min(CHUNK_SAMPLES, chunk_elements(device) // max(1, sample_elements)))


def cut(samples: range, size: int) -> Iterable[range]:
    return (samples[first : first + size] for first in range(0, len(samples), size))


class Total(Protocol):
    """Gathers the samples of one output, a chunk at a time."""

    def add(self, values: Tensor) -> None: ...

    def results(self) -> list[Tensor]: ...


class _Draws:
    def __init__(self, first: Tensor, request: Request) -> None:
        self._all, self._count = first.new_empty(request.samples, *first.shape), 0

    def add(self, values: Tensor) -> None:
        self._all[self._count : self._count + len(values)] = values
        self._count += len(values)

    def results(self) -> list[Tensor]:
        self._all[self._count :] = self._all[0]
        return [self._all]


class Moments:
    """Sums of the deviations from the first sample, so that equal samples give σ = 0 exactly.

    They are float64, in which no square of a float32 overflows, and a billion terms lose nothing.
    """

    def __init__(self, first: Tensor, request: Request, meaning: Meaning) -> None:
        self._first, self._request, self._meaning, self._count = first.clone(), request, meaning, 0
        wide = torch.float32 if first.is_mps else torch.float64  # MPS has no float64
        self._centre = first.nan_to_num(0, 0, 0).to(wide)
        self._sum, self._squares = torch.zeros_like(self._centre), torch.zeros_like(self._centre)
        has_entropy = meaning.output != "identity"
        self._entropy = self._centre.new_zeros(
            request.result_shapes(first.shape, meaning)[-1] if has_entropy else ()
        )
        self._varies = torch.zeros_like(first, dtype=torch.bool)

    def add(self, values: Tensor) -> None:
        def total(terms: Tensor) -> Tensor:
            return terms[0] if len(terms) == 1 else terms.sum(0)

        self._count += len(values)
        deviations = values.to(self._centre.dtype, copy=True).sub_(self._centre)
        self._sum += total(deviations)
        self._squares += total(deviations.square_())
        if self._meaning.output == "identity":  # only these can be infinite, as masked logits are
            self._varies |= (values != self._first).any(0)
        else:
            self._entropy = self._entropy + total(self._meaning.entropy(values)).to(self._sum)

    def state(self) -> list[Tensor]:
        """The first sample, and the sums."""
        return [self._first, self._sum, self._squares, self._entropy, self._varies]

    def resume(self, sums: Sequence[Tensor], count: int) -> None:
        self._sum, self._squares, self._entropy, self._varies = (x.clone() for x in sums)
        self._count = count

    def results(self) -> list[Tensor]:
        meaning, offset = self._meaning, self._sum / self._count
        mean = self._centre + offset
        std = (self._squares / self._count - offset.square()).clamp_min(0).sqrt()
        if meaning.output == "identity":
            std = std.where(self._varies, 0)
        margin = self._request.margin * std
        fields = [mean, std, mean + margin, mean - margin]
        if meaning.output != "identity":
            entropy = meaning.entropy(mean)
            spread = std.sum(meaning.axis) if meaning.output == "softmax" else std
            information = (entropy - self._entropy / self._count).clamp_min(0) * (spread != 0)
            fields += [entropy, information]
        return [field.to(self._first.dtype).contiguous() for field in fields]


def total_in_torch(first: Tensor, meaning: Meaning, request: Request) -> Total:
    """For chunks like `first`, which is still to be added."""
    return _Draws(first[0], request) if request.draws else Moments(first[0], request, meaning)


def summarise(
    chunks: Iterable[Sequence[Tensor]],
    meanings: Sequence[Meaning],
    request: Request,
    new_total: Callable[[Tensor, Meaning, Request], Total] = total_in_torch,
) -> Results:
    """Each chunk has some samples of every output. One sample may stand for T that are equal."""
    totals: list[Total] = []
    for chunk in chunks:
        totals = totals or [new_total(*output, request) for output in zip(chunk, meanings)]
        for total, values in zip(totals, chunk):
            total.add(values)
    return [total.results() for total in totals]


def gradient_of_draws(
    values: Tensor,
    samples: range,
    meaning: Meaning,
    request: Request,
    results: Sequence[Tensor],
    grads: Sequence[Tensor],
) -> Tensor:
    """That of one chunk of an output's draws, from the gradients of the output's results."""
    if request.draws:
        return grads[0][samples.start : samples.stop]

    def through_entropy(probabilities: Tensor, grad: Tensor) -> Tensor:
        entropy, pull = torch.func.vjp(meaning.entropy, probabilities)[:2]
        pulled: Tensor = pull(grad.expand_as(entropy))[0]
        return pulled

    mean, std = results[:2]
    by_mean, by_std, by_optimistic, by_pessimistic, *by_entropies = grads
    by_std = by_std + request.margin * (by_optimistic - by_pessimistic)
    standardised = (values - mean).where(std > 0, 0) / std.where(std > 0, 1)
    total = by_mean + by_optimistic + by_pessimistic + by_std * standardised
    if by_entropies:
        by_entropy, by_information = by_entropies
        total = total + through_entropy(mean, by_entropy + by_information)
        total = total - through_entropy(values, by_information)
    return total / request.samples
