"""Compares each call of a pass with a known course, and leaves its sampled results blank."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph.call import LITERALS, Call, tensors_in
from .course import Entry, modes, outcome_of
from .interceptor import Interceptor, Site, handler_of


class Strayed(BaseException):
    """Ends a pass that has left the course. No `except Exception` stops it."""


class _Spelling(NamedTuple):
    """The very objects with which a pass has made a call. Meeting them again needs no handler."""

    function: Any
    has_groups: bool
    arguments: list[Any]
    """As `_flat` gives them."""
    operands: list[tuple[int, int]]
    """For each tensor, its place among the arguments and its number in the course."""


def _is_fixed(value: Any) -> bool:
    kind = type(value)
    return (
        kind in LITERALS or kind in (float, type) or (kind is tuple and all(map(_is_fixed, value)))
    )


def _flat(args: Sequence[Any], kwargs: dict[str, Any] | None, has_groups: bool) -> Sequence[Any]:
    """A call's arguments and keywords in one sequence."""
    given: Sequence[Any] = [*args, *kwargs.values(), *kwargs, len(args)] if kwargs else args
    if not has_groups:
        return given
    flat = list[Any]()
    for one in given:
        flat += [type(one), len(one), *one] if type(one) is tuple or type(one) is list else [one]
    return flat


class Track:
    """A course, and what passes along it have shown."""

    def __init__(self, entries: Sequence[Entry], kept: set[int], allows_blanks: bool) -> None:
        """`kept` are the numbers of the tensors that are needed after a pass."""
        self.entries = entries
        self.leaves_blanks: bool | None = None if allows_blanks else False
        """None until a pass has shown whether the module hands on any sampled tensor."""
        self.spellings: dict[int, _Spelling] = {}
        self.done_after = [list[int]() for _ in entries]
        """For each entry, the tensors that a pass can then let go of."""
        last = {x: index for index, one in enumerate(entries) for x in (*one.inputs, *one.results)}
        for number in last.keys() - kept:
            self.done_after[last[number]].append(number)


class Follower(Interceptor):
    def __init__(self, track: Track, values: list[Any], *args: Any) -> None:
        """`values` has the tensors from outside, by their numbers. `args` are an interceptor's."""
        super().__init__(*args)
        self._track, self._tensors, self.leaves_blanks = track, values, track.leaves_blanks
        self._needs_addresses = bool(self.insertions)
        depends_on_place = self.insertions or self.rates.named
        self._notes_spellings = self.leaves_blanks and not (track.spellings or depends_on_place)
        self.position = 0
        self.sampled_memories: list[weakref.ref[Any]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if handler_of(func) is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        known = self._track.spellings.get(self.position)
        if known is not None and func is known.function:
            given, expected = _flat(args, kwargs, known.has_groups), known.arguments.copy()
            for place, number in known.operands:
                expected[place] = self._tensors[number]
            if len(given) == len(expected) and all(map(operator.is_, given, expected)):
                entry = self._track.entries[self.position]
                self.sites += type(entry.what) is Site
                return self._advance(entry, None)
        if self._notes_spellings and self.position < len(self._track.entries):
            return self._noting(func, types, args, kwargs)
        return super().__torch_function__(func, types, args, kwargs)

    def _noting(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Notes the spelling of a call that is one entry with blank results."""
        position, entry = self.position, self._track.entries[self.position]
        numbers = {id(self._tensors[number]): number for number in entry.inputs}
        has_groups = not all(
            isinstance(x, Tensor) or _is_fixed(x) for x in _flat(args, kwargs, False)
        )
        given = _flat(args, kwargs, has_groups)
        places = [place for place, one in enumerate(given) if not _is_fixed(one)]
        result = super().__torch_function__(function, types, args, kwargs)
        is_one_entry = self.position == position + 1 and type(result) is (entry.container or Tensor)
        is_blank = entry.blanks and not entry.is_sized_by_values
        if is_blank and is_one_entry and all(id(given[place]) in numbers for place in places):
            operands = [(place, numbers[id(given[place])]) for place in places]
            fixed = [None if place in places else one for place, one in enumerate(given)]
            self._track.spellings[position] = _Spelling(function, has_groups, fixed, operands)
        return result

    def has_values(self) -> bool:
        return not self.leaves_blanks

    def _before_write(self, tensor: Tensor) -> None:
        """A course writes only to what it has made."""

    def run(self, function: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        return self._take(*Call.of(function, args, kwargs), lambda: function(*args, **kwargs))

    def draw(self, x: Tensor, site: Site) -> Tensor:
        result: Tensor = self._take(site, [x], x.clone)
        return result

    def _take(self, what: Call | Site, operands: list[Any], compute: Callable[[], Any]) -> Any:
        entries = self._track.entries
        if self.position == len(entries) or what != (entry := entries[self.position]).what:
            raise Strayed
        if not all(map(operator.is_, operands, map(self._tensors.__getitem__, entry.inputs))):
            raise Strayed
        is_blank = self.leaves_blanks and entry.blanks is not None and not entry.is_sized_by_values
        return self._advance(entry, None if is_blank else compute)

    def _advance(self, entry: Entry, compute: Callable[[], Any] | None) -> Any:
        """Without `compute`, the results are blank."""
        values = self._tensors
        if modes() != entry.modes:
            raise Strayed
        if compute:
            result = compute()
            made = tensors_in(result)
            if outcome_of(result, made) != entry.outcome:
                raise Strayed
        elif entry.blanks:
            made = [
                torch.empty_strided(shape, strides, dtype=dtype, device=device, requires_grad=grad)
                for shape, strides, dtype, device, grad in entry.blanks
            ]
            result = entry.container(made) if entry.container else made[0]
        else:  # a write, which returns its target or nothing
            made = [values[entry.inputs[0]]] * len(entry.results)
            result = made[0] if made else None
        if entry.blanks and self.leaves_blanks is not False:
            self.sampled_memories += [weakref.ref(tensor.untyped_storage()) for tensor in made]
        for number, tensor in zip(entry.results, made):
            values[number] = tensor
        for number in self._track.done_after[self.position]:
            values[number] = None
        self.position += 1
        return result
