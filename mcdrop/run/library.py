"""The library route: torch's own matrix products, between two small kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..core import moments
from ..core.masks import Masks
from ..core.native import _native
from ..graph.chain import Chain, Description
from .job import Job
from .stages import Call, Stages, padded

# A product on fewer instances would spend its time on reading the weights.
LEAST_INSTANCES = 1024


class Tiling(NamedTuple):
    """The most that go through the chain together. That bounds the memory, whatever T is."""

    points: int
    samples: int

    def tiles(self, points: int, samples: int) -> int:
        return -(-points // self.points) * -(-samples // self.samples)


def _even_part(total: int, largest: int) -> int:
    """The size of each part, when `total` is cut evenly into parts of at most `largest`."""
    return -(-total // -(-total // largest))


def tiling_of(points: int, samples: int, widest: int, is_cpu: bool) -> Tiling:
    """`widest` is the most units that a sampled layer has."""
    instances = max(1, moments.GPU_CHUNK_ELEMENTS // padded(widest))
    most_samples = _native.MAX_STAGE_SAMPLES
    if is_cpu:
        cached = moments.CPU_CHUNK_ELEMENTS // padded(widest)
        instances = min(instances, max(cached, LEAST_INSTANCES))
        most_samples = moments.CHUNK_SAMPLES
    samples = _even_part(samples, min(instances, most_samples))
    return Tiling(_even_part(points, instances // samples), samples)


class LibraryJob(Job):
    def _prepare(self, chain: Chain, x: Description, tensors: Sequence[Description | None]) -> None:
        self._stages = Stages(self.sizes, self._widths, chain.prefix_length())
        widest = max(self._widths[chain.prefix_length() :])
        self._points, self._samples = self._rows * self.sizes["positions"], self.sizes["samples"]
        self._tiling = tiling_of(self._points, self._samples, widest, x[2].type == "cpu")

    def fill(
        self,
        results: list[Tensor],
        operands: list[Any],
        masks: Masks,
        first_sample: int,
        instruction_set: int,
    ) -> None:
        call = Call(operands, masks, first_sample, instruction_set)
        self._stages.fill(results, call, *self._tiling)

    def _description(self, results: list[Tensor], operands: list[Any], masks: Masks) -> str:
        is_cpu, tiles = operands[0].is_cpu, self._tiling.tiles(self._points, self._samples)
        device = f"CPU ({_native.INSTRUCTION_SETS[0]})" if is_cpu else "CUDA"
        return (
            "the library route, with torch's own products between the steps and moments kernels "
            f"for {device}, in {tiles} tile{'s' * (tiles > 1)}"
        )
