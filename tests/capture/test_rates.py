"""Rates by the modules' names, and what `explain` says of them."""

import collections
import copy

import pytest
import timm
import torch
import torchvision
from cases import sequential
from spread import (
    Net,
    T,
    assert_like,
    bert,
    chain,
    loop,
    rows,
    sampled,
)
from torch import nn
from truth import Custom, assert_samples

from mcdrop import FusedMCHead, MCDropout

pytestmark = pytest.mark.filterwarnings("ignore:mcdrop. this head is not fused, because")


def network():
    layers = {
        "encoder": sequential(8, 0.1, 8, 0.0, 8),
        "drop": nn.Dropout(0.3),
        "last": nn.Linear(8, 3),
    }
    return nn.Sequential(collections.OrderedDict(layers)).eval()


@pytest.mark.parametrize(
    ("p", "rates"),
    [
        ({}, (0.1, 0, 0.3, 0)),
        ({"encoder.*": 0.5, "*": 0}, (0.5, 0.5, 0, 0)),
        ({"encoder.[01]": None, "*": 0.25}, (0.1, 0.25, 0.25, 0)),
        ({"encoder": 0}, (0, 0, 0.3, 0)),
        ({"last": 0.2, "*": 0}, (0, 0, 0, 0.2)),
        ({"last": 0.2}, (0.1, 0, 0.3, 0.2)),
    ],
)
def test_the_first_match_wins(p, rates):
    module = network()
    truth = copy.deepcopy(module)
    truth.encoder[0].p, truth.encoder[2].p, truth.drop.p, before_last = rates
    truth.last = nn.Sequential(nn.Dropout(before_last), truth.last)
    head = FusedMCHead(module, output="identity", p=p)
    assert_samples(head, rows(), truth)
    assert head.fused


@pytest.mark.parametrize(
    ("p", "error", "message"),
    [
        ({"decoder.*": 0.1}, ValueError, r"pattern 'decoder.\*' in p matches no module.*'encoder'"),
        ({"drop": 1.5}, ValueError, r"p\['drop'\] is 1.5"),
        ({0: 0.1}, TypeError, "p has the key 0"),
        ({"drop": 0, "encoder": 0}, ValueError, "no active dropout"),
    ],
)
def test_bad_patterns(p, error, message):
    with pytest.raises(error, match=message):
        FusedMCHead(network(), output="identity", p=p).predict(rows())


@pytest.mark.parametrize(
    "build",
    [
        lambda p: Net(
            lambda m, x: m.layer(x, x, x)[0], layer=nn.MultiheadAttention(8, 2, p, batch_first=True)
        ),
        lambda p: Net(
            lambda m, x: m.layer(x)[0], layer=nn.LSTM(8, 4, 2, dropout=p, batch_first=True)
        ),
    ],
)
def test_a_name_turns_on_a_dropout_inside_a_layer_that_was_built_without(build):
    without, truth, x = build(0.0), build(0.4), torch.randn(3, 5, 8)
    truth.load_state_dict(without.state_dict())
    assert_like(sampled(without, p={"layer": 0.4}).predict(x), loop(truth, lambda m: m(x)))


def test_the_upper_layers_of_a_transformer():
    model, ids = bert(num_hidden_layers=2), torch.randint(1, 30, (4, 6))
    truth = bert(num_hidden_layers=2, hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.3)
    truth.load_state_dict(model.state_dict())
    truth.bert.encoder.layer[1].train()
    with torch.no_grad():
        draws = torch.stack([truth(ids).logits for _ in range(T)])
    assert_like(sampled(model, p={"bert.encoder.layer.1.*": 0.3, "*": 0}).predict(ids), draws)


def test_a_rate_for_a_hand_written_dropout_is_not_dropped_in_silence():
    model = nn.Sequential(torchvision.ops.DropBlock2d(0.3, 3), nn.Conv2d(2, 3, 1))
    with pytest.warns(UserWarning, match="DropBlock2d '0' draws its own masks"):
        sampled(model, p=0.1).predict(torch.randn(2, 2, 8, 8), samples=2)


def lines_of(head, *args):
    return [" ".join(line.split()) for line in head.explain(*args).splitlines()]


def test_explain_names_each_source_the_prefix_and_the_route():
    module = nn.Sequential(nn.Linear(8, 8), timm.layers.DropPath(0.2), network()).eval()
    *lines, once, rest = lines_of(FusedMCHead(module, output="softmax", p={"2.last": 0.25}), rows())
    assert lines[2:] == [
        "2.encoder.0 dropout 0.1 sampled",
        "2.drop dropout 0.3 sampled",
        "2.last dropout added by p 0.25 sampled",
        "2.encoder.2 dropout 0 off: its rate is 0",
        "1 stochastic depth own off: name it in p to turn it on",
    ]
    assert once == "Runs once: 1 of 7 operations, with all of 0"
    assert rest.startswith("Runs for 100 samples: the fused route, in the CPU kernel")
    assert "dense" in rest


@pytest.mark.parametrize(
    ("kind", "build", "route"),
    [
        (FusedMCHead, chain, "the CPU kernel"),
        (
            FusedMCHead,
            lambda: Custom(lambda m, x: m.b(m.drop(x)) / 2),
            "a chain in the kernel, div",
        ),
        (FusedMCHead, lambda: Custom(lambda m, x: m.b(m.drop(x).sin())), "because `sin` in Custom"),
        (MCDropout, chain, "the CPU kernel"),
        (
            MCDropout,
            lambda: Custom(lambda m, x: x * m.drop(x).sum().item()),
            "once for each sample",
        ),
        (FusedMCHead, lambda: Custom(lambda m, x: m.b(x)), "no dropout is on"),
    ],
)
def test_explain_names_every_route(kind, build, route):
    assert route in lines_of(kind(build().eval(), output="identity"), rows())[-1]
