"""Where an axis, such as that of the examples, lies after a reshape or a permutation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .call import Call


class Place(NamedTuple):
    """A reshape may have merged others into the axis, which is then [outer, extent, inner]."""

    axis: int
    extent: int
    outer: int = 1
    inner: int = 1

    @property
    def is_whole(self) -> bool:
        return self.outer == self.inner == 1

    def resized(self, shape: Sequence[int], extent: int) -> tuple[int, ...]:
        return *shape[: self.axis], self.outer * extent * self.inner, *shape[self.axis + 1 :]


def reshaped(place: Place, before: Sequence[int], after: Sequence[int]) -> Place | None:
    """None if the reshape spreads it over several axes."""
    if 0 in before:
        return place if after[: place.axis + 1] == before[: place.axis + 1] else None
    start, passed = math.prod(before[: place.axis]) * place.outer, 1
    ones = [i for i, size in enumerate(after) if size == 1 and math.prod(after[:i]) == start]
    if place.extent == 1 and ones:
        return Place(ones[0], 1)
    for axis, size in enumerate(after):
        if start % passed == 0 and passed * size % (start * place.extent) == 0:
            outer = start // passed
            return Place(axis, place.extent, outer, size // (outer * place.extent))
        passed *= size
    return None


def permutation(call: Call, rank: int) -> tuple[int, ...]:
    """For each axis of the result of a transpose or the like, the one that it was before."""
    marker = torch.empty([2] * rank, device="meta")
    return tuple(marker.stride().index(stride) for stride in call(marker).stride())
