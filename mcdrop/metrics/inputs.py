"""Checks what the statistics are given."""

import math
from numbers import Real
from typing import Any

import numpy
import torch
from torch import Tensor

from ..core.checks import checked_integer
from ..prediction import Prediction


def _as_tensor(name: str, values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    if isinstance(values, tuple | list) and values and not isinstance(values[0], Real):
        entries = [_as_tensor(name, entry) for entry in values]
        if len({entry.shape for entry in entries}) > 1:
            raise ValueError(f"{name} holds entries of different shapes")
        return torch.stack(entries)
    try:
        array = numpy.array(values)
        is_ready = array.dtype.kind in "biuf" and array.dtype.isnative
        return torch.from_numpy(array if is_ready else array.astype(object).astype(float))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold only numbers, but: {error}") from None


def checked(name: str, values: Any) -> Tensor:
    """As a tensor on the CPU, with at least one value, and all of them finite."""
    if isinstance(values, Prediction):
        raise TypeError(f"{name} is a whole Prediction; pass one of its fields, such as .mean")
    tensor = _as_tensor(name, values)
    if tensor.dtype in (torch.uint16, torch.uint32, torch.uint64):  # which torch cannot compare
        tensor = tensor.long()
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


def counted(targets: Tensor, ignore_index: int | None) -> Tensor:
    """Whether each target counts."""
    if ignore_index is None:
        return torch.ones_like(targets, dtype=torch.bool)
    ignored = checked_integer("ignore_index", ignore_index, -(1 << 53), 1 << 53)
    return targets.double() != ignored  # in uint8, −100 would be 156


def without_ignored(
    values: Tensor, targets: Any, shape: torch.Size, ignore_index: int | None
) -> tuple[Tensor, Tensor]:
    """The values and the targets, which have this shape. With an `ignore_index` both are flat."""
    own = matched("targets", targets, shape)
    if ignore_index is None:
        return values, own
    kept = counted(own, ignore_index)
    if not kept.any():
        raise ValueError(f"targets holds nothing but the ignore_index, {ignore_index}")
    return values[kept], own[kept]


def class_indices(targets: Tensor, classes: int) -> Tensor:
    indices = targets.long()
    wrong = (indices != targets) | (indices < 0) | (indices >= classes)
    if wrong.any():
        raise ValueError(
            f"targets holds {targets[wrong][0].item()}; expected classes 0 to {classes - 1}, or an "
            "ignore_index for what is to be left out"
        )
    return indices


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real | Tensor):
        raise TypeError(f"{name} is {value!r}; expected a number")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} is {value}; expected a finite number above 0")
    return float(value)


def regression(prediction: Any) -> Prediction:
    if not isinstance(prediction, Prediction):
        raise TypeError(f"prediction is a {type(prediction).__name__}; expected a Prediction")
    if prediction.entropy is not None:
        raise ValueError(
            'the prediction is of probabilities; this is for output="identity" or "gaussian"'
        )
    return prediction
