"""Answers a module's questions about `training` for one thread, without changing the flag.

For the length of a pass, the classes of its modules have a descriptor called `training`. Other
threads get the real flag from it. The sampling thread gets an answer that depends on where the
question is asked, so that one `forward` can have its dropout on and its other train-only code off.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from .patches import patched

# In these, torch's own layers ask only in order to switch their dropout, or never in order to.
_DROPOUTS = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout),
    *(nn.FeatureAlphaDropout, nn.MultiheadAttention, nn.TransformerEncoder),
    *(nn.TransformerEncoderLayer, nn.RNN, nn.LSTM, nn.GRU),
)
_NORMS = (nn.BatchNorm1d, nn.SyncBatchNorm, nn.InstanceNorm1d)


def _answers_within(
    layers: Collection[type[nn.Module]], answer: bool
) -> dict[int, tuple[CodeType, bool]]:
    """By the id of the code, whose hash is slow.

    Leaves out a `forward` that was patched before mcdrop was imported.
    """
    own = [layer.forward for layer in layers]
    return {
        id(f.__code__): (f.__code__, answer)
        for f in own
        if f.__globals__["__name__"].startswith("torch.nn.")
    }


_KNOWN = _answers_within(_DROPOUTS, True) | _answers_within(_NORMS, False)


class Switch(NamedTuple):
    """One place in the code at which one module's flag is read."""

    module: weakref.ref[nn.Module]
    place: tuple[Any, ...]


class Flags:
    """The answers of one pass."""

    def __init__(
        self,
        modules: dict[int, nn.Module],
        frozen: Collection[int],
        is_on: Callable[[Switch], bool],
    ) -> None:
        self.modules, self._frozen, self._is_on = modules, frozen, is_on
        self.reads: dict[Switch, bool] = {}
        self.assigned: dict[int, bool] = {}
        """What the pass itself has set, as by calling `eval()` on a part."""

    def answer(self, module: nn.Module, frame: FrameType) -> bool:
        if id(module) in self.assigned or id(module) in self._frozen:
            return self.assigned.get(id(module), False)
        code = frame.f_code
        if id(code) in _KNOWN:
            return _KNOWN[id(code)][1]
        place: tuple[Any, ...] = code, frame.f_lasti
        if code.co_name != "forward" and frame.f_back:  # a helper may serve several purposes
            place += frame.f_back.f_code, frame.f_back.f_lasti
        switch = Switch(weakref.ref(module), place)
        if switch not in self.reads:
            self.reads[switch] = self._is_on(switch)
        return self.reads[switch]


class _Thread(threading.local):
    flags: Flags | None = None


_thread = _Thread()


class _Training:
    def __get__(self, module: Any, owner: Any = None) -> Any:
        flags = _thread.flags
        if flags is not None and id(module) in flags.modules:
            return flags.answer(module, sys._getframe(1))
        if module is None or "training" not in vars(module):
            raise AttributeError("training")
        return vars(module)["training"]

    def __set__(self, module: Any, value: bool) -> None:
        flags = _thread.flags
        if flags is not None and id(module) in flags.modules:
            flags.assigned[id(module)] = value
        else:
            vars(module)["training"] = value


_DESCRIPTOR = _Training()


def _takes_descriptor(kind: type) -> bool:
    """Not if the class manages the flag in its own way."""
    own = [vars(base).get("training") for base in kind.__mro__]
    is_managed = any(one is not _DESCRIPTOR and hasattr(one, "__get__") for one in own if one)
    return not is_managed and not issubclass(kind, torch.jit.ScriptModule)


def is_in_pass(module: nn.Module) -> bool:
    return _thread.flags is not None and id(module) in _thread.flags.modules


@contextlib.contextmanager
def answering(flags: Flags) -> Iterator[None]:
    kinds = filter(_takes_descriptor, set(map(type, flags.modules.values())))
    with patched([(kind, "training") for kind in kinds], lambda *_: _DESCRIPTOR):
        outer, _thread.flags = _thread.flags, flags
        try:
            yield
        finally:
            _thread.flags = outer
