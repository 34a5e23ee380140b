"""How the mask rule numbers a tensor's elements: by row, position and unit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Layout(NamedTuple):
    """A row is one example. Positions run over whatever is neither rows nor units, in order."""

    row_axis: int | None = 0
    """None makes the whole tensor one row. So does naming the units' axis."""
    unit_axis: int = -1
    """Counted from the end."""
    unit_span: int = 1
    """How many of the last axes count as one axis of units, as they will after a flatten."""
    outer: int = 1
    inner: int = 1
    """A reshape may have merged other axes with the rows: the axis is [outer, rows, inner]."""
    has_examples: bool = True
    """False for a weight, whose draw is the same whichever examples are in the batch."""

    def merged(self, shape: Sequence[int]) -> list[int]:
        """The shape with one axis of units."""
        return [*shape[: -self.unit_span], math.prod(shape[-self.unit_span :])]

    def _axes(self, shape: Sequence[int]) -> tuple[list[int], list[int]]:
        """A shape with an axis for the rows alone, and its axes from the rows' to the units'."""
        sizes, row = self.merged(shape), self.row_axis
        unit = self.unit_axis % len(sizes)
        if row is None or row == unit or row >= len(sizes):
            sizes, row, unit = [1, *sizes], 0, unit + 1
        elif self.outer * self.inner > 1 and sizes[row] % (self.outer * self.inner) == 0:
            sizes[row : row + 1] = self.outer, sizes[row] // (self.outer * self.inner), self.inner
            row, unit = row + 1, unit + 2 * (unit > row)
        return sizes, [row, *(axis for axis in range(len(sizes)) if axis not in (row, unit)), unit]

    def sizes(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """The numbers of rows, of positions in a row, and of units."""
        sizes, (row, *positions, unit) = self._axes(shape)
        return sizes[row], math.prod([sizes[axis] for axis in positions]), sizes[unit]

    def is_in_order(self, shape: Sequence[int]) -> bool:
        """Whether `split` is a mere reshape."""
        sizes, order = self._axes(shape)
        wide = [axis for axis in order[:-1] if sizes[axis] != 1] + order[-1:]
        return self.unit_axis == -1 and wide == sorted(wide)

    def with_units(self, shape: Sequence[int], units: int) -> list[int]:
        sizes = self.merged(shape)
        sizes[self.unit_axis] = units
        return sizes

    def split(self, x: Tensor, leading: int = 0) -> Tensor:
        """`[rows, positions, units]`, after so many leading axes."""
        first, shape = x.shape[:leading], x.shape[leading:]
        sizes, order = self._axes(shape)
        x = x.reshape(*first, *sizes).permute(*range(leading), *[leading + axis for axis in order])
        return x.reshape(*first, *self.sizes(shape))

    def join(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Undoes `split` of that shape, for any leading axes and any number of units."""
        sizes, order = self._axes(shape)
        leading, first = x.shape[:-3], x.dim() - 3
        x = x.reshape(*leading, *(sizes[axis] for axis in order[:-1]), x.shape[-1])
        units = x.shape[-1]
        x = x.movedim(list(range(first, x.dim())), [first + axis for axis in order])
        return x.reshape(*leading, *self.with_units(shape, units))
