import pytest
import torch
from rewriting import Function, draft_of, recorded
from torch import nn
from torch.nn import functional

import mcdrop
from mcdrop.core import moments
from mcdrop.run import rewrites
from mcdrop.run.tiles import Rows

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(moments, "CPU_CHUNK_ELEMENTS", 2000)


def with_layers(forward):
    parts = {
        "a": nn.Linear(8, 8),
        "conv": nn.Conv1d(5, 5, 3),
        "rnn": nn.GRU(8, 8, batch_first=True),
    }
    block = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    return Function(forward, block=block, **parts).eval()


def rows_of(module, x, output):
    draft = draft_of(*recorded(module, x, output))
    for rewrite in rewrites.BEFORE_TILES:
        rewrite(draft)
    return Rows.of(draft)


INDEPENDENT = {
    "convolution": lambda m, x: m.conv(m.drop(x)) * m.conv(x),
    "channels": lambda m, x: m.conv(functional.dropout1d(x, 0.5, m.training)),
    "attention": lambda m, x: m.block(x),
    "recurrent": lambda m, x: m.rnn(m.drop(x))[1][0],
    "rows second": lambda m, x: m.a(m.drop(x)).sin().transpose(0, 1),
    "merged rows": lambda m, x: m.drop(x.mT.reshape(-1, 5)).sin().view(7, 8, 5),
}
DEPENDENT = {
    "a mean of rows": lambda m, x: (y := m.drop(x)) - y.mean(0),
    "shifted rows": lambda m, x: (y := m.drop(x)) + torch.cat([y[1:], y[:1]]),
    "pairs of rows": lambda m, x: (y := m.drop(x).flatten(1)) @ y.T,
    "an unknown function": lambda m, x: m.drop(x).cumsum(0),
    "noise": lambda m, x: m.drop(x) + torch.randn_like(x),
    "dropout on weights": lambda m, x: m.drop(x) @ m.drop(m.a.weight),
}


@pytest.mark.parametrize("shared_masks", [False, True])
@pytest.mark.parametrize("name", INDEPENDENT | DEPENDENT)
@torch.no_grad()
def test_tiles_give_each_row_its_own_masks(name, shared_masks):
    module, x = with_layers((INDEPENDENT | DEPENDENT)[name]), torch.randn(7, 5, 8)
    head = mcdrop.MCDropout(module, output="softmax", samples=20, shared_masks=shared_masks)
    assert ("tiles of" in head.explain(x)) == (name in INDEPENDENT)
    for method in ("sample", "predict"):
        got = getattr(head, method)(x, seed=1, row_offset=4)
        expected = getattr(mcdrop.reference, method)(head, x, seed=1, row_offset=4)
        torch.testing.assert_close(got, expected, check_dtype=False, rtol=1.3e-6, atol=1e-5)


def test_a_softmax_over_the_rows_keeps_them_together():
    module = with_layers(lambda m, x: m.drop(x).sin().softmax(0))
    assert rows_of(module, torch.randn(7, 5, 8), None) is None
