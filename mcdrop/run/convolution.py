"""The convolution kernel of csrc/cpu/convolution.h: float32 on a CPU, without dropped channels."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from ..core.native import IS_BUILT, _native
from .strided import check

PANEL_OUTPUTS = _native.CONVOLUTION_PANEL_OUTPUTS if IS_BUILT else 1


class Phase(NamedTuple):
    """Along one axis, the outputs that use the same taps. Only a transposed layer has several."""

    outputs: range
    input_step: int
    taps: range
    """Their places in the weight."""
    reach: range
    """Where the first output finds them in the input, which may be in its padding."""


def phases_of(
    outputs: int, window: int, stride: int, padding: int, dilation: int, transposed: bool
) -> list[Phase]:
    """A transposed layer has no dilation, and no stride above its window."""
    if not transposed:
        reach = range(-padding, window * dilation - padding, dilation)
        return [Phase(range(outputs), stride, range(window), reach)]
    phases = []
    for first in range(min(stride, outputs)):
        start, tap = divmod(first + padding, stride)
        taps = range(tap, window, stride)
        phases.append(
            Phase(range(first, outputs, stride), 1, taps, range(start, start - len(taps), -1))
        )
    return phases


def _sums(terms: Sequence[Sequence[int]]) -> numpy.ndarray:
    """Of each choice of one term from each list, in order.

    A tensor could be fake or wrapped by a transform, and then have no address.
    """
    return functools.reduce(numpy.add.outer, terms, numpy.zeros(1, numpy.int64)).ravel()


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _margins(phases: Sequence[Phase], size: int) -> tuple[int, int]:
    """The padding that they reach into, before and after an axis of that size."""
    first = min(min(one.reach) for one in phases)
    last = max(max(one.reach) + (len(one.outputs) - 1) * one.input_step for one in phases)
    return max(0, -first), max(0, last + 1 - size)


class _Axis(NamedTuple):
    """A phase, with the margin before it and the strides of its axis."""

    phase: Phase
    margin: int
    input_stride: int
    output_stride: int

    def tap_offsets(self) -> list[int]:
        return [(place + self.margin) * self.input_stride for place in self.phase.reach]

    def input_offsets(self) -> range:
        step = self.phase.input_step * self.input_stride
        return range(0, len(self.phase.outputs) * step, step)

    def output_offsets(self) -> range:
        outputs, stride = self.phase.outputs, self.output_stride
        return range(outputs.start * stride, outputs.stop * stride, outputs.step * stride)


class Convolver:
    """A convolution at given sizes. Shapes are `[rows, channels, ...]`, as in torch."""

    def __init__(
        self, before: Sequence[int], after: Sequence[int], axes: Sequence[Sequence[Phase]]
    ) -> None:
        """`axes` has the phases of each."""
        self._before, self._after = tuple(before), (after[0], *after[2:], after[1])
        self._margins = list(map(_margins, axes, before[2:]))
        sides = [size + sum(margins) for size, margins in zip(before[2:], self._margins)]
        self._input_strides = _strides([1, before[0], *sides, before[1]])
        self._phases = list(itertools.product(*axes))
        self._tables: list[numpy.ndarray] = []
        """Which the jobs point to."""
        self._jobs = list(map(self._job, self._phases))

    def _job(self, phases: Sequence[Phase]) -> "_native.Convolution":
        """A line runs along the last axis."""
        inputs, outputs = self._input_strides, _strides([1, *self._after])
        margins = [before for before, _ in self._margins]
        *others, last = axes = list(map(_Axis, phases, margins, inputs[2:], outputs[2:]))
        taps = _sums([axis.tap_offsets() for axis in axes])
        input_starts = _sums([axis.input_offsets() for axis in others])
        output_starts = _sums([axis.output_offsets() for axis in others]) + last.output_offsets()[0]
        starts = numpy.stack([input_starts, output_starts], 1)
        self._tables += taps, starts
        along_a_line = last.input_offsets().step, last.output_offsets().step
        return _native.Convolution(
            rows=self._before[0],
            channels=self._before[1],
            outputs=self._after[-1],
            taps=len(taps),
            lines=len(starts),
            line_length=len(last.phase.outputs),
            tap_offsets=taps.ctypes.data,
            line_starts=starts.ctypes.data,
            strides=[*zip(inputs[:2], outputs[:2]), along_a_line],
        )

    def packed_size(self, weight: Sequence[int]) -> int:
        taps = sum(math.prod(len(one.taps) for one in phase) for phase in self._phases)
        return -(-weight[0] // PANEL_OUTPUTS) * PANEL_OUTPUTS * (1 + weight[1] * taps)

    def pack(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The bias and each phase's panels in a row, from `[outputs, channels, ...]` of weights."""
        spare = -len(weight) % PANEL_OUTPUTS
        bias = weight.new_zeros(len(weight)) if bias is None else bias
        if spare:
            weight = torch.cat([weight, weight.new_zeros(spare, *weight.shape[1:])])
        panels = weight.unflatten(0, (-1, PANEL_OUTPUTS)).movedim(1, -1)
        taps = [[slice(one.taps.start, None, one.taps.step) for one in own] for own in self._phases]
        parts = [panels[(slice(None), slice(None), *own)].flatten() for own in taps]
        return torch.cat([bias, bias.new_zeros(spare), *parts])

    def run(
        self,
        x: Tensor,
        packed: Tensor,
        samples: int,
        keep: Tensor | None = None,
        scale: float = 1.0,
        instruction_set: int = 0,
    ) -> Tensor:
        """`x` may have an axis of samples. `keep` is `[samples, rows, channels]`, and the channels
        that it keeps are multiplied by `scale`.
        """
        is_shared = x.dim() == len(self._before)
        expected = self._before if is_shared else (samples, *self._before)
        check(x)
        if x.shape != expected:
            raise ValueError(f"the convolution takes {list(expected)}, but got {list(x.shape)}")
        x = x.movedim(-1 - len(self._margins), -1)
        if any(map(any, self._margins)):
            x = functional.pad(x, [0, 0, *itertools.chain(*reversed(self._margins))])
        x, keep = x.resolve_neg().contiguous(), None if keep is None else keep.contiguous()
        output, threads = x.new_empty(samples, *self._after), torch.get_num_threads()
        panel_bytes = -(-self._after[-1] // PANEL_OUTPUTS) * PANEL_OUTPUTS * packed.itemsize
        bias, mask = packed.data_ptr(), 0 if keep is None else keep.data_ptr()
        weights = bias + panel_bytes
        for job, taps in zip(self._jobs, self._tables[::2]):
            addresses = x.data_ptr(), output.data_ptr(), weights, bias, mask
            job.run_cpu(samples, is_shared, addresses, scale, threads, instruction_set)
            weights += panel_bytes * self._before[1] * len(taps)
        return output.movedim(-1, 2)
