"""How `mcdrop.predict` reaches the head inside a model's own forward."""

import dataclasses
import threading

from .prediction import Prediction


@dataclasses.dataclass
class Collector:
    samples: int | None
    seed: int | None
    row_offset: int
    predictions: list[Prediction] = dataclasses.field(default_factory=list)


class _Active(threading.local):
    def __init__(self) -> None:
        self.collector: Collector | None = None


active = _Active()
