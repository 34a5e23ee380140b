"""A pass that takes a known course needs no recording, and need not compute what is sampled.

The module's Python still runs, and each of its calls is compared with the course, so nothing goes
stale. A sampled result is left *blank*: the samples come from the graph, and nobody reads it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core import private
from ..core.cache import remember
from ..graph.call import LITERALS
from ..graph.chain import describe
from ..run.route import GraphRoute
from .bound import Bound, Form
from .course import modes
from .flags import Flags, Switch
from .follower import Follower, Strayed, Track
from .outputs import at, emptied
from .passes import Arguments, run_module
from .state import State


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return describe(tensor), tensor.stride(), tensor.requires_grad


class Repeated(NamedTuple):
    route: GraphRoute
    form: Form
    output: Any
    """What the module returned, less its sampled outputs. None unless that was asked for."""


class _Repeat:
    """All that a bound call has shown, for calls with arguments of the same kind."""

    def __init__(self, bound: Bound, route: GraphRoute, state: State) -> None:
        tracer, course = bound.done.mode, bound.done.mode.course
        assert course is not None
        self.state = state
        self._interception = state, tracer.rates, bound.call.plain_draws, tracer.insertions
        self._route, self._form = route._replace(tensors=()), bound.form
        self._reads, self._frozen = bound.done.reads, bound.call.frozen
        self._output = bound.call.output
        self._constants = list(map(course.number_of, route.tensors))
        self._outputs = list(map(course.number_of, bound.plain_outputs()))
        self._own = list(course.own.values())
        self._geometries = list(map(_geometry, self._own)) if course.is_repeatable else []
        self._start = [course.own.get(number) for number in range(course.count)]
        self._track = Track(
            course.entries, {*self._constants, *self._outputs}, course.allows_blanks
        )

    def _is_on(self, switch: Switch) -> bool:
        if switch not in self._reads:
            raise Strayed
        return self._reads[switch]

    def fits_weights(self) -> bool:
        """`module.half()` and the like change a tensor, but not which one it is."""
        return list(map(_geometry, self._own)) == self._geometries

    def follow(
        self, module: nn.Module, arguments: Arguments, tensors: list[Tensor], needs_output: bool
    ) -> Repeated:
        values: list[Any] = [*tensors, *self._start[len(tensors) :]]
        track, flags = self._track, Flags(self.state.modules, self._frozen, self._is_on)
        mode = Follower(track, values, *self._interception)
        returned, output = run_module(mode, flags, module, arguments, self._output)
        if mode.position != len(track.entries) or len(flags.reads) != len(self._reads):
            raise Strayed
        for path, number in zip(self._form.paths, self._outputs):
            try:
                is_there = at(output, path) is values[number]
            except (LookupError, AttributeError, TypeError):
                is_there = False
            if not is_there:
                raise Strayed
        returned = emptied(returned, output, self._form.paths) if needs_output else None
        route = self._route._replace(tensors=[values[number] for number in self._constants])
        repeated = Repeated(route, self._form, returned)
        del output, values[:]
        kept = [memory for one in mode.sampled_memories if (memory := one()) is not None]
        if kept and mode.leaves_blanks:
            for memory in kept:
                memory.fill_(0xFF)  # NaN, wherever undoing the pass does not take it back
            raise Strayed
        if track.leaves_blanks is None:
            track.leaves_blanks = not kept
        return repeated


def _kind_of(arguments: Arguments) -> tuple[Any, list[Tensor]] | None:
    """All of them but their tensors' values, and those tensors. None unless they are that plain."""
    kinds, tensors = list[Any](arguments.kwargs), dict[int, Tensor]()
    for value in (*arguments.args, *arguments.kwargs.values()):
        kind = type(value)
        if kind in LITERALS or kind is float:
            kinds.append((kind, value))
        elif kind is Tensor and value.layout is torch.strided and not value.is_nested:
            tensors[id(value)] = value
            kinds.append((_geometry(value), list(tensors).index(id(value))))
        else:
            return None
    return tuple(kinds), list(tensors.values())


class Repeats:
    """The courses that one module has taken under one head's settings."""

    def __init__(self, module: nn.Module) -> None:
        self._module = private.compiled_module_of(module)
        self._state: State | None = None
        self._known: dict[Any, _Repeat | None] = {}
        """None where the course depends on more than the kind of the arguments."""

    def _key(self, kind: Any, needs_output: bool) -> Any:
        return kind, needs_output, modes(), torch.is_inference_mode_enabled()

    def _is_current(self) -> bool:
        if self._state is not None and self._state.has_changed():
            self._state, self._known = None, {}
        return self._state is not None

    def follow(self, arguments: Arguments, needs_output: bool) -> Repeated | None:
        """None, with the module untouched, unless the pass takes a known course."""
        if not self._known or private.is_traced() or private.is_transforming():
            return None
        found = _kind_of(arguments)
        key = found and self._key(found[0], needs_output)
        repeat = self._known.get(key)
        if found is None or repeat is None or not self._is_current():
            return None
        if not repeat.fits_weights():
            self._known.pop(key, None)
            return None
        repeated = None
        try:
            repeated = repeat.follow(self._module, arguments, found[1], needs_output)
        except Strayed:
            self._known[key] = None
        finally:
            if repeated is None:
                repeat.state.restore()
        return repeated

    def learn(self, bound: Bound, needs_output: bool) -> None:
        """From a pass that has left the module as it was."""
        call, course, route = bound.call, bound.done.mode.course, bound.route
        if course is None or not course.is_repeatable or not isinstance(route, GraphRoute):
            return
        found = _kind_of(call.arguments)
        has_scripts = any(
            isinstance(x, torch.jit.ScriptModule) for x in call.state.modules.values()
        )
        is_simple = bound.is_plain and bound.is_checked and not (call.copies_inputs or has_scripts)
        if found is None or not is_simple or bound.is_undone or call.state.has_changed():
            return
        if not self._is_current():
            self._state = State(self._module, ())
        key = self._key(found[0], needs_output)
        if self._state is not None and key not in self._known:
            repeat = _Repeat(bound, route, self._state)
            remember(self._known, key, repeat if course.is_repeatable else None)
