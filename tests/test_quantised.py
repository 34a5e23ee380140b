"""Dynamic int8 quantisation, before and after wrapping."""

import warnings

import pytest
import torch
from spread import Net, assert_like, bert, loop, rows
from torch import nn
from torch.nn import functional as F
from truth import assert_samples

import mcdrop
from mcdrop import FusedMCHead, MCDropout

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


def quantised(module, kinds=frozenset({nn.Linear, nn.LSTM})):
    return torch.ao.quantization.quantize_dynamic(module, set(kinds), torch.qint8)


def layers():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 3)).eval()


@pytest.mark.parametrize("is_wrapped_first", [False, True])
def test_a_head_has_the_samples_of_the_quantised_layers_and_warns_once(is_wrapped_first):
    module = layers()
    truth = quantised(module)
    head = FusedMCHead(module if is_wrapped_first else truth, output="identity")
    head = quantised(nn.Sequential(head))[0] if is_wrapped_first else head
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in (4, 4, 4, 7):
            assert_samples(head, rows(count), truth)
    [warning] = caught
    assert "not fused" in str(warning.message)


def test_p_adds_a_dropout_before_a_quantised_layer():
    module = quantised(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)))
    for p in (0.25, {"2": 0.25}):
        head = MCDropout(module, output="identity", p=p)
        assert_samples(head, rows(), lambda x: module[2](F.dropout(module[:2](x), 0.25)))


def test_a_quantised_trunk_leaves_the_head_fused():
    model = nn.Sequential(nn.Linear(8, 8), FusedMCHead(layers(), output="softmax", samples=500))
    small, x = quantised(model, {"0"}), rows()
    assert_like(mcdrop.predict(small, x), loop(small, lambda m: m(x).softmax(-1)))
    assert small[1].fused


def test_a_whole_transformer():
    small, ids = (
        quantised(MCDropout(bert(), output="softmax", samples=300)),
        torch.arange(10).view(2, 5),
    )
    assert_like(small.predict(ids), loop(small, lambda m: m(ids).logits.softmax(-1), 300))


def test_a_quantised_lstm():
    parts = {"rnn": nn.LSTM(4, 8, 2, dropout=0.4, batch_first=True), "drop": nn.Dropout(0.1)}
    module = quantised(Net(lambda m, x: m.drop(m.rnn(x)[0][:, -1]), **parts))
    x = torch.randn(3, 5, 4)
    assert_like(
        MCDropout(module, output="identity", samples=500).predict(x), loop(module, lambda m: m(x))
    )
