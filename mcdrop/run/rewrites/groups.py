"""Gives group and instance norms to a CPU kernel that leaves the channels last."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...core.native import _native
from ...graph.batched import Batched, ByExample, Chunk
from ...graph.draft import Draft
from ..strided import Addresses
from .eligible import fits_cpu_kernels


def normalise_groups(
    x: Tensor,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    instruction_set: int = 0,
) -> Tensor:
    """Of `[samples, rows, channels, ...]`."""
    samples, rows, channels, *sides = x.shape
    addresses, output = Addresses(), x.new_empty(samples, rows, *sides, channels)
    _native.normalise_groups_cpu(
        images=samples * rows,
        positions=math.prod(sides),
        channels=channels,
        groups=groups,
        epsilon=epsilon,
        input=addresses.packed(x.movedim(2, -1), *output.shape),
        weight=addresses.packed(weight, channels),
        bias=addresses.packed(bias, channels),
        output=output.data_ptr(),
        threads=torch.get_num_threads(),
        instruction_set=instruction_set,
    )
    return output.movedim(-1, 2)


@dataclasses.dataclass(frozen=True)
class GroupNorm(Batched):
    """Takes the input, the weight and the bias."""

    groups: int
    epsilon: float
    label, is_fresh, channels_last = "norm kernel", True, True

    def run(self, operands: list[Any], sampled: Sequence[bool], chunk: Chunk) -> list[Tensor]:
        x, weight, bias = operands
        return [normalise_groups(x, self.groups, weight, bias, self.epsilon)]


def group_norms_in_kernel(draft: Draft) -> None:
    for node in draft.sampled_nodes():
        if not isinstance(node.operation, ByExample) or not fits_cpu_kernels(draft, node):
            continue
        x, function = node.inputs[0], node.operation.call.function
        if function is functional.group_norm:
            given = node.read("input", "num_groups", "weight", "bias", eps=1e-5)
        elif function is functional.instance_norm:
            names = "input", "running_mean", "running_var", "weight", "bias"
            given = node.read(*names, use_input_stats=True, momentum=0, eps=1e-5)
            given["num_groups"] = given["use_input_stats"] and x.shape[1]
        else:
            continue
        if given["num_groups"]:
            operation = GroupNorm(given["num_groups"], given["eps"])
            draft.replace(
                node.result, draft.add(operation, [x, given["weight"], given["bias"]], x.shape)
            )
