"""Decides how each site's elements are numbered: which axis has the examples, and which the units.

The answer depends only on the module's own calls, so that every route draws the same masks.
"""

import bisect
import math
from collections.abc import Sequence

from ..core.layout import Layout
from ..graph import functions
from ..graph.graph import Drop
from ..graph.places import Place
from .axes import data_positions, followed
from .interceptor import Site
from .trace import Event, Trace

_REPEATS = functions.JOINS | {"repeat", "tile", "repeat_interleave"}


def _follow_examples(trace: Trace, axis: int) -> tuple[dict[int, Place], int]:
    """Their place in each value, if the arguments have them on `axis`, and their number."""
    sizes = {
        index: value.shape[axis]
        for index, value in enumerate(trace.values)
        if value.origin == "argument" and value.shape and len(value.shape) > axis
    }
    count = next(iter(sizes.values()), 1)
    places = {index: Place(axis, count) for index, size in sizes.items() if size == count}
    # What comes out of a script, say, is taken to have them first, unless better is known.
    guessed = {
        index
        for index, value in enumerate(trace.values)
        if value.origin == "unknown" and (value.shape or ())[:-1][:1] == (count,)
    }
    places |= dict.fromkeys(guessed, Place(0, count))
    for event in trace.events:
        for position in sorted(data_positions(event), key=lambda i: event.inputs[i] in guessed):
            source = places.get(event.inputs[position])
            for result in event.results if source else ():
                place = source and followed(trace, event, position, source, result)
                if place and place.extent != count:
                    place = _repeated(event, place, count)
                if place and result not in places:
                    places[result] = place
                    guessed.update([result] if event.inputs[position] in guessed else [])
    return places, count


def _repeated(event: Event, place: Place, count: int) -> Place | None:
    if event.name not in _REPEATS or not count or place.extent % count:
        return None
    side = "inner" if event.name == "repeat_interleave" else "outer"
    return place._replace(extent=count, **{side: place.extent // count})


def _examples(trace: Trace) -> tuple[dict[int, Place], int]:
    """They are on axis 0, unless an attention or recurrent layer takes that for the sequence."""
    places, count = _follow_examples(trace, 0)
    if trace.anchor is not None:
        value, batch_axis = trace.anchor
        rank, place = len(trace.shape(value)), places.get(value)
        if place and place.is_whole and place.axis == (0 if rank == 2 else 1 - batch_axis):
            others, other_count = _follow_examples(trace, 1)
            if rank == 3 and value in others and others[value].axis == batch_axis:
                return others, other_count
            if rank == 2:  # one sequence, without an axis of examples
                return {}, 1
    return places, count


def _by_consumer(trace: Trace, index: int, places: dict[int, Place]) -> Place | bool:
    """For a site that does not come from the input, such as a mask that is made from nothing.

    Returns the examples' place if broadcasting shows it, and else whether it could have any.
    """
    (start,) = trace.events[index].results
    shape, reached = trace.shape(start), {start}
    for event in trace.events[index + 1 :]:
        inputs = event.data_inputs
        own = next((value for value in inputs if value in reached), None)
        if own is None:
            continue
        other = next((value for value in inputs if value in places), None)
        if other is None:
            reached.update(event.results)
            continue
        if event.name in functions.LAYERS_WITH_WEIGHTS:
            return True
        place, met = places[other], trace.shape(own)
        axis = place.axis + len(met) - len(trace.shape(other))
        if axis < 0 or met[axis] != trace.shape(other)[place.axis]:
            return False
        if event.name in functions.MATRIX_PRODUCTS and axis == len(met) - 2:
            return False
        return place._replace(axis=axis) if shape[: axis + 1] == met[: axis + 1] else True
    return True


def _units(trace: Trace, shape: Sequence[int], layer: Event | None, follows: bool) -> Layout:
    """They are the inputs of the next weight layer, or else the outputs of the last."""
    if layer is None:
        return Layout()
    taken = trace.shape(layer.inputs[0])
    if layer.name != "linear":
        same_rank = len(taken) == len(shape)
        return Layout(unit_axis=functions.convolution_axis(layer.name)) if same_rank else Layout()
    span = len(shape) - len(taken) + 1
    is_flattened = (
        follows and 1 < span < len(shape) and (*shape[:-span], math.prod(shape[-span:])) == taken
    )
    return Layout(unit_span=span) if is_flattened else Layout()


def _with_rows(units: Layout, place: Place, rank: int) -> Layout:
    if place.axis >= rank - units.unit_span or place.axis == rank + units.unit_axis:
        is_vector = rank == 1 or units.unit_axis != -1  # one example, without an axis of its own
        units = units if is_vector else Layout(unit_axis=-1 - (place.axis == rank - 1))
    return units._replace(row_axis=place.axis, outer=place.outer, inner=place.inner)


def site_layouts(trace: Trace) -> tuple[list[Layout], list[int]]:
    """For each site in order. Also the numbers of those whose examples could not be found."""
    places, count = _examples(trace)
    from_input, from_weights = (
        trace.from_origin("argument", "unknown"),
        trace.from_origin("parameter"),
    )
    weight_shapes = [sorted(x.shape or ()) for x in trace.values if x.origin == "parameter"]
    layers = [i for i, event in enumerate(trace.events) if event.name in functions.WEIGHT_LAYERS]
    layouts, lost = list[Layout](), list[int]()

    def layout_of(index: int, site: Site) -> Layout:
        event, operation = trace.events[index], site.operation
        shape, (source,) = trace.shape(event.results[0]), event.inputs
        if isinstance(operation, Drop) and operation.mask_axes:
            shape, units = tuple(operation.mask_shape(shape)), Layout()
        else:
            after = bisect.bisect(layers, index)
            layer = trace.events[layers[min(after, len(layers) - 1)]] if layers else None
            units = _units(trace, shape, layer, after < len(layers))
        is_data = not site.is_noise and source in from_input
        place = places.get(source) if is_data else _by_consumer(trace, index, places)
        is_weight = source in from_weights and sorted(shape) in weight_shapes and not site.is_noise
        if place is True and not is_weight:
            place = Place(0, count) if shape[:1] == (count,) else False
        if isinstance(place, bool):
            return units._replace(row_axis=None, has_examples=False)
        if count == 1:
            is_last = place and len(shape) > 1 and (place.axis + 1, shape[-1]) == (len(shape), 1)
            return (Layout(unit_axis=-2) if is_last else units)._replace(row_axis=None)
        if place is None or place.axis >= len(shape):
            place = Place(0, count)
            if shape[:1] != (count,) and len(shape) > 1 and len(shape) + units.unit_axis:
                lost.append(operation.site)
        return _with_rows(units, place, len(shape)) if shape else units

    for index, site in trace.sites():
        layouts.append(site.operation.layout if site.knows_layout else layout_of(index, site))
    return layouts, lost
