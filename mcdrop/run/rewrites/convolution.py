"""A convolution's arguments, for the rewrites that take one apart."""

from typing import Any, NamedTuple

import torch

from ...graph import functions
from ...graph.batched import ByExample, Shape
from ...graph.call import Call
from ...graph.draft import Draft, DraftNode, Value


def for_each_axis(setting: Any, axes: int) -> Shape:
    """Torch also takes one number for all."""
    values = tuple(setting) if isinstance(setting, tuple | list) else (setting,)
    return values * (axes // len(values))


class Convolution(NamedTuple):
    """In one group, on `[examples, channels, ...]`. A setting has an entry for each axis after."""

    input: Value
    weight: Value
    bias: Value | None
    stride: Shape
    padding: Shape
    dilation: Shape
    shape: Shape
    """Of the result."""
    transposed: bool = False

    @staticmethod
    def of(node: DraftNode, or_transposed: bool = False) -> "Convolution | None":
        transposed = "transpose" in node.name
        is_layer = node.name in functions.CONVOLUTIONS and isinstance(node.operation, ByExample)
        if not is_layer or (transposed and not or_transposed):
            return None
        last = {"output_padding": 0, "groups": 1} if transposed else {"dilation": 1}
        defaults = {"bias": None, "stride": 1, "padding": 0, **last, "groups": 1, "dilation": 1}
        given = node.read("input", "weight", **defaults)
        window, padding = given["weight"].shape[2:], given["padding"]
        stride, dilation = (for_each_axis(given[x], len(window)) for x in ("stride", "dilation"))
        reach = [step * (size - 1) for size, step in zip(window, dilation)]
        if given["groups"] != 1 or (padding == "same" and any(one % 2 for one in reach)):
            return None
        if isinstance(padding, str):
            padding = [one // 2 * (padding == "same") for one in reach]
        settings = stride, for_each_axis(padding, len(window)), dilation
        tensors = given["input"], given["weight"], given["bias"]
        return Convolution(*tensors, *settings, node.result.shape, transposed)

    @property
    def window(self) -> Shape:
        return self.weight.shape[2:]

    def add_to(self, draft: Draft) -> Value:
        call, inputs = Call.of(getattr(torch, f"conv{len(self.window)}d"), self[:6], {})
        return draft.add(ByExample(call), inputs, self.shape)
