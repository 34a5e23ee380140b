"""What a loop does to each step by itself is done to all steps at once."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...graph.batched import Along, Batched, Chunk, Concatenate, Narrow, View
from ...graph.draft import Draft, Value
from ...graph.graph import Drop
from .canonical import is_plain

MOST_STACKED_ELEMENTS = 1 << 21
"""In one sample. Where a loop holds one step, a stack holds them all."""


@dataclasses.dataclass(frozen=True)
class StackedDrop(Batched):
    """A dropout on each index of the first axis, with a site of its own."""

    drop: Drop
    sites: range
    rank: int
    """Of one of them."""
    label, draws = "dropout", True

    def run(self, operands: list[Any], sampled: Sequence[bool], chunk: Chunk) -> list[Tensor]:
        (x,), drop = operands, self.drop
        shape, masks = drop.mask_shape(x.shape[-self.rank :]), chunk.masks.on(x.device)
        keep = masks.keep_stacked(self.sites, drop.rate, chunk.samples, shape, drop.layout)
        return [drop.apply(x, keep, self.rank)]


def _operands(parts: Sequence[Value], position: int = 0) -> list[Value]:
    return [part.maker.inputs[position] for part in parts]  # type: ignore[union-attr]


def _is_one(values: Sequence[Value | None]) -> bool:
    return all(value is values[0] for value in values)


def _of_narrows(draft: Draft, parts: Sequence[Value], first: Narrow) -> Value | None:
    """They may be neighbours in one tensor."""
    sources, (axis, *_) = _operands(parts), first.place
    starts = range(first.start, first.place.extent, first.length)[: len(parts)]
    expected = [dataclasses.replace(first, start=start) for start in starts]
    if [x.operation for x in parts] != expected or not (_is_one(sources) and first.place.is_whole):
        return None
    x, shape = (
        draft.narrow(sources[0], axis, first.start, len(parts) * first.length),
        parts[0].shape,
    )
    split = *shape[:axis], len(parts), *shape[axis:]
    order = axis, *(one for one in range(len(split)) if one != axis)
    return draft.view(x, View(split, order, (len(parts), *shape)))


def _of_views(draft: Draft, parts: Sequence[Value], first: View, joins: bool) -> Value | None:
    sources, count = _operands(parts), len(parts)
    x = stacked(draft, sources, joins) if len({x.shape for x in sources}) == 1 else None
    order = 0, *(axis + 1 for axis in first.order)
    return x and draft.view(x, View((count, *first.split), order, (count, *first.shape)))


def _of_drops(draft: Draft, parts: Sequence[Value], first: Drop, joins: bool) -> Value | None:
    stride = getattr(parts[1].operation, "site", first.site) - first.site
    sites = range(first.site, first.site + stride * len(parts), stride or 1)
    if [x.operation for x in parts] != [first._replace(site=site) for site in sites]:
        return None
    x = stacked(draft, _operands(parts), joins)
    return x and draft.add(StackedDrop(first, sites, len(parts[0].shape)), [x], x.shape)


def _of_calls(draft: Draft, parts: Sequence[Value], first: Along, joins: bool) -> Value | None:
    count = len(parts[0].maker.inputs)  # type: ignore[union-attr]
    columns = [_operands(parts, position) for position in range(count)]
    varying = [position for position, column in enumerate(columns) if not _is_one(column)]
    kinds = [{x.spec for x in columns[position]} for position in varying]
    if not varying or varying[-1] >= first.data or any(len(kind) > 1 for kind in kinds):
        return None
    if any(len(columns[position][0].shape) != first.rank for position in varying):
        return None
    inputs = [one[0] if _is_one(one) else stacked(draft, one, joins) for one in columns]
    if None in inputs:
        draft.discard(*filter(None, inputs))
        return None
    operation = dataclasses.replace(first, rank=first.rank + 1)
    return draft.add(operation, inputs, (len(parts), *parts[0].shape), parts[0].dtype)


def _made_at_once(draft: Draft, parts: Sequence[Value], joins: bool) -> Value | None:
    if not all(x.maker and x.shape and is_plain(x.maker) for x in parts):
        return None
    first = parts[0].operation
    is_alike = all(x.operation == first for x in parts)
    if isinstance(first, Narrow):
        return _of_narrows(draft, parts, first)
    if isinstance(first, View):
        return _of_views(draft, parts, first, joins) if is_alike else None
    if not all(x.only_user for x in parts):  # the work would be done twice
        return None
    if isinstance(first, Drop):
        return _of_drops(draft, parts, first, joins)
    return _of_calls(draft, parts, first, joins) if isinstance(first, Along) and is_alike else None


def stacked(draft: Draft, parts: Sequence[Value], joins: bool = True) -> Value | None:
    """Values of one shape and dtype along a new first axis, made by as few nodes as possible.

    Without `joins`, it is None unless they all come from parts of one tensor.
    """
    count, shape = len(parts), parts[0].shape
    if count == 1:
        return draft.reshape(parts[0], 1, *shape)
    fits = count * parts[0].size <= MOST_STACKED_ELEMENTS
    if fits and (found := _made_at_once(draft, parts, joins)):
        return found
    if not (joins and fits):
        return None
    if not any(x.is_sampled for x in parts):
        return draft.call(torch.stack, list(parts), shape=(count, *shape))
    return draft.add(Concatenate(0), [draft.reshape(x, 1, *shape) for x in parts], (count, *shape))


def joined_steps(draft: Draft) -> None:
    """Such as a linear layer on each output of a cell, whose results are then stacked."""
    for node in draft.sampled_nodes():
        join, parts = node.operation, node.inputs
        if not isinstance(join, Concatenate) or {x.spec for x in parts} != {parts[0].spec}:
            continue
        if len(parts) > 2 and (x := stacked(draft, parts, joins=False)):
            order = list(range(1, len(x.shape)))
            order.insert(join.axis, 0)
            draft.replace(
                node.result, draft.view(x, View(x.shape, tuple(order), node.result.shape))
            )
