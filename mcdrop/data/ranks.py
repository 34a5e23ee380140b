"""The processes that share a data set under torchrun."""

import atexit
import os
import weakref
from typing import Any

from torch import distributed

# By the default group that each stands beside.
_gloo_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def place() -> tuple[int, int]:
    """This process's rank, and how many there are."""
    if not distributed.is_available():
        return 0, 1
    if not distributed.is_initialized():
        if not distributed.is_torchelastic_launched() or os.environ["WORLD_SIZE"] == "1":
            return 0, 1
        distributed.init_process_group("gloo")
        atexit.register(_leave)
    return distributed.get_rank(), distributed.get_world_size()


def _gloo_group() -> Any:
    """A group of all ranks that sends from the CPU. Every rank must ask at the same point.

    NCCL would send from the current GPU, which is the same on all ranks unless the user has set it.
    """
    default = distributed.group.WORLD
    if "gloo" in distributed.get_backend_config():
        return default
    if default not in _gloo_groups:
        _gloo_groups[default] = distributed.new_group(backend="gloo")
    return _gloo_groups[default]


def gathered(value: Any, world: int) -> list[Any]:
    """Every rank's value."""
    values = [value] * world
    if world > 1:
        distributed.all_gather_object(values, value, _gloo_group())
    return values
