"""What the kernels compute: a chain of steps, and how to take them in PyTorch.

A chain's tensors travel beside it as one list, in the order of the steps. Steps see units on the
last axis, whatever axis the module keeps them on.
"""

import functools
import json
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .settings import NO_DROPOUT, sampling_rate

# The names of csrc/activations.h. Each takes the input and the step's value.
ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "relu": lambda x, _: functional.relu(x),
    "leaky_relu": functional.leaky_relu,
    "elu": functional.elu,
    "gelu": lambda x, _: functional.gelu(x),
    "gelu_tanh": lambda x, _: functional.gelu(x, approximate="tanh"),
    "silu": lambda x, _: functional.silu(x),
    "tanh": lambda x, _: torch.tanh(x),
    "hardswish": lambda x, _: functional.hardswish(x),
}
_NORM = ("weight", "bias", "running_mean", "running_var")
TENSORS = {"linear": ("weight", "bias"), "batch_norm": _NORM, "layer_norm": _NORM}

# What may follow the last step, in PyTorch. Reshapes leave the values and their order alone.
RESHAPES = {"flatten", "unflatten", "squeeze", "unsqueeze", "reshape", "contiguous"}
TAILS = {
    *RESHAPES,
    *ACTIVATIONS,
    *("permute", "transpose", "mean", "sum", "amax", "logsumexp", "add", "sub", "mul", "truediv"),
    *("softmax", "log_softmax", "sigmoid", "softplus", "exp", "clamp"),
    *(
        f"{adaptive}{kind}_pool{axes}d"
        for adaptive in ("", "adaptive_")
        for kind in ("avg", "max")
        for axes in (1, 2, 3)
    ),
}
SPACES = {"functional": functional, "torch": torch, "operator": operator, "method": Tensor}

Tensors = Sequence[Tensor | None]


class Step(NamedTuple):
    name: str
    """One of linear, dropout, batch_norm, layer_norm, maxout and the activations."""
    value: float = 0.0
    """A dropout's rate (a multiple of 2⁻¹⁶), a norm's epsilon, a maxout's pieces, or a slope."""


class TailCall(NamedTuple):
    space: str
    name: str
    args: list[Any]
    kwargs: dict[str, Any]


class Chain(NamedTuple):
    steps: Sequence[Step]
    unit_axis: int = -1
    """Where the module keeps its units: further left for a convolution."""
    tail: Sequence[TailCall] = ()
    ending: str | None = None
    """The module's own softmax, log_softmax or sigmoid."""
    ending_axis: int | None = None

    def text(self) -> str:
        """The form in which an operator takes it, and an exported program keeps it."""
        return json.dumps(self)

    def owners(self) -> list[str]:
        """For each tensor, the name of its step."""
        return [step.name for step in self.steps for _ in TENSORS.get(step.name, ())]

    def with_rates(self, p: float | None) -> "Chain":
        """Applies the caller's `p`, and rounds the rates as the masks do."""
        steps = list(self.steps)
        if p and all(step.name != "dropout" for step in steps):
            last = max(index for index, step in enumerate(steps) if step.name == "linear")
            steps.insert(last, Step("dropout", p))
        steps = [
            Step(name, sampling_rate(value, p) if name == "dropout" else value)
            for name, value in steps
        ]
        steps = [step for step in steps if step != ("dropout", 0)]
        if p != 0 and all(step.name != "dropout" for step in steps):
            raise ValueError(NO_DROPOUT)
        return self._replace(steps=steps)

    def split(self) -> tuple["Chain", "Chain", int]:
        """The steps before the first dropout, the rest, and how many tensors the first have."""
        cut = [*(step.name for step in self.steps), "dropout"].index("dropout")
        once = Chain(self.steps[:cut], self.unit_axis)
        return once, self._replace(steps=self.steps[cut:]), len(once.owners())


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Chain:
    steps, unit_axis, calls, *ending = json.loads(text)
    tail = [TailCall(*call) for call in calls]
    if any(call.name not in TAILS for call in tail):
        raise ValueError(f"this is not one of mcdrop's chains: {text}")
    return Chain([Step(*step) for step in steps], unit_axis, tail, *ending)


def with_gaps(tensors: Sequence[Tensor], present: Iterable[bool]) -> Tensors:
    rest = iter(tensors)
    return [next(rest) if has else None for has in present]


def maxout(x: Tensor, pieces: int) -> Tensor:
    return torch.unflatten(x, -1, (-1, pieces)).amax(-1)


def _normalise(x: Tensor, step: Step, tensors: Tensors, spare_axes: int) -> Tensor:
    """`spare_axes` is how many axes follow the one that a batch_norm acts on."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    spread = [-1, *[1] * spare_axes * (step.name == "batch_norm")]
    weight, bias, mean, variance = (
        t if t is None else t.to(wide.dtype).view(spread) for t in tensors
    )
    if mean is None or variance is None:
        wide = functional.layer_norm(wide, x.shape[-1:], eps=step.value)
    else:
        wide = (wide - mean) * (variance + step.value).rsqrt()
    wide = wide if weight is None else wide * weight
    return (wide if bias is None else wide + bias).to(x.dtype)


def run_steps(
    x: Tensor,
    chain: Chain,
    tensors: Tensors,
    drop: Callable[[Tensor, int, float], Tensor] | None = None,
) -> Tensor:
    """With `drop(x, site, rate)` for each dropout, the result has a sample axis in front."""
    spare_axes = max(0, x.dim() - 2) if chain.unit_axis == -1 else 0
    x, site, rest = x[None] if drop else x, 0, iter(tensors)
    for step in chain.steps:
        own: list[Any] = [next(rest) for _ in TENSORS.get(step.name, ())]
        if step.name == "linear":
            x = functional.linear(x, own[0].flatten(1), own[1])
        elif own:
            x = _normalise(x, step, own, spare_axes)
        elif step.name == "maxout":
            x = maxout(x, int(step.value))
        elif step.name != "dropout":
            x = ACTIVATIONS[step.name](x, step.value)
        elif drop:
            x = drop(x, site, step.value)
            site += 1
    return x


def run_tail(x: Tensor, chain: Chain) -> Tensor:
    """From one sample's last step to the module's output, short of its ending."""
    x = x.movedim(-1, chain.unit_axis)
    for call in chain.tail:
        x = getattr(SPACES[call.space], call.name)(x, *call.args, **call.kwargs)
    return x
