"""A loop over a recurrent cell becomes one node, if no step's input depends on the steps before."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...graph import functions
from ...graph.batched import Batched, Chunk
from ...graph.call import Call
from ...graph.draft import Draft, DraftNode, Value
from ..recurrence import state_count
from .canonical import is_plain
from .eligible import fits_cpu_kernels
from .recurrent import Direction
from .stacks import MOST_STACKED_ELEMENTS, stacked

# The kernel packs the weights on each call, which pays if they are few or each is used this often.
FEW_WEIGHTS, MANY_USES = 1 << 19, 64


@dataclasses.dataclass(frozen=True)
class CellLoop(Batched):
    """A `Recurrence` over the first axis, by torch's own cell.

    It is not torch's layer, because cuDNN would compute that in TF32 where the cell does not.
    """

    cell: str
    keeps_output: bool
    label, has_weights = "loop over a cell", True

    def run(self, operands: list[Any], sampled: Sequence[bool], chunk: Chunk) -> list[Tensor]:
        count, samples = state_count(self.cell), len(chunk.samples)
        states = [x.expand(samples, *x.shape[-2:]).flatten(0, 1) for x in operands[:count]]
        x, *weights = operands[count:]
        cell, outputs = getattr(torch, f"{self.cell}_cell"), list[Tensor]()
        for step in x.expand(samples, *x.shape[-3:]).transpose(0, 1).flatten(1, 2):
            states = cell(step, states, *weights) if count > 1 else [cell(step, *states, *weights)]
            outputs += [states[0].unflatten(0, (samples, -1))] * self.keeps_output
        final = [state.unflatten(0, (samples, -1)) for state in states]
        return [*final, torch.stack(outputs, 1)] if self.keeps_output else final


class _Step(NamedTuple):
    node: DraftNode
    input: Value
    states: list[Value]
    weights: list[Value | None]

    @staticmethod
    def of(node: DraftNode) -> "_Step | None":
        if not (isinstance(node.operation, Call) and node.name in functions.CELLS):
            return None
        given = node.read("input", "hx", "w_ih", "w_hh", "b_ih", "b_hh")
        x, states, *weights = given.values()
        states = [states] if isinstance(states, Value) else list(states)
        fits = is_plain(node) and len(x.shape) == 2 and not any(w and w.is_sampled for w in weights)
        return _Step(node, x, states, weights) if fits else None

    def successor(self) -> "_Step | None":
        """The same cell on these results. A cell state that is read elsewhere ends a run."""
        results = self.node.results
        for step in filter(None, map(_Step.of, results[0].users)):
            is_alike = (step.node.name, step.weights) == (self.node.name, self.weights)
            if is_alike and step.states == results and all(x.only_user for x in results[1:]):
                return step
        return None


def _depends(x: Value, run: set[DraftNode], cleared: set[DraftNode]) -> bool:
    """On those nodes. `cleared` are known not to, and more are added to them if it does not."""
    queue = collections.deque([x])
    while queue:
        value = queue.popleft()
        if value.maker in run:
            return True
        if value.is_sampled and value.maker and value.maker not in cleared:
            cleared.add(value.maker)
            queue.extend(filter(None, value.maker.inputs))
    return False


def _run_from(first: _Step) -> list[_Step]:
    run, nodes, cleared = [first], {first.node}, set[DraftNode]()
    most = MOST_STACKED_ELEMENTS // max(first.input.size, first.states[0].size)
    while len(run) < most and (step := run[-1].successor()):
        if _depends(step.input, nodes, cleared):
            break
        run.append(step)
        nodes.add(step.node)
    return run


def _suits_kernel(draft: Draft, run: Sequence[_Step]) -> bool:
    weights = sum(x.size for x in run[0].weights if x)
    uses = len(run) * run[0].input.shape[0] * draft.samples
    return fits_cpu_kernels(draft, run[0].node) and (weights <= FEW_WEIGHTS or uses >= MANY_USES)


def _replace(draft: Draft, run: Sequence[_Step], in_kernel: bool) -> None:
    first, hidden = run[0], [step.node.result for step in run]
    keeps_output = any(len(h.users) > 1 for h in hidden[:-1])
    direction = Direction(first.node.name.removesuffix("_cell"), first.states, first.weights, 0)
    x = stacked(draft, [step.input for step in run])
    assert x is not None
    if in_kernel:
        results = direction.add_to(draft, x, keeps_output)
    else:
        loop, inputs = CellLoop(direction.cell, keeps_output), [*first.states, x, *first.weights]
        results = draft.add_node(loop, inputs, direction.specs(x, keeps_output)).results
    replacements = dict(zip(run[-1].node.results, results))
    for index, h in enumerate(hidden) if keeps_output else ():
        replacements[h] = draft.reshape(draft.narrow(results[-1], 0, index, 1), *h.shape)
    draft.replace_all(replacements.items())


def runs_of_cells(draft: Draft) -> None:
    for node in draft.sampled_nodes():
        if first := _Step.of(node):
            run = _run_from(first)
            in_kernel = _suits_kernel(draft, run)
            if in_kernel or len(run) > 1:
                _replace(draft, run, in_kernel)
