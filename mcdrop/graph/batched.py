"""The operations that rewrites put into a graph. Each takes a chunk of samples by itself.

They hold sizes, so they serve one shape of input. They are never stored or differentiated.
"""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..core.masks import Masks
from .call import Call, tensors_in
from .places import Place, reshaped

Shape = tuple[int, ...]
Sources = Sequence[Place | None] | None
"""For each operand, its place that leads to one of the result, or None if all of it is needed."""
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Chunk(NamedTuple):
    masks: Masks
    samples: range


class Batched(abc.ABC):
    label: ClassVar[str] = ""
    """What users are told of it, unless it has a call."""
    has_weights: ClassVar[bool] = False
    """Whether it stands for a weight layer that is outside the fused kernel."""
    draws: ClassVar[bool] = False
    channels_last: ClassVar[bool] = False
    """Whether axis 1 of one sample of its result is the last in memory."""

    @property
    def is_fresh(self) -> bool:
        """Whether its result is known to have memory of its own, which may be written over."""
        return False

    @abc.abstractmethod
    def run(self, operands: list[Any], sampled: Sequence[bool], chunk: Chunk) -> list[Tensor]:
        """The `sampled` operands have an axis of samples in front.

        So do the results, if there is such an operand or it draws. Else `chunk` is not to be used.
        """

    def sources(self, place: Place, result: Shape, operands: Sequence[Shape]) -> Sources:
        """None unless each index of the result's place needs only that index of the operands'."""
        return None

    def resized(self, place: Place, extent: int) -> "Batched":
        """For a result with another extent at a place that has sources."""
        return self


def _with_rank(x: Tensor, rank: int) -> Tensor:
    """A sampled tensor, with axes added after its samples so that it broadcasts as before."""
    return x if x.dim() > rank else x[(slice(None), *[None] * (rank + 1 - x.dim()))]


def _aligned(place: Place, result: Shape, operand: Shape) -> Place | None:
    """As broadcasting aligns them."""
    axis = place.axis + len(operand) - len(result)
    return place._replace(axis=axis) if axis >= 0 and operand[axis] == result[place.axis] else None


@dataclasses.dataclass(frozen=True)
class View(Batched):
    """A reshape, a permutation and another reshape."""

    split: Shape
    order: tuple[int, ...]
    shape: Shape

    @staticmethod
    def reshape(shape: Sequence[int]) -> "View":
        return View(tuple(shape), tuple(range(len(shape))), tuple(shape))

    @staticmethod
    def permute(shape: Sequence[int], order: Sequence[int]) -> "View":
        return View(tuple(shape), tuple(order), tuple(shape[axis] for axis in order))

    @property
    def permuted(self) -> Shape:
        return tuple(self.split[axis] for axis in self.order)

    @property
    def keeps_order(self) -> bool:
        wide = [axis for axis in self.order if self.split[axis] != 1]
        return wide == sorted(wide)

    def run(self, operands: list[Any], sampled: Sequence[bool], chunk: Chunk) -> list[Tensor]:
        (x,), own = operands, int(sampled[0])
        leading = x.shape[:own]
        if not self.keeps_order:
            x = x.reshape(leading + self.split).permute(*[0] * own, *[i + own for i in self.order])
        return [x.reshape(leading + self.shape)]

    def _in_split(self, place: Place) -> Place | None:
        found = reshaped(place, self.shape, self.permuted)
        return found and found._replace(axis=self.order[found.axis])

    def sources(self, place: Place, result: Shape, operands: Sequence[Shape]) -> Sources:
        found = self._in_split(place)
        found = found and reshaped(found, self.split, operands[0])
        return found and [found]

    def resized(self, place: Place, extent: int) -> "View":
        found = self._in_split(place)
        assert found is not None
        split, shape = found.resized(self.split, extent), place.resized(self.shape, extent)
        return View(split, self.order, shape)


@dataclasses.dataclass(frozen=True)
class Narrow(Batched):
    """Some consecutive indices of a place."""

    place: Place
    start: int
    length: int

    def run(self, operands: list[Any], sampled: Sequence[bool], chunk: Chunk) -> list[Tensor]:
        return [self.of(operands[0], sampled[0])]

    def of(self, x: Tensor, leading: int = 0) -> Tensor:
        axis, extent, outer, inner = self.place
        axis += leading
        if outer == 1:
            return x.narrow(axis, self.start * inner, self.length * inner)
        part = x.unflatten(axis, (outer, extent, inner)).narrow(axis + 1, self.start, self.length)
        return part.flatten(axis, axis + 2)  # type: ignore[no-any-return]

    def sources(self, place: Place, result: Shape, operands: Sequence[Shape]) -> Sources:
        return None if place.axis == self.place.axis else [place]


@dataclasses.dataclass(frozen=True)
class Expand(Batched):
    """Repeats axes of size one."""

    shape: Shape
    label = "expand"

    def run(self, operands: list[Any], sampled: Sequence[bool], chunk: Chunk) -> list[Tensor]:
        (x,) = operands
        return [x.expand(x.shape[: sampled[0]] + self.shape)]

    def sources(self, place: Place, result: Shape, operands: Sequence[Shape]) -> Sources:
        return [_aligned(place, result, operands[0])]

    def resized(self, place: Place, extent: int) -> "Expand":
        return Expand(place.resized(self.shape, extent))


@dataclasses.dataclass(frozen=True)
class Concatenate(Batched):
    axis: int
    label = "cat"

    def run(self, operands: list[Any], sampled: Sequence[bool], chunk: Chunk) -> list[Tensor]:
        if not any(sampled):
            return [torch.cat(operands, self.axis)]
        count = len(chunk.samples)
        parts = [x if own else x.expand(count, *x.shape) for x, own in zip(operands, sampled)]
        return [torch.cat(parts, self.axis + 1)]

    def sources(self, place: Place, result: Shape, operands: Sequence[Shape]) -> Sources:
        return None if place.axis == self.axis else [place] * len(operands)


@dataclasses.dataclass(frozen=True)
class Along(Batched):
    """A call that keeps its rank, and takes each index of all but a few axes by itself."""

    call: Call
    mixed: tuple[int, ...]
    """Those few, counted from the end, as the call counts them too."""
    data: int
    """How many of the first operands are broadcast together. The others are never sampled."""
    rank: int

    @property
    def is_fresh(self) -> bool:
        return self.call.name in ("linear", "add", "mul", "softmax")

    def run(self, operands: list[Any], sampled: Sequence[bool], chunk: Chunk) -> list[Tensor]:
        if self.data > 1:
            operands = [_with_rank(x, self.rank) if own else x for x, own in zip(operands, sampled)]
        return [self.call(*operands)]

    def sources(self, place: Place, result: Shape, operands: Sequence[Shape]) -> Sources:
        if place.axis - self.rank in self.mixed:
            return None
        own = [_aligned(place, result, operand) for operand in operands[: self.data]]
        return own + [None] * (len(operands) - self.data)


@dataclasses.dataclass(frozen=True)
class Product(Batched):
    """`torch.matmul` of two operands with at least two axes each."""

    rank: int
    label, is_fresh = "matmul", True

    def run(self, operands: list[Any], sampled: Sequence[bool], chunk: Chunk) -> list[Tensor]:
        left, right = (_with_rank(x, self.rank) if own else x for x, own in zip(operands, sampled))
        return [left @ right]

    def sources(self, place: Place, result: Shape, operands: Sequence[Shape]) -> Sources:
        inner = [len(result) - 1, len(result) - 2]  # the axis that each operand sums over
        return [
            None if place.axis == summed else _aligned(place, result, operand)
            for operand, summed in zip(operands, inner)
        ]


@dataclasses.dataclass(frozen=True)
class ByExample(Batched):
    """A convolution or the like on `[examples, channels, ...]`, its only sampled operand."""

    call: Call
    is_fresh = True

    def run(self, operands: list[Any], sampled: Sequence[bool], chunk: Chunk) -> list[Tensor]:
        x, *others = operands
        folded = x.flatten(0, 1) if sampled[0] else x
        if self.call.name == "group_norm":  # whose variance is inaccurate with channels last
            folded = folded.contiguous()
        elif folded.dim() in _CHANNELS_LAST:
            folded = folded.contiguous(memory_format=_CHANNELS_LAST[folded.dim()])
        (y,) = tensors_in(self.call(folded, *others))
        return [y.unflatten(0, x.shape[:2]) if sampled[0] else y]

    def sources(self, place: Place, result: Shape, operands: Sequence[Shape]) -> Sources:
        return None if place.axis else [place] + [None] * (len(operands) - 1)
