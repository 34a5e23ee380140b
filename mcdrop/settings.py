"""A head's arguments, and the checks on them."""

import dataclasses
import math
import statistics
from collections.abc import Mapping
from numbers import Real
from typing import Any

from .capture.gaussian import GAUSSIAN
from .capture.outputs import Output, checked_output, names_in
from .capture.rates import P
from .core.checks import checked_fraction, checked_integer, checked_samples
from .core.tolerance import TOP, Rule

BEHAVIORS = ("mean", "optimistic", "pessimistic")


def z_of(confidence: Any) -> float:
    level = checked_fraction("confidence", confidence, zero_allowed=False)
    return -statistics.NormalDist().inv_cdf((1 - level) / 2)


def _checked_rate(name: str, rate: Any) -> float | None:
    return None if rate is None else checked_fraction(name, rate, zero_allowed=True)


def checked_p(p: Any) -> P:
    if not isinstance(p, Mapping):
        return _checked_rate("p", p)
    for pattern in p:
        if not isinstance(pattern, str):
            raise TypeError(f"p has the key {pattern!r}; expected a pattern for module names")
    return {pattern: _checked_rate(f"p[{pattern!r}]", rate) for pattern, rate in p.items()}


def _checked_tolerance(tolerance: Any) -> float | str:
    problem = f'tolerance is {tolerance!r}; expected a positive number or "top"'
    if isinstance(tolerance, bool) or not isinstance(tolerance, Real | str):
        raise TypeError(problem)
    if tolerance == TOP:
        return TOP
    if isinstance(tolerance, str) or not 0 < float(tolerance) < math.inf:
        raise ValueError(problem)
    return float(tolerance)


@dataclasses.dataclass
class Settings:
    """Stored heads hold one of these, by the names of its fields."""

    output: Output
    samples: int
    p: P
    confidence: float
    behavior: str
    shared_masks: bool
    class_axis: int | None
    tolerance: float | str | None = None
    """Heads that were stored without one find this default on the class."""
    z: float = dataclasses.field(init=False, repr=False)
    label: str = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.output = checked_output(self.output)
        if self.behavior not in BEHAVIORS:
            raise ValueError(f"behavior is {self.behavior!r}; expected one of {BEHAVIORS}")
        if not isinstance(self.shared_masks, bool):
            raise TypeError(f"shared_masks is {self.shared_masks!r}; expected True or False")
        self.samples = checked_samples(self.samples)
        self.p = checked_p(self.p)
        if self.class_axis is not None:
            self.class_axis = checked_integer("class_axis", self.class_axis, -64, 63)
        self.confidence = checked_fraction("confidence", self.confidence, zero_allowed=False)
        self.z = z_of(self.confidence)
        if self.tolerance is not None:
            self.tolerance = _checked_tolerance(self.tolerance)
        shown = [name for name in NAMES if name != "tolerance" or self.tolerance]
        self.label = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)

    def rule(self, tolerance: Any = None) -> Rule | None:
        """For early stopping, if there is any. A call's own `tolerance` comes first."""
        tolerance = self.tolerance if tolerance is None else _checked_tolerance(tolerance)
        if tolerance is None:
            return None
        are_variances = []
        for name in names_in(self.output):
            are_variances += [False, True] if name == GAUSSIAN else [False]
        variances = frozenset(index for index, is_one in enumerate(are_variances) if is_one)
        return Rule(tolerance, self.confidence, self.z, variances)

    @property
    def is_simple(self) -> bool:
        """Whether it has one output and one rate."""
        has_several = isinstance(self.output, (dict, tuple)) or self.output == GAUSSIAN
        return not isinstance(self.p, dict) and not has_several


NAMES = tuple(field.name for field in dataclasses.fields(Settings) if field.init)
