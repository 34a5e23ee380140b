"""output="gaussian", against plain PyTorch in float64 on the same masks."""

import copy
import io
import pickle
from typing import NamedTuple

import pytest
import torch
from cases import sequential
from torch import nn
from torch.distributions import Normal
from truth import SAMPLES, SEED, assert_same, true_samples

import mcdrop


class Pair(NamedTuple):
    mean: torch.Tensor
    log_variance: torch.Tensor


# Each turns a mean and a log-variance into what a module returns, and that back into them.
FORMS = {
    "tuple": (lambda *pair: pair, tuple),
    "named": (Pair, lambda pair: (pair.mean, pair.log_variance)),
    "halves": (lambda *pair: torch.cat(pair, -1), lambda both: both.chunk(2, -1)),
    "normal": (lambda m, v: Normal(m, (v / 2).exp()), lambda n: (n.loc, 2 * n.scale.log())),
    "first": (lambda *pair: (pair, None), lambda entries: entries[0]),
    "logits": (lambda *pair: {"logits": torch.cat(pair, -1)}, lambda d: d["logits"].chunk(2, -1)),
}


class Regressor(nn.Module):
    def __init__(self, form=FORMS["tuple"][0]):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 24), nn.ReLU(), nn.Dropout(0.3))
        self.mean, self.log_variance, self.form = nn.Linear(24, 2), nn.Linear(24, 2), form
        self.eval()

    def forward(self, x):
        x = self.body(x)
        return self.form(self.mean(x), self.log_variance(x))


def head_of(module, kind=mcdrop.MCDropout, **settings):
    return kind(module, **{"output": "gaussian", "samples": SAMPLES} | settings)


def true_draws(module, x, parts=tuple):
    """The means and the variances."""
    module = copy.deepcopy(module).double()
    both = true_samples(lambda x: torch.stack(parts(module(x))), x.double()).detach()
    return both[:, 0], both[:, 1].exp()


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, check_dtype=False, rtol=1e-4, atol=1e-5)


def assert_prediction(got, means, variances):
    expected = means.mean(0), means.std(0, correction=0), variances.mean(0).sqrt()
    assert_close((got.mean, got.std, got.aleatoric_std), expected)
    assert got.entropy is None


@pytest.fixture(autouse=True)
def _distributions_check_their_arguments(monkeypatch):
    """As they do until torch.compile turns that off for the whole process."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


@pytest.mark.parametrize("form", FORMS)
def test_every_form(form):
    (join, parts), x = FORMS[form], torch.randn(5, 6)
    module = Regressor(join)
    head, (means, variances) = head_of(module), true_draws(module, x, parts)
    draws = head.sample(x, seed=SEED)
    assert_close((draws.mean, draws.variance), (means, variances))
    assert_prediction(head.predict(x, seed=SEED), means, variances)
    assert_prediction(mcdrop.reference.predict(head, x, seed=SEED), means, variances)

    model, returned = nn.Sequential(head).eval(), []
    model.register_forward_hook(lambda _, __, output: returned.append(output))
    assert_prediction(mcdrop.predict(model, x, seed=SEED), means, variances)
    assert_same(mcdrop.sample(model, x, seed=SEED), draws)
    total = means.var(0, correction=0) + variances.mean(0)
    for output in returned:
        assert type(output) is type(module(x))
        assert_close(tuple(parts(output)), (means.mean(0), total.log()))


@pytest.mark.parametrize("form", ["sequential", *FORMS])
def test_it_stays_fused(form):
    module, parts = sequential(6, 24, "relu", 0.3, 4).eval(), FORMS["halves"][1]
    if form != "sequential":
        module, parts = Regressor(FORMS[form][0]), FORMS[form][1]
    head, x = head_of(module, mcdrop.FusedMCHead), torch.randn(5, 6)
    assert_prediction(head.predict(x, seed=SEED), *true_draws(module, x, parts))
    assert head.fused


@pytest.mark.parametrize("form", FORMS)
@torch.no_grad()
def test_later_calls_follow_the_course_of_the_first(form, monkeypatch):
    """Those leave the sampled tensors blank, and a Normal must not check what they hold."""
    (join, parts), blanks = FORMS[form], []

    def spoiled(shape, strides, dtype, **_):
        blanks.append(shape)
        return torch.full(shape, False if dtype is torch.bool else torch.nan, dtype=dtype)

    head = head_of(module := Regressor(join))
    monkeypatch.setattr(torch, "empty_strided", spoiled)
    for x in torch.randn(4, 5, 6):
        assert_prediction(head.predict(x, seed=SEED), *true_draws(module, x, parts))
        assert torch.stack(parts(head(x))).isfinite().all()
    assert blanks


def test_a_variance_that_no_dropout_reaches():
    level = nn.Parameter(torch.tensor([-1.0, 2.0]))
    got = head_of(Regressor(lambda mean, _: (mean, level))).predict(torch.randn(5, 6))
    assert_close(got.aleatoric_std, (level / 2).exp().expand(5, 2))
    with pytest.raises(ValueError, match="no active dropout"):
        head_of(Regressor(lambda _, spread: (level.expand(5, 2), spread))).predict(
            torch.randn(5, 6)
        )


def test_a_variance_beyond_half_precision():
    module = Regressor(lambda mean, spread: (mean, 0 * spread + 20)).half()
    got = head_of(module).predict(torch.randn(5, 6).half())
    assert_close(got.aleatoric_std, torch.full((5, 2), 10.0).exp())


def test_beside_other_outputs():
    module, x = Regressor(lambda m, v: {"classes": m, "size": (m, v), "rest": 3}), torch.randn(5, 6)
    head = head_of(module, output={"size": "gaussian", "classes": "softmax"})
    means, variances = true_draws(module, x, lambda entries: entries["size"])
    got = head.predict(x, seed=SEED)
    assert_prediction(got["size"], means, variances)
    assert_close(got["classes"].mean, means.softmax(-1).mean(0))
    returned = head(x)
    assert (returned["rest"], len(returned["size"])) == (3, 2)
    assert_close(returned["classes"].exp().sum(1), torch.ones(5))


def test_a_module_that_runs_once_for_each_sample():
    module, x = Regressor(lambda m, v: (m, v + 0 * v.sum().item())), torch.randn(5, 6)
    with pytest.warns(UserWarning, match="once for each sample"):
        assert_prediction(head_of(module).predict(x, seed=SEED), *true_draws(module, x))


def test_a_normal_still_checks_its_arguments():
    head = head_of(Regressor(lambda m, v: Normal(m, -v.exp(), validate_args=True)))
    with pytest.raises(ValueError, match="Expected parameter scale"):
        head.predict(torch.randn(5, 6))


def test_gradients():
    head, x = head_of(Regressor().double()), torch.randn(2, 6).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: head.predict(x, seed=1).aleatoric_std, x)


class Predicts(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, x):
        return self.head.predict(x, seed=SEED)


def exported(module, x):
    torch.export.save(torch.export.export(module, (x,)), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()(x)


@pytest.mark.parametrize("form", ["halves", "normal"])
@pytest.mark.parametrize(
    "run",
    [
        lambda module, x: torch.compile(module, fullgraph=True, backend="aot_eager")(x),
        exported,
        lambda module, x: pickle.loads(pickle.dumps(module(x))),
        lambda module, x: mcdrop.predict_dataset(module.head, x.split(2), seed=SEED),
    ],
    ids=["compiled", "exported", "pickled", "data set"],
)
@torch.no_grad()
def test_the_aleatoric_std_survives(run, form):
    torch.compiler.reset()
    module, x = Regressor(FORMS[form][0]), torch.randn(5, 6)
    got = run(Predicts(head_of(module)).eval(), x)
    assert len(got) == 6
    assert_prediction(got, *true_draws(module, x, FORMS[form][1]))


@torch.no_grad()
def test_a_compiled_model_returns_the_modules_form():
    torch.compiler.reset()
    module, x = Regressor(), torch.randn(5, 6)
    model = nn.Sequential(head_of(module, samples=2000)).eval()
    got = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(got, model(x), rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda m, v: m[:, :1], r"with shape \(5, 1\)"),
        (lambda m, v: (m[:, 0], v[:, :1]), r"shapes \(5,\) and \(5, 1\)"),
        (lambda m, v: (m, v, v), "is a tuple"),
        (lambda m, v: {"mean": m, "spread": v}, "is a dict"),
    ],
)
def test_what_is_no_gaussian(form, message):
    with pytest.raises(TypeError, match=f"{message}.*expects a Normal"):
        head_of(Regressor(form)).predict(torch.randn(5, 6))
