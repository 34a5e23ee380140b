"""Gives a convolution to the CPU kernel, which skips the channels that are dropped before it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import moments
from ...graph.batched import Batched, Chunk
from ...graph.draft import Draft
from ...graph.graph import Drop
from ..convolution import Convolver, phases_of
from .channels import channel_drop
from .convolution import Convolution

# Torch's time for a multiply-add over the kernel's. It is ahead only on images with many outputs:
# it copies sequences to another format, and takes a small volume through a slow fallback.
TORCH_TIME_ON_IMAGES, TORCH_TIME = 0.9, 1.2
# In multiply-adds: torch's pass to apply a mask, for each value, and its start of a convolution.
MASK_COST, START_COST = 20, 5e6


@dataclasses.dataclass(frozen=True)
class SkippingConvolution(Batched):
    """Takes the input of the dropout, if there is one, and the packed weights."""

    convolver: Convolver
    drop: Drop | None
    label, has_weights, is_fresh, channels_last = "convolution kernel", True, True, True

    @property
    def draws(self) -> bool:  # type: ignore[override]
        return self.drop is not None

    def run(self, operands: list[Any], sampled: Sequence[bool], chunk: Chunk) -> list[Tensor]:
        (x, packed), drop = operands, self.drop
        if drop is None and not sampled[0]:
            return [self.convolver.run(x, packed, 1)[0]]
        shape, count = x.shape[sampled[0] :], len(chunk.samples)
        if drop is None:
            return [self.convolver.run(x, packed, count)]
        keep = chunk.masks.keep(drop.site, drop.rate, chunk.samples, shape[:2], drop.layout)
        if math.isfinite(x.sum()):
            return [self.convolver.run(x, packed, count, keep, 1 / (1 - drop.rate))]
        # A dropped NaN is still NaN, as in torch, so no channel can be skipped.
        return [self.convolver.run(drop.apply(x, keep, len(shape)), packed, count)]


def fits_kernel(draft: Draft, layer: Convolution) -> bool:
    is_simple = not layer.transposed or (
        set(layer.dilation) == {1} and all(map(int.__le__, layer.stride, layer.window))
    )
    is_native = draft.has_kernels and draft.device.type == "cpu"
    return is_native and is_simple and layer.input.dtype is torch.float32


def kernel_pays(draft: Draft, layer: Convolution) -> bool:
    if not fits_kernel(draft, layer):
        return False
    x, taps = layer.input, math.prod(layer.window)
    drop = channel_drop(x)
    work = 1 - drop.rate if drop else 1.0
    if drop and not x.maker.inputs[0].is_sampled:  # type: ignore[union-attr]
        work = min(work, work / taps + 1 / draft.samples)
    is_on_images = len(layer.window) == 2 and not layer.transposed and layer.shape[1] > 8
    terms = x.shape[1] * taps * math.prod(layer.shape)
    samples_in_a_call = min(draft.samples, moments.CHUNK_SAMPLES)
    spared = MASK_COST * x.size * bool(drop) + START_COST / samples_in_a_call
    theirs = TORCH_TIME_ON_IMAGES if is_on_images else TORCH_TIME
    return work * terms < theirs * terms + spared


def convolutions_in_kernel(draft: Draft, pointwise: bool = False) -> None:
    """Without `pointwise`, it leaves the convolutions that a chain could take."""
    for node in draft.each_node():
        layer = Convolution.of(node, or_transposed=True)
        if layer is None or not kernel_pays(draft, layer):
            continue
        drop = channel_drop(layer.input)
        if math.prod(layer.window) == 1 and not (drop or pointwise):
            continue
        x = layer.input.maker.inputs[0] if drop else layer.input  # type: ignore[union-attr]
        settings = zip(layer.shape[2:], layer.window, layer.stride, layer.padding, layer.dilation)
        axes = [phases_of(*own, layer.transposed) for own in settings]
        convolver, weight = Convolver(x.shape, layer.shape, axes), layer.weight
        if layer.transposed:
            weight = draft.permute(weight, 1, 0, *range(2, len(weight.shape)))
        shape = (convolver.packed_size(weight.shape),)
        packed = draft.call(convolver.pack, weight, layer.bias, shape=shape)
        operation = SkippingConvolution(convolver, drop)
        draft.replace(node.result, draft.add(operation, [x, packed], layer.shape))


def pointwise_convolutions_in_kernel(draft: Draft) -> None:
    convolutions_in_kernel(draft, pointwise=True)
