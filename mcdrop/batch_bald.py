"""BatchBALD (Kirsch, van Amersfoort and Gal): rows whose labels together say most about the masks.

Rows are picked one by one. A row's gain is the entropy of its label given the labels of those
picked, less its samples' mean entropy. Gains only fall as rows are picked, so a row is scored again
only while its last gain is above the best new one.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

DRAWS = 10_000
"""Up to this many joint labellings are enumerated. Of more, this many are drawn."""
BLOCK_COLUMNS, BLOCK_ELEMENTS = 256, 1 << 16
"""A product has about this many rows × classes, and no more results than stay in the cache."""


def _negative_entropy_terms(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log_().mul_(probabilities)


class Labellings:
    """The ways to label the picked rows, each with a weight and a posterior over the samples."""

    def __init__(self, samples: int, draws: int, generator: torch.Generator) -> None:
        self._draws, self._generator = draws, generator
        self.weights = torch.ones(1, dtype=torch.float64)
        self.posteriors = torch.full((1, samples), 1 / samples, dtype=torch.float64)
        self._counts: Tensor | None = None
        """Once labellings are drawn, how often each one was."""

    def add(self, probabilities: Tensor) -> None:
        """Takes in a picked row, `[T, classes]`."""
        probabilities = probabilities.double()
        chances = self.posteriors @ probabilities
        if self._counts is None and chances.numel() <= self._draws:
            weights = (self.weights[:, None] * chances).flatten()
        else:
            self._counts = self._drawn(chances)
            weights = self._counts / self._draws
        kept = weights.nonzero()[:, 0]
        old, label = kept // chances.shape[1], kept % chances.shape[1]
        self.posteriors = self.posteriors[old] * probabilities.T[label] / chances[old, label, None]
        self.weights = weights[kept]
        self._counts = None if self._counts is None else self._counts[kept]

    def _drawn(self, chances: Tensor) -> Tensor:
        """How many draws go to each labelling with each next label. Equal draws are scored once."""
        if self._counts is None:
            sources = torch.multinomial(self.weights, self._draws, True, generator=self._generator)
        else:
            sources = torch.repeat_interleave(self._counts.long())
        labels = torch.multinomial(chances[sources], 1, generator=self._generator)[:, 0]
        return (sources * chances.shape[1] + labels).bincount(minlength=chances.numel()).double()


class Pool:
    """Each batch's draws, `[rows, T, classes]`. They are never joined, which would double them."""

    def __init__(self, batches: Sequence[Tensor]) -> None:
        self._batches = batches
        self._starts = [0, *itertools.accumulate(map(len, batches))]
        self.samples, self.classes = batches[0].shape[1:]
        self.dtype = batches[0].dtype
        self.mean_entropies = torch.empty(self._starts[-1], dtype=self.dtype)
        self.information = torch.empty_like(self.mean_entropies)
        """Each row's gain while none is picked."""
        for batch, start in zip(batches, self._starts):
            rows = slice(start, start + len(batch))
            self.mean_entropies[rows] = -_negative_entropy_terms(batch).sum(2).mean(1)
            self.information[rows] = -_negative_entropy_terms(batch.mean(1)).sum(1)
        self.information -= self.mean_entropies

    def __getitem__(self, row: int) -> Tensor:
        batch = bisect.bisect(self._starts, row) - 1
        return self._batches[batch][row - self._starts[batch]]

    def gains(self, rows: Tensor, weights: Tensor, posteriors: Tensor) -> Tensor:
        probabilities = torch.cat([self[row] for row in rows.tolist()], 1)
        terms = torch.zeros_like(probabilities[0])
        size = max(1, BLOCK_ELEMENTS // len(terms))
        for own, posterior in zip(weights.split(size), posteriors.split(size)):
            terms += own @ _negative_entropy_terms(posterior @ probabilities)
        return -terms.view(len(rows), -1).sum(1) - self.mean_entropies[rows]


def zero_negligible_(probabilities: Tensor) -> Tensor:
    """So that no product of two is subnormal, which makes a processor many times slower."""
    return probabilities.masked_fill_(
        probabilities < torch.finfo(probabilities.dtype).tiny ** 0.5, 0
    )


def picks(pool: Pool, generator: torch.Generator, draws: int = DRAWS) -> Iterator[int]:
    """The pool's rows, from the first to label on."""
    labellings, gains = Labellings(pool.samples, draws, generator), pool.information.clone()
    for remaining in range(len(gains) - 1, -1, -1):
        best = int(gains.argmax())
        yield best
        gains[best] = -torch.inf
        labellings.add(pool[best])
        weights = labellings.weights.to(pool.dtype)
        posteriors = zero_negligible_(labellings.posteriors.to(pool.dtype, copy=True))
        order, highest = gains.argsort(descending=True, stable=True)[:remaining], -torch.inf
        for start in range(0, remaining, size := max(1, BLOCK_COLUMNS // pool.classes)):
            rows = order[start : start + size]
            if gains[rows[0]] < highest:
                break
            gains[rows] = own = pool.gains(rows, weights, posteriors)
            highest = max(highest, float(own.max()))
