"""Fast Monte Carlo dropout for PyTorch."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import reference
from .acquisition import acquire
from .dataset import predict_dataset, sample_dataset
from .head import FusedMCHead
from .inference import predict, sample
from .methods import dropout_on
from .prediction import Prediction
from .run import stored as _stored  # noqa: F401 (it defines an operator)
from .sampler import MCDropout

if TYPE_CHECKING:
    from . import detection as detection
    from . import metrics as metrics
    from . import models as models
    from . import plot as plot

__all__ = [
    "FusedMCHead",
    "MCDropout",
    "Prediction",
    "acquire",
    "dropout_on",
    "predict",
    "predict_dataset",
    "reference",
    "sample",
    "sample_dataset",
]
_EXTRAS = {"detection": "models", "metrics": "metrics", "models": "models", "plot": "plot"}


def __getattr__(name: str) -> ModuleType:
    """Imports on first use the modules that need more than torch."""
    if name not in _EXTRAS:
        raise AttributeError(f"module 'mcdrop' has no attribute {name!r}")
    try:
        return importlib.import_module(f".{name}", __name__)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"mcdrop.{name} needs {error.name}; install mcdrop with its [{_EXTRAS[name]}] extra"
        ) from error
