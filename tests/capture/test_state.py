"""Sampling leaves no trace of its own, and takes any argument."""

import collections
import copy
import dataclasses
import threading

import numpy
import pytest
import torch
from spread import (
    Base,
    T,
    assert_like,
    gpt2,
    loop,
    rows,
    sampled,
)
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from truth import SAMPLES, SEED, Custom, assert_samples, true_samples

import mcdrop
from mcdrop import FusedMCHead, MCDropout

pytestmark = pytest.mark.filterwarnings("ignore:mcdrop. this head is not fused, because")


def test_the_input_is_never_written():
    class Module(Base):
        def forward(self, x):
            x.add_(1)
            return self.fc(self.drop(x))

    x = torch.zeros(4, 8)
    FusedMCHead(Module().eval(), output="identity").predict(x)
    assert not x.any()


def test_a_buffer_ends_as_after_one_plain_call_or_untouched():
    class Module(Base):
        def __init__(self):
            super().__init__()
            self.level = nn.Buffer(torch.zeros(8))

        def forward(self, x):
            x = self.drop(x)
            self.level.lerp_(x.mean(0), 0.1)
            return self.fc(x - self.level)

    net, x = Module().eval(), rows()
    plain = copy.deepcopy(net)
    plain(x)
    MCDropout(net, output="identity").predict(x)
    assert not net.level.any() or torch.allclose(net.level, plain.level)


def test_wrapping_does_not_call_the_module():
    class Module(Base):
        def __init__(self):
            super().__init__()
            self.seen = collections.OrderedDict()

        def forward(self, x):
            self.seen["x"] = x
            return self.fc(self.drop(x))

    net = Module().eval()
    FusedMCHead(net, output="identity")
    assert not net.seen


def test_every_sample_starts_from_the_same_state():
    class Module(nn.Module):
        def __init__(self):
            super().__init__()
            self.drop, self.cell, self.state = nn.Dropout(1e-4), nn.GRUCell(8, 3), None

        def forward(self, x):
            self.state = self.cell(self.drop(x), self.state)
            return self.state

    net, x = Module().eval(), rows()
    expected = copy.deepcopy(net)(x)
    got = MCDropout(net, output="identity").predict(x).mean
    torch.testing.assert_close(got, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("samples", [100, 200])
@torch.no_grad()
def test_a_decoding_step_with_a_key_value_cache(samples):
    model, ids = gpt2(), torch.randint(1, 30, (2, 5))
    cache = model(ids[:, :4]).past_key_values
    truth = loop(
        model, lambda m: m(ids[:, 4:], past_key_values=copy.deepcopy(cache)).logits, samples
    )
    assert_like(sampled(model).predict(ids[:, 4:], past_key_values=cache, samples=samples), truth)
    assert cache.get_seq_length() <= 5


@dataclasses.dataclass
class Graphs:
    nodes: torch.Tensor
    edges: torch.Tensor
    owner: torch.Tensor


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 16), nn.Linear(20, 2)

    def forward(self, graphs, extra=None):
        if extra is not None:  # standardises the features where they lie
            graphs.nodes = (graphs.nodes - 1) / 0.5
        x = self.first(graphs.nodes).relu()
        x = x.index_add(0, graphs.edges[1], x[graphs.edges[0]])
        x = torch.cat([F.dropout(x, 0.3, self.training), graphs.nodes], 1)
        return self.last(x.new_zeros(3, 20).index_add(0, graphs.owner, x))


def graphs():
    return Graphs(torch.randn(9, 4), torch.randint(9, (2, 20)), torch.arange(9) // 3)


def test_a_graph_object_as_the_input():
    model, batch = GraphNet(), graphs()
    assert_like(sampled(model).predict(batch), loop(model, lambda m: m(batch)))


class Packs(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.GRU(3, 8, 2, batch_first=True, dropout=0.4), nn.Linear(8, 2)

    def forward(self, x, lengths=None):
        if lengths is not None:
            x = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.out(self.cell(x)[1][-1])


@pytest.mark.parametrize("packed", ["inside", "by_the_caller"])
def test_packed_sequences(packed):
    model, x, lengths = Packs(), torch.randn(4, 5, 3), torch.tensor([3, 5, 1, 2])
    args = (
        (x, lengths) if packed == "inside" else (rnn.pack_padded_sequence(x, lengths, True, False),)
    )
    assert_like(sampled(model).predict(*args), loop(model, lambda m: m(*args)))


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(6, 32), nn.Dropout(0.1), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 1)
        )

    def forward(self, state, action):
        return self.layers(torch.cat([state, action], -1))


def test_two_inputs_before_a_plain_chain():
    model, args = Critic().eval(), (torch.randn(8, 4), torch.randn(8, 2))
    head = mcdrop.FusedMCHead(model, output="identity", samples=T)
    assert_like(head.predict(*args), loop(model, lambda m: m(*args)))
    assert head.fused


CALLS = []


class Counting(Base):
    """It keeps count in every way, and each count reaches its output."""

    total = 0

    def __init__(self, escapes):
        super().__init__()
        self.escapes, self.items, self.array = escapes, [], numpy.zeros(1)
        self.count = nn.Buffer(torch.zeros(()))

    def forward(self, x, cache):
        CALLS.append(1), self.items.append(1), cache["steps"].append(1)
        Counting.total += 1
        self.array += 1
        self.count += 1
        y = self.fc(self.drop(x)) * 1e-3
        y = y.abs() if self.escapes and y.sum() > 0 else y
        counts = len(CALLS), len(self.items), len(cache["steps"]), self.total, int(self.array[0])
        return y + sum(counts) + self.count


@pytest.mark.filterwarnings("ignore:mcdrop. this module runs whole")
@pytest.mark.parametrize("escapes", [False, True], ids=["replayed", "looped"])
def test_each_call_has_the_effects_of_one_plain_call(escapes):
    CALLS.clear()
    Counting.total, cache = 0, {"steps": []}
    head = MCDropout(Counting(escapes).eval(), output="identity", samples=5)
    for call in (1, 2, 3):
        draws = head.sample(rows(), cache)
        torch.testing.assert_close(draws, torch.full_like(draws, 6 * call), atol=0.01, rtol=0)
        assert len(CALLS) == len(head.items) == head.count == Counting.total == call


def test_after_its_first_call_the_module_runs_once(capsys):
    def forward(m, x):
        print("pass")
        return m.b(F.dropout(x, 0.5) if m.training else x)

    head = FusedMCHead(Custom(forward).eval(), output="identity")
    head.predict(rows(3))
    capsys.readouterr()
    head.predict(rows(3)), head(rows(5)), head.sample(rows(1))
    assert capsys.readouterr().out == "pass\n" * 3


@pytest.mark.parametrize("training", [False, True])
def test_no_other_thread_sees_a_changed_mode(training, capsys):
    def look(module):
        print([part.training for part in module.modules()], vars(module)["training"])

    def forward(m, x):
        thread = threading.Thread(target=look, args=[m])
        thread.start(), thread.join()
        return m.b(F.dropout(x, 0.5, m.training))

    module = Custom(forward).train(training)
    assert MCDropout(module, output="identity").predict(rows()).std.all()
    assert set(capsys.readouterr().out.splitlines()) == {f"{[training] * 4} {training}"}
    assert not any("training" in vars(type(part)) for part in module.modules())


def test_an_error_leaves_the_module_as_it_was():
    def forward(m, x):
        m.rate += 1
        m.scale.zero_()
        return m.b(x)

    module = Custom(forward).eval()
    with pytest.raises(ValueError, match="no active dropout"):
        MCDropout(module, output="identity").predict(rows())
    assert module.rate == 0.2
    assert module.scale.all()


def test_an_input_that_the_module_marks_for_gradients_is_left_alone():
    module, x = Custom(lambda m, x: m.b(m.drop(x.requires_grad_()))).eval(), rows()
    FusedMCHead(module, output="identity").predict(x)
    assert not x.requires_grad


def test_an_input_is_not_written_through_numpy():
    def forward(m, x):
        x.numpy()[:] += 1
        return m.b(m.drop(x))

    module, x = Custom(forward).eval(), torch.zeros(3, 8)
    assert_samples(FusedMCHead(module, output="identity"), x, module)
    assert not x.any()


@pytest.mark.parametrize("kind", [dict, collections.UserDict])
@torch.no_grad()
def test_a_module_that_returns_its_argument_with_more_entries(kind):
    def forward(m, features):
        features["scores"] = m.b(m.drop(features["x"]))
        return features

    module, x = Custom(forward).eval(), torch.randn(3, 8)
    head = mcdrop.MCDropout(module, output={"scores": "identity"}, samples=SAMPLES)
    expected = true_samples(lambda x: module({"x": x})["scores"], x)
    for _ in range(4):
        torch.testing.assert_close(head.sample(kind(x=x), seed=SEED)["scores"], expected)
        torch.manual_seed(1)
        scores = head(kind(x=x))["scores"]
        torch.manual_seed(1)
        torch.testing.assert_close(scores, head.predict(kind(x=x))["scores"].mean)
