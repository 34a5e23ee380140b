"""Follows one axis, such as that of the examples or the classes, through the events of a trace."""

import math
from typing import Any

import numpy

from ..graph import functions
from ..graph.call import Call, Operand
from ..graph.places import Place, permutation, reshaped
from .trace import Event, Trace

_LEFT_ALIGNED = frozenset({"embedding", "one_hot"})


def _indexed(trace: Trace, event: Event, index: Any, axis: int, rank: int) -> int | None:
    def shape_of(item: Any) -> Any:
        if isinstance(item, Operand):
            return trace.shape(event.inputs[item.position])
        return numpy.shape(item) if isinstance(item, list | range) else ()

    items = list(index) if isinstance(index, tuple) else [index]
    taken = sum(item is not None and item is not ... for item in items)
    spread = [slice(None)] * (rank - taken)
    items = [one for item in items for one in (spread if item is ... else [item])] + spread
    source = target = 0
    gathered = False
    for item in items:
        if item is not None and source == axis:
            return target if isinstance(item, slice) or len(shape_of(item)) == 1 else None
        source += item is not None
        if item is None or isinstance(item, slice):
            target += 1
        elif shape_of(item) and not gathered:  # index tensors broadcast into one block of axes
            target, gathered = target + len(shape_of(item)), True
    return None


def _reduced(call: Call, axis: int, rank: int, lost: int) -> int | None:
    given = call.read("input", dim=0 if call.name == "unbind" else None)
    dims = given.get("axis", given["dim"])
    dims = [dims] if type(dims) is int else dims
    if not isinstance(dims, tuple | list) or [type(dim) for dim in dims] != [int] * lost:
        return None
    removed = [dim % rank for dim in dims]
    return None if axis in removed else axis - sum(dim < axis for dim in removed)


def _einsum(call: Call, position: int, axis: int, rank: int, new_rank: int) -> int | None:
    sources, arrow, target = call.args[0].replace(" ", "").partition("->")
    source = sources.split(",")[position]
    source = source.replace("...", "." * (rank - len(source) + 3))
    target = target.replace("...", "." * (new_rank - len(target) + 3))
    if not arrow or source[axis] not in target:
        return None
    return int(target.index(source[axis]) + axis - source.index(source[axis]))


def _new_axis(trace: Trace, event: Event, position: int, axis: int, result: int) -> int | None:
    call, name = event.what, event.name
    rank, new_rank = len(trace.shape(event.inputs[position])), len(trace.shape(result))
    if not isinstance(call, Call):
        return axis if rank == new_rank else None
    if name in functions.PERMUTATIONS:
        return permutation(call, rank).index(axis)
    if name == "__getitem__":
        index = call.read("input", "index")["index"]
        if position == 0:
            return _indexed(trace, event, index, axis, rank)
        return axis if (index[0] if isinstance(index, tuple) else index) == Operand(1) else None
    if name == "__setitem__" and position:
        index = call.read("input", "index")["index"]
        targets = [_indexed(trace, event, index, one, new_rank) for one in range(new_rank)]
        own = axis + max([rank - 1, *(one for one in targets if one is not None)]) + 1 - rank
        is_value = position == len(event.inputs) - 1
        return targets.index(own) if is_value and own in targets else None
    if name == "einsum":
        return _einsum(call, position, axis, rank, new_rank)
    if name == "stack":
        given = call.read("tensors", dim=0)
        return axis + int(given.get("axis", given["dim"]) % new_rank <= axis)
    is_recurrent = name in functions.RECURRENT | functions.QUANTISED_RECURRENT
    if is_recurrent and (position or result != event.results[0]):
        return 1 if position == 0 and rank == 3 and axis < 2 else None  # of the final states
    if name in functions.WEIGHT_LAYERS:
        units = -1 if name == "linear" else functions.convolution_axis(name)
        return axis if position == 0 and axis != rank + units else None
    if name in functions.MATRIX_PRODUCTS and axis == max(0, rank - 1 - position):
        return None
    if name in _LEFT_ALIGNED:
        return None if position else axis
    if new_rank >= rank:
        return axis + new_rank - rank  # as in broadcasting
    if name in functions.MATRIX_PRODUCTS:
        return axis if axis < new_rank else None
    return _reduced(call, axis, rank, rank - new_rank)


def followed(trace: Trace, event: Event, position: int, place: Place, result: int) -> Place | None:
    """Where a place in one input lies in one result. The event may have changed its extent."""
    before, after = trace.shape(event.inputs[position]), trace.shape(result)
    if event.name in functions.RESHAPES:
        return reshaped(place, before, after) if math.prod(before) == math.prod(after) else None
    axis = _new_axis(trace, event, position, place.axis, result)
    if axis is None or axis >= len(after):
        return None
    if after[axis] == before[place.axis]:
        return place._replace(axis=axis)
    return Place(axis, after[axis]) if place.is_whole else None


def data_positions(event: Event) -> range:
    return functions.data_operands(event.name, len(event.inputs)) if event.data_inputs else range(0)
