"""`dropout_on`, and the methods that a wrapper hands on."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from spread import Base, bert, chain, gpt2, rows
from torch import nn
from torch.nn import functional as F
from truth import SAMPLES, SEED, Custom, true_samples

import mcdrop
from mcdrop import FusedMCHead, MCDropout, dropout_on

GREEDY = {
    "max_new_tokens": 3,
    "do_sample": False,
    "output_logits": True,
    "return_dict_in_generate": True,
}


class Encoder(Base):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        return self.fc(self.drop(self.norm(x)))

    def in_parts(self, x):
        return self.drop(self.norm(self.a(x)))

    def inline(self, x):
        return F.dropout(self.a(x), 0.3, self.training)

    def guarded(self, x):
        if self.training:
            x = x + 100
        return F.dropout(x, 0.3) if self.training else x

    def describe(self):
        return self.a.weight.sum()


def draws(call, *args):
    return torch.stack([call(*args) for _ in range(SAMPLES)])


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("name", ["__call__", "forward", "in_parts", "inline", "guarded"])
def test_each_call_of_any_method_is_the_next_sample(name, is_training):
    model, x = Encoder().train(is_training), rows(16)
    truth = copy.deepcopy(model).eval()
    method = getattr(truth, name) if name != "guarded" else lambda x: F.dropout(x, 0.3)
    with dropout_on(model, seed=SEED):
        got = draws(getattr(model, name), x)
    torch.testing.assert_close(got, true_samples(method, x))
    assert model.training == model.drop.training == is_training
    assert not model.norm.running_mean.any()


@pytest.mark.parametrize(
    ("build", "x", "p"),
    [
        (bert, torch.arange(10).view(2, 5), None),
        (bert, torch.arange(10).view(2, 5), {"classifier": 0.5, "*": 0}),
        (lambda: nn.Sequential(nn.Dropout(), nn.Conv1d(2, 3, 3)), torch.ones(2, 2, 9), 0.2),
        (lambda: Custom(lambda m, x: m.b(m.a(x))), torch.ones(2, 8), 0.2),
        (lambda: Custom(lambda m, x: m.b(x + torch.randn_like(x))), torch.ones(2, 8), None),
    ],
)
def test_the_samples_are_those_of_a_head(build, x, p):
    model = build().eval()
    with dropout_on(model, p=p, seed=SEED):
        got = draws(lambda: getattr(y := model(x), "logits", y))
    expected = MCDropout(model, output="identity", p=p).sample(x, seed=SEED, samples=SAMPLES)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("p", [0.25, {"": 0.25}])
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_head_gives_one_sample_at_its_own_rate(is_inside, p):
    layer, x = nn.Linear(8, 3), rows()
    head = FusedMCHead(layer, output="softmax", p=p)
    model = (nn.Sequential(nn.Tanh(), head) if is_inside else head).eval()
    with dropout_on(model, seed=SEED):
        got = draws(model, x)
    expected = true_samples(lambda x: layer(F.dropout(x, 0.25)), x.tanh() if is_inside else x)
    torch.testing.assert_close(got, expected)


def t5():
    sizes = dict(vocab_size=30, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None)
    return transformers.T5ForConditionalGeneration(config).eval()


@pytest.mark.parametrize("build", [gpt2, t5])
def test_generate_has_the_spread_of_train_mode(build):
    model, ids = build(), torch.randint(1, 30, (1, 4)).expand(2000, 4)
    plain = model.generate(ids[:2], **GREEDY).logits
    with dropout_on(model, p=0):
        torch.testing.assert_close(model.generate(ids[:2], **GREEDY).logits, plain)
    with dropout_on(model):
        got = torch.stack(model.generate(ids, **GREEDY).logits)
    expected = torch.stack(model.train().generate(ids, **GREEDY).logits)
    torch.testing.assert_close(got.std(1).mean(1), expected.std(1).mean(1), rtol=0.1, atol=0)


def test_a_wrappers_generate_draws_a_sample():
    model, ids = gpt2(), torch.randint(1, 30, (2, 4))
    wrapper = MCDropout(model, output="identity", p=0.3)
    got = wrapper.generate(ids, **GREEDY).logits[0]
    assert not torch.allclose(got, model.generate(ids, **GREEDY).logits[0])
    with dropout_on(wrapper, seed=1):
        got = wrapper.generate(ids, **GREEDY).logits[0]
    torch.testing.assert_close(got, wrapper.sample(ids, seed=1)[0, :, -1], rtol=1e-4, atol=1e-4)


def test_a_wrappers_other_methods_say_that_they_have_no_dropout():
    wrapper, x = MCDropout(model := Encoder().eval(), output="softmax"), rows()
    assert wrapper.describe() == model.describe()
    with pytest.warns(UserWarning, match="`inline`.*without dropout.*dropout_on"):
        assert torch.equal(wrapper.inline(x), model.inline(x))
    with dropout_on(wrapper):
        assert not wrapper.in_parts(rows(50)).all()


def test_nothing_is_seen_from_another_thread_or_afterwards():
    model, x = Encoder().eval(), rows(50)
    plain, members = model.inline(x), [dict(vars(kind)) for kind in (Encoder, nn.Module)]
    with pytest.raises(KeyError), dropout_on(model), ThreadPoolExecutor(1) as pool:  # noqa: PT012
        assert not torch.equal(model.inline(x), plain)
        assert torch.equal(pool.submit(lambda: model.inline(x)).result(), plain)
        raise KeyError
    assert torch.equal(model.inline(x), plain)
    assert members == [dict(vars(kind)) for kind in (Encoder, nn.Module)]


def test_state_moves_on_once_and_gradients_flow():
    def forward(m, x):
        m.scale += 1
        return m.b(m.drop(x))

    model, x = Custom(forward).eval(), rows().requires_grad_()
    before = model.scale.clone()
    with dropout_on(model, seed=SEED):
        got = draws(model, x)
    torch.testing.assert_close(model.scale, before + SAMPLES)
    gradients = [torch.autograd.grad(y.sum(), x) for y in (got, true_samples(model, x))]
    torch.testing.assert_close(*gradients)


def test_a_change_inside_the_block_is_seen():
    model, x = Custom(lambda m, x: m.drop(x)).eval(), torch.ones(50, 8)
    with dropout_on(model):
        model(x)
        model.drop.p = 0.5
        assert model(x).unique().tolist() == [0, 2]
        model.function = lambda m, x: F.dropout(x, 0.75) if m.training else x
        assert model(x).unique().tolist() == [0, 4]


def test_train_only_code_that_joins_a_dropout_between_blocks_stays_off():
    model, x = Custom(lambda m, x: 1 * (m.inner(m.drop(x)) if m.training else x)), torch.ones(50, 8)
    model.drop.p = 0.5
    for model.inner in (lambda y: y, lambda y: y + 100):
        with dropout_on(model):
            assert model(x).unique().tolist() == [0, 2]


def test_other_generators_follow_the_seed():
    model, x = Custom(lambda m, x: m.drop(x) + random.random() + torch.randint(99, ())), rows()
    results = []
    for _ in range(2):
        with dropout_on(model, seed=1):
            results.append(draws(model, x))
    assert torch.equal(*results)


def test_a_compiled_model():
    model, x = chain(), rows()
    compiled = torch.compile(model, backend="eager")
    compiled(x)
    with dropout_on(compiled, seed=SEED):
        got = draws(compiled, x)
    torch.testing.assert_close(got, true_samples(model, x))


def test_a_prediction_inside_the_block_is_an_error():
    model = nn.Sequential(FusedMCHead(chain(), output="softmax")).eval()
    with pytest.raises(RuntimeError, match="outside the block"), dropout_on(model):
        mcdrop.predict(model, rows())


def test_a_block_without_dropout_is_an_error():
    with pytest.raises(ValueError, match="no active dropout"), dropout_on(model := chain(0)):
        model(rows())


@pytest.mark.parametrize(
    "bad", [{"p": 1.5}, {"p": {"nothing": 0.1}}, {"seed": "one"}, {"model": print}]
)
def test_a_bad_argument_is_named(bad):
    with pytest.raises((TypeError, ValueError), match=rf"\b{next(iter(bad))}\b"):
        mcdrop.dropout_on(**{"model": chain()} | bad).__enter__()
