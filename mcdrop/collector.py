"""How `mcdrop.predict` reaches the heads inside a model's own forward."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .capture.bound import Bound
from .core.masks import Masks


@dataclasses.dataclass
class Collector:
    samples: int | None
    seed: int | None
    row_offset: int
    draws: bool = False
    """Whether it takes the samples themselves, in place of each prediction."""
    tolerance: float | str | None = None
    as_tensors: tuple[Tensor | None, Tensor] | None = None
    """The seed and the row offset again, for compiled code, which would specialise on numbers."""
    visit: Callable[[Any, Bound, Masks], Any] | None = None
    """If given, it draws from each head's bound call, and the model goes on with the plain pass."""
    wishes: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What replaces the head's own `p` or `shared_masks` in those calls."""
    found: list[tuple[str, Any]] = dataclasses.field(default_factory=list)
    """For each call of a head, the head's key and its prediction. With `visit`, what that
    returned and the plain output take the prediction's place.
    """
    returned: Any = None
    """By the model."""


class _Active(threading.local):
    def __init__(self) -> None:
        self.collector: Collector | None = None


active = _Active()
