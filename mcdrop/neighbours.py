"""Finds a dropout that sits just outside a head, for the error of a head that has none."""

import gc

from torch import nn

from .capture.rates import NoDropoutError
from .core import private


def _nearest_dropout(head: tuple[nn.Module, ...]) -> tuple[str, float] | None:
    """A module does not know its parent, but the collector can find the table that holds it."""
    for table in gc.get_referrers(*head):
        items = list(table.items()) if isinstance(table, dict) else []
        if not all(isinstance(one, nn.Module | None) for _, one in items):
            continue
        places = [index for index, (_, one) in enumerate(items) if one in head]
        dropouts = [
            (abs(index - place), index, name, one.p)
            for place in places
            for index, (name, one) in enumerate(items)
            if isinstance(one, private.DROPOUT) and one.p and one not in head
        ]
        if dropouts:
            return min(dropouts)[2:]
    return None


def with_neighbour(error: NoDropoutError, *head: nn.Module) -> ValueError:
    """`head` is the wrapper and its module: the parent holds one of them."""
    found = _nearest_dropout(head)
    if found is None:
        return error
    name, rate = found
    return ValueError(
        f"{error}. Just outside the head, its parent has the dropout {name!r}: if that acts on the "
        f"head's input, pass p={rate:g} for its rate, or wrap the parent"
    )
