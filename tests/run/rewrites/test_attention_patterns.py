"""The spellings of attention that reach the attention kernel."""

import pytest
import torch
from rewriting import Function, names, rewritten
from sequences import assert_like_reference
from torch import nn
from torch.nn import functional

from mcdrop.run.rewrites.attention import Attention

CAUSAL = torch.ones(6, 6, dtype=torch.bool).tril()
BIAS = torch.where(CAUSAL, 0.5, -torch.inf)


def operand_counts(draft):
    """Of each attention: 2 if it takes the weights, 3 with the scores, and 4 with a bias too."""
    nodes = draft.sampled_nodes()
    return [len(node.inputs) for node in nodes if isinstance(node.operation, Attention)]


def by_hand(scores):
    return lambda m, q, k, v: m.drop(scores(q, k).softmax(-1)) @ v


def by_torch(**options):
    return lambda m, q, k, v: functional.scaled_dot_product_attention(
        q, k, v, dropout_p=0.2 * m.training, **options
    )


SPELLINGS = {
    "torch": (by_torch(), 3),
    "torch, causal": (by_torch(is_causal=True), 4),
    "torch, a query that sees nothing": (by_torch(attn_mask=CAUSAL.tril(-1)), 4),
    "divided": (by_hand(lambda q, k: q @ k.mT / 2), 3),
    "scaled up": (by_hand(lambda q, k: q @ k.mT * 2), 2),
    "scaled twice": (by_hand(lambda q, k: 0.5 * (q * -0.3 @ k.mT)), 3),
    "bias": (by_hand(lambda q, k: torch.matmul(q, k.transpose(-1, -2)) * 0.5 + BIAS), 4),
    "bias first": (by_hand(lambda q, k: BIAS[-1] + q @ k.mT), 4),
    "sampled bias": (by_hand(lambda q, k: q @ k.mT + q[..., :1]), 4),
    "scaled bias": (by_hand(lambda q, k: torch.add(q @ k.mT, BIAS, alpha=2)), 2),
    "rounded": (by_hand(lambda q, k: torch.div(q @ k.mT, 2, rounding_mode="floor")), 2),
    "filled": (by_hand(lambda q, k: (q @ k.mT).masked_fill(~CAUSAL, -torch.inf)), 2),
    "one key for all heads": (by_hand(lambda q, k: q @ k[..., :1, :, :].mT), 3),
    "shared key": (by_hand(lambda q, k: q @ BIAS[2:].exp()), 3),
    "over the queries": (lambda m, q, k, v: m.drop((q @ k.mT).softmax(-2)) @ v, 2),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(spelling):
    attend, count = SPELLINGS[spelling]

    def forward(m, x):
        return attend(m, *m.drop(x).permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)

    assert operand_counts(rewritten(Function(forward), torch.randn(2, 6, 3, 5, 4))) == [count]


@pytest.mark.parametrize("batch", [(), (3,), (2, 1, 3), (2, 2, 3, 2)])
def test_any_number_of_leading_axes(batch):
    attend = by_hand(lambda q, k: q @ k.mT + BIAS)
    module = Function(lambda m, x: attend(m, *m.drop(x).unbind(-1)))
    assert operand_counts(rewritten(module, torch.randn(*batch, 6, 4, 3))) == [4]


def test_values_with_more_axes_than_the_weights():
    module = Function(lambda m, x: m.drop(x[:, :1].softmax(-1)) @ x)
    assert operand_counts(rewritten(module, torch.randn(2, 3, 6, 6))) == [2]


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_multi_head_attention(need_weights, batch_first):
    def forward(m, x):
        for _ in range(2):
            x = m.layer(x, x, x, need_weights=need_weights, attn_mask=~CAUSAL)[0]
        return x

    layer = nn.MultiheadAttention(12, 3, 0.2, batch_first=batch_first)
    x = torch.randn(2, 6, 12)
    draft = rewritten(Function(forward, layer=layer), x if batch_first else x.transpose(0, 1))
    assert operand_counts(draft) == [2, 4]  # the first one's weights are shared
    assert "softmax" not in names(draft)


def test_weights_that_are_also_returned_stay_with_torch():
    def forward(m, x):
        weights = m.drop(x.softmax(-1))
        return weights @ x + weights

    assert not operand_counts(rewritten(Function(forward), torch.randn(2, 6, 6)))


def test_one_query_of_a_large_head_stays_with_torch():
    module = Function(lambda m, x: m.drop(x[:, :1].softmax(-1)) @ x)
    assert not operand_counts(rewritten(module, torch.randn(2, 100, 100) / 10))


def encoder():
    layers = nn.Sequential(*(nn.TransformerEncoderLayer(12, 3, 8, batch_first=True) for _ in "abc"))
    return Function(lambda m, x: m.layers(x)[:, 0], layers=layers)


def test_the_first_token_takes_its_part_of_the_masks():
    nodes = rewritten(encoder(), torch.randn(2, 6, 12)).sampled_nodes()
    shapes = [node.operation.shape for node in nodes if isinstance(node.operation, Attention)]
    assert [shape[-2] for shape in shapes] == [6, 6, 1]


@pytest.mark.parametrize("shared_masks", [False, True])
def test_an_encoder_against_the_reference(shared_masks):
    assert_like_reference(
        encoder(), torch.randn(3, 6, 12), "attention", 6, shared_masks=shared_masks
    )
