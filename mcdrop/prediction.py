"""The statistics of a head's samples."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .core import private


class Prediction(NamedTuple):
    """Tensors shaped like the module's output: float32, or float64 for float64 input.

    For a softmax, `entropy` and `mutual_information` lack the class axis.
    """

    mean: Tensor
    """E, the mean of the T samples."""
    std: Tensor
    """σ, with divisor T."""
    optimistic: Tensor
    """E + zσ/√T. A score: it is not clamped."""
    pessimistic: Tensor
    """E − zσ/√T."""
    entropy: Tensor | None = None
    """The entropy of E in nats. None for identity."""
    mutual_information: Tensor | None = None
    """That entropy less the samples' mean entropy (BALD). None for identity."""

    @property
    def extras(self) -> dict[str, Tensor]:
        """The values that it has beside its six fields, by name."""
        return {}

    @property
    def aleatoric_std(self) -> Tensor | None:
        """For "gaussian", the root of the samples' mean variance: the noise in the targets."""
        return self.extras.get("aleatoric_std")

    @property
    def indices(self) -> Tensor | None:
        """From `predict_dataset`, each row's index in the data set, where it has one."""
        return self.extras.get("indices")

    @property
    def samples(self) -> Tensor | None:
        """With a tolerance, each row's T. One that equals the cap may not have met it."""
        return self.extras.get("samples")

    def extended(self, **extras: Tensor) -> "Prediction":
        """A copy that has these values too."""
        result = ExtendedPrediction(*self)
        result._extras = {**self.extras, **extras}
        return result


class ExtendedPrediction(Prediction):
    """A prediction with extras. Stored files name this class and `_extras`."""

    _extras: dict[str, Tensor]
    # torch would take a class with `_make` for a plain named tuple, and rebuild it without extras.
    _make = None  # type: ignore[assignment]

    @property
    def extras(self) -> dict[str, Tensor]:
        return self._extras

    def _replace(self, **fields: Any) -> Prediction:  # type: ignore[override]
        return Prediction(*self)._replace(**fields).extended(**self._extras)


def prediction_of(result: Sequence[Tensor]) -> Prediction:
    """From an output's four or six fields, which early stopping follows with each row's T."""
    if len(result) % 2:
        return Prediction(*result[:-1]).extended(samples=result[-1])
    return Prediction(*result)


def with_noise(means: Prediction, variances: Prediction) -> Prediction:
    """That of a Gaussian, from those of its two parts."""
    return means.extended(aleatoric_std=variances.mean.sqrt())


def _flatten(prediction: Prediction) -> tuple[list[Any], list[str]]:
    return [*prediction, *prediction.extras.values()], list(prediction.extras)


def _unflatten(values: Iterable[Any], names: list[str]) -> Prediction:
    values, count = list(values), len(Prediction._fields)
    return Prediction(*values[:count]).extended(**dict(zip(names, values[count:])))


private.register_container(ExtendedPrediction, _flatten, _unflatten)
