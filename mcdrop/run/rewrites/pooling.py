"""Gives max pooling to a CPU kernel, with a ReLU on either side of it.

Torch's kernel also finds and writes the index of each maximum, which only a backward pass needs.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core.native import _native
from ...graph.batched import Along, Batched, ByExample, Chunk, Shape
from ...graph.draft import Draft, DraftNode
from .convolution import for_each_axis

# The fields of a PoolingAxis of csrc/pooling.h, for an axis that the input lacks.
_FLAT = 1, 1, 1, 1, 0, 1
_LONGEST_LINE = 1 << 30


@dataclasses.dataclass(frozen=True)
class MaxPooling(Batched):
    axes: tuple[Shape, ...]
    shape: Shape
    """Of one sample of the result."""
    relu: bool
    label, is_fresh, channels_last = "pooling kernel", True, True

    def run(self, operands: list[Any], sampled: Sequence[bool], chunk: Chunk) -> list[Tensor]:
        x = operands[0].movedim(2, -1).resolve_neg().contiguous()
        examples, channels, *sizes = self.shape
        y = x.new_empty(size=(len(x), examples, *sizes, channels))
        pooling = _native.Pooling(
            self.axes, len(x) * examples, channels, self.relu, x.data_ptr(), y.data_ptr()
        )
        pooling.run_cpu(torch.get_num_threads(), 0)
        return [y.movedim(-1, 2)]


def _axes(node: DraftNode) -> tuple[Shape, ...]:
    given = node.read("input", "kernel_size", stride=None, padding=0, dilation=1)
    inputs, outputs = node.inputs[0].shape[2:], node.result.shape[2:]
    window = given["kernel_size"]
    settings = window, given["stride"] or window, given["padding"], given["dilation"]
    each = [for_each_axis(setting, len(inputs)) for setting in settings]
    return *[_FLAT] * (3 - len(inputs)), *zip(inputs, outputs, *each)


def _is_relu(node: DraftNode | None) -> bool:
    return node is not None and node.name == "relu" and isinstance(node.operation, Along)


def pooling_in_kernel(draft: Draft) -> None:
    for node in draft.sampled_nodes() if draft.has_kernels and draft.device.type == "cpu" else ():
        is_pooling = (
            node.name in ("max_pool1d", "max_pool2d", "max_pool3d") and len(node.inputs) == 1
        )
        if not (is_pooling and isinstance(node.operation, ByExample)):
            continue
        x, y = node.inputs[0], node.result
        line = x.shape[1] * max(x.shape[-1], y.shape[-1])
        if x.dtype is not torch.float32 or not x.size or line > _LONGEST_LINE:
            continue
        axes, user = _axes(node), y.only_user
        # With dilation, a window can lie wholly in the padding, and give minus infinity.
        if x.maker and _is_relu(x.maker) and all(axis[-1] == 1 for axis in axes):
            x = x.maker.inputs[0]
        if user and _is_relu(user):
            y = user.result
        operation = MaxPooling(axes, y.shape, x is not node.inputs[0] or y is not node.result)
        draft.replace(y, draft.add(operation, [x], y.shape))
