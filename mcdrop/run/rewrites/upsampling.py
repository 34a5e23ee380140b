"""A convolution after nearest upsampling is a transposed convolution before it.

Taps that would fall on copies of one value are summed beforehand. For a 3×3 window after doubling,
that leaves four multiply-adds of nine, and the upsampled tensor is never made.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ...graph.batched import ByExample, Shape
from ...graph.call import Call
from ...graph.draft import Draft, Value
from .channels import channel_drop
from .convolution import Convolution


def _undropped(x: Value) -> Value:
    """A channel mask may have moved past the upsampling, and can move back."""
    return x.maker.inputs[0] if x.maker and channel_drop(x) else x


def upsampled(layer: Convolution) -> Shape | None:
    """The factors by which its input has been upsampled, if that can be folded in and pays."""
    x, node = layer.input, _undropped(layer.input).maker
    if node is None or node.name != "interpolate" or not isinstance(node.operation, ByExample):
        return None
    given = node.read("input", "size", "scale_factor", mode="nearest")
    factors = tuple(after // before for after, before in zip(x.shape, node.inputs[0].shape))[2:]
    scale = given["scale_factor"]
    fits = (
        given["mode"] in ("nearest", "nearest-exact")
        and x.dtype in (torch.float32, torch.float64)  # a sum of weights is rounded
        and set(factors) <= {1, 2, 4, 8}  # whose reciprocals are exact, as torch needs them
        and x.size == node.inputs[0].size * math.prod(factors)
        and (
            scale is None
            or set(scale if isinstance(scale, tuple | list) else [scale]) <= {1, 2, 4, 8}
        )
        and {*layer.stride, *layer.dilation} == {1}
        and all(padding < size for padding, size in zip(layer.padding, layer.window))
    )
    taps = math.prod((size + factor - 1) / factor for size, factor in zip(layer.window, factors))
    return factors if fits and taps < 0.75 * math.prod(layer.window) else None


def _summed_taps(weight: Tensor, factors: Shape) -> Tensor:
    """The transposed convolution's weight."""
    for axis, factor in enumerate(factors, 2):
        padded = functional.pad(weight.movedim(axis, -1), (factor - 1, factor - 1))
        weight = padded.unfold(-1, factor, 1).sum(-1).flip(-1).movedim(-1, axis)
    return weight.transpose(0, 1).contiguous()


def folded_upsampling(draft: Draft) -> None:
    for node in draft.sampled_nodes():
        layer = Convolution.of(node)
        if layer is None or not (factors := upsampled(layer)):
            continue
        outputs, inputs, *window = layer.weight.shape
        shape = inputs, outputs, *(size + factor - 1 for size, factor in zip(window, factors))
        weight = draft.call(_summed_taps, layer.weight, factors, shape=shape)
        padding = [size - 1 - own for size, own in zip(window, layer.padding)]
        function = getattr(torch, f"conv_transpose{len(window)}d")
        source = _undropped(layer.input).maker.inputs[0]  # type: ignore[union-attr]
        if drop := channel_drop(layer.input):
            source = draft.add(drop, [source], source.shape)
        call, operands = Call.of(function, (source, weight, layer.bias, factors, padding), {})
        draft.replace(node.result, draft.add(ByExample(call), operands, layer.shape))
