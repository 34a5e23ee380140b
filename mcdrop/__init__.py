"""Monte Carlo dropout for PyTorch at close to the price of one forward pass."""

from . import reference
from .dataset import predict_dataset
from .head import FusedMCHead
from .inference import predict
from .prediction import Prediction
from .sampler import MCDropout

__all__ = ["FusedMCHead", "MCDropout", "Prediction", "predict", "predict_dataset", "reference"]
