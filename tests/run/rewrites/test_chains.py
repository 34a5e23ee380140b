import pytest
import torch
from cases import unsettled
from rewriting import Function, names, rewritten
from torch import nn

from mcdrop.graph.chain import Chain
from mcdrop.run.rewrites.needed import only_what_is_needed


def steps_of(draft):
    chains = [node.operation for node in draft.sampled_nodes() if isinstance(node.operation, Chain)]
    return [" ".join(step.name for step in chain.steps) for chain in chains]


def with_layers(forward):
    norm = unsettled(nn.BatchNorm1d(8))
    return Function(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8, bias=False), norm=norm)


def residual_blocks(m, x):
    for _ in range(2):
        x = x + m.drop(m.a(m.norm(x)).relu())
    return m.b(x)


def nested_blocks(m, x):
    outer = m.drop(x)
    inner = m.a(outer)
    return m.b(inner + m.drop(inner)) + outer


def test_residual_blocks_are_one_chain():
    draft = rewritten(with_layers(residual_blocks), torch.randn(5, 8))
    assert steps_of(draft) == ["dropout add fork batch_norm linear relu dropout join linear"]
    assert names(draft) == ["Chain"]


@pytest.mark.parametrize(
    "forward",
    [
        nested_blocks,
        lambda m, x: (y := m.drop(x)) + y,
        lambda m, x: torch.add(y := m.drop(x), m.a(y), alpha=2),
        lambda m, x: m.a(m.drop(x)) + m.b(m.drop(x)),
        lambda m, x: m.a(m.drop(x)) + x[0],
        lambda m, x: m.a(y := m.drop(x)).sin() + y,
        lambda m, x: m.a(y := m.drop(x)) * (y + x),
    ],
    ids=["nested", "doubled", "scaled", "parallel", "broadcast", "unknown step", "no join"],
)
def test_other_sums_are_right(forward):
    assert steps_of(rewritten(with_layers(forward), torch.randn(5, 8)))


def test_a_run_that_is_too_long_for_one_chain_takes_several():
    def forward(m, x):
        for _ in range(30):
            x = x + m.a(m.drop(x)).tanh()
        return x

    module = with_layers(forward)
    nn.init.normal_(module.a.weight, std=0.02)  # or so many blocks would amplify every rounding
    assert names(rewritten(module, torch.randn(5, 8))) == ["Chain"] * 2


def test_heads_on_one_body_are_one_layer():
    module = with_layers(lambda m, x: torch.cat([m.a(y := m.drop(x)), m.b(y)], -1))
    draft = rewritten(module, torch.randn(5, 8))
    assert (names(draft), steps_of(draft)) == (["Chain"], ["dropout linear"])


def encoder(layers):
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True) for _ in range(layers))
    )


def test_attention_s_reshapes_do_not_cut_a_block():
    block = "linear dropout add layer_norm fork linear relu dropout linear dropout join layer_norm"
    assert block in steps_of(rewritten(encoder(2), torch.randn(3, 5, 16)))


@pytest.mark.parametrize("part", [(slice(None), 0), (slice(None), -2), (1,), (..., 3)], ids=str)
def test_only_what_is_read_is_computed(part):
    module = Function(lambda m, x: m.body(x)[part], body=encoder(1))
    draft = rewritten(module, torch.randn(3, 6, 16), only_what_is_needed)
    largest = max(node.result.size for node in draft.sampled_nodes() if node.name == "linear")
    assert largest == {0: 3, -2: 3, 1: 6, 3: 18}[part[-1]] * 24
