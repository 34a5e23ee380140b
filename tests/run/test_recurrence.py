"""The recurrence kernel against torch's layers in float64."""

import os
import signal
import threading

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sequences import assert_as_accurate, scattered, threads

from mcdrop import _native
from mcdrop.core.layout import Layout
from mcdrop.core.masks import Masks
from mcdrop.graph.graph import Drop
from mcdrop.run.inner_dropout import Dropout, places_of
from mcdrop.run.recurrence import GATES, Weights, recur, state_count

MASKS = Masks(torch.tensor(11), by_rule=True)


def problem(cell, samples, rows, steps, inputs, width, biased=True):
    torch.manual_seed(0)
    sums = GATES[cell] * width
    weights = [torch.randn(sums, size) / size**0.5 for size in (inputs, width)]
    weights += [torch.randn(sums) for _ in range(2 * biased)]
    initial = [torch.randn(samples, rows, width) for _ in range(state_count(cell))]
    return torch.randn(samples, rows, steps, inputs), Weights(*weights), initial


def in_kernel(cell, x, weights, initial, shape, **options):
    """All steps' outputs, and then the final states."""
    final = [torch.full(shape, torch.nan) for _ in initial]
    output = torch.full((*shape[:2], x.shape[-2], shape[2] + 3), torch.nan)
    recur(cell, x, weights, initial, final, output[..., :-3], **options)
    assert output[..., -3:].isnan().all()
    return torch.cat([output[..., :-3], torch.stack(final, 2)], 2)


def in_torch(cell, x, weights, initial, shape, dtype, reverse=False):
    x = x.expand(*shape[:2], -1, -1).flatten(0, 1).to(dtype)
    states = [state.expand(shape).reshape(1, -1, shape[2]).to(dtype) for state in initial]
    weights = [weight.to(dtype) for weight in weights if weight is not None]
    output, *final = getattr(torch, cell)(
        x.flip(1) if reverse else x,
        states if cell == "lstm" else states[0],
        *(weights, len(weights) == 4, 1, 0.0, False, False, True),
    )
    output = output.flip(1) if reverse else output
    return torch.cat([output, torch.cat(final).transpose(0, 1)], 1).unflatten(0, shape[:2])


@pytest.mark.parametrize("cell", GATES)
@settings(max_examples=25)
@given(
    sizes=st.tuples(*(st.integers(1, most) for most in (9, 13, 6, 40, 70))),
    flags=st.tuples(*[st.booleans()] * 5),
    instruction_set=st.integers(0, len(_native.INSTRUCTION_SETS) - 1),
)
@example(sizes=(2, 3, 4, 300, 270), flags=(True, False, False, False, False), instruction_set=0)
def test_ragged_shapes(cell, sizes, flags, instruction_set):
    biased, reverse, shares_input, shares_state, takes_products = flags
    x, weights, initial = problem(cell, *sizes, biased)
    shape, generator = initial[0].shape, torch.Generator().manual_seed(sum(sizes))
    x, initial = x[0] if shares_input else x, [s[0] if shares_state else s for s in initial]
    given_x, given_weights = x, weights
    if takes_products:
        given_x, given_weights = x @ weights.weight_ih.T, weights._replace(weight_ih=None)
    given_x, *states = (scattered(tensor, generator) for tensor in (given_x, *initial))
    options = {"reverse": reverse, "instruction_set": instruction_set}
    got = in_kernel(cell, given_x, given_weights, states, shape, **options)
    assert_as_accurate(
        got, lambda dtype: in_torch(cell, x, weights, initial, shape, dtype, reverse)
    )


def assert_drops(cell, x, weights, initial, layout, masks, **options):
    shape, drop = initial[0].shape, Drop(0.25, 4, layout=layout)
    dropout = Dropout(drop, places_of(layout, x.shape), masks, 3)
    got = in_kernel(cell, x, weights, initial, shape, dropout=dropout, **options)
    keep = masks.keep(drop.site, drop.rate, range(3, 3 + shape[0]), x.shape, layout)
    dropped, reverse = x.double() * keep / 0.75, options.get("reverse")
    assert_as_accurate(
        got, lambda dtype: in_torch(cell, dropped, weights, initial, shape, dtype, reverse)
    )
    return got


@settings(max_examples=50)
@given(
    cell=st.sampled_from(list(GATES)),
    sizes=st.tuples(*(st.integers(1, most) for most in (140, 3, 4, 75, 30))),
    layout=st.sampled_from([Layout(), Layout(row_axis=1), Layout(None, has_examples=False)]),
    masks=st.builds(MASKS._replace, row_offset=st.sampled_from([0, 9]), shared=st.booleans()),
    reverse=st.booleans(),
    instruction_set=st.integers(0, len(_native.INSTRUCTION_SETS) - 1),
)
def test_dropout_on_a_shared_input(cell, sizes, layout, masks, reverse, instruction_set):
    x, weights, initial = problem(cell, *sizes)
    options = {"reverse": reverse, "instruction_set": instruction_set}
    assert_drops(cell, x[0], weights, initial, layout, masks, **options)


def test_an_infinite_input_is_nan_only_where_it_is_dropped():
    x, weights, initial = problem("lstm", 40, 2, 3, 7, 9)
    x[0, 1, 1, 5] = torch.inf
    spoilt = assert_drops("lstm", x[0], weights, initial, Layout(), MASKS).isnan().any(-1)
    assert 0 < spoilt[:, 1, -1].sum() < 20


@pytest.mark.parametrize("cell", GATES)
@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize("sizes", [(30, 7, 9, 5, 33), (10, 2, 5, 200, 300)], ids=["many", "wide"])
def test_threads_do_not_change_the_bits(cell, drops, sizes):
    x, weights, initial = problem(cell, *sizes)
    dropout = Dropout(Drop(0.5), places_of(Layout(), x.shape[1:]), MASKS, 0) if drops else None
    x, results = x[0] if drops else x, []
    for count in (1, 2, 3):
        with threads(count):
            results.append(in_kernel(cell, x, weights, initial, initial[0].shape, dropout=dropout))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("cell", GATES)
def test_the_final_state_needs_no_output(cell):
    x, weights, initial = problem(cell, 3, 2, 4, 5, 11)
    final = [torch.empty_like(state) for state in initial]
    recur(cell, x, weights, initial, final)
    expected = in_kernel(cell, x, weights, initial, initial[0].shape)[:, :, 4:]
    assert torch.equal(torch.stack(final, 2), expected)


@pytest.mark.parametrize("cell", GATES)
@pytest.mark.parametrize("scale", [1e-20, 1e4])
def test_extreme_scales(cell, scale):
    x, weights, initial = problem(cell, 3, 5, 3, 7, 19, biased=False)
    x, initial, shape = x * scale, [state * min(scale, 1) for state in initial], initial[0].shape
    got = in_kernel(cell, x, weights, initial, shape)
    assert_as_accurate(got, lambda dtype: in_torch(cell, x, weights, initial, shape, dtype))


@pytest.mark.parametrize("cell", GATES)
def test_nan_spoils_only_the_later_steps_of_its_own_row(cell):
    x, weights, initial = problem(cell, 3, 5, 4, 7, 19)
    x[1, 2, 2, 3], shape = torch.nan, initial[0].shape
    expected = torch.zeros(3, 5, 4 + len(initial), 19, dtype=torch.bool)
    expected[1, 2, 2:] = True
    assert torch.equal(in_kernel(cell, x, weights, initial, shape).isnan(), expected)


def test_ctrl_c_ends_a_long_call():
    _, weights, initial = problem("gru", 1, 1, 1, 1, 128)
    final = torch.full((1 << 12, 1, 128), torch.nan)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    with threads(1), pytest.raises(KeyboardInterrupt):
        recur("gru", torch.ones(2000, 1), weights, initial, [final])  # seconds of work
    signal.signal(signal.SIGINT, before)
    assert final[-1].isnan().all()


def test_tensors_that_do_not_fit_are_refused():
    x, weights, initial = problem("gru", 2, 3, 4, 5, 6)
    final = [torch.empty(2, 3, 6)]
    with pytest.raises(TypeError, match="float64"):
        recur("gru", x.double(), weights, initial, final)
    with pytest.raises(ValueError, match=r"shape \[18, 4\], but got \[18, 5\]"):
        recur("gru", x[..., :4], weights, initial, final)
    with pytest.raises(ValueError, match="18 input products"):
        recur("gru", x, weights._replace(weight_ih=None), initial, final)
    with pytest.raises(ValueError, match="room for"):
        recur("gru", x, weights, initial, final, torch.empty(2, 3, 3, 6))
    dropout = Dropout(Drop(0.5), places_of(Layout(), x.shape[1:]), MASKS, 0)
    with pytest.raises(ValueError, match="all samples share"):
        recur("gru", x, weights, initial, final, dropout=dropout)
    with pytest.raises(ValueError, match="2 states"):
        recur("lstm", x, weights, initial, final)
