"""The course of a pass: its calls in order, by which a later pass can be checked to be the same."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import autocast, private
from ..graph import functions
from ..graph.call import Call, name_of, tensors_in
from ..graph.chain import Description, describe
from .interceptor import Site

_PLAIN_RESULTS = (bool, int, float, str, type(None))


class Blank(NamedTuple):
    """How to make a result that has everything but values."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


class Entry(NamedTuple):
    """One call, or one draw. Tensors are numbered in the order in which the pass meets them."""

    what: Call | Site
    modes: tuple[bool, autocast.Autocast]
    inputs: list[int]
    results: list[int]
    outcome: list[Description] | Any
    """The descriptions of its results. If it gives no tensor, what it hands to Python instead."""
    blanks: list[Blank] | None
    """None unless its results are sampled, so that only their shapes matter. Empty for a write."""
    is_sized_by_values: bool
    """Whether it has to be computed all the same, to see that the shapes are as before."""
    container: type | None
    """Of the results, unless there is just a tensor."""


def modes() -> tuple[bool, autocast.Autocast]:
    return torch.is_grad_enabled(), autocast.current()


def outcome_of(result: Any, made: list[Tensor]) -> Any:
    return list(map(describe, made)) if made else result


class Course:
    def __init__(self, held: dict[int, Tensor]) -> None:
        """`held` are the module's own tensors, by id."""
        self.entries: list[Entry] = []
        self.count = 0
        """Of the tensors so far."""
        self.own: dict[int, Tensor] = {}
        """The module's tensors that the pass uses, by their numbers."""
        self.is_repeatable, self.allows_blanks = True, True
        self._held, self._sampled = held, set[int]()
        self._numbers: dict[int, tuple[weakref.ref[Tensor], int]] = {}

    def add_tensor(self, tensor: Tensor) -> int:
        self.is_repeatable &= type(tensor) in private.ORDINARY_TENSORS and not tensor.is_nested
        self.is_repeatable &= tensor.layout is torch.strided
        self._numbers[id(tensor)] = weakref.ref(tensor), self.count
        self.count += 1
        return self.count - 1

    def number_of(self, operand: Any) -> int:
        """An operand that is not the module's and that no call has made ends the repeatability."""
        known = self._numbers.get(id(operand))
        if known is not None and known[0]() is operand:
            return known[1]
        if id(operand) not in self._held:
            self.is_repeatable = False
            return -1
        self.own[self.count] = operand
        return self.add_tensor(operand)

    def add(
        self, what: Call | Site, operands: Sequence[Any], result: Any, is_sampled: bool
    ) -> None:
        if not self.is_repeatable:
            return
        inputs, made = list(map(self.number_of, operands)), tensors_in(result)
        results = list(map(self.add_tensor, made))
        self.is_repeatable &= bool(made) or isinstance(result, _PLAIN_RESULTS)
        if not self.is_repeatable:
            return
        blanks = self._blanks(what, operands, result, made) if is_sampled else None
        container = None if isinstance(result, Tensor) else type(result)
        is_sized = bool(blanks) and self._is_sized_by_values(what, operands, inputs)
        self._sampled.update(results if is_sampled else ())
        outcome = outcome_of(result, made)
        self.entries.append(
            Entry(what, modes(), inputs, results, outcome, blanks, is_sized, container)
        )

    def _is_sized_by_values(
        self, what: Call | Site, operands: Sequence[Any], inputs: list[int]
    ) -> bool:
        """The recorder has refused any shape that depends on a sampled value."""
        deciding = [
            (number in self._sampled, x.is_floating_point())
            for x, number in zip(operands, inputs)
            if isinstance(what, Call) and functions.may_be_sized_by(what.name, x.dtype, x.dim())
        ]
        if all(is_sampled for is_sampled, _ in deciding):
            return False
        self.allows_blanks &= (True, False) not in deciding  # a blank is no valid index
        return True

    def _blanks(
        self, what: Call | Site, operands: Sequence[Any], result: Any, made: list[Tensor]
    ) -> list[Blank] | None:
        if not made or result is operands[0]:
            return []
        memories = {id(private.storage_of(tensor)) for tensor in made}
        new = memories.difference(id(private.storage_of(operand)) for operand in operands)
        if not new:
            return None  # views cost nothing, and must go on sharing memory
        is_flat = isinstance(result, Tensor) or all(isinstance(one, Tensor) for one in result)
        has_lengths = isinstance(what, Call) and name_of(what.function) in private.PACKING_FUNCTIONS
        self.allows_blanks &= is_flat and len(new) == len(made) and not has_lengths
        return [Blank(x.shape, x.stride(), x.dtype, x.device, x.requires_grad) for x in made]
