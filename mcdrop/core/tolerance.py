"""When a row has had enough samples."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .meaning import Meaning

TOP = "top"
# Rows are looked at after multiples of STEP samples, each at least GROWTH times the one before.
STEP, GROWTH = 16, 1.2


class Rule(NamedTuple):
    tolerance: float | str
    """How far E may be from its limit, or TOP."""
    confidence: float
    z: float
    variances: frozenset[int] = frozenset()
    """The outputs that are a Gaussian's variance, which is in other units than its E."""

    def judged(self, meanings: Sequence[Meaning]) -> list[int]:
        """The outputs that decide."""
        if self.tolerance != TOP:
            return [index for index in range(len(meanings)) if index not in self.variances]
        found = [index for index, meaning in enumerate(meanings) if meaning.output != "identity"]
        if not found:
            raise ValueError(
                'tolerance is "top", but only a "softmax" or "sigmoid" output has classes; pass a '
                "number, in the output's units"
            )
        return found

    def looks(self, meanings: Sequence[Meaning], cap: int) -> Iterator[int]:
        """The numbers of samples at which a row may stop. No row has a say in them."""
        least = 1.0
        if not isinstance(self.tolerance, str) and any(x.output != "identity" for x in meanings):
            # Fewer samples could well miss an outcome that is just frequent enough to matter.
            least = -math.log1p(-self.confidence) / self.tolerance
        while (count := STEP * math.ceil(min(least, cap) / STEP)) < cap:
            yield count
            least = count * GROWTH
        yield cap

    def is_open(self, mean: Tensor, std: Tensor, samples: int, meaning: Meaning) -> Tensor:
        """Which values need more samples. A NaN does not, since it would stay one."""
        margin = std * (self.z / math.sqrt(samples))
        if not isinstance(self.tolerance, str):
            # σ is itself an estimate, and is too small in just the rows that would stop too early.
            # For a probability, the term that allows for it is that of Wilson's interval.
            slack = std * self.z if meaning.output == "identity" else self.z**2 / 2
            return margin + slack / samples > self.tolerance
        if meaning.output == "sigmoid":
            return (mean - 0.5).abs() <= margin
        top = mean.argmax(meaning.axis, keepdim=True)
        others = (mean + margin).scatter_(meaning.axis, top, -torch.inf)
        return (mean - margin).gather(meaning.axis, top) <= others.amax(meaning.axis, keepdim=True)
