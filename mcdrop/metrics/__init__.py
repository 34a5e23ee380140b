"""Statistics of predictions. Each function takes tensors on any device, arrays or lists."""

from .classification import (
    accuracy_coverage,
    average_precisions,
    calibration_error,
    mean_average_precision,
    reliability,
    top_k_error,
    top_k_misses,
    variation_ratio,
)
from .conformal_band import ConformalBand, conformal
from .intervals import log_likelihood, model_precision, prediction_interval, required_samples
from .significance import permutation_test
from .table import Row, Table, table

__all__ = [
    "ConformalBand",
    "Row",
    "Table",
    "accuracy_coverage",
    "average_precisions",
    "calibration_error",
    "conformal",
    "log_likelihood",
    "mean_average_precision",
    "model_precision",
    "permutation_test",
    "prediction_interval",
    "reliability",
    "required_samples",
    "table",
    "top_k_error",
    "top_k_misses",
    "variation_ratio",
]
