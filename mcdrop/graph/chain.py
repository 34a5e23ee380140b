"""What the kernels compute: a chain of steps, its shapes, and how to take it in PyTorch.

A chain's operands are its input and then its steps' tensors, in order, with None for one that a
step lacks. The input and the tensor of an add may be *sampled*: have a leading axis of samples.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..core.layout import Layout


class Activation(NamedTuple):
    layer: type[nn.Module]
    function: Callable[[Tensor, float], Tensor]
    parameter: str = ""
    """The name of the step's value, as the layer's attribute and as the function's argument."""
    default: float = 0.0


# The names are those of csrc/activations.h, and of torch's functions.
ACTIVATIONS = {
    "relu": Activation(nn.ReLU, lambda x, _: functional.relu(x)),
    "leaky_relu": Activation(nn.LeakyReLU, functional.leaky_relu, "negative_slope", 0.01),
    "elu": Activation(nn.ELU, functional.elu, "alpha", 1.0),
    "gelu": Activation(nn.GELU, lambda x, _: functional.gelu(x)),
    "gelu_tanh": Activation(nn.GELU, lambda x, _: functional.gelu(x, approximate="tanh")),
    "silu": Activation(nn.SiLU, lambda x, _: functional.silu(x)),
    "tanh": Activation(nn.Tanh, lambda x, _: torch.tanh(x)),
    "hardswish": Activation(nn.Hardswish, lambda x, _: functional.hardswish(x)),
}
GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_NORM = ("weight", "bias", "running_mean", "running_var")
TENSORS = {
    "linear": ("weight", "bias"),
    "batch_norm": _NORM,
    "layer_norm": _NORM,
    "add": ("values",),
}
LAYERS = ("linear", "layer_norm", "maxout")
"""The steps that mix units. Any other takes each unit by itself."""
RESIDUALS = ("fork", "join", "add")
"""A fork remembers the values, in the place of an earlier fork's, and a join adds them back. An add
adds its tensor, which has the shape and dtype of the values."""

Tensors = Sequence[Tensor | None]
Description = tuple[torch.Size, torch.dtype, torch.device, torch.layout]
describe = operator.attrgetter("shape", "dtype", "device", "layout")


class Step(NamedTuple):
    name: str
    """One of linear, dropout, batch_norm, layer_norm, maxout, the residuals and the activations."""
    value: float = 0.0
    """A dropout's rate (a multiple of 2⁻¹⁶), a norm's epsilon, a maxout's pieces, or a slope."""
    site: int = 0
    """A dropout's number in the mask rule."""


class Chain(NamedTuple):
    steps: tuple[Step, ...]
    layout: Layout
    """Of its input. A convolution's units are not on the last axis."""
    sampled: tuple[int, ...] = ()
    """The places among the operands of those that are sampled."""

    @property
    def has_dropout(self) -> bool:
        return any(step.name == "dropout" for step in self.steps)

    @property
    def is_sampled(self) -> bool:
        """Whether its output differs from sample to sample."""
        return bool(self.sampled) or self.has_dropout

    def sample_shape(self, shape: Sequence[int]) -> Sequence[int]:
        """Of one sample of an input of that shape."""
        return shape[1:] if 0 in self.sampled else shape

    def places(self) -> list[int]:
        """For each step, and for the end, the place of the next tensor among the operands."""
        counts = (len(TENSORS.get(step.name, ())) for step in self.steps)
        return list(itertools.accumulate(counts, initial=1))

    def prefix_length(self) -> int:
        """How many steps are taken once for all samples. A fork is left with its join."""
        if 0 in self.sampled:
            return 0
        for index, ((name, _, _), place) in enumerate(zip(self.steps, self.places())):
            if name in ("dropout", "fork") or (name == "add" and place in self.sampled):
                return index
        return len(self.steps)

    def owners(self) -> list[str]:
        """For each tensor, the name of its step."""
        return [step.name for step in self.steps for _ in TENSORS.get(step.name, ())]

    def split(self) -> tuple["Chain", "Chain", int]:
        """The prefix, the rest, and how many tensors the prefix has."""
        cut = self.prefix_length()
        count = self.places()[cut] - 1
        rest = Chain(self.steps[cut:], self.layout, tuple(place - count for place in self.sampled))
        return Chain(self.steps[:cut], self.layout), rest, count

    def by_points(self, operand: Tensor, place: int, rank: int) -> Tensor:
        """The input or an add's tensor, as `[..., rows, positions, units]`.

        `rank` is that of one sample of the input. After it, the units are on one axis.
        """
        leading = int(place in self.sampled)
        is_merged = operand.dim() - leading < rank
        layout = self.layout._replace(unit_span=1) if is_merged else self.layout
        return layout.split(operand, leading)

    def run(
        self, x: Tensor, tensors: Tensors, drop: Callable[[Tensor, Step], Tensor] | None = None
    ) -> Tensor:
        """In PyTorch. `drop` gets `[..., rows, positions, units]`, and may add a sample axis."""
        shape, rest = self.sample_shape(x.shape), iter(tensors)
        x = remembered = self.by_points(x, 0, len(shape))
        for step, place in zip(self.steps, self.places()):
            own: list[Any] = [next(rest) for _ in TENSORS.get(step.name, ())]
            if step.name == "linear":
                x = functional.linear(x, own[0].flatten(1), own[1])
            elif step.name == "fork":
                remembered = x
            elif step.name == "join":
                x = x + remembered
            elif step.name == "add":
                x = x + self.by_points(own[0], place, len(shape))
            elif own:
                x = _normalise(x, step.value, own)
            elif step.name == "maxout":
                x = maxout(x, int(step.value))
            elif step.name != "dropout":
                x = ACTIVATIONS[step.name].function(x, step.value)
            elif drop:
                x = drop(x, step)
        return self.layout.join(x, shape)

    def widths(self, x: Description, tensors: Sequence[Description | None]) -> list[int]:
        """The number of units before each step, and after the last, once the operands fit."""
        _check_sampled(self, [x, *tensors])
        x = (torch.Size(self.sample_shape(x[0])), *x[1:])
        _check_input(self, x, tensors)
        widths, layers, rest, remembered = [self.layout.sizes(x[0])[2]], 0, iter(tensors), 0
        for (name, value, _), place in zip(self.steps, self.places()):
            own, width = [next(rest) for _ in TENSORS.get(name, ())], widths[-1]
            if name == "linear":
                width = _check_linear(layers, own, self.layout.unit_axis, width, x)
                layers += 1
            elif name == "fork":
                remembered = width
            elif name == "join" and remembered != width:
                source = f"a fork of {remembered}" if remembered else "no fork"
                raise ValueError(f"a join of {width} features follows {source}")
            elif name == "add":
                _check_add(self.layout, own[0], place in self.sampled, width, x)
            elif own:
                _check_norm(name, own, width)
            elif name == "maxout":
                if width % int(value):
                    raise ValueError(f"a maxout of {int(value)} pieces gets {width} features")
                width //= int(value)
            widths.append(width)
        return widths


def maxout(x: Tensor, pieces: int) -> Tensor:
    return torch.unflatten(x, -1, (-1, pieces)).amax(-1)


def _normalise(x: Tensor, epsilon: float, tensors: Tensors) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    weight, bias, mean, variance = (t if t is None else t.to(wide.dtype) for t in tensors)
    if mean is None or variance is None:
        wide = functional.layer_norm(wide, x.shape[-1:], eps=epsilon)
    else:
        wide = (wide - mean) * (variance + epsilon).rsqrt()
    wide = wide if weight is None else wide * weight
    return (wide if bias is None else wide + bias).to(x.dtype)


def _check_sampled(chain: Chain, operands: Sequence[Description | None]) -> None:
    allowed = [owner == "add" for owner in ("add", *chain.owners())]
    counts = set()
    for place in chain.sampled:
        operand = operands[place] if 0 <= place < min(len(allowed), len(operands)) else None
        if operand is None or not allowed[place] or not operand[0]:
            raise ValueError(f"operand {place} of the chain cannot have an axis of samples")
        counts.add(operand[0][0])
    if len(counts) > 1:
        raise ValueError(
            f"the chain's operands have different numbers of samples: {sorted(counts)}"
        )


def _check_add(
    layout: Layout, own: Description | None, sampled: bool, width: int, x: Description
) -> None:
    expected = layout.with_units(x[0], width)
    shapes = [expected, list(x[0])] if width == layout.sizes(x[0])[2] else [expected]
    if own is None or list(own[0][sampled:]) not in shapes or own[1] is not x[1]:
        got = "no tensor" if own is None else f"{own[1]} of shape {tuple(own[0][sampled:])}"
        raise ValueError(f"an add gets {got}, but the values are {x[1]} of shape {tuple(expected)}")


def _check_input(chain: Chain, x: Description, tensors: Sequence[Description | None]) -> None:
    shape, dtype, device, layout = x
    rank, axis = len(shape), chain.layout.unit_axis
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


def _check_linear(
    index: int, own: Sequence[Description | None], unit_axis: int, width: int, x: Description
) -> int:
    weight, bias = (None if tensor is None else tuple(tensor[0]) for tensor in own)
    window = (1,) * (-1 - unit_axis)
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
