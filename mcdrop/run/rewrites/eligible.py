"""Which nodes the recurrence and attention kernels can take, and which dropouts they can draw."""

import dataclasses
import functools

import torch
from torch import Tensor

from ...graph.batched import Chunk, Narrow, Shape
from ...graph.draft import Draft, DraftNode, Value
from ...graph.graph import Drop
from ..inner_dropout import Dropout, can_draw, places_of
from .canonical import is_plain
from .needed import PartOfDrop


def fits_cpu_kernels(draft: Draft, node: DraftNode) -> bool:
    values = (*filter(None, node.inputs), *node.results)
    is_float32 = all(x.dtype is torch.float32 for x in values)
    return draft.has_kernels and draft.device.type == "cpu" and is_plain(node) and is_float32


@dataclasses.dataclass(frozen=True)
class InnerDrop:
    """A dropout on a tensor of shape `whole`, or on a part of one."""

    drop: Drop
    whole: Shape
    part: Narrow | None = None

    @staticmethod
    def of(draft: Draft, x: Value) -> "InnerDrop | None":
        """The one that made `x`, if a kernel can draw it."""
        operation = x.operation
        if isinstance(operation, PartOfDrop):
            found = InnerDrop(operation.drop, operation.whole, operation.part)
        elif isinstance(operation, Drop):
            found = InnerDrop(operation, x.shape)
        else:
            return None
        return found if can_draw(found.drop) and fits_cpu_kernels(draft, x.maker) else None  # type: ignore[arg-type]

    @functools.cached_property
    def _places(self) -> Tensor:
        places = places_of(self.drop.layout, self.whole)
        return self.part.of(places) if self.part else places

    def in_chunk(self, chunk: Chunk) -> Dropout:
        return Dropout(self.drop, self._places, chunk.masks, chunk.samples.start)
