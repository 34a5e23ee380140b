"""A chain as torch's layers and the stages between them, which csrc/stage.h describes.

Values are matrices with a column for each unit. In the prefix they have a row for each
point, and after it one for each instance of a tile, point by point.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..core.masks import WORD_UNITS, Masks
from ..core.moments import cut
from ..core.native import _native, stream_of
from ..graph.chain import LAYERS, RESIDUALS, TENSORS, maxout
from .job import addresses_of, row_indices_for

# The layers of the prefix take this many values at a time, which a stage can index.
SHARED_VALUES = 1 << 28


def padded(width: int) -> int:
    return -(-width // WORD_UNITS) * WORD_UNITS


class Call(NamedTuple):
    operands: list[Any]
    """The chain's input, and then its tensors."""
    masks: Masks
    first_sample: int
    instruction_set: int


class Tile(NamedTuple):
    points: range
    samples: range
    remembered: list[Tensor]
    """The values at the last fork, if there has been one."""


class Layer(NamedTuple):
    """What mixes units, in torch. The next stage adds a linear's bias or a norm's affine."""

    name: str
    value: float
    """A linear's outputs, a layer norm's epsilon or a maxout's pieces."""
    weight: int
    """A linear's, as its place among the operands."""

    def run(self, values: Tensor, call: Call, _: Tile) -> Tensor:
        if self.name == "linear":
            return multiply(values, call.operands[self.weight])
        if self.name == "maxout":
            return maxout(values, int(self.value))
        # Autocast would give float32.
        return functional.layer_norm(values, values.shape[1:], eps=self.value).to(values.dtype)


def _instances_of(operand: Tensor, sampled: bool, width: int, tile: Tile) -> Tensor:
    """The tile's part of the input or an add's tensor, as `[points, samples or 1, width]`."""
    points, samples, _ = tile
    if not sampled:
        return operand.view(-1, 1, width)[points.start : points.stop]
    own = operand.view(len(operand), -1, width)[samples.start : samples.stop]
    return own[:, points.start : points.stop].transpose(0, 1)


class SampledInput:
    """Gives each instance its row of the input."""

    def run(self, values: Tensor, call: Call, tile: Tile) -> Tensor:
        own = _instances_of(call.operands[0], True, values.shape[1], tile)
        return own.contiguous().flatten(0, 1)


class Residual(NamedTuple):
    """A fork, a join or an add, in torch."""

    name: str
    sampled: float
    addend: int
    """An add's tensor, as its place among the operands."""

    def run(self, values: Tensor, call: Call, tile: Tile) -> Tensor:
        if self.name == "fork":
            tile.remembered[:] = [values]
            return values
        if self.name == "join":
            return values + tile.remembered[0]
        width = values.shape[1]
        addend = _instances_of(call.operands[self.addend], bool(self.sampled), width, tile)
        sums = torch.empty_like(values)
        shape = len(tile.points), -1, width
        torch.add(values.view(shape), addend, out=sums.view(shape))
        return sums


def multiply(values: Tensor, weight: Tensor) -> Tensor:
    # With `out`, autocast leaves the dtype alone.
    outputs = values.new_empty(values.shape[0], weight.shape[0])
    return torch.mm(values, weight.flatten(1).t(), out=outputs)


class Stage(NamedTuple):
    """A bias, and then steps that take each unit by itself."""

    sizes: dict[str, Any]
    native: "_native.Job"
    bias: int | None
    tensors: list[int]
    """Its steps'. These two are places among the operands."""
    shared: bool
    """Whether its input has a row for each point."""
    in_place: bool

    def run(self, values: Tensor, call: Call, tile: Tile) -> Tensor:
        instances = len(tile.points) * len(tile.samples)
        outputs = values if self.in_place else values.new_empty(instances, values.shape[1])
        launch("steps", self, values, [outputs], call, tile)
        return outputs


Part = Layer | Stage | Residual | SampledInput


def from_element(tensor: Tensor, offset: int) -> Tensor:
    """The memory of a tensor from so many elements in, for a kernel that knows the strides."""
    if not offset:
        return tensor
    size = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.as_strided([size - offset], [1], tensor.storage_offset() + offset)


def strides_in_route(stage: Stage, tile: Tile) -> tuple[int, int]:
    width = stage.sizes["inputs"]
    return (width, 0) if stage.shared else (len(tile.samples) * width, width)


def launch(
    kernel: str,
    stage: Stage,
    values: Tensor,
    results: list[Tensor],
    call: Call,
    tile: Tile,
    strides: tuple[int, int] | None = None,
    samples_first: bool = False,
) -> None:
    """`kernel` is "steps" or "moments". csrc/stage.h describes the last two arguments."""
    operands, masks, (points, samples, _) = call.operands, call.masks, tile
    bias = None if stage.bias is None else operands[stage.bias]
    bound = _native.Stage(
        stage.native,
        addresses_of((masks.seed, values, *[operands[i] for i in stage.tensors], *results)),
        0 if bias is None else bias.data_ptr(),
        strides or strides_in_route(stage, tile),
        (points.start, len(points), samples.start, len(samples)),
        masks.row_offset,
        masks.first_sample + call.first_sample,
        samples_first,
        row_indices_for(stage.sizes, masks),
    )
    if values.is_cpu:
        run = bound.steps_cpu if kernel == "steps" else bound.moments_cpu
        run(torch.get_num_threads(), call.instruction_set)
        return
    device = values.device
    if kernel == "steps":
        bound.steps_cuda(device.index, stream_of(device))
        return
    size = _native.moment_workspace_bytes(len(points) * len(samples), stage.sizes["inputs"])
    workspace = values.new_empty(size, dtype=torch.uint8)
    bound.moments_cuda(device.index, stream_of(device), workspace.data_ptr())


class Stages:
    def __init__(self, sizes: dict[str, Any], widths: Sequence[int], prefix_length: int) -> None:
        """The arguments of the native module's Job, and the number of units before each step."""
        self._sizes = sizes
        self._once: list[Part] = []
        self._sampled: list[Part] = [SampledInput()] if sizes["sampled_input"] else []
        self._most_points = SHARED_VALUES // padded(max(widths))
        steps: list[tuple[str, float, int]] = []
        bias, affines, place = None, list[int](), 1
        for index, ((name, value, site), width) in enumerate(zip(sizes["steps"], widths)):
            if name in LAYERS or name in RESIDUALS:
                parts = self._once if index < prefix_length else self._sampled
                # The first sampled stage gives each instance a row, so it is needed without steps.
                if steps or bias is not None or (parts is self._sampled and not parts):
                    parts.append(self._stage(width, steps, bias, affines, parts))
                parts.append((Layer if name in LAYERS else Residual)(name, value, place))
                steps, bias, affines = [], place + 1 if name == "linear" else None, []
            if name in ("batch_norm", "layer_norm"):
                # Without running statistics, a batch norm is the affine alone.
                steps.append(("batch_norm", value, site))
                affines += range(place, place + len(TENSORS[name]))
            elif name not in LAYERS and name not in RESIDUALS:
                steps.append((name, value, site))
            place += len(TENSORS.get(name, ()))
        width = widths[len(sizes["steps"])]
        self._last = self._stage(width, steps, bias, affines, self._sampled or self._once)

    def _stage(
        self,
        width: int,
        steps: list[tuple[str, float, int]],
        bias: int | None,
        affines: list[int],
        parts: list[Part],
    ) -> Stage:
        """The one that follows those parts."""
        sizes: dict[str, Any] = self._sizes | {
            "inputs": width,
            "steps": steps,
            "sampled_input": False,
        }
        native = _native.Job(**sizes)
        # The caller's input is never written, and nor is what several samples or a join will read.
        last = parts[-1] if parts else None
        in_place = isinstance(last, Layer | Residual) and last.name != "fork"
        return Stage(sizes, native, bias, affines, not self._sampled, in_place)

    def _shared(self, call: Call) -> Iterator[tuple[range, Tensor]]:
        """Some points at a time, with their values after the prefix."""
        x = call.operands[0].view(-1, self._sizes["inputs"])
        for points in cut(range(self._sizes["rows"] * self._sizes["positions"]), self._most_points):
            values = _rows(x, points.start, len(points))
            for part in self._once:
                values = part.run(values, call, Tile(points, range(1), []))
            yield points, values

    @torch.no_grad()
    def outputs(self, call: Call) -> Tensor:
        """Of a chain with no dropout, in its own dtype."""
        parts = [
            self._last.run(values, call, Tile(points, range(1), []))
            for points, values in self._shared(call)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    @torch.no_grad()
    def fill(self, results: list[Tensor], call: Call, most_points: int, most_samples: int) -> None:
        """Writes the job's results, in tiles of at most that size."""
        for all_points, shared in self._shared(call):
            for points in cut(all_points, most_points):
                inputs = _rows(shared, points.start - all_points.start, len(points))
                for samples in cut(range(self._sizes["samples"]), most_samples):
                    values, tile = inputs, Tile(points, samples, [])
                    for part in self._sampled:
                        values = part.run(values, call, tile)
                    launch("moments", self._last, values, results, call, tile)


def _rows(values: Tensor, first: int, count: int) -> Tensor:
    """A view takes the host a microsecond or two, so none is made of a whole matrix."""
    return values if count == values.shape[0] else values[first : first + count]
