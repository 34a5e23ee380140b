"""A convolution's arguments, for the rewrites that take one apart."""

from typing import Any, NamedTuple

import torch

from ...graph.batched import ByExample, Shape
from ...graph.call import Call
from ...graph.draft import Draft, DraftNode, Value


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

    @staticmethod
    def of(node: DraftNode) -> "Convolution | None":
        if node.name not in ("conv1d", "conv2d", "conv3d") or not isinstance(
            node.operation, ByExample
        ):
            return None
        given = node.read("input", "weight", bias=None, stride=1, padding=0, dilation=1, groups=1)
        window, padding = given["weight"].shape[2:], given["padding"]

        def for_each_axis(value: Any) -> Shape:
            values = tuple(value) if isinstance(value, tuple | list) else (value,)
            return values * (len(window) // len(values))

        stride, dilation = for_each_axis(given["stride"]), for_each_axis(given["dilation"])
        reach = [step * (size - 1) for size, step in zip(window, dilation)]
        if given["groups"] != 1 or (padding == "same" and any(one % 2 for one in reach)):
            return None
        if isinstance(padding, str):
            padding = [one // 2 * (padding == "same") for one in reach]
        settings = stride, for_each_axis(padding), dilation
        return Convolution(
            given["input"], given["weight"], given["bias"], *settings, node.result.shape
        )

    @property
    def window(self) -> Shape:
        return self.weight.shape[2:]

    def add_to(self, draft: Draft) -> Value:
        call, inputs = Call.of(getattr(torch, f"conv{len(self.window)}d"), self[:-1], {})
        return draft.add(ByExample(call), inputs, self.shape)
