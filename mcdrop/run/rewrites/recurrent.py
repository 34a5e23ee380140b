"""Gives LSTM, GRU and plain RNN layers to the recurrence kernel, a direction at a time."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from ...graph import functions
from ...graph.batched import Batched, Chunk, Concatenate, Narrow
from ...graph.call import Call
from ...graph.draft import Draft, DraftNode, Value
from ...graph.graph import Spec
from ..recurrence import Weights, recur, state_count
from .eligible import InnerDrop, fits_cpu_kernels

# After a dropout on a shared input, the kernel's tables of subsets pay from this many samples. With
# fewer, a chain saves more than its result's trip through memory costs if the input is this wide.
SAMPLES_FOR_SUBSETS, INPUTS_FOR_A_CHAIN = 24, 96


@dataclasses.dataclass(frozen=True)
class Recurrence(Batched):
    """Takes the initial states, the input and the four `Weights`, of which some may be None.

    Gives the final states, and then all steps' outputs if it `keeps_output`. The states come first
    so that a replay finishes the steps before these before it computes this input.
    """

    cell: str
    step_axis: int
    """Of the input and the output. The other of the first two is that of the rows."""
    reverse: bool
    keeps_output: bool
    drop: InnerDrop | None = None
    """On the input, which all samples then share."""
    label, has_weights = "recurrence", True

    @property
    def draws(self) -> bool:  # type: ignore[override]
        return self.drop is not None

    def run(self, operands: list[Any], sampled: Sequence[bool], chunk: Chunk) -> list[Tensor]:
        count, samples = state_count(self.cell), len(chunk.samples)
        initial, x, weights = operands[:count], operands[count], Weights(*operands[count + 1 :])
        rows, width = initial[0].shape[-2:]
        final = [x.new_empty(samples, rows, width) for _ in initial]
        kept = [x.new_empty(samples, *x.shape[-3:-1], width)] if self.keeps_output else []
        output, dropout = next(iter(kept), None), self.drop.in_chunk(chunk) if self.drop else None
        if self.step_axis == 0:
            x, output = x.transpose(-2, -3), kept[0].transpose(1, 2) if kept else None
            dropout = dropout and dropout._replace(places=dropout.places.transpose(0, 1))
        recur(self.cell, x, weights, initial, final, output, self.reverse, dropout)
        return final + kept


class Direction(NamedTuple):
    """One direction of one layer."""

    cell: str
    initial: Sequence[Value]
    weights: Sequence[Value | None]
    """All four."""
    step_axis: int
    reverse: bool = False

    def specs(self, x: Value, keeps_output: bool) -> list[Spec]:
        output = Spec((*x.shape[:2], self.initial[0].shape[-1]), x.dtype)
        return [state.spec for state in self.initial] + [output] * keeps_output

    def add_to(self, draft: Draft, x: Value, keeps_output: bool) -> list[Value]:
        weight_ih, weight_hh, *biases = self.weights
        assert weight_ih is not None
        specs, drop, maker = self.specs(x, keeps_output), InnerDrop.of(draft, x), x.maker
        source = maker.inputs[0] if maker and drop else x
        if source.is_sampled:
            drop = None
        elif drop and draft.samples >= SAMPLES_FOR_SUBSETS:
            x = source
        elif drop and x.shape[-1] < INPUTS_FOR_A_CHAIN:
            drop = None
        else:
            if drop:  # each direction's chain needs a dropout of its own
                x, drop = draft.add(x.operation, [source], x.shape), None  # type: ignore[arg-type]
            shape = *x.shape[:2], weight_ih.shape[0]
            x, weight_ih = draft.call(functional.linear, x, weight_ih, shape=shape), None
        operation = Recurrence(self.cell, self.step_axis, self.reverse, keeps_output, drop)
        inputs = [*self.initial, x, weight_ih, weight_hh, *biases]
        return draft.add_node(operation, inputs, specs).results


def _joined(draft: Draft, parts: Sequence[Value], axis: int) -> Value:
    shape = list(parts[0].shape)
    shape[axis] *= len(parts)
    return parts[0] if len(parts) == 1 else draft.add(Concatenate(axis), parts, shape)


def _layers(draft: Draft, node: DraftNode) -> list[list[Direction]] | None:
    """None for packed sequences, projections and sampled weights."""
    names = "input", "hx", "params", "has_biases", "num_layers", "dropout", "train"
    given = node.read(*names, "bidirectional", "batch_first")
    states, weights, biased = given["hx"], given["params"], given["has_biases"]
    if not isinstance(biased, bool) or (given["train"] and given["dropout"]):
        return None
    each, ways = 2 + 2 * biased, 1 + given["bidirectional"]
    if len(weights) != each * ways * given["num_layers"] or any(x.is_sampled for x in weights):
        return None
    states = [states] if isinstance(states, Value) else states

    def direction(index: int) -> Direction:
        initial = [draft.reshape(draft.narrow(x, 0, index, 1), *x.shape[1:]) for x in states]
        own = [*weights[index * each :][:each], None, None][:4]
        return Direction(node.name, initial, own, int(given["batch_first"]), index % ways == 1)

    count = ways * given["num_layers"]
    return [[direction(first + way) for way in range(ways)] for first in range(0, count, ways)]


def _end_read(user: DraftNode, axis: int) -> int | None:
    """The step that the node takes of its input, if it takes only the first or only the last."""
    part = user.operation
    if not isinstance(part, Narrow) or part.place.axis != axis or not part.place.is_whole:
        return None
    return part.start if part.length == 1 and part.start in (0, part.place.extent - 1) else None


def _output_at_end(draft: Draft, one: Direction, x: Value, final: Value, step: int) -> Value:
    """A direction either ends there, or has taken only that step."""
    if (step == 0) != one.reverse:
        final = one.add_to(draft, draft.narrow(x, one.step_axis, step, 1), False)[0]
    shape = list(final.shape)
    shape.insert(one.step_axis, 1)
    return draft.reshape(final, *shape)


def _replace(draft: Draft, node: DraftNode, layers: list[list[Direction]]) -> None:
    output, *final = node.results
    ends = {user: _end_read(user, layers[0][0].step_axis) for user in output.users}
    x, made = node.inputs[0], list[list[Value]]()
    for layer in layers:
        keeps_output = layer is not layers[-1] or None in ends.values()
        own = [one.add_to(draft, x, keeps_output) for one in layer]
        made += own
        if keeps_output:
            x = _joined(draft, [results[-1] for results in own], 2)
    replacements = [(output, x)] if keeps_output else []
    for user, step in () if keeps_output else ends.items():
        assert step is not None
        parts = [_output_at_end(draft, one, x, h, step) for one, (h, *_) in zip(layer, own)]
        replacements.append((user.result, _joined(draft, parts, 2)))
    for index, old in enumerate(final):
        parts = [draft.reshape(results[index], 1, *old.shape[1:]) for results in made]
        replacements.append((old, _joined(draft, parts, 0)))
    draft.replace_all(replacements)


def recurrent_layers(draft: Draft) -> None:
    for node in draft.sampled_nodes():
        is_layer = isinstance(node.operation, Call) and node.name in functions.RECURRENT
        if is_layer and fits_cpu_kernels(draft, node) and (layers := _layers(draft, node)):
            _replace(draft, node, layers)
