"""Takes over the calls into a model, for one thread, whichever method they come from."""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

from torch import nn

from .patches import Place, patched

CALLS = ("__call__", "forward")


class Taker(Protocol):
    modules: dict[int, nn.Module]
    """Those whose calls it takes, by id."""

    def wants(self, module: nn.Module) -> bool:
        """Whether it needs to see a call of that one now."""

    def take(
        self, module: nn.Module, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any: ...


class _Thread(threading.local):
    takers: tuple[Taker, ...] = ()


_thread = _Thread()


def taker_of(module: object) -> Taker | None:
    for taker in reversed(_thread.takers):
        if id(module) in taker.modules:
            return taker
    return None


class _Entry:
    def __init__(self, name: str, function: types.FunctionType) -> None:
        self._name, self._function = name, function

    def __get__(self, module: Any, owner: Any = None) -> Any:
        method, taker = self._function.__get__(module, owner), taker_of(module)
        if taker is None or not taker.wants(module):
            return method
        return functools.wraps(method)(functools.partial(taker.take, module, self._name, method))


def _names_in(code: types.CodeType) -> set[str]:
    inner = [_names_in(one) for one in code.co_consts if isinstance(one, types.CodeType)]
    return set(code.co_names).union(*inner)


def _is_entry(name: str, member: Any) -> bool:
    """Any method that does not ask about `training` can reach a dropout only through these."""
    if not isinstance(member, types.FunctionType):
        return isinstance(member, _Entry)
    if name in CALLS or name.startswith("__") or hasattr(nn.Module, name):
        return name in CALLS
    return "training" in _names_in(getattr(inspect.unwrap(member), "__code__", member.__code__))


def _entries_of(modules: Collection[nn.Module]) -> list[Place]:
    kinds = {kind for module in modules for kind in type(module).__mro__}
    return [
        (kind, name) for kind in kinds for name, x in [*vars(kind).items()] if _is_entry(name, x)
    ]


@contextlib.contextmanager
def taken_by(taker: Taker) -> Iterator[None]:
    with patched(_entries_of(taker.modules.values()), _Entry):
        _thread.takers += (taker,)
        try:
            yield
        finally:
            _thread.takers = tuple(one for one in _thread.takers if one is not taker)
