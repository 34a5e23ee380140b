"""Follows the data that reaches an output: its last weight layer, its classes and its softmax."""

from collections.abc import Callable
from typing import NamedTuple

from ..core.meaning import Meaning, class_axis_of, output_of, softmax_axis
from ..graph import functions
from ..graph.call import Call
from ..graph.places import Place
from .axes import data_positions, followed
from .outputs import Choice
from .trace import Event, Trace

_ENDINGS = {"softmin": "softmax", "expit": "sigmoid"} | {
    name: name for name in ("softmax", "log_softmax", "sigmoid", "log_sigmoid")
}
# After these, each value is still one of those that came in.
_MOVES = functions.RESHAPES | functions.PERMUTATIONS | functions.CASTS | functions.JOINS
_MOVES |= {"__getitem__", "select", "narrow", "split", "chunk", "unbind", "index_select", "gather"}
_MOVES |= {"expand", "expand_as", "repeat", "flip", "roll", "clamp", "clip", "clamp_min"}
_AVERAGES = {"mean", "interpolate"} | {
    f"{adaptive}avg_pool{n}d" for adaptive in ("", "adaptive_") for n in (1, 2, 3)
}
_EXTREMES = {"max", "min", "amax", "amin", "maximum", "minimum"} | {
    f"{adaptive}max_pool{n}d" for adaptive in ("", "adaptive_") for n in (1, 2, 3)
}


class Layer(NamedTuple):
    """A call that multiplies data by weights."""

    event: int
    operand: int
    """The position of the data."""


class _Ending(NamedTuple):
    name: str
    classes: Place | None
    """Of a softmax. None once the values are no longer all the classes of one."""
    weight: float | None = 1.0
    """What the probabilities have been multiplied by, if that is known."""
    moved_only: bool = True


class Lineage:
    """What each value of a trace comes from."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.layers: dict[int, list[Layer]] = {}
        """The last weight layer, or each one of those whose results were joined."""
        self._units: dict[int, Place | None] = {}
        self._endings: dict[int, _Ending] = {}
        weights = trace.from_origin("parameter") - trace.from_origin("argument", "unknown")
        for index, event in enumerate(trace.events):
            layer = self._as_layer(index, event, weights)
            for result in event.results:
                if layer:
                    self.layers[result], self._units[result] = [layer[0]], layer[1]
                    continue
                self._follow_layers(event, result)
                if ending := self._ending(event, result):
                    self._endings[result] = ending

    def _as_layer(
        self, index: int, event: Event, weights: set[int]
    ) -> tuple[Layer, Place | None] | None:
        name, data = event.name, [i for i, x in enumerate(event.inputs) if x not in weights]
        shape = self._trace.shape(event.results[0]) if event.results else ()
        is_product = name in functions.MATRIX_PRODUCTS or name == "einsum"
        if not shape or not data or (is_product and len(data) == len(event.inputs)):
            return None
        if name in functions.CONVOLUTIONS:
            operand, axis = 0, len(shape) + functions.convolution_axis(name)
        elif name in ("linear", "bilinear", "addmm") or name.startswith("linear_"):
            operand, axis = int(name == "addmm"), len(shape) - 1
        elif is_product:  # the units are the axis that the data does not bring along
            operand, rank = data[0], len(self._trace.shape(event.inputs[data[0]]))
            sources = [Place(a, self._trace.shape(event.inputs[operand])[a]) for a in range(rank)]
            kept = [followed(self._trace, event, operand, one, event.results[0]) for one in sources]
            new = set(range(len(shape))) - {place.axis for place in kept if place}
            axis = max(new, default=len(shape) - 1)
        else:
            return None
        return Layer(index, operand), Place(axis, shape[axis])

    def _follow_layers(self, event: Event, result: int) -> None:
        known = [i for i in range(len(event.inputs)) if event.inputs[i] in self.layers]
        known = [i for i in known if event.inputs[i] in event.data_inputs]
        if not known:
            return
        last = max(known, key=lambda i: max(self.layers[event.inputs[i]]))
        joined = known if event.name in functions.JOINS else [last]
        self.layers[result] = sorted({one for i in joined for one in self.layers[event.inputs[i]]})
        units, shape = self._units[event.inputs[last]], self._trace.shape(result)
        units = units and followed(self._trace, event, last, units, result)
        if units is None and shape and event.name in functions.MATRIX_PRODUCTS:
            units = Place(len(shape) - 1, shape[-1])  # similarities: the others are the classes
        if units and units.extent == 1 and event.name in functions.RESHAPES:
            units = None  # a lone score for each of several candidates
        self._units[result] = units

    def _ending(self, event: Event, result: int) -> _Ending | None:
        name, call, shape = event.name.rstrip("_"), event.what, self._trace.shape(result)
        if name in _ENDINGS and isinstance(call, Call):
            if "sigmoid" in _ENDINGS[name] or not shape:
                return _Ending(_ENDINGS[name], None)
            given = call.read("input", "dim")
            axis = softmax_axis(given.get("axis", given["dim"]), len(shape)) % len(shape)
            return _Ending(_ENDINGS[name], Place(axis, shape[axis]))
        positions = [i for i in data_positions(event) if self._is_float(event.inputs[i])]
        endings = [self._endings.get(event.inputs[i]) for i in positions]
        known = [(i, ending) for i, ending in zip(positions, endings) if ending]
        if not known:
            # It may be the start of a softmax that is written out. Only the numbers can tell.
            return (
                _Ending("softmax", self._units.get(result), None, False) if name == "exp" else None
            )
        position, ending = known[0]
        classes = ending.classes and followed(self._trace, event, position, ending.classes, result)
        is_intact = classes and classes.is_whole and classes.extent == ending.classes.extent  # type: ignore[union-attr]
        ending = ending._replace(classes=classes if is_intact else None)
        alike = all(one and one.name == ending.name and one.weight for one in endings)
        if alike and (event.name in _MOVES or event.what is None):
            return ending
        is_log = ending.name.startswith("log_")
        if alike and ending.weight == 1 and name == ("exp" if is_log else "log"):
            return ending._replace(name=ending.name[4:] if is_log else f"log_{ending.name}")
        if is_log:
            return None
        ending = ending._replace(moved_only=False)
        if alike and name in _AVERAGES:
            return ending
        if alike and name in _EXTREMES:
            return ending._replace(classes=None)
        weights = [one.weight for one in endings if one and one.weight]
        return ending._replace(weight=self._weight(event, weights, result) if alike else None)

    def _is_float(self, value: int) -> bool:
        dtype = self._trace.values[value].dtype
        return dtype is not None and dtype.is_floating_point

    def _weight(self, event: Event, weights: list[float], result: int) -> float | None:
        if not isinstance(event.what, Call):
            return None
        name, other = event.name.strip("_"), event.what.read("input", "other")["other"]
        is_number = isinstance(other, int | float)
        if name in ("add", "radd") and (len(weights) == 2 or (is_number and abs(other) < 1e-3)):
            return sum(weights)
        if name in ("mul", "rmul", "div") and is_number and other:
            return float(weights[0] * other ** (-1 if name == "div" else 1))
        if name == "sum":
            sizes = [self._trace.values[value].elements for value in (event.inputs[0], result)]
            return weights[0] * sizes[0] / max(1, sizes[1])
        return None

    def _usual_axis(self, value: int) -> int | None:
        shape, units = self._trace.shape(value), self._units.get(value)
        if units and units.is_whole:
            return units.axis
        wide = [axis for axis, size in enumerate(shape) if axis and size > 1]
        if value not in self.layers or len(shape) <= 2 or not wide:
            return -1
        return wide[0] if len(wide) == 1 else None

    def meaning(
        self, value: int, choice: Choice, class_axis: int | None, sums_to_one: Callable[[int], bool]
    ) -> Meaning:
        """`sums_to_one(axis)` looks at the numbers, for a softmax that is spelled in other ways."""
        rank, given = len(self._trace.shape(value)), choice.output
        found = self._endings.get(value)
        ending = found if found and abs((found.weight or 0) - 1) < 1e-3 else None
        if ending and "softmax" in ending.name and not ending.classes:
            if given == "softmax" and ending.moved_only:
                raise ValueError(
                    f'output is "softmax", but {choice} is already a part of one; use "sigmoid" '
                    'for separate probabilities, or "identity"'
                )
            ending = ending._replace(name=ending.name.replace("softmax", "sigmoid"))
        if ending and given not in (None, ending.name.removeprefix("log_")):
            is_last = not choice.path and self._is_ending(value)
            if not ending.moved_only or (given == "identity" and not is_last):
                ending = None
        output = output_of(given, ending and ending.name)
        own = ending.classes.axis if ending and ending.classes else None
        usual = self._usual_axis(value)
        if output != "softmax" or not rank:
            axis = next(one for one in (class_axis, usual, -1) if one is not None)
            return Meaning(output, axis % rank - rank if rank else -1, ending and ending.name)
        if usual is None and own is None and class_axis is None:
            raise ValueError(
                f"{choice} has shape {self._trace.shape(value)}, and the units of its last weight "
                "layer are not on any one axis; pass class_axis to say which holds the classes"
            )
        axis = class_axis_of(class_axis, own, -1 if usual is None else usual, rank)
        if ending is None and found and found.classes and found.classes.axis == axis + rank:
            return Meaning(output, axis, "softmax" if sums_to_one(axis) else None)
        return Meaning(output, axis, ending and ending.name)

    def _is_ending(self, value: int) -> bool:
        return any(value in one.results and one.name in _ENDINGS for one in self._trace.events)
