"""A dropout whose masks the recurrence or the attention kernel draws by itself."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.layout import Layout
from ..core.masks import Masks, check_rows
from ..core.native import _native
from ..graph.graph import Drop


def can_draw(drop: Drop) -> bool:
    """They draw a bit for each element, with the units on the last axis."""
    layout = drop.layout
    return not (drop.alpha or drop.mask_axes) and (layout.unit_axis, layout.unit_span) == (-1, 1)


def places_of(layout: Layout, shape: Sequence[int]) -> Tensor:
    """The row and position of each vector of units in the mask rule, `[*shape[:-1], 2]`."""
    sizes = layout.sizes(shape)[:2]
    numbers = (torch.arange(size, dtype=torch.int32, device="cpu") for size in sizes)
    places = torch.stack(torch.meshgrid(*numbers, indexing="ij"), -1)
    return layout.join(places, shape).contiguous()


class Dropout(NamedTuple):
    drop: Drop
    places: Tensor
    masks: Masks
    first_sample: int

    def places_in_batch(self) -> Tensor:
        """`places`, with each row's index in the whole batch."""
        if self.masks.row_indices is None or not self.drop.layout.has_examples:
            return self.places
        rows, positions = self.places.unbind(-1)
        return torch.stack([self.masks.row_indices[rows], positions], -1)

    def native(self) -> "_native.Dropout":
        drop, places, masks, first_sample = self
        if not can_draw(drop):
            raise ValueError(f"the kernel cannot draw the masks of {drop}")
        is_shared = masks.shared or not drop.layout.has_examples
        row_offset = 0 if is_shared else masks.row_offset
        if row_offset:
            check_rows(row_offset, int(places[..., 0].max()) + 1)
        return _native.Dropout(
            drop.site,
            drop.rate,
            int(masks.seed),
            masks.first_sample + first_sample,
            row_offset,
            is_shared,
        )
