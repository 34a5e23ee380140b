"""Checks a chain's tensors, and works out the shapes that follow from them."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .chain import TENSORS, Chain, run_tail
from .moments import Sampling

Description = tuple[torch.Size, torch.dtype, torch.device, torch.layout]
describe = operator.attrgetter("shape", "dtype", "device", "layout")


class Shapes(NamedTuple):
    leading: Sequence[int]
    """The input's axes but the units'."""
    widths: list[int]
    """The number of units before each step, and after the last."""
    output: Sequence[int]
    """Of the module's output."""
    sampling: Sampling
    """Settled."""


def _check_linear(
    index: int, own: Sequence[Description | None], chain: Chain, width: int, x: Description
) -> int:
    weight, bias = (None if tensor is None else tuple(tensor[0]) for tensor in own)
    window = (1,) * (-1 - chain.unit_axis)
    if (
        weight is None
        or len(weight) < 2
        or weight[2:] != window
        or 0 in weight
        or bias not in (None, weight[:1])
    ):
        raise ValueError(
            f"weight layer {index} of the head has a weight of shape {weight} and a bias of shape "
            f"{bias}; expected [outputs, inputs{', 1' * len(window)}] and [outputs], neither empty"
        )
    if weight[1] != width:
        raise ValueError(
            f"weight layer {index} of the head expects {weight[1]} features, but gets {width} "
            f"(the head's input has shape {tuple(x[0])})"
        )
    for tensor in own:
        if tensor is not None and tensor[1] is not x[1]:
            raise TypeError(f"the head's input is {x[1]}, but its weights are {tensor[1]}")
    return weight[0]


def _check_norm(name: str, own: Sequence[Description | None], units: int) -> None:
    for tensor in own:
        if tensor is not None and (tensor[0] != (units,) or not tensor[1].is_floating_point):
            raise ValueError(
                f"a {name} of the head has a {tensor[1]} tensor of shape {tuple(tensor[0])}, but "
                f"gets {units} features"
            )
    if any((tensor is None) == (name == "batch_norm") for tensor in own[2:]):
        raise ValueError(f"a {name} of the head has the wrong running statistics")


def check(
    chain: Chain, sampling: Sampling, x: Description, tensors: Sequence[Description | None]
) -> Shapes:
    shape, dtype, device, layout = x
    rank, axis = len(shape), chain.unit_axis
    if not dtype.is_floating_point or layout != torch.strided or rank == 0:
        raise TypeError(
            f"the head's input is a {rank}-D {layout} tensor of {dtype}; expected a dense "
            "floating-point tensor with an axis of features"
        )
    if axis != -1 and rank + axis not in (0, 1):
        raise ValueError(
            f"the head's input has shape {tuple(shape)}, but its convolutions take {1 - axis} axes"
        )
    if len(tensors) != len(chain.owners()):
        raise ValueError(f"the chain takes {len(chain.owners())} tensors, but got {len(tensors)}")
    for tensor in tensors:
        if tensor is not None and tensor[2] != device:
            raise ValueError(f"the head's input is on {device}, but its weights on {tensor[2]}")
        if tensor is not None and tensor[3] != torch.strided:
            raise TypeError(f"the head has a {tensor[3]} weight; expected a dense one")

    widths, layers, rest = [shape[axis]], 0, iter(tensors)
    for name, value in chain.steps:
        own, width = [next(rest) for _ in TENSORS.get(name, ())], widths[-1]
        if name == "linear":
            width = _check_linear(layers, own, chain, width, x)
            layers += 1
        elif name == "batch_norm" and rank + axis < 1:
            raise ValueError(
                f"the head's input has shape {tuple(shape)}, but its BatchNorm needs a batch axis"
            )
        elif own:
            _check_norm(name, own, shape[1] if name == "batch_norm" and rank + axis > 1 else width)
        elif name == "maxout":
            if width % int(value):
                raise ValueError(f"a maxout of {int(value)} pieces gets {width} features")
            width //= int(value)
        widths.append(width)

    leading = list(shape)
    del leading[axis]
    output: Sequence[int] = [*leading, widths[-1]]
    if chain.tail or axis != -1:
        output = run_tail(torch.empty(output, device="meta"), chain).shape
    usual_axis = 1 if chain.tail and axis != -1 and rank + axis == 1 else max(axis, -len(output))
    return Shapes(
        leading,
        widths,
        output,
        sampling.settled(output, usual_axis, chain.ending, chain.ending_axis),
    )
