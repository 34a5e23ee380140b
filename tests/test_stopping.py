"""Early stopping: each row gets what a fixed run with its T gives, and that T is the right one."""

import math
import pickle

import pytest
import torch
from rewriting import Function
from torch import nn
from torch.nn import functional
from truth import chain_samples

import mcdrop
from mcdrop import reference
from mcdrop.core import moments

SEED, Z = 7, 2.5758293035489
CALL = {"seed": SEED, "row_offset": 5}


def mlp(outputs=3):
    layers = nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 16), nn.Tanh()
    module = nn.Sequential(*layers, nn.Dropout(0.2), nn.Linear(16, outputs))
    with torch.no_grad():
        module[-1].weight *= 4
    return module.eval()


def inputs(*shape, rows=21):
    """Some rows are far more certain than others."""
    return torch.randn(rows, *shape) * torch.logspace(-1, 1, rows).view(-1, *[1] * len(shape))


def sampler(module=None, output="softmax", **settings):
    settings = {"samples": 400, "tolerance": 0.04} | settings
    return mcdrop.MCDropout(module or mlp(), output=output, **settings).eval()


def fixed(head, x, samples):
    tolerance, head.tolerance = head.tolerance, None
    try:
        return head.predict(x, samples=samples, **CALL)
    finally:
        head.tolerance = tolerance


def assert_like_fixed_runs(head, x, axis=0, pick=lambda result: result):
    result = pick(head.predict(x, **CALL))
    for count in result.samples.unique().tolist():
        rows, expected = (result.samples == count).nonzero()[:, 0], pick(fixed(head, x, count))
        pairs = [*zip(result, expected), (result.aleatoric_std, expected.aleatoric_std)]
        for pair in pairs:
            own = [None if one is None else one.index_select(axis, rows) for one in pair]
            torch.testing.assert_close(*own, rtol=1e-4, atol=1e-5, equal_nan=True)
    return result


def first_look(is_enough, looks):
    """For each row."""
    return torch.stack([torch.where(is_enough(look), look, looks[-1]) for look in looks]).amin(0)


@pytest.mark.parametrize("route", ["fused", "library", "pytorch"])
@pytest.mark.parametrize("shared_masks", [False, True])
@torch.no_grad()
def test_a_head_against_float64(device, monkeypatch, route, shared_masks):
    monkeypatch.setenv("MCDROP_ROUTE", route)
    head, x = sampler(shared_masks=shared_masks).to(device), inputs(8).to(device)
    draws = chain_samples(head, x, **CALL)

    def is_enough(count):
        std = draws[:count].std(0, correction=0)
        return (Z * std / math.sqrt(count) + Z**2 / 2 / count <= 0.04).all(-1)

    result = assert_like_fixed_runs(head, x)
    assert torch.equal(result.samples, first_look(is_enough, [128, 160, 192, 240, 288, 352, 400]))
    assert len(result.samples.unique()) > 2
    expected = torch.stack([draws[:count, row].mean(0) for row, count in enumerate(result.samples)])
    torch.testing.assert_close(result.mean, expected.float())


@torch.no_grad()
def test_the_top_class():
    head, x = sampler(tolerance="top", samples=100), inputs(8, rows=60)
    draws = chain_samples(head, x, **CALL)

    def is_enough(count):
        mean, margin = draws[:count].mean(0), Z * draws[:count].std(0, correction=0) / count**0.5
        is_top = mean == mean.amax(-1, keepdim=True)
        return ((mean - margin)[is_top][:, None] > mean + margin).logical_or(is_top).all(-1)

    result = assert_like_fixed_runs(head, x)
    assert torch.equal(result.samples, first_look(is_enough, [16, 32, 48, 64, 80, 96, 100]))
    assert {16, 100} < set(result.samples.tolist())


@torch.no_grad()
def test_the_top_class_of_a_sigmoid_is_its_side_of_one_half():
    result = assert_like_fixed_runs(sampler(output="sigmoid", tolerance="top"), inputs(8))
    is_settled = ((result.pessimistic > 0.5) | (result.optimistic < 0.5)).all(-1)
    assert is_settled[result.samples < 400].all()
    assert len(result.samples.unique()) > 2


def network(forward):
    parts = {
        "mlp": mlp(8),
        "conv": nn.Conv1d(5, 5, 3),
        "rnn": nn.GRU(8, 8, 2, batch_first=True, dropout=0.4),
        "block": nn.TransformerEncoderLayer(8, 2, 8, 0.2, batch_first=True),
    }
    return Function(forward, **parts).eval()


INDEPENDENT = {
    "tokens": lambda m, x: m.mlp(x),
    "convolution": lambda m, x: m.conv(m.drop(x)) + m.conv(x),
    "channels": lambda m, x: m.conv(functional.dropout1d(x, 0.5, m.training)).mean(-1),
    "attention": lambda m, x: m.block(x)[:, 0] * x[:, 0],
    "recurrence": lambda m, x: m.rnn(x)[0][:, -1] * x[:, 0],
    "merged rows": lambda m, x: m.mlp(x.flatten(0, 1)).view(x.shape),
}


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("name", INDEPENDENT)
@torch.no_grad()
def test_rows_of_a_network_leave_the_batch(monkeypatch, name, tiled):
    if tiled:
        monkeypatch.setattr(moments, "CPU_CHUNK_ELEMENTS", 2000)
    head, x = sampler(network(INDEPENDENT[name]), "identity", samples=64), inputs(5, 8)
    head.tolerance = float(fixed(head, x, 64).std.flatten(1).amax(1).median()) * Z / 5
    result = assert_like_fixed_runs(head, x)
    assert len(result.samples.unique()) > 1
    assert "each row by itself" in head.explain(x)


@torch.no_grad()
def test_rows_on_another_axis():
    head = sampler(network(lambda m, x: m.mlp(x).transpose(0, 1)), tolerance=0.05)
    assert len(assert_like_fixed_runs(head, inputs(5, 8), axis=1).samples.unique()) > 1


TOGETHER = {
    "rows meet": lambda m, x: m.mlp(x) - m.mlp(x).mean(0),
    "noise": lambda m, x: m.mlp(x) + torch.randn_like(x),
    "a branch": lambda m, x: y if (y := m.mlp(x)).sum() > 0 else -y,
}


@pytest.mark.filterwarnings("ignore:mcdrop.*once for each sample")
@pytest.mark.parametrize("name", TOGETHER)
@torch.no_grad()
def test_other_rows_stop_together(name):
    head, x = sampler(network(TOGETHER[name]), tolerance=0.15), inputs(8, rows=4)
    result = assert_like_fixed_runs(head, x)
    assert result.samples.tolist() == [result.samples[0]] * 4
    assert 32 < result.samples[0] < 400
    assert (result.optimistic - result.mean).max() < 0.15
    assert "all rows together" in head.explain(x)


@torch.no_grad()
def test_a_row_does_not_depend_on_its_batch():
    head, x = sampler(), inputs(8)
    whole = head.predict(x, seed=SEED)
    model = nn.Sequential(nn.Identity(), sampler(head._module, tolerance=None)).eval()
    for size in (1, 8):
        loader = torch.utils.data.DataLoader(x, size)
        parts = mcdrop.predict_dataset(model, loader, seed=SEED, tolerance=0.04, progress=False)
        assert torch.equal(parts.samples, whole.samples)
        torch.testing.assert_close(tuple(parts), tuple(whole))


@torch.no_grad()
def test_the_prefix_runs_once_and_finished_rows_cost_nothing(monkeypatch):
    monkeypatch.setenv("MCDROP_ROUTE", "pytorch")
    head, x, points = sampler(), inputs(8, rows=15), {8: 0, 16: 0}
    head.predict(x, seed=SEED)
    linear = functional.linear

    def counted(values, weight, bias):
        points[weight.shape[1]] += values[..., 0].numel()
        return linear(values, weight, bias)

    monkeypatch.setattr(functional, "linear", counted)
    result = head.predict(x, seed=SEED)
    assert points == {8: 15, 16: 2 * result.samples.sum()}


@torch.no_grad()
def test_several_outputs_stop_when_all_have():
    module = network(lambda m, x: ((y := m.mlp(x))[:, :4], y[:, 4:]))
    head, x = sampler(module, ("softmax", "sigmoid")), inputs(8)
    both = [assert_like_fixed_runs(head, x, pick=lambda r, i=i: r[i]) for i in range(2)]
    alone = [
        sampler(module, output).predict(x, **CALL) for output in ("softmax", (None, "sigmoid"))
    ]
    assert torch.equal(both[0].samples, both[1].samples)
    assert (both[0].samples >= torch.maximum(alone[0].samples, alone[1][1].samples)).all()


@torch.no_grad()
def test_a_gaussian_stops_by_its_mean():
    module, x = network(lambda m, x: ((y := m.mlp(x))[:, :1], y[:, 1:2] + 10)), inputs(8)
    result = assert_like_fixed_runs(sampler(module, "gaussian", tolerance=0.15), x)
    means = sampler(module, "identity", tolerance=0.15).predict(x, **CALL)
    assert torch.equal(result.samples, means.samples)
    assert len(result.samples.unique()) > 1


@pytest.mark.parametrize("tolerance", [0.04, "top"])
@torch.no_grad()
def test_a_nan_row_stops_at_once_and_alone(tolerance):
    head, x = sampler(tolerance=tolerance), inputs(8)
    clean = head.predict(x, **CALL)
    x[3, 0] = math.nan
    result, others = head.predict(x, **CALL), torch.arange(len(x)) != 3
    assert all(field[3].isnan().all() for field in result)
    assert result.samples[3] == (16 if tolerance == "top" else 128)
    assert torch.equal(result.samples[others], clean.samples[others])
    torch.testing.assert_close(result.mean[others], clean.mean[others])


@torch.no_grad()
def test_a_masked_logit_keeps_its_zero_spread():
    module = network(lambda m, x: m.mlp(x).masked_fill(torch.arange(8) == 0, -math.inf))
    result = assert_like_fixed_runs(sampler(module, "identity", tolerance=0.3), inputs(8))
    assert result.samples.max() > 16
    assert result.mean[:, 0].isneginf().all()
    assert not result.std[:, 0].any()


@pytest.mark.parametrize("rate", [0.021, 0.032, 0.05, 0.3])
@torch.no_grad()
def test_few_rows_miss_the_tolerance_where_an_outcome_is_rare(rate):
    """Each sample is 1 at that rate, and otherwise 0."""
    module = nn.Sequential(nn.Dropout(rate), nn.Linear(1, 1))
    module[1].weight.fill_(-100), module[1].bias.fill_(50)
    head = sampler(module, "sigmoid", tolerance=0.02, samples=10_000)
    result = head.predict(torch.ones(3000, 1), seed=SEED)
    assert result.samples.max() < 10_000
    assert ((result.mean - rate).abs() > 0.02).float().mean() <= 0.01


@pytest.mark.filterwarnings("ignore:mcdrop.*once for each sample")
@pytest.mark.parametrize("name", ["chain", "tokens", "a branch"])
def test_gradients_are_those_of_fixed_runs(name):
    module = mlp() if name == "chain" else network((INDEPENDENT | TOGETHER)[name])
    head = sampler(module.double(), tolerance=0.12, samples=90)
    x = inputs(8, rows=6).double().requires_grad_()
    result, leaves = head.predict(x, **CALL), [x, *getattr(module, "mlp", module).parameters()]
    assert result.samples.max() > 48
    assert name == "a branch" or len(result.samples.unique()) > 1
    weights = [torch.randn_like(field) for field in result]

    def loss(fields, rows):
        return sum((field * weight)[rows].sum() for field, weight in zip(fields, weights))

    counts = result.samples.unique().tolist()
    expected = sum(loss(fixed(head, x, count), result.samples == count) for count in counts)
    got = torch.autograd.grad(loss(result, slice(None)), leaves)
    torch.testing.assert_close(got, torch.autograd.grad(expected, leaves))


@torch.no_grad()
def test_every_way_in_agrees():
    head, x = sampler(tolerance=0.1, samples=90), inputs(8, rows=6)
    expected = head.predict(x, **CALL)
    plain = sampler(head._module, tolerance=None, samples=90)
    assert plain.predict(x).samples is None
    model = nn.Sequential(plain).eval()
    compiled = torch.compile(nn.Sequential(head).eval(), backend="eager")
    for got in (
        plain.predict(x, tolerance=0.1, **CALL),
        mcdrop.predict(plain, x, tolerance=0.1, **CALL),
        mcdrop.predict(model, x, tolerance=0.1, **CALL),
        mcdrop.predict(compiled, x, **CALL),
        pickle.loads(pickle.dumps(head)).predict(x, **CALL),
        reference.predict(head, x, **CALL),
    ):
        assert torch.equal(got.samples, expected.samples)
        torch.testing.assert_close(tuple(got), tuple(expected), check_dtype=False)
    assert len(expected.samples.unique()) > 1
    torch.manual_seed(1)
    scores = head(x).exp()
    torch.manual_seed(1)
    torch.testing.assert_close(scores, head.predict(x).mean)
    assert head.sample(x).shape == (90, 6, 3)
    assert "tolerance=0.1" in repr(head)


@pytest.mark.parametrize(("shape", "rows"), [((0, 8), (0,)), ((1, 8), (1,)), ((8,), ())])
@pytest.mark.parametrize("tolerance", [0.1, "top"])
def test_batches_with_few_rows(shape, rows, tolerance):
    result = sampler(tolerance=tolerance).predict(torch.randn(shape))
    assert (result.samples.shape, result.mean.shape) == (rows, (*rows, 3))


def test_a_head_from_before_the_setting():
    head = sampler(tolerance=None)
    del vars(head._settings)["tolerance"]
    head = pickle.loads(pickle.dumps(head))
    assert head.predict(inputs(8)).samples is None
    head.tolerance = "top"
    assert head.predict(inputs(8)).samples.min() == 16


@pytest.mark.parametrize("tolerance", [0, -0.1, math.nan, math.inf, "best", True, [0.1]])
def test_a_bad_tolerance_is_named(tolerance):
    with pytest.raises((ValueError, TypeError), match="tolerance is"):
        sampler(tolerance=tolerance)
    with pytest.raises((ValueError, TypeError), match="tolerance is"):
        sampler().predict(inputs(8), tolerance=tolerance)


def test_what_cannot_stop_early_says_so():
    head, x = sampler(), inputs(8)
    with pytest.raises(ValueError, match=r'tolerance is "top".*has classes'):
        sampler(output="identity", tolerance="top").predict(x)
    for call in (head.sample, lambda *args, **kwargs: mcdrop.sample(head, *args, **kwargs)):
        with pytest.raises(TypeError, match="takes no tolerance"):
            call(x, tolerance=0.1)
    with pytest.raises(RuntimeError, match="set tolerance to None"):
        torch.func.grad(lambda x: head(x).sum())(x)
    for strict in (False, True):
        with pytest.raises(Exception, match="with a tolerance"):
            torch.export.export(head, (x,), strict=strict)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["chain", "tokens"])
@torch.no_grad()
def test_half_precision(name, autocast):
    module, x = mlp() if name == "chain" else network(INDEPENDENT[name]), inputs(8)
    head, x = (sampler(module), x) if autocast else (sampler(module).bfloat16(), x.bfloat16())
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        result, draws = head.predict(x, **CALL), head.sample(x, **CALL)
    expected = torch.stack([draws[:count, row].mean(0) for row, count in enumerate(result.samples)])
    torch.testing.assert_close(result.mean, expected, rtol=0, atol=2**-8)
    assert len(result.samples.unique()) > 1
