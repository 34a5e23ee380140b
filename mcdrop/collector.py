"""How `mcdrop.predict` reaches the head inside a model's own forward."""

import dataclasses
import threading
from collections.abc import Sequence

from .prediction import Prediction


@dataclasses.dataclass
class Collector:
    samples: int | None
    seed: int | None
    row_offset: int
    grid: Sequence[tuple[int, float]] = ()
    """Asks each call for a prediction at every T and p. The model goes on with the last.

    The first p is above zero.
    """
    predictions: list[Prediction] = dataclasses.field(default_factory=list)
    output: str = ""
    class_axis: int = -1
    """These two describe a grid's predictions."""


class _Active(threading.local):
    def __init__(self) -> None:
        self.collector: Collector | None = None


active = _Active()
