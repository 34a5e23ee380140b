"""A graph for many rounds of samples: its prefix runs once, and a round may take only some rows."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.masks import Masks
from ..core.moments import Request, Results
from ..graph.draft import Draft
from ..graph.graph import Graph, pruned
from ..graph.places import Place
from . import tiles
from .plan import Plan, plan_for

# A number of rows is rounded up to this many leading bits, since each size needs a program.
SIZE_BITS = 4


class _WithoutPrefix:
    def __init__(self, graph: Graph, constant_count: int) -> None:
        self._whole = plan_for(graph)
        replay = self._whole.replay
        self._made = [x for node in replay.once for x in node.results]
        numbers = {x: ~index for index, x in enumerate(self._made, constant_count)}

        def renumbered(values: Sequence[int]) -> tuple[int, ...]:
            return tuple(numbers.get(x, x) for x in values)

        nodes = tuple(node._replace(inputs=renumbered(node.inputs)) for node in replay.nodes)
        rest, self._kept = pruned(Graph(nodes, renumbered(graph.outputs), graph.meanings))
        self.plan = Plan(dataclasses.replace(rest, specs=graph.specs, owners=graph.owners))

    def constants(self, constants: Sequence[Any]) -> list[Any]:
        self._whole.check(constants)
        values = self._whole.replay.start(constants)
        known = [*constants, *(values[x] for x in self._made)]
        return [known[index] for index in self._kept]


_without_prefix = functools.lru_cache(maxsize=64)(_WithoutPrefix)


class _Sizes:
    """A graph that takes each row by itself, for any smaller number of rows."""

    def __init__(self, draft: Draft, rows: tiles.Rows) -> None:
        self._draft, self._rows = draft, rows
        self.count, self.axes = rows.count, rows.output_axes(draft)
        self._by_size: dict[int, tuple[Plan, list[tuple[int, Place | None]]]] = {}

    def at_least(self, rows: int) -> tuple[int, Plan, list[tuple[int, Place | None]]]:
        unit = 1 << max(0, rows.bit_length() - SIZE_BITS)
        size = min(self.count, -(-rows // unit) * unit)
        if size not in self._by_size:
            tile, parts = self._rows.tile(self._draft, size)
            self._by_size[size] = Plan(tile.graph()), parts
        return size, *self._by_size[size]


@functools.lru_cache(maxsize=32)
def _sizes(draft: Draft) -> _Sizes | None:
    rows = tiles.Rows.of(draft)
    return rows and _Sizes(draft, rows)


def _selected(x: Tensor, place: Place, indices: Tensor) -> Tensor:
    axis, extent, outer, inner = place
    apart = torch.unflatten(x, axis, (outer, extent, inner))
    return apart.index_select(axis + 1, indices.to(x.device)).flatten(axis, axis + 2)


class Subsets:
    def __init__(self, graph: Graph, constants: Sequence[Any], samples: int) -> None:
        """Runs the prefix. `samples` is the most that a row will get."""
        self._plan = plan_for(graph)
        if self._plan.replay.once and self._plan.replay.nodes:
            rest = _without_prefix(graph, len(constants))
            self._plan, constants = rest.plan, rest.constants(constants)
        self._constants = constants
        draft = self._plan.draft_for_rows(constants, samples)
        self._sizes = _sizes(draft) if draft else None
        self.axes = self._sizes.axes if self._sizes else None
        """That of the rows in each output. None unless rows are known to be independent."""

    def run(self, rows: Tensor | None, masks: Masks, request: Request) -> Results:
        """For the rows at those indices, or for all. The results may have spare rows at the end."""
        if rows is None:
            return self._plan.run(self._constants, masks, request)
        assert self._sizes is not None
        size, plan, parts = self._sizes.at_least(len(rows))
        indices = torch.cat([rows, rows[-1:].expand(size - len(rows))])
        constants = [
            _selected(self._constants[index], place, indices) if place else self._constants[index]
            for index, place in parts
        ]
        own_masks = masks._replace(row_indices=indices.to(masks.seed.device, torch.int32))
        return plan.run(constants, own_masks, request)
