"""Finds out whether a graph takes each row by itself, and if so gives the graph for fewer rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..graph import functions
from ..graph.batched import Batched, Narrow, Sources
from ..graph.call import Call
from ..graph.chain import Chain
from ..graph.draft import Draft, DraftNode, Value
from ..graph.graph import Drop, Spec
from ..graph.places import Place
from .batching import recurrent_batch_axes


def _rows_of(node: DraftNode) -> Place | None:
    """As the mask rule has them, if the node is a dropout or a chain with only one row operand."""
    operation = node.operation
    if isinstance(operation, Drop):
        shape = operation.mask_shape(node.result.shape)
    elif isinstance(operation, Chain) and not operation.sampled and "add" not in operation.owners():
        shape = node.inputs[0].shape
    else:
        return None
    layout = operation.layout
    rows = layout.sizes(shape)[0] if shape else 1
    if not layout.has_examples or layout.row_axis is None or rows < 2:
        return None
    is_merged = shape[layout.row_axis] != rows
    return Place(layout.row_axis, rows, *(layout.outer, layout.inner) * is_merged)


def _follow(node: DraftNode, places: Sequence[Place | None]) -> tuple[Sequence[Place], Sources]:
    """From the rows in the results that are used, to those in all results and in the operands."""
    operation = node.operation
    place = next(filter(None, places))
    if isinstance(operation, Drop | Chain):
        weights = [None] * (len(node.inputs) - 1)
        return [place], [place, *weights] if place == _rows_of(node) else None
    if isinstance(operation, Batched) and len(places) == 1:
        return [place], operation.sources(place, node.result.shape, [x.shape for x in node.inputs])
    if isinstance(operation, Call) and node.name in functions.RECURRENT | functions.CELLS:
        axes, rank = recurrent_batch_axes(operation), 2 + (node.name in functions.RECURRENT)
        if axes and len(node.inputs[0].shape) == rank:
            own = [place._replace(axis=axis) for axis in axes]
            if all(one in (None, expected) for one, expected in zip(places, own)):
                return own[: len(places)], [*own, *[None] * (len(node.inputs) - len(own))]
    return [], None


class Rows(NamedTuple):
    """Where the rows are in each value that has any, and in the operands of each such node."""

    count: int  # type: ignore[assignment]
    places: dict[Value, Place | None]
    sources: dict[DraftNode, Sequence[Place | None]]

    @staticmethod
    def of(draft: Draft) -> "Rows | None":
        """None if rows meet, or if the graph has an operation of which that is not known."""
        nodes = draft.nodes()
        first = next(filter(None, map(_rows_of, nodes)), None)
        for attempt in range(2) if first else ():
            assert first is not None
            places: dict[Value, Place | None] = {}
            for output in draft.end.inputs:
                axes = [axis for axis, size in enumerate(output.shape) if size == first.extent]
                if not axes or not output.is_sampled:
                    return None
                places[output] = Place(axes[: attempt + 1][-1], first.extent)
            rows = Rows(first.extent, places, {})
            if rows._leaves_classes(draft) and all(map(rows._follow_back, reversed(nodes))):
                return rows
        return None

    def _leaves_classes(self, draft: Draft) -> bool:
        return not any(
            meaning.output == "softmax" and meaning.axis % len(x.shape) == axis
            for x, meaning, axis in zip(draft.end.inputs, draft.meanings, self.output_axes(draft))
        )

    def output_axes(self, draft: Draft) -> list[int]:
        return [self.places[output].axis for output in draft.end.inputs]  # type: ignore[union-attr]

    def _follow_back(self, node: DraftNode) -> bool:
        places = [self.places.get(result) for result in node.results]
        sources: Sources = [None] * len(node.inputs)
        if any(places):
            own, sources = _follow(node, places)
            self.places.update(zip(node.results, own))
        elif node.result.is_sampled:  # every tile would have to compute it again
            return False
        if sources is None:
            return False
        self.sources[node] = sources
        return all(
            self.places.setdefault(x, place) == place
            for x, place in zip(node.inputs, sources)
            if x is not None and x.maker is not None
        )

    def tile(self, draft: Draft, rows: int) -> tuple[Draft, list[tuple[int, Place | None]]]:
        """The graph for so many rows, and what each of its constants is a part of."""

        def spec(value: Value, place: Place | None) -> Spec:
            shape = place.resized(value.shape, rows) if place else value.shape
            return Spec(shape, value.dtype, value.is_ordinary)

        nodes, numbers = draft.nodes(), {x: index for index, x in enumerate(draft.constants)}
        edges = [edge for node in nodes for edge in zip(node.inputs, self.sources[node])]
        taken = list(dict.fromkeys(edge for edge in edges if edge[0] in numbers))
        tile = draft.with_constants([spec(*edge) for edge in taken])
        values: dict[Any, Any] = dict(zip(taken, tile.constants)) | {(None, None): None}
        for node in nodes:
            operation, places = node.operation, [self.places.get(x) for x in node.results]
            if isinstance(operation, Batched) and places[0]:
                operation = operation.resized(places[0], rows)
            assert operation is not None
            inputs = [values[edge] for edge in zip(node.inputs, self.sources[node])]
            made = tile.add_node(operation, inputs, list(map(spec, node.results, places)))
            made.autocast, made.owner = node.autocast, node.owner
            values.update(zip(zip(node.results, places), made.results))
        tile.finish([values[x, self.places[x]] for x in draft.end.inputs])
        return tile, [(numbers[value], place) for value, place in taken]


def constants_of(
    constants: Sequence[Any], parts: Sequence[tuple[int, Place | None]], rows: range
) -> list[Any]:
    """Those of a tile."""
    return [
        Narrow(place, rows.start, len(rows)).of(constants[index]) if place else constants[index]
        for index, place in parts
    ]
