"""What the kernels compute: a chain of steps, and how to take them in PyTorch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import masks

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
OUTPUTS = ("identity", "softmax", "sigmoid")


class Step(NamedTuple):
    name: str
    """One of linear, dropout and the activations."""
    value: float = 0.0
    """A dropout's rate, a whole multiple of 2⁻¹⁶, or the activation's parameter."""


class Chain(NamedTuple):
    steps: Sequence[Step]
    weights: Sequence[Tensor]
    """One for each linear step."""
    biases: Sequence[Tensor | None]

    def to(self, dtype: torch.dtype) -> "Chain":
        biases = [None if bias is None else bias.to(dtype) for bias in self.biases]
        return Chain(self.steps, [weight.to(dtype) for weight in self.weights], biases)

    def tensors(self) -> list[Tensor]:
        return [*self.weights, *(bias for bias in self.biases if bias is not None)]

    @staticmethod
    def from_tensors(
        steps: Sequence[Step], tensors: Sequence[Tensor], biased: Sequence[bool]
    ) -> "Chain":
        """The inverse of `tensors`. `biased` says which layers have a bias."""
        biases = iter(tensors[len(biased) :])
        return Chain(
            steps, tensors[: len(biased)], [next(biases) if has else None for has in biased]
        )

    def split(self) -> tuple["Chain", "Chain"]:
        """The steps before the first dropout, and the rest."""
        names = [step.name for step in self.steps]
        cut = [*names, "dropout"].index("dropout")
        layers = names[:cut].count("linear")
        return (
            Chain(self.steps[:cut], self.weights[:layers], self.biases[:layers]),
            Chain(self.steps[cut:], self.weights[layers:], self.biases[layers:]),
        )


class Sampling(NamedTuple):
    """Everything about a call but its tensors."""

    output: str
    samples: int
    row_offset: int
    shared_masks: bool
    z: float
    class_axis: int
    """Negative, so that it holds with a sample axis in front."""


def run_steps(
    x: Tensor, chain: Chain, drop: Callable[[Tensor, int, float], Tensor] | None = None
) -> Tensor:
    """`drop(x, site, rate)` stands for each dropout. Without it they do nothing."""
    layers = zip(chain.weights, chain.biases)
    site = 0
    for name, value in chain.steps:
        if name == "linear":
            x = functional.linear(x, *next(layers))
        elif name != "dropout":
            x = ACTIVATIONS[name](x, value)
        elif drop:
            x = drop(x, site, value)
            site += 1
    return x


def run_samples(
    x: Tensor, chain: Chain, seed: Tensor, sampling: Sampling, samples: range
) -> Tensor:
    """Some of the samples, after the output function, in at least float32."""

    def drop(values: Tensor, site: int, rate: float) -> Tensor:
        shape = values.shape[1:]
        keep = masks.keep(
            seed, site, rate, samples, shape, sampling.row_offset, sampling.shared_masks
        )
        return values * keep / (1 - rate)

    logits = run_steps(x[None], chain, drop)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if sampling.output == "softmax":
        logits = logits.softmax(sampling.class_axis)
    elif sampling.output == "sigmoid":
        logits = logits.sigmoid()
    return logits.expand(len(samples), *logits.shape[1:])
