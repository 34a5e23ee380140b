"""The attention kernel, with dropout on the weights, in float32 on a CPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.native import _native
from .inner_dropout import Dropout
from .strided import Addresses


class Scores(NamedTuple):
    """`scale * query @ key.mT + bias`, of which the weights are the softmax."""

    query: Tensor
    key: Tensor
    scale: float
    bias: Tensor | None = None


def attend(
    weights: Scores | Tensor,
    value: Tensor,
    dropout: Dropout,
    output: Tensor,
    instruction_set: int = 0,
) -> None:
    """Fills `output`, `[samples, rows, heads, queries, width]`, with `dropout(weights) @ value`.

    The first three axes of the other tensors broadcast to those.
    """
    *batch, queries, value_width = output.shape
    keys, addresses = value.shape[-2], Addresses()
    query, key, scale, bias = weights if isinstance(weights, Scores) else (None, None, 1.0, weights)
    key_width = 0 if query is None else query.shape[-1]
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
        places=addresses.read(dropout.places_in_batch(), *batch, queries, 2, dtype=torch.int32),
        dropout=dropout.native(),
    )
    job.run_cpu(torch.get_num_threads(), instruction_set)
