"""Recurrent layers in the recurrence kernel."""

import pytest
import torch
from rewriting import Function, names, rewritten
from sequences import assert_like_reference
from torch import nn

from mcdrop.run.rewrites.recurrent import Recurrence

LAYERS = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "rnn_tanh": nn.RNN,
    "rnn_relu": lambda *sizes, **options: nn.RNN(*sizes, nonlinearity="relu", **options),
}


def recurrences(draft):
    return [node for node in draft.sampled_nodes() if isinstance(node.operation, Recurrence)]


def everything(m, x):
    output, final = m.rnn(m.drop(x))
    return torch.cat([one.flatten() for one in (output, *final)])


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    "options",
    [
        {"batch_first": True},
        {"num_layers": 2, "bias": False},
        {"num_layers": 3, "dropout": 0.25, "bidirectional": True},
    ],
    ids=["one", "stacked", "dropout"],
)
def test_outputs_and_final_states(kind, options):
    module = Function(everything, rnn=LAYERS[kind](5, 11, **options))
    draft = rewritten(module, torch.randn(4, 3, 5))
    assert kind not in names(draft)
    count = options.get("num_layers", 1) * (1 + options.get("bidirectional", 0))
    assert len(recurrences(draft)) == count


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("step", [0, 2, -1])
def test_an_end_of_the_output_needs_no_other_step(batch_first, step):
    rnn = nn.LSTM(5, 7, 2, dropout=0.5, bidirectional=True, batch_first=batch_first)
    module = Function(lambda m, x: m.drop(m.rnn(x)[0]).select(int(batch_first), step), rnn=rnn)
    nodes = recurrences(rewritten(module, torch.randn(6, 6, 5)))
    assert [node.operation.keeps_output for node in nodes] == [step == 2] * 2
    steps = [node.inputs[2].shape[batch_first] for node in nodes]
    assert steps == {0: [1, 6], 2: [6, 6], -1: [6, 1]}[step]


@pytest.mark.parametrize(
    ("samples", "inputs", "place"), [(100, 128, "subsets"), (5, 8, "kernel"), (5, 128, "chain")]
)
def test_the_input_products_go_where_they_cost_least(samples, inputs, place):
    module = Function(lambda m, x: m.rnn(m.drop(x))[0], rnn=nn.GRU(inputs, 6))
    draft = rewritten(module, torch.randn(4, 3, inputs), samples=samples)
    (node,) = recurrences(draft)
    assert (node.operation.drop is not None) == (place == "subsets")
    assert (node.inputs[2] is None) == (place == "chain")
    assert "linear" not in names(draft)


def test_the_products_of_a_shared_input_run_once():
    def forward(m, x):
        return m.rnn(x, (m.drop(m.start(x[:1])), x.new_ones(1, 3, 6)))[0]

    module = Function(forward, start=nn.Linear(5, 6), rnn=nn.LSTM(5, 6))
    (node,) = recurrences(rewritten(module, torch.randn(4, 3, 5)))
    assert (node.inputs[2].shape, node.inputs[2].is_sampled) == ((4, 3, 24), False)


@pytest.mark.parametrize("drop", [nn.Dropout1d(0.3), nn.AlphaDropout(0.3)])
def test_other_dropouts_stay_outside(drop):
    module = Function(everything, rnn=nn.GRU(5, 6, batch_first=True), drop=drop)
    (node,) = recurrences(rewritten(module, torch.randn(4, 3, 5)))
    assert node.operation.drop is None


def test_one_sequence_without_a_batch():
    assert recurrences(rewritten(Function(everything, rnn=nn.LSTM(5, 6)), torch.randn(4, 5)))


def packed(m, x):
    sequence = nn.utils.rnn.pack_padded_sequence(m.drop(x), [4, 2, 1])
    return m.rnn(sequence)[1]


def with_dropped_weights(m, x):
    weights = [m.rnn.weight_ih_l0, m.drop(m.rnn.weight_hh_l0)]
    return torch.gru(x, x.new_zeros(1, 3, 6), weights, False, 1, 0.0, False, False, False)[0]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("forward", "rnn", "dtype"),
    [
        (everything, nn.LSTM(5, 6, proj_size=2), torch.float32),
        (everything, nn.LSTM(5, 6, proj_size=2, bias=False, bidirectional=True), torch.float32),
        (packed, nn.GRU(5, 6), torch.float32),
        (with_dropped_weights, nn.GRU(5, 6), torch.float32),
        (everything, nn.GRU(5, 6), torch.float64),
    ],
)
def test_what_stays_with_torch(forward, rnn, dtype):
    module, x = Function(forward, rnn=rnn).to(dtype), torch.randn(4, 3, 5, dtype=dtype)
    assert not recurrences(rewritten(module, x))


@pytest.mark.parametrize("shared_masks", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_forecaster_against_the_reference(shared_masks, batch_first):
    def forward(m, x):
        return m.out(m.drop(m.rnn(x)[0].select(int(batch_first), -1)))

    rnn = nn.LSTM(3, 20, 3, dropout=0.2, batch_first=batch_first)
    module = Function(forward, rnn=rnn, out=nn.Linear(20, 2))
    assert_like_reference(module, torch.randn(5, 7, 3), "recurrence", shared_masks=shared_masks)
