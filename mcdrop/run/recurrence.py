"""The recurrence kernel: one direction of an LSTM, GRU or plain RNN layer, in float32 on a CPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..core.native import _native
from .inner_dropout import Dropout
from .strided import Addresses

GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def state_count(cell: str) -> int:
    """The hidden state, and an LSTM's cell state."""
    return 1 + (cell == "lstm")


class Weights(NamedTuple):
    """In the order in which torch's functions take them."""

    weight_ih: Tensor | None
    """None if the input is already its product with this."""
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None


def recur(
    cell: str,
    x: Tensor,
    weights: Weights,
    initial: Sequence[Tensor],
    final: Sequence[Tensor],
    output: Tensor | None = None,
    reverse: bool = False,
    dropout: Dropout | None = None,
    instruction_set: int = 0,
) -> None:
    """Fills the `final` states, `[samples, rows, width]`, and `[samples, rows, steps, width]` of
    `output`.

    `x` broadcasts to `[samples, rows, steps, inputs]`, and the `initial` states to the final ones.
    `dropout` acts on an `x` that all samples share, and its places are `[rows, steps, 2]`.
    """
    if not len(initial) == len(final) == state_count(cell):
        raise ValueError(f"{cell} has {state_count(cell)} states, before and after")
    (samples, rows, width), (steps, inputs) = final[0].shape, x.shape[-2:]
    sums, addresses = GATES[cell] * width, Addresses()
    missing = [None] * (2 - len(final))
    if weights.weight_ih is None and inputs != sums:
        raise ValueError(f"{cell} of width {width} takes {sums} input products, but got {inputs}")
    job = _native.Recurrence(
        cell=cell,
        reverse=reverse,
        samples=samples,
        rows=rows,
        steps=steps,
        inputs=inputs,
        width=width,
        input=addresses.read(x, samples, rows, steps, inputs),
        weights=[
            addresses.packed(weight, sums, *columns)
            for weight, columns in zip(weights, [(inputs,), (width,), (), ()])
        ],
        initial=[addresses.read(state, samples, rows, width) for state in (*initial, *missing)],
        final=[addresses.written(state, samples, rows, width) for state in (*final, *missing)],
        output=addresses.written(output, samples, rows, steps, width),
        places=dropout
        and addresses.read(dropout.places_in_batch(), rows, steps, 2, dtype=torch.int32),
        dropout=dropout and dropout.native(),
    )
    job.run_cpu(torch.get_num_threads(), instruction_set)
