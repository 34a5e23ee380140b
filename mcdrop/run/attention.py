"""The attention kernel, with dropout on the weights, in float32 on a CPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.layout import Layout
from ..core.masks import Masks, check_rows
from ..core.native import _native
from ..graph.graph import Drop
from .strided import Addresses


class Scores(NamedTuple):
    """`scale * query @ key.mT + bias`, of which the weights are the softmax."""

    query: Tensor
    key: Tensor
    scale: float
    bias: Tensor | None = None


def can_draw(drop: Drop) -> bool:
    """The kernel draws a bit for each weight, with the keys as the units."""
    layout = drop.layout
    return not (drop.alpha or drop.mask_axes) and (layout.unit_axis, layout.unit_span) == (-1, 1)


def query_places(layout: Layout, shape: Sequence[int]) -> Tensor:
    """The row and position of each query, `[*shape[:-1], 2]`, for weights of that shape."""
    numbers = (
        torch.arange(size, dtype=torch.int32, device="cpu") for size in layout.sizes(shape)[:2]
    )
    places = torch.stack(torch.meshgrid(*numbers, indexing="ij"), -1)
    return layout.join(places, shape).contiguous()


def attend(
    weights: Scores | Tensor,
    value: Tensor,
    drop: Drop,
    places: Tensor,
    masks: Masks,
    first_sample: int,
    output: Tensor,
    instruction_set: int = 0,
) -> None:
    """Fills `output`, `[samples, rows, heads, queries, width]`, with `drop(weights) @ value`.

    The first three axes of the other tensors broadcast to those. `places` are `query_places`.
    """
    if not can_draw(drop):
        raise ValueError(f"the attention kernel cannot draw the masks of {drop}")
    *batch, queries, value_width = output.shape
    keys, addresses = value.shape[-2], Addresses()
    query, key, scale, bias = weights if isinstance(weights, Scores) else (None, None, 1.0, weights)
    key_width = 0 if query is None else query.shape[-1]
    shared_masks = masks.shared or not drop.layout.has_examples
    if not shared_masks and masks.row_offset:
        check_rows(masks.row_offset, int(places[..., 0].max()) + 1)
    job = _native.Attention(
        batch=batch,
        queries=queries,
        keys=keys,
        key_width=key_width,
        value_width=value_width,
        scale=scale,
        query=addresses.read(query, *batch, queries, key_width),
        key=addresses.read(key, *batch, keys, key_width),
        bias=addresses.read(bias, *batch, queries, keys),
        value=addresses.read(value, *batch, keys, value_width),
        output=addresses.written(output, *output.shape),
        places=addresses.read(places, *batch, queries, 2, dtype=torch.int32),
        site=drop.site,
        rate=drop.rate,
        seed=int(masks.seed),
        first_sample=first_sample,
        row_offset=0 if shared_masks else masks.row_offset,
        shared_masks=shared_masks,
    )
    job.run_cpu(torch.get_num_threads(), instruction_set)
