"""Remembers what modules returned before the first dropout, so that later passes can skip them."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .sites import Sites

_PLAIN = (Tensor, bool, int, float, str, type(None), torch.dtype, torch.device)


def cloned(tree: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, tree)


def _is_plain(tree: Any) -> bool:
    return all(isinstance(leaf, _PLAIN) for leaf in tree_leaves(tree))


def _fingerprint(tree: Any) -> list[tuple[int, int]]:
    return [
        (id(leaf), leaf._version if isinstance(leaf, Tensor) and not leaf.is_inference() else 0)
        for leaf in tree_leaves(tree)
    ]


def _owners(tree: Any) -> set[int]:
    tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
    return {id(tensor if tensor._base is None else tensor._base) for tensor in tensors}


class _Result(NamedTuple):
    key: Hashable
    value: Any
    layers: int
    """How many weight layers had run by its end."""


class Replay:
    """One entry for each call in order, which is None if the call must be made again."""

    def __init__(self) -> None:
        self._entries: list[_Result | None] = []
        self._coming: Iterator[_Result | None] | None = None
        self._inside = False

    def rewind(self) -> None:
        """Ends the recording, and starts a pass."""
        self._coming, self._inside = iter(self._entries), False

    def forget(self, layers: int = -1) -> None:
        """Drops the entries from the first that ran more than so many weight layers."""
        late = [entry is not None and entry.layers > layers for entry in self._entries]
        del self._entries[[*late, True].index(True) :]

    def call(
        self,
        sites: Sites,
        key: Hashable,
        whole: bool,
        function: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """`whole` says that no site is expected in the call, so its parts need no entries."""
        if self._inside or sites.count or not _is_plain((args, kwargs)):
            return function(*args, **kwargs)
        if self._coming is not None and (entry := next(self._coming, None)):
            if entry.key != key:
                raise RuntimeError("the network took another path than in its first pass")
            sites.layers = entry.layers
            return cloned(entry.value)

        place, before = len(self._entries), _fingerprint((args, kwargs))
        if self._coming is None:
            self._entries.append(None)
        self._inside = whole
        value = function(*args, **kwargs)
        self._inside = False
        if (
            self._coming is None
            and not sites.count
            and _is_plain(value)
            and before == _fingerprint((args, kwargs))
            and not _owners(value) <= _owners((args, kwargs))  # a copy would not be a view
        ):
            self._entries[place:] = [_Result(key, cloned(value), sites.layers)]
        return value
