"""Loops over recurrent cells, and what is done to each of their steps."""

import pytest
import torch
from rewriting import Function, names, rewritten
from sequences import assert_like_reference
from torch import nn

from mcdrop.run.rewrites import cells, stacks

CELLS = [nn.LSTMCell, nn.GRUCell, nn.RNNCell, lambda *sizes: nn.RNNCell(*sizes, False, "relu")]


def hidden(state):
    return state[0] if isinstance(state, tuple) else state


def work(draft):
    return [name for name in names(draft) if name not in ("View", "Narrow")]


def rollout(m, x):
    state = None
    for step in x.unbind(1):
        state = m.cell(m.drop(step), state)
    return hidden(state)


def two_cells(m, x):
    low = high = None
    outputs = []
    for step in x.unbind(1):
        low = m.low(m.drop(step), low)
        high = m.high(m.drop(hidden(low).relu()), high)
        outputs.append(m.out(m.drop(hidden(high))))
    return torch.stack(outputs, 1)


def stack_of(cell):
    return Function(two_cells, low=cell(3, 9), high=cell(9, 7), out=nn.Linear(7, 2))


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_loop_becomes_one_node(cell, dtype, device):
    module = Function(rollout, cell=cell(3, 9)).to(device, dtype)
    draft = rewritten(module, torch.randn(2, 5, 3).to(device, dtype))
    in_kernel = (device, dtype) == ("cpu", torch.float32)
    assert work(draft) == ["StackedDrop", "Recurrence" if in_kernel else "CellLoop"]


@pytest.mark.parametrize("cell", CELLS[:2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_stacked_cells_with_an_output_at_each_step(cell, dtype):
    draft = rewritten(stack_of(cell).to(dtype), torch.randn(2, 5, 3, dtype=dtype))
    assert work(draft).count("StackedDrop") == 3
    assert len(work(draft)) <= 7


def test_a_long_loop_is_cut_to_bound_its_memory(monkeypatch):
    for module in (cells, stacks):
        monkeypatch.setattr(module, "MOST_STACKED_ELEMENTS", 3 * 2 * 9)
    draft = rewritten(stack_of(nn.LSTMCell), torch.randn(2, 8, 3))
    assert max(x.size for node in draft.sampled_nodes() for x in node.results) <= 3 * 2 * 9


def test_inputs_that_depend_on_earlier_steps_end_a_run():
    def forward(m, x):
        state = None
        for step in x.unbind(1):
            state = m.cell(m.drop(step), state)
        for _ in range(3):
            state = m.cell(m.out(state), state)
        return state

    module = Function(forward, cell=nn.GRUCell(3, 9), out=nn.Linear(9, 3))
    assert names(rewritten(module, torch.randn(2, 5, 3))).count("Recurrence") == 4


def test_two_cells_that_feed_each_other():
    def forward(m, x):
        a = b = x[:, 0]
        for _ in range(4):
            a, b = m.one(m.drop(b), a), m.other(m.drop(a), b)
        return a + b

    module = Function(forward, one=nn.GRUCell(3, 3), other=nn.GRUCell(3, 3))
    assert 2 < names(rewritten(module, torch.randn(2, 1, 3))).count("Recurrence") <= 8


def test_a_cell_state_that_is_read_ends_a_run():
    def forward(m, x):
        states = [None]
        for step in x.unbind(1):
            states.append(m.cell(m.drop(step), states[-1]))
        return states[2][1] + states[3][0] + states[-1][1]

    module = Function(forward, cell=nn.LSTMCell(3, 9))
    assert names(rewritten(module, torch.randn(2, 5, 3))).count("Recurrence") == 2


def test_only_the_last_cell_state_is_read():
    def forward(m, x):
        return m.cell(m.drop(x[:, 1]), m.cell(m.drop(x[:, 0])))[1]

    draft = rewritten(Function(forward, cell=nn.LSTMCell(3, 9)), torch.randn(2, 2, 3))
    assert work(draft) == ["StackedDrop", "Recurrence"]


def test_dropout_on_the_state():
    def forward(m, x):
        state = x.new_ones(2, 9)
        for step in x.unbind(1):
            state = m.cell(step, m.drop(state))
        return state

    module = Function(forward, cell=nn.GRUCell(3, 9))
    assert names(rewritten(module, torch.randn(2, 4, 3))).count("Recurrence") == 4


@pytest.mark.parametrize(
    "steps",
    [
        lambda m, x: m.drop(x).unbind(1),
        lambda m, x: m.drop(x).unbind(1)[::-1],
        lambda m, x: m.drop(x).unbind(1)[::2],
        lambda m, x: m.drop(x).flatten(1).split(3, 1)[1:],
        lambda m, x: [m.drop(x[:, 0])] * 3,
        lambda m, x: [m.drop(x[:, 0]), x[:, 1], m.drop(x[:, 2])],
        lambda m, x: [nn.functional.dropout(x[:, i], 0.1 + i / 10, m.training) for i in range(3)],
        lambda m, x: [m.drop(step) for step in x.unbind(1)][::-1],
        lambda m, x: [step * mask for mask in [m.drop(x[:, 0])] for step in x.unbind(1)],
        lambda m, x: [step * m.drop(x.new_ones(3)) for step in x.unbind(1)],
        lambda m, x: [m.drop(step).softmax(0) for step in x.unbind(1)],
        lambda m, x: [nn.functional.alpha_dropout(s, 0.3, m.training) for s in x.unbind(1)],
        lambda m, x: [nn.functional.dropout1d(s, 0.3, m.training) for s in x.unbind(1)],
    ],
)
def test_inputs_however_they_are_made(steps):
    def forward(m, x):
        state = None
        for step in steps(m, x):
            state = m.cell(step, state)
        return state

    module = Function(forward, cell=nn.GRUCell(3, 9))
    assert names(rewritten(module, torch.randn(4, 5, 3))).count("Recurrence") == 1


@pytest.mark.parametrize("axis", [0, 1])
def test_joined_parts_of_one_tensor(axis):
    def forward(m, x):
        return torch.cat([m.out(part) for part in m.drop(x).split(2)], axis)

    draft = rewritten(Function(forward, out=nn.Linear(3, 4)), torch.randn(8, 3))
    assert "Concatenate" not in names(draft)


@pytest.mark.parametrize("shared_masks", [False, True])
def test_against_the_reference(shared_masks):
    assert_like_reference(
        stack_of(nn.LSTMCell), torch.randn(3, 4, 3), "recurrence", shared_masks=shared_masks
    )
