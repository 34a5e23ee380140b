"""A convolution after a channel mask on the prefix: each channel's share of it is computed once.

A sample is then a sum of shares, which takes one multiply-add where the convolution takes a window.
This is for torch's own products, as on a GPU. The CPU's convolution kernel does the same by itself.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...graph.batched import Batched, Chunk, Shape
from ...graph.draft import Draft
from .channels import channel_drop, scales_of
from .convolution import Convolution
from .skipping import fits_kernel

MOST_SHARE_ELEMENTS = {"cpu": 1 << 23, "cuda": 1 << 24}
# In multiply-adds: writing a share and reading it again, and all the calls that shares take.
MEMORY_COST, CALLS_COST = 12, 4e6


def _shares(x: Tensor, weight: Tensor, stride: Shape, padding: Shape, dilation: Shape) -> Tensor:
    """`[examples, channels, positions * outputs]`."""
    (examples, channels), window = x.shape[:2], weight.shape[2:]
    if any(padding):
        x = functional.pad(x, [side for one in reversed(padding) for side in (one, one)])
    for axis, (size, step, gap) in enumerate(zip(window, stride, dilation), 2):
        x = x.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
    patches = x.transpose(0, 1).reshape(channels, -1, math.prod(window))
    shares = torch.bmm(patches, weight.flatten(2).permute(1, 2, 0))
    return shares.view(channels, examples, -1).transpose(0, 1)


@dataclasses.dataclass(frozen=True)
class SumOfShares(Batched):
    """Takes each channel's scale, the shares, and the bias if there is one."""

    shape: Shape
    label, has_weights, is_fresh = "convolution by shares", True, True
    channels_last = True

    def run(self, operands: list[Any], sampled: Sequence[bool], chunk: Chunk) -> list[Tensor]:
        scales, shares, *bias = operands
        examples, outputs, *positions = self.shape
        sums = torch.bmm(scales.transpose(0, 1), shares).view(examples, -1, *positions, outputs)
        sums = sums.transpose(0, 1)
        if bias:
            sums = torch.add(sums, bias[0], out=sums.new_empty(sums.shape))
        return [sums.movedim(-1, 2)]


def shares_pay(draft: Draft, layer: Convolution) -> bool:
    x, window = layer.input, math.prod(layer.window)
    if not channel_drop(x) or x.maker.inputs[0].is_sampled or x.dtype.itemsize < 4:  # type: ignore[union-attr]
        return False
    elements = x.shape[1] * math.prod(layer.shape)
    patches = elements // layer.shape[1] * window
    saved = elements * (draft.samples * (window - 2) - window - MEMORY_COST) - patches * MEMORY_COST
    return (
        max(elements, patches) <= MOST_SHARE_ELEMENTS.get(draft.device.type, 0)
        and saved > CALLS_COST
    )


def convolutions_by_shares(draft: Draft) -> None:
    for node in draft.sampled_nodes():
        layer = Convolution.of(node)
        if layer is None or fits_kernel(draft, layer) or not shares_pay(draft, layer):
            continue
        x, settings = layer.input.maker.inputs[0], (layer.stride, layer.padding, layer.dilation)  # type: ignore[union-attr]
        shape = (*x.shape[:2], math.prod(layer.shape[1:]))
        shares = draft.call(_shares, x, layer.weight, *settings, shape=shape)
        inputs = [scales_of(draft, layer.input), shares, *filter(None, [layer.bias])]
        draft.replace(node.result, draft.add(SumOfShares(layer.shape), inputs, layer.shape))
