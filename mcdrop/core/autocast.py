"""Autocast's state, so that work that is done later is done in the precision of its time."""

import contextlib
from typing import Any

import torch

from . import private

Autocast = tuple[str, torch.dtype] | None
"""The kind of device, and the dtype."""
_DEVICES = ("cuda", "cpu")


def current() -> Autocast:
    if not private.is_any_autocast_enabled():
        return None
    enabled = filter(torch.is_autocast_enabled, _DEVICES)
    return next(((kind, torch.get_autocast_dtype(kind)) for kind in enabled), None)


def as_in(wanted: Autocast) -> contextlib.AbstractContextManager[Any]:
    now = current()
    if wanted == now:
        return contextlib.nullcontext()
    return torch.autocast(*wanted) if wanted else torch.autocast(now[0], enabled=False)  # type: ignore[index]
