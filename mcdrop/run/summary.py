"""From chunks of what a module returns to a prediction, with one pass of a kernel for each."""

import abc
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import moments, private
from ..core.masks import Masks
from ..core.meaning import Meaning
from ..core.moments import Request, Results
from ..core.native import DTYPES, MAX_WIDTH, _native
from . import first_use, stages
from .job import addresses_of, empty_results
from .library import tiling_of

# Shorter runs of values would leave the CPU kernel's lanes idle.
SHORTEST_RUN = 16

Axis = tuple[int, int]
"""A size and a stride."""


def _merged(sizes: Sequence[int], strides: Sequence[int]) -> list[Axis]:
    """The fewest axes that reach the same elements in the same order."""
    axes: list[Axis] = []
    for size, stride in zip(sizes, strides):
        if size > 1 and axes and axes[-1][1] == size * stride:
            axes[-1] = axes[-1][0] * size, stride
        elif size > 1:
            axes.append((size, stride))
    return axes or [(1, 1)]


@functools.lru_cache(maxsize=1024)
def _chunk_axes(
    shape: Sequence[int], strides: Sequence[int], class_axis: int | None
) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The sizes and strides of csrc/chunk.h, unless the chunk must first be made contiguous."""
    if class_axis is not None:
        at = len(shape) + class_axis
        axes = _merged(shape[1:at], strides[1:at])
        axes += [(shape[at], strides[at]), *_merged(shape[at + 1 :], strides[at + 1 :])]
    else:
        *axes, inner = _merged(shape[1:], strides[1:])
        if axes and inner[0] < SHORTEST_RUN:
            return None
        # An axis whose values lie side by side, as channels do when they are last, is read whole.
        is_read_whole = bool(axes) and axes[-1][1] == 1 and axes[-1][0] <= MAX_WIDTH
        classes = axes.pop() if is_read_whole or len(axes) > 1 else (1, 1)
        axes = [*(axes or [(1, 1)]), classes, inner]
    if len(axes) > 3 or axes[1][0] > MAX_WIDTH:
        return None
    sizes, steps = zip((shape[0], strides[0]), *axes)
    return sizes, steps


class _InKernel(abc.ABC):
    """The results of one output, which hold their running sums until the last sample is in."""

    def __init__(self, first: Tensor, meaning: Meaning, request: Request) -> None:
        self._meaning, self._request, self._count = meaning, request, 0
        self._shape = first.shape[1:]
        self._class_axis = meaning.axis if meaning.output == "softmax" else None
        self._only: Tensor | None = None
        self._fields = self._allocate(first)

    @abc.abstractmethod
    def _allocate(self, first: Tensor) -> list[Tensor]: ...

    @abc.abstractmethod
    def _add(self, values: Tensor, first_sample: int, samples: int) -> None:
        """`samples` is how many there are in all."""

    def add(self, values: Tensor) -> None:
        shape = values.shape
        if shape[1:] != self._shape:
            raise ValueError(
                f"an output has shape {tuple(self._shape)} in one sample, and {tuple(shape[1:])} "
                "in another"
            )
        if self._count + shape[0] > self._request.samples:
            raise ValueError(f"got more than the {self._request.samples} samples that are wanted")
        if values.is_neg():
            values = values.resolve_neg()
        self._add(values, self._count, self._request.samples)
        self._count += shape[0]
        self._only = values if self._count == 1 else None

    def results(self) -> list[Tensor]:
        if self._count == self._request.samples:
            return self._fields
        if self._only is None:
            raise ValueError(f"got {self._count} samples; expected {self._request.samples}, or one")
        if self._request.draws:
            self._fields[0][1:] = self._fields[0][0]
        else:
            self._add(self._only, 0, 1)
        return self._fields


class _OnCpu(_InKernel):
    instruction_set = 0

    def _allocate(self, first: Tensor) -> list[Tensor]:
        return empty_results(first, self._request.result_shapes(self._shape, self._meaning))

    def _add(self, values: Tensor, first_sample: int, samples: int) -> None:
        axes = _chunk_axes(values.shape, values.stride(), self._class_axis)
        if axes is None:
            values = values.contiguous()
            axes = _chunk_axes(values.shape, values.stride(), self._class_axis)
            assert axes is not None
        output, _, ending = self._meaning
        form = "logits" if not ending else "probabilities" if ending == output else "logarithms"
        chunk = _native.Chunk(
            values.data_ptr(),
            DTYPES[values.dtype],
            output,
            form,
            *axes,
            first_sample,
            samples,
            self._request.margin,
            addresses_of(self._fields),
        )
        chunk.summarise_cpu(torch.get_num_threads(), self.instruction_set)


@functools.lru_cache(maxsize=256)
def _moments_stage(
    dtype: torch.dtype, points: int, width: int, output: str, samples: int, z: float
) -> stages.Stage:
    sizes: dict[str, Any] = {"dtype": DTYPES[dtype], "inputs": width, "steps": [], "rows": points}
    sizes |= {"positions": 1, "output": output, "samples": samples, "shared_masks": False, "z": z}
    return stages.Stage(sizes, _native.Job(**sizes), None, [], False, False)


class _InStage(_InKernel):
    """The library route's moments kernel, which takes logits as `[samples, points, units]`."""

    def _allocate(self, first: Tensor) -> list[Tensor]:
        shape = list(self._shape) or [1]
        # Without a softmax the units can be any axis, and the one that is last in memory is best.
        side_by_side = (a for a in range(-len(self._shape), 0) if first.stride(a) == 1 < shape[a])
        self._axis = self._class_axis or next(side_by_side, -1)
        shape.append(shape.pop(self._axis))
        self._width = shape[-1]
        if self._class_axis is None:
            widths = (math.prod(shape[axis:]) for axis in range(len(shape)))
            self._width = next(width for width in widths if width <= MAX_WIDTH)
        # There is no dropout, so no seed is read.
        self._call = stages.Call([], Masks(first.new_empty(1, dtype=torch.int64)), 0, 0)
        shape = shape if self._shape else []
        return empty_results(
            first, self._request.result_shapes(shape, Meaning(self._meaning.output))
        )

    def _add(self, values: Tensor, first_sample: int, samples: int) -> None:
        count, width = len(values), self._width
        rows = values.movedim(self._axis, -1).reshape(count, -1, width)
        rows = rows if rows.stride(2) == 1 else rows.contiguous()
        points, strides = rows.shape[1], (rows.stride(1), rows.stride(0))
        output, z = self._meaning.output, self._request.z
        stage = _moments_stage(rows.dtype, points, width, output, samples, z)
        tiling = tiling_of(points, count, width, is_cpu=False)
        for own_points in moments.cut(range(points), tiling.points):
            for own in moments.cut(range(first_sample, first_sample + count), tiling.samples):
                start = own_points.start * strides[0] + (own.start - first_sample) * strides[1]
                part, tile = stages.from_element(rows, start), stages.Tile(own_points, own, [])
                stages.launch("moments", stage, part, self._fields, self._call, tile, strides)

    def results(self) -> list[Tensor]:
        fields = super().results()
        if self._axis != -1:
            for index, field in enumerate(fields[:4] if self._class_axis else fields):
                fields[index] = field.movedim(-1, self._axis).contiguous()
        return fields


class _InTorch:
    def __init__(self, first: Tensor, meaning: Meaning, request: Request) -> None:
        self._meaning, self._request = meaning, request
        self._total: moments.Total | None = None

    def add(self, values: Tensor) -> None:
        values = self._meaning.to_sample(values)
        self._total = self._total or moments.total_in_torch(values, self._meaning, self._request)
        self._total.add(values)

    def results(self) -> list[Tensor]:
        assert self._total is not None
        return self._total.results()


def _kernel_for(first: Tensor, meaning: Meaning) -> type[_InKernel] | None:
    if first.is_cpu:
        return (
            _OnCpu
            if meaning.output != "softmax" or first.shape[meaning.axis] <= MAX_WIDTH
            else None
        )
    return _InStage if meaning.ending is None and max(first.shape) <= MAX_WIDTH else None


def _total(first: Tensor, meaning: Meaning, request: Request) -> moments.Total:
    has_address = first.layout is torch.strided and not (
        private.is_transforming() or private.is_traced() or private.has_own_dispatch(first)
    )
    can_run = (
        has_address
        and first.dtype in DTYPES
        and first.numel()
        and not first_use.obstacle(first.device)
    )
    kind = _kernel_for(first, meaning) if can_run else None
    return (kind or _InTorch)(first, meaning, request)


def summarise(
    chunks: Iterable[Sequence[Tensor]], meanings: Sequence[Meaning], request: Request
) -> Results:
    """Each chunk has some samples of every output, as the module returns them, with any strides.

    There must be T samples in all, or one that stands for T that are equal. No gradient follows.
    """
    return moments.summarise(chunks, meanings, request, _total)
