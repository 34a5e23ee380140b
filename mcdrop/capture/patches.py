"""Puts descriptors on classes, for as long as any thread needs them there."""

import collections
import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

Place = tuple[type, str]
"""A class, and the name of an attribute."""

_ABSENT = object()
_lock = threading.Lock()
_users = collections.Counter[Place]()
_originals: dict[Place, Any] = {}


@contextlib.contextmanager
def patched(places: Collection[Place], descriptor_for: Callable[[str, Any], Any]) -> Iterator[None]:
    """`descriptor_for` gets the name, and what was there before."""
    with _lock:
        for place in places:
            if not _users[place]:
                _originals[place] = vars(place[0]).get(place[1], _ABSENT)
                setattr(*place, descriptor_for(place[1], _originals[place]))
            _users[place] += 1
    try:
        yield
    finally:
        with _lock:
            for place in places:
                _users[place] -= 1
                if not _users[place]:
                    del _users[place]
                    if (original := _originals.pop(place)) is _ABSENT:
                        delattr(*place)
                    else:
                        setattr(*place, original)
