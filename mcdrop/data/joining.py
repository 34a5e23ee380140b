"""Joins the predictions or the draws of all batches, along their rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import private
from ..prediction import Prediction
from .passes import Part


def _shape(value: Prediction | Tensor) -> torch.Size:
    """Of one sample."""
    return value.mean.shape if isinstance(value, Prediction) else value.shape[1:]


def _lacks_rows(part: Part) -> bool:
    """As the result of an unbatched example does, or that of a squeezed batch of one."""
    shape, entropy = _shape(part.value), getattr(part.value, "entropy", None)
    if not shape or (entropy is not None and entropy.dim() == 0):
        return True
    return shape[0] != part.rows and (part.rows == 1 or part.is_one_item)


def _with_rows(part: Part) -> Part:
    axis = 0 if isinstance(part.value, Prediction) else 1
    if not _lacks_rows(part):
        return part
    return part._replace(
        value=private.tree_map_only(Tensor, lambda x: x.unsqueeze(axis), part.value)
    )


def _with_indices(part: Part) -> Any:
    """If there is a row for each."""
    value, indices = part.value, part.indices
    if isinstance(value, Prediction) and indices is not None and _shape(value)[:1] == indices.shape:
        return value.extended(indices=indices)
    return value


def _concatenated(values: Sequence[Any]) -> Any:
    if isinstance(values[0], Tensor):
        return torch.cat(list(values), 1)
    fields: list[Any] = [None if own[0] is None else torch.cat(own) for own in zip(*values)]
    names = [name for name in values[0].extras if all(name in one.extras for one in values)]
    extras = {name: torch.cat([one.extras[name] for one in values]) for name in names}
    return Prediction(*fields).extended(**extras) if extras else Prediction(*fields)


def joined(parts: Sequence[Part]) -> Any:
    """Several heads or outputs are joined each by itself. What differs in shape stays a list."""

    def entry(key: Any) -> Any:
        return joined([part._replace(value=part.value[key]) for part in parts])

    first = parts[0].value
    if first is None:
        return None
    if isinstance(first, dict):
        return {key: entry(key) for key in first}
    if not isinstance(first, Prediction | Tensor):
        entries = map(entry, range(len(first)))
        return tuple(entries) if type(first) is tuple else type(first)(*entries)
    for own in (list(map(_with_rows, parts)), parts):
        shapes = [_shape(part.value) for part in own]
        if all(shapes) and len({shape[1:] for shape in shapes}) == 1:
            return _concatenated(list(map(_with_indices, own)))
    return list(map(_with_indices, parts))
