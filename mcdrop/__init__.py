"""Monte Carlo dropout for PyTorch at close to the price of one forward pass."""

from . import reference
from .head import FusedMCHead
from .inference import predict
from .prediction import Prediction

__all__ = ["FusedMCHead", "Prediction", "predict", "reference"]
