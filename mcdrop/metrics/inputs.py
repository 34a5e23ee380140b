"""Checks what the statistics are given."""

import math
from numbers import Real
from typing import Any

import numpy
import torch
from torch import Tensor


def checked(name: str, values: Any) -> Tensor:
    """As a tensor on the CPU, with at least one value, and all of them finite."""
    if isinstance(values, tuple) and hasattr(values, "optimistic"):
        raise TypeError(f"{name} is a whole Prediction; pass one of its fields, such as .mean")
    if not isinstance(values, Tensor):
        values = torch.from_numpy(numpy.array(values))
    tensor: Tensor = values.detach().cpu()
    if tensor.numel() == 0:
        raise ValueError(f"{name} is empty")
    if not tensor.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity")
    return tensor


def matched(name: str, values: Any, shape: torch.Size) -> Tensor:
    """With this shape, which only axes of size one may hide. Nothing is broadcast."""
    tensor = checked(name, values)
    if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {tuple(shape)}")
    return tensor.reshape(shape)


def binary(name: str, values: Any, shape: torch.Size) -> Tensor:
    tensor = matched(name, values, shape)
    if ((tensor != 0) & (tensor != 1)).any():
        raise ValueError(f"{name} holds other values than 0 and 1")
    return tensor.bool()


def classes_last(name: str, scores: Any, class_axis: int, spare_axes: int = 0) -> Tensor:
    """`class_axis` does not count the `spare_axes` in front."""
    tensor = checked(name, scores)
    rank = tensor.dim() - spare_axes
    if not -rank <= class_axis < rank or tensor.shape[class_axis % rank + spare_axes] < 2:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, with no classes on class_axis {class_axis}"
        )
    return tensor.movedim(class_axis % rank + spare_axes, -1)


def class_indices(targets: Any, scores: Tensor) -> Tensor:
    """For scores with their classes last."""
    tensor, classes = matched("targets", targets, scores.shape[:-1]), scores.shape[-1]
    indices = tensor.long()
    wrong = (indices != tensor) | (indices < 0) | (indices >= classes)
    if wrong.any():
        raise ValueError(
            f"targets holds {tensor[wrong][0].item()}; expected classes 0 to {classes - 1}"
        )
    return indices


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real | Tensor):
        raise TypeError(f"{name} is {value!r}; expected a number")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} is {value}; expected a finite number above 0")
    return float(value)
