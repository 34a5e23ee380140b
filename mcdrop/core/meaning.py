"""What an output's numbers stand for, and how they turn into a sample and back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

OUTPUTS = ("identity", "softmax", "sigmoid")


def result_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


class Meaning(NamedTuple):
    output: str
    """One of OUTPUTS."""
    axis: int = -1
    """That of the classes, counted from the end, so that it holds with a sample axis in front."""
    ending: str | None = None
    """The softmax, sigmoid, log_softmax or log_sigmoid that the module has applied itself."""

    def check_classes(self, shape: Sequence[int]) -> None:
        if self.output == "softmax" and (not shape or shape[self.axis] == 1):
            raise ValueError(
                'a softmax over one class is always 1; use output="sigmoid" for a single logit, or '
                'output="identity" for regression'
            )

    def to_sample(self, values: Tensor) -> Tensor:
        """From what the module returns, in at least float32."""
        values = values.to(result_dtype(values.dtype))
        if self.ending:
            return values.exp() if self.ending.startswith("log_") else values
        if self.output == "softmax":
            return values.softmax(self.axis)
        return values.sigmoid() if self.output == "sigmoid" else values

    def from_score(self, score: Tensor, dtype: torch.dtype) -> Tensor:
        """The kind of thing that the module returns, in a tensor that the caller may write to."""
        if self.output == "identity":
            return score.to(dtype, copy=True)
        limits = torch.finfo(score.dtype)
        score = score.clamp(limits.tiny, 1 - limits.eps / 2)
        if self.ending is None and self.output == "sigmoid":
            score = score.logit()
        elif self.ending != self.output:
            score = score.log()
        return score.to(dtype)

    def entropy(self, probabilities: Tensor) -> Tensor:
        """In nats, with a finite gradient at 0 and 1."""

        def term(p: Tensor) -> Tensor:
            return p * p.clamp_min(torch.finfo(p.dtype).tiny).log()

        if self.output == "softmax":
            return -term(probabilities).sum(self.axis)
        return -(term(probabilities) + term(1 - probabilities))


def dissent(draws: Tensor) -> Tensor:
    """The share of `[T, ..., classes]` that votes against the majority."""
    votes = draws.argmax(-1)
    shares = (votes != votes.mode(0).values).float().mean(0)
    return shares.where(~draws.isnan().any(-1).any(0), torch.nan)


def output_of(given: str | None, ending: str | None) -> str:
    """The output function, from the caller's word and the module's own last step."""
    own = ending and ending.removeprefix("log_")
    if own and given not in (None, own):
        raise ValueError(f"output is {given!r}, but the module ends in {ending}; leave it out")
    output = own or given
    if output is None:
        raise ValueError(
            'output is required: "softmax" for one class out of several, "sigmoid" for independent '
            'labels, or "identity" for regression'
        )
    return output


def class_axis_of(given: int | None, own: int | None, usual: int, rank: int) -> int:
    """From the end. `own` is that of the module's softmax, and `usual` its last layer's units."""
    axes = [axis for axis in (given, own) if axis is not None] or [usual]
    for axis in axes:
        if not -rank <= axis < rank:
            raise ValueError(f"the class axis is {axis}, but the output has {rank} axes")
    if (axes[0] - axes[-1]) % rank:
        raise ValueError(f"class_axis is {given}, but the module's softmax is over {own}")
    return axes[0] % rank - rank


def softmax_axis(dim: int | None, rank: int) -> int:
    """With torch's rule for a softmax that names none."""
    return dim if dim is not None else 0 if rank in (0, 1, 3) else 1
