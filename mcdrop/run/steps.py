"""A chain with no weight layer, in one pass over its operands as they lie."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import private
from ..core.masks import Masks, check_rows
from ..core.moments import Request, cut
from ..core.native import _native
from ..graph.chain import Chain, Description
from . import stages
from .job import Job

_NEEDS_THE_CPU = ("layer_norm", "fork", "join")


def has_only_steps(chain: Chain) -> bool:
    """Whether `kernel.steps_in_kernel` takes it."""
    return not any(step.name in ("linear", "maxout") for step in chain.steps)


def _shares_memory(view: Tensor, original: Tensor) -> bool:
    return private.storage_of(view) is private.storage_of(original)


class StepsJob(Job):
    """Gives draws in the input's dtype."""

    def _prepare(self, chain: Chain, x: Description, tensors: Sequence[Description | None]) -> None:
        places = list(range(1, 1 + len(tensors)))
        self._stage = stages.Stage(
            self.sizes, _native.Job(**self.sizes), None, places, False, False
        )
        self._points, self._width = self._rows * self.sizes["positions"], self._widths[0]
        self._dense = self._width, self._points * self._width * (0 in chain.sampled)
        instances = stages.SHARED_VALUES // stages.padded(self._width)
        most_samples = max(1, min(instances // self._points, _native.MAX_STAGE_SAMPLES))
        self._tiles = [
            stages.Tile(points, samples, [])
            for samples in cut(range(self.sizes["samples"]), most_samples)
            for points in cut(range(self._points), instances)
        ]
        draws = torch.empty(self._result_shapes[0], device="meta")
        # Views take longer than a small job does, so what they would give is worked out once.
        self._strides_of = functools.lru_cache(maxsize=16)(self._row_strides)
        joined = self._joined(draws)
        self._output = (joined.shape, joined.stride()) if _shares_memory(joined, draws) else None

    def _joined(self, draws: Tensor) -> Tensor:
        return draws if self._is_in_order else self._layout.join(draws, self._input_shape)

    def _rows_of(self, operand: Tensor, place: int) -> Tensor:
        """`[..., points, units]`."""
        return self._chain.by_points(operand, place, len(self._input_shape)).flatten(-3, -2)

    def _row_strides(
        self, place: int, shape: Sequence[int], strides: Sequence[int]
    ) -> tuple[int, int] | None:
        """From point to point and from sample to sample, if the kernel can read such an operand."""
        operand = torch.empty_strided(shape, strides, device="meta")
        rows = self._rows_of(operand, place)
        if not _shares_memory(rows, operand) or (self._width > 1 and rows.stride(-1) != 1):
            return None
        if rows.is_contiguous():
            return self._dense
        # An addend has no strides of its own.
        return None if place else (rows.stride(-2), rows.stride(0) * (rows.dim() - 2))

    def allocate(self, x: Tensor) -> list[Tensor]:
        return [x.new_empty(size=self._result_shapes[0])]

    def fill(
        self,
        results: list[Tensor],
        operands: list[Any],
        masks: Masks,
        first_sample: int,
        instruction_set: int,
    ) -> None:
        call = stages.Call(operands, masks, first_sample, instruction_set)
        self._launch(results[0], call, self._dense)

    def _launch(self, output: Tensor, call: stages.Call, strides: tuple[int, int]) -> None:
        x = call.operands[0]
        for tile in self._tiles:
            point, sample = tile.points.start, tile.samples.start
            values = stages.from_element(x, point * strides[0] + sample * strides[1])
            to = stages.from_element(output, (sample * self._points + point) * self._width)
            stages.launch("steps", self._stage, values, [to], call, tile, strides, True)

    def _description(self, results: list[Tensor], operands: list[Any], masks: Masks) -> str:
        return "the steps kernel"

    def take(
        self,
        operands: Sequence[Any],
        masks: Masks,
        first_sample: int,
        in_place: bool,
        instruction_set: int = 0,
    ) -> Tensor:
        """The same as `draws`, but with no copy of an operand whose rows the kernel can find."""
        x: Tensor = operands[0]
        if self._is_empty:
            return self._joined(self.allocate(x)[0])
        check_rows(masks.row_offset, self._rows)
        own, strides = list(operands), self._dense
        for place, operand in enumerate(operands):
            if operand is None:
                continue
            if place in self._norms:
                if operand.dtype is not torch.float32 or not _is_plain(operand):
                    own[place] = operand.float().resolve_neg().contiguous()
                continue
            found = self._strides_of(place, operand.shape, operand.stride())
            if found is None or operand.is_neg():
                own[place] = self._rows_of(operand, place).resolve_neg().contiguous()
            elif place == 0:
                strides = found
        call = stages.Call(own, masks, first_sample, instruction_set)
        if in_place and own[0] is x and 0 in self._chain.sampled and strides == self._dense:
            self._launch(x, call, strides)
            return torch.flatten(x, -self._layout.unit_span)
        output: Tensor = x.new_empty_strided(*self._output) if self._output else self.allocate(x)[0]
        self._launch(output, call, strides)
        return output if self._output else self._joined(output)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_neg()


@functools.lru_cache(maxsize=1024)
def steps_job(
    chain: Chain, samples: int, shared_masks: bool, x: Description, *tensors: Description | None
) -> StepsJob | None:
    """None where the device's kernel lacks one of the steps."""
    if not has_only_steps(chain):
        raise ValueError("the steps kernel takes no chain with a linear or a maxout")
    if x[2].type != "cpu" and any(step.name in _NEEDS_THE_CPU for step in chain.steps):
        return None
    return StepsJob(chain, "identity", Request(samples, 0, True), shared_masks, x, *tensors)
