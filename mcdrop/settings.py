"""A head's arguments, and the checks on them."""

import dataclasses
import operator
import statistics
from numbers import Real
from typing import Any

import torch

from .masks import rounded
from .moments import OUTPUTS

BEHAVIORS = ("mean", "optimistic", "pessimistic")
MAX_SAMPLES = 1 << 30
NO_DROPOUT = (
    "the module has no active dropout (a rate of at least 2**-16), so every σ would be zero; pass "
    "a rate such as p=0.1 to sample before its last weight layer"
)


def checked_integer(name: str, value: Any, low: int, high: int, hint: str = "") -> int:
    if type(value) not in (int, torch.SymInt):
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} is {value!r}; expected an integer")
        value = operator.index(value)
    if not low <= value <= high:
        raise ValueError(f"{name} is {value}; expected {low} to {high}{hint}")
    checked: int = value
    return checked


def checked_samples(samples: Any) -> int:
    return checked_integer("samples", samples, 2, MAX_SAMPLES, ", since σ needs two samples")


def checked_seed(seed: Any) -> int:
    """As a signed 64-bit integer."""
    value = checked_integer("seed", seed, -(1 << 63), (1 << 64) - 1)
    return value - (1 << 64) if value >= 1 << 63 else value


def checked_fraction(name: str, value: Any, zero_allowed: bool) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} is {value!r}; expected a number")
    number = float(value)
    if not (0 < number < 1 or (zero_allowed and number == 0)):
        raise ValueError(
            f"{name} is {value}; expected a number in {'[' if zero_allowed else '('}0, 1)"
        )
    return number


def z_of(confidence: Any) -> float:
    level = checked_fraction("confidence", confidence, zero_allowed=False)
    return -statistics.NormalDist().inv_cdf((1 - level) / 2)


def sampling_rate(own: float, p: float | None) -> float:
    """The rate at which a dropout is sampled, given its own and the caller's."""
    if own and p is not None:
        return rounded(p)
    return rounded(checked_fraction("a dropout's p", own, zero_allowed=True))


@dataclasses.dataclass
class Settings:
    output: str | None
    samples: int
    p: float | None
    confidence: float
    behavior: str
    shared_masks: bool
    class_axis: int | None
    z: float = dataclasses.field(init=False, repr=False)
    label: str = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        if self.output is not None and self.output not in OUTPUTS:
            raise ValueError(f"output is {self.output!r}; expected one of {OUTPUTS}")
        if self.behavior not in BEHAVIORS:
            raise ValueError(f"behavior is {self.behavior!r}; expected one of {BEHAVIORS}")
        if not isinstance(self.shared_masks, bool):
            raise TypeError(f"shared_masks is {self.shared_masks!r}; expected True or False")
        self.samples = checked_samples(self.samples)
        if self.p is not None:
            self.p = checked_fraction("p", self.p, zero_allowed=True)
        if self.class_axis is not None:
            self.class_axis = checked_integer("class_axis", self.class_axis, -64, 63)
        self.confidence = checked_fraction("confidence", self.confidence, zero_allowed=False)
        self.z = z_of(self.confidence)
        self.label = ", ".join(f"{name}={getattr(self, name)!r}" for name in NAMES)


NAMES = tuple(field.name for field in dataclasses.fields(Settings) if field.init)
