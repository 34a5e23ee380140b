"""Computes only the part of a value that is read, such as a last layer's first token."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...core.layout import Layout
from ...graph.batched import Batched, Chunk, Narrow, Shape
from ...graph.draft import Draft, DraftNode
from ...graph.graph import Drop, Spec
from ...graph.places import Place
from .canonical import is_plain


@dataclasses.dataclass(frozen=True)
class PartOfDrop(Batched):
    """A dropout on a part of a tensor, with that part of the masks which all of it would get."""

    drop: Drop
    whole: Shape
    part: Narrow
    label, draws = "dropout", True

    def run(self, operands: list[Any], sampled: Sequence[bool], chunk: Chunk) -> list[Tensor]:
        drop, shape = self.drop, self.drop.mask_shape(self.whole)
        keep = chunk.masks.keep(
            drop.site, drop.rate, chunk.samples, shape, drop.layout, lambda x: self.part.of(x, 1)
        )
        return [drop.apply(operands[0], keep, len(self.whole))]


def _keeps_its_numbers(layout: Layout, shape: Shape, part: Narrow) -> bool:
    """Whether the part is the first few rows, or the first few positions, of the mask rule."""
    axis, units = part.place.axis, len(shape) + layout.unit_axis
    before = [size for i, size in enumerate(shape[:axis]) if i not in (layout.row_axis, units)]
    is_outermost = axis == layout.row_axis or math.prod(before) == 1
    return is_outermost and (part.start, part.place.outer, layout.outer, layout.inner) == (
        0,
        1,
        1,
        1,
    )


def _on_part(node: DraftNode, part: Narrow) -> tuple[Any, Sequence[Place | None]] | None:
    """The operation that gives only that part of the result, and the places that it reads."""
    operation, shape, place = node.operation, node.result.shape, part.place
    if isinstance(operation, Drop):
        axes = len(operation.mask_shape(shape))
        if place.axis >= axes:
            return operation, [place]
        if place.axis == axes + operation.layout.unit_axis:
            return None
        is_same = _keeps_its_numbers(operation.layout, shape[:axes], part)
        return operation if is_same else PartOfDrop(operation, shape, part), [place]
    if not isinstance(operation, Batched):
        return None
    sources = operation.sources(place, shape, [x.shape for x in node.inputs])
    if not sources or not any(sources):
        return None
    return operation.resized(place, part.length), sources


def only_what_is_needed(draft: Draft) -> None:
    for node in draft.sampled_nodes(backwards=True):
        users = list(node.result.users)
        part = users[0].operation if len(node.results) == 1 else None
        if not isinstance(part, Narrow) or any(user.operation != part for user in users):
            continue
        # A larger part would not make up for the kernels, which take only whole tensors.
        found = is_plain(node) and 2 * part.length <= part.place.extent and _on_part(node, part)
        if not found:
            continue
        operation, sources = found
        inputs = [
            draft.narrow(x, place, part.start, part.length) if place else x
            for x, place in zip(node.inputs, sources)
        ]
        spec = Spec(users[0].result.shape, node.result.dtype)
        result = draft.add_node(operation, inputs, [spec]).result
        for user in users:
            draft.replace(user.result, result)
