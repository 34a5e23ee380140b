"""A call of a torch function with its operands taken out, so that it can be compared and rerun."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

SLOT = ("slot",)
"""Where an operand goes: a tensor, a symbolic size, or an object such as packed weights."""
LITERALS = frozenset(
    {int, bool, str, complex, range, type(None), type(...), torch.dtype, torch.device}
    | {torch.layout, torch.memory_format}
)


def freeze(value: Any, operands: list[Any]) -> Any:
    """A hashable form of an argument. What is no literal moves to `operands`."""
    kind = type(value)
    if kind in LITERALS:
        return value
    if not isinstance(value, Tensor):
        if isinstance(value, float):  # as text, 1.0 is not 1, and NaN equals itself
            return "float", value.hex()
        if isinstance(value, tuple | list):
            tag = "list" if isinstance(value, list) else "tuple"
            return tag, *[freeze(item, operands) for item in value]
        if kind is slice:
            return "slice", *[freeze(x, operands) for x in (value.start, value.stop, value.step)]
        if isinstance(value, numpy.number | numpy.bool_):
            return freeze(value.item(), operands)
        if kind is numpy.ndarray:  # which could change before the call is rerun
            value = value.copy()
    operands.append(value)
    return SLOT


def _thaw(frozen: Any, operands: Iterator[Any]) -> Any:
    if type(frozen) is not tuple:
        return frozen
    tag = frozen[0]
    if tag == "slot":
        return next(operands)
    if tag == "float":
        return float.fromhex(frozen[1])
    items = [_thaw(item, operands) for item in frozen[1:]]
    return items if tag == "list" else tuple(items) if tag == "tuple" else slice(*items)


@functools.lru_cache(maxsize=4096)
def name_of(function: Any) -> str:
    """The same for a function and a method. A property's getter has the property's name."""
    name = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":
        owner = function.__self__
        name = getattr(owner, "fget", owner).__name__
    return name.partition(".")[0].removeprefix("special_")


class Operand(NamedTuple):
    """Stands for the call's operand at this position."""

    position: int


class Call(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()

    @staticmethod
    def of(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple["Call", list[Any]]:
        operands: list[Any] = []
        frozen = tuple([freeze(value, operands) for value in args])
        named = tuple([(key, freeze(value, operands)) for key, value in kwargs.items()])
        return Call(function, frozen, named), operands

    @property
    def name(self) -> str:
        return name_of(self.function)

    def arguments(self, operands: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        rest = iter(operands)
        args = [_thaw(value, rest) for value in self.args]
        return args, {key: _thaw(value, rest) for key, value in self.kwargs}

    def read(self, *names: str, operands: Sequence[Any] = (), **defaults: Any) -> dict[str, Any]:
        """Its arguments by name, by default with an `Operand` for each operand.

        Further keyword arguments keep their names.
        """
        rest = iter(operands) if operands else map(Operand, range(1 << 30))
        args = [_thaw(value, rest) for value in self.args]
        given = {key: _thaw(value, rest) for key, value in self.kwargs}
        return dict.fromkeys(names) | defaults | dict(zip([*names, *defaults], args)) | given

    def __call__(self, *operands: Any) -> Any:
        args, kwargs = self.arguments(operands)
        return self.function(*args, **kwargs)


def tensors_in(result: Any) -> list[Tensor]:
    """Those that a torch function has returned."""
    if isinstance(result, Tensor):
        return [result]
    if isinstance(result, tuple | list):
        return [tensor for item in result for tensor in tensors_in(item)]
    return []
