"""The trace of a pass: every call of a torch function, with the shapes of what went in and out."""

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core import private
from ..graph import functions
from ..graph.call import Call, tensors_in
from .course import Course
from .flags import Switch
from .interceptor import Address, Interceptor, Site
from .recorder import Recorder
from .stack import running_modules


class Value(NamedTuple):
    shape: tuple[int, ...] | None
    """None for an operand that is no tensor."""
    dtype: torch.dtype | None = None
    origin: str = "made"
    """Or: argument, parameter, held (by the module) or unknown."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape or ())


class Event(NamedTuple):
    what: Call | Site | None
    """None says that the result shares memory with the last input, and so has its values."""
    inputs: tuple[int, ...]
    results: tuple[int, ...]
    address: Address
    """Empty unless a dropout may have to be inserted."""

    @property
    def name(self) -> str:
        """Empty but for a call."""
        return self.what.name if isinstance(self.what, Call) else ""

    @property
    def data_inputs(self) -> list[int]:
        if isinstance(self.what, Site) and self.what.is_noise:
            return []
        return [self.inputs[i] for i in functions.data_operands(self.name, len(self.inputs))]


class Trace:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.values: list[Value] = []
        self.outside: dict[int, int] = {}
        """The id of the tensor behind each value that no event made."""
        self.anchor: tuple[int, int] | None = None
        """The input of the first attention or recurrent layer, and the axis of its examples."""
        self.reads: dict[Switch, bool] = {}
        self.owners: list[tuple[nn.Module, ...]] = []
        """If they were asked for: the modules that were running at each event."""
        self.skipped: list[tuple[Site, tuple[nn.Module, ...]]] = []
        """Likewise, the dropouts that were off."""

    def shape(self, value: int) -> tuple[int, ...]:
        return self.values[value].shape or ()

    def sites(self) -> list[tuple[int, Site]]:
        """Each with the index of its event."""
        return [(i, one.what) for i, one in enumerate(self.events) if isinstance(one.what, Site)]

    def key(self) -> tuple[Any, ...]:
        return tuple(self.events), tuple(self.values), tuple(self.reads.items())

    def outline(self) -> tuple[Any, ...]:
        """What stays the same when only sizes and dropout rates change."""

        def outlined(what: Call | Site | None) -> Any:
            if isinstance(what, Call):
                return what.function if what.name in functions.TAKE_SIZES else what
            return what and what.name

        events = tuple((outlined(event.what), event.inputs) for event in self.events)
        return events, tuple(self.reads.items())

    def ancestors(self, values: Iterable[int]) -> set[int]:
        """The values, and all whose data reaches them."""
        found = set(values)
        for event in reversed(self.events):
            if not found.isdisjoint(event.results):
                found.update(event.data_inputs)
        return found

    def possible_ancestors(self, values: Iterable[int]) -> set[int]:
        """A tensor of unknown origin, such as a script's result, may come from anything before."""
        found = self.ancestors(values)
        unknown = [value for value in found if self.values[value].origin == "unknown"]
        return found.union(range(max(unknown, default=0)))

    def descendants(self, values: Iterable[int]) -> set[int]:
        found = set(values)
        for event in self.events:
            if not found.isdisjoint(event.data_inputs):
                found.update(event.results)
        return found

    def from_origin(self, *origins: str) -> set[int]:
        return self.descendants(i for i, value in enumerate(self.values) if value.origin in origins)


class Tracer(Interceptor):
    """Writes the trace. It holds none of the pass's own tensors, which are freed as usual."""

    def __init__(
        self, *args: Any, recorder: Recorder | None = None, naming: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.trace, self.recorder, self._naming = Trace(), recorder, naming
        self.course = Course(self.state.held) if recorder and not private.is_faking() else None
        self.differentiable: list[Tensor] = []
        """The tensors from before the pass that it used, and that require a gradient."""
        self.has_hidden_step = False
        """Among fake tensors: whether one came out of a call that no mode can see, after a draw."""
        self._symbolic = private.is_faking()
        self._tensors: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._memories: dict[int, tuple[weakref.ref[Any], int]] = {}
        """For each storage, the value that made it or last wrote to it."""

    def _new_value(self, tensor: Tensor, origin: str = "made", fills: bool = False) -> int:
        values, storage = self.trace.values, private.storage_of(tensor)
        shape = () if tensor.is_nested else tensor.shape
        sizes = tuple(map(private.example_size, shape) if self._symbolic else shape)
        values.append(Value(sizes, tensor.dtype, origin))
        value = len(values) - 1
        self._tensors[id(tensor)] = weakref.ref(tensor), value
        if fills or _find(self._memories, storage) is None:
            self._memories[id(storage)] = weakref.ref(storage), value
        return value

    def value_of(self, operand: Any) -> int:
        if not isinstance(operand, Tensor):
            self.trace.values.append(Value(None))
            return len(self.trace.values) - 1
        value = _find(self._tensors, operand)
        memory = _find(self._memories, private.storage_of(operand))
        if value is not None and (memory is None or memory <= value):
            return value
        origin = self._origin(operand) if value is None else "unknown"
        if memory is not None and origin == "unknown":
            self._log(None, (memory,) if value is None else (value, memory), [operand])
        else:
            self.trace.outside[self._new_value(operand, origin)] = id(operand)
            if (
                operand.requires_grad
                and origin != "argument"
                and (operand.is_leaf or origin == "held")
            ):
                self.differentiable.append(operand)
            self.has_hidden_step |= (
                origin == "unknown" and self.sites > 0 and private.is_fake(operand)
            )
        return len(self.trace.values) - 1

    def _origin(self, tensor: Tensor) -> str:
        if id(tensor) in self._arguments:
            return "argument"
        held = self.state.held.get(self._replaced.get(id(tensor), id(tensor)))
        if isinstance(tensor if held is None else held, nn.Parameter):
            return "parameter"
        return "unknown" if held is None else "held"

    def begin(self, arguments: Sequence[Tensor]) -> None:
        """The arguments' tensors are the first values."""
        self._arguments = {id(tensor) for tensor in arguments}
        self._replaced = {id(new): key for key, new in self.replacements.items()}
        for tensor in arguments:
            self.value_of(tensor)
            if self.course:
                self.course.add_tensor(tensor)

    def _log(
        self, what: Any, inputs: tuple[int, ...], made: list[Tensor], fills: bool = False
    ) -> None:
        results = tuple([self._new_value(tensor, fills=fills) for tensor in made])
        self.trace.events.append(Event(what, inputs, results, self._address))
        if self._naming:
            self.trace.owners.append(running_modules(self.state.modules))

    def run(self, function: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        call, operands = Call.of(function, args, kwargs)
        inputs = tuple([self.value_of(operand) for operand in operands])
        pending = self.recorder and self.recorder.before(call, operands, written)
        result = function(*args, **kwargs)
        if self.course:
            self.course.add(call, operands, result, bool(pending))
        made = written or tensors_in(result)
        if made and not written and operands and result is operands[0]:
            return result  # such as a cast to the dtype that it had
        if call.name == "type" and not made:
            return result
        if operands or made:
            self._log(call, inputs, made, bool(written))
        if self.recorder and pending:
            self.recorder.after(pending, made, len(self.trace.events) - 1)
        return result

    def draw(self, x: Tensor, site: Site) -> Tensor:
        inputs = (self.value_of(x),)
        result = super().draw(x, site)
        self._log(site, inputs, [result])
        if self.course:
            self.course.is_repeatable &= not site.is_noise
            self.course.add(site, [x], result, True)
        if self.recorder:
            self.recorder.drawn(site.operation, x, result, len(self.trace.events) - 1)
        return result

    def skip(self, site: Site) -> None:
        if self._naming:
            self.trace.skipped.append((site, running_modules(self.state.modules)))

    def enter_sequence_layer(self, x: Tensor, batch_axis: int) -> None:
        if self.trace.anchor is None:
            self.trace.anchor = self.value_of(x), batch_axis


def _find(table: dict[int, tuple[weakref.ref[Any], int]], key: object) -> int | None:
    """An id says nothing once its object is gone, so each entry has a weak reference."""
    entry = table.get(id(key))
    return entry[1] if entry is not None and entry[0]() is key else None
