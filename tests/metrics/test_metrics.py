"""The statistics, against scipy, scikit-learn and values worked out by hand."""

import math

import numpy
import pytest
import scipy.stats
import sklearn.calibration
import sklearn.metrics
import torch
from torch import nn

import mcdrop
from mcdrop import metrics

REGRESSION = mcdrop.Prediction(*torch.ones(4, 2))


def regression_head(samples=100):
    module = nn.Sequential(nn.Dropout(0.25), nn.Linear(60, 1)).eval()
    return mcdrop.FusedMCHead(module.requires_grad_(False), output="identity", samples=samples)


def test_the_papers_precision():
    tau = metrics.model_precision(0.5, math.sqrt(0.005), 1_200_000, 1e-4)
    assert tau == pytest.approx(1.04e-5, rel=0.005)
    assert metrics.model_precision(0.1, 1, 1, 0.5) == pytest.approx(0.9)


def test_the_prediction_interval_holds_its_share_of_targets():
    head, x = regression_head(), torch.randn(20_000, 60)
    targets = head.sample(x, samples=2)[0] + 0.3 * torch.randn(len(x), 1)
    lower, upper = metrics.prediction_interval(head.predict(x), 1 / 0.3**2, 0.9)
    assert ((lower < targets) & (targets < upper)).double().mean() == pytest.approx(0.9, abs=0.01)


def test_log_likelihoods():
    head, x, targets = regression_head(5), torch.randn(7, 60), torch.randn(7)
    prediction, draws = head.predict(x, seed=0), head.sample(x, seed=0)
    normal = scipy.stats.norm(prediction.mean[:, 0], (prediction.std[:, 0] ** 2 + 0.25).sqrt())
    got = metrics.log_likelihood(prediction, targets, 4)
    assert got.numpy() == pytest.approx(normal.logpdf(targets), rel=1e-5)
    mixture = scipy.stats.norm(draws[..., 0], 0.5).pdf(targets).mean(0)
    got = metrics.log_likelihood(draws, targets, 4)
    assert got.numpy() == pytest.approx(numpy.log(mixture), rel=1e-5)


def gaussian_head():
    module = nn.Sequential(nn.Dropout(0.25), nn.Linear(60, 2)).eval()
    return mcdrop.FusedMCHead(module.requires_grad_(False), output="gaussian", samples=5)


def test_a_gaussian_needs_no_precision():
    head, x, targets = gaussian_head(), torch.randn(7, 60), torch.randn(7, 1)
    prediction, (means, variances) = head.predict(x, seed=0), head.sample(x, seed=0)
    normal = scipy.stats.norm(
        means.mean(0), (means.var(0, correction=0) + variances.mean(0)).sqrt()
    )
    got = metrics.prediction_interval(prediction, confidence=0.9)
    assert numpy.array(got) == pytest.approx(numpy.array(normal.interval(0.9)), rel=1e-4)
    got = metrics.log_likelihood(prediction, targets)
    assert got.numpy() == pytest.approx(normal.logpdf(targets)[:, 0], rel=1e-5)
    mixture = scipy.stats.norm(means, variances.sqrt()).pdf(targets).mean(0)[:, 0]
    got = metrics.log_likelihood(head.sample(x, seed=0), targets)
    assert got.numpy() == pytest.approx(numpy.log(mixture), rel=1e-5)


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 3), ()])
def test_a_precision_for_each_row_or_entry(shape):
    prediction, targets = mcdrop.Prediction(*torch.rand(4, 3, 3)), torch.randn(3, 3)
    precision, draws = torch.rand(shape) + 0.1, torch.randn(4, 3, 3)
    noise = 1 / (precision[:, None] if shape == (3,) else precision)
    normal = scipy.stats.norm(prediction.mean, (prediction.std**2 + noise).sqrt())
    got = metrics.prediction_interval(prediction, precision.tolist())
    assert numpy.array(got) == pytest.approx(numpy.array(normal.interval(0.95)), rel=1e-4)
    mixture = scipy.stats.norm(draws, noise.sqrt()).pdf(targets).prod(2).mean(0)
    got = metrics.log_likelihood(draws, targets, precision)
    assert got.numpy() == pytest.approx(numpy.log(mixture), rel=1e-5)


@pytest.mark.parametrize("has_noise", [False, True])
def test_a_conformal_band_holds_its_share_however_wrong_the_spread(has_noise):
    """Each output is a trial. Of 12 rows, 80% takes the 11th error, which holds 11/13."""
    means, stds, noises = torch.rand(3, 2, 12, 5000)
    stds[:, :2] = noises[:, :1] = 0
    targets = means + torch.randn_like(means) ** 3
    known, new = (mcdrop.Prediction(mean, std, mean, mean) for mean, std in zip(means, stds))
    if has_noise:
        known, new = (x.extended(aleatoric_std=own) for x, own in zip((known, new), noises))
    low, high = metrics.conformal(known, targets[0], confidence=0.8)(new)
    inside = (low <= targets[1]) & (targets[1] <= high)
    assert inside.double().mean() == pytest.approx(11 / 13, abs=0.012)


def test_a_conformal_band_follows_a_gaussians_noise():
    prediction = gaussian_head().predict(torch.randn(20_000, 60))
    spread = prediction.std.hypot(prediction.aleatoric_std)
    targets = prediction.mean + 3 * spread * torch.randn_like(spread)
    band = metrics.conformal(prediction, targets, confidence=0.9)
    margin = band(prediction)[1] - prediction.mean
    torch.testing.assert_close(margin, 3 * 1.645 * spread, rtol=0.03, atol=0)
    with pytest.raises(ValueError, match='calibrated on output="gaussian"'):
        band(mcdrop.Prediction(*prediction))
    with pytest.raises(ValueError, match=r"rows of shape \(1,\)"):
        band(mcdrop.Prediction(*torch.rand(4, 5, 2)))


@pytest.mark.parametrize("confidence", [0.8, 0.99])
@pytest.mark.parametrize("relative", [False, True])
def test_required_samples_meet_the_tolerance_at_the_stated_rate(confidence, relative):
    head, x = regression_head(), torch.randn(1, 60)
    head[1].bias += 2
    limit, trial, runs = head[1](x), head.predict(x, samples=20_000), 10_000
    samples = metrics.required_samples(
        trial.std, 0.02, relative_to=trial.mean if relative else None, confidence=confidence
    )
    errors = (head.predict(x.expand(runs, -1), samples=samples).mean - limit).abs()
    rate = (errors <= 0.02 * (limit.abs() if relative else 1)).double().mean()
    assert rate == pytest.approx(
        confidence, abs=4 * math.sqrt(confidence * (1 - confidence) / runs)
    )


def test_top_k_error():
    scores, targets = torch.rand(200, 7), torch.randint(7, (200,))
    for k in (1, 3):
        expected = 1 - sklearn.metrics.top_k_accuracy_score(targets, scores, k=k)
        assert metrics.top_k_error(scores, targets, k) == pytest.approx(expected)
        assert metrics.top_k_error(scores.tolist(), targets.numpy(), k) == pytest.approx(expected)
        pixels = scores.view(2, 10, 10, 7).movedim(-1, 1)
        assert metrics.top_k_error(pixels, targets.view(2, 10, 10), k) == pytest.approx(expected)
    assert metrics.top_k_error(torch.ones(4, 4), [0, 1, 2, 3]) == 0.75


def test_mean_average_precision():
    scores, targets = torch.rand(50, 4), torch.rand(50, 4) < 0.3
    targets[:, 3] = False
    expected = sklearn.metrics.average_precision_score(targets[:, :3], scores[:, :3])
    assert metrics.mean_average_precision(scores, targets) == pytest.approx(expected)
    assert metrics.mean_average_precision([0.9, 0.8, 0.1], [0, 1, 0]) == 0.5


def test_calibration():
    probabilities = [[0.9, 0.1], [0.1, 0.9], [0.6, 0.4], [0.0, 1.0]]
    # The top bin holds 0.9, 0.9 and 1, of which two are right. 0.6 is right.
    expected = 0.75 * (2.8 - 2) / 3 + 0.25 * 0.4
    assert metrics.calibration_error(probabilities, [0, 0, 0, 1], 4) == pytest.approx(expected)
    honest = torch.rand(30_000, 3)
    assert metrics.calibration_error(honest, honest.bernoulli()) < 0.01
    assert metrics.calibration_error(honest**2, honest.bernoulli()) == pytest.approx(
        1 / 6, abs=0.01
    )


@pytest.mark.parametrize("bins", [10, 20])
def test_a_confidence_on_a_bins_edge_goes_where_scikit_learn_puts_it(bins):
    scores, targets = torch.randint(21, (300,)).double() / 20, torch.randint(2, (300,))
    expected = sklearn.calibration.calibration_curve(targets, scores, n_bins=bins)[0]
    assert metrics.reliability(scores, targets, bins).accuracy.numpy() == pytest.approx(expected)


@pytest.mark.parametrize(("ignored", "dtype"), [(-100, torch.int64), (255, torch.uint8)])
def test_ignored_targets_are_left_out(ignored, dtype):
    scores, kept = torch.rand(6, 3, 10).softmax(1), torch.rand(6, 10) < 0.6
    classes = torch.randint(3, (6, 10))
    labels = torch.rand(6, 3, 10).round()
    for function, targets, mask in [
        (metrics.top_k_error, classes, kept),
        (metrics.calibration_error, classes, kept),
        (metrics.calibration_error, labels, kept[:, None]),
        (metrics.mean_average_precision, labels, kept[:, None]),
    ]:
        expected = function(
            *(t.movedim(1, -1)[kept] if t.dim() == 3 else t[kept] for t in (scores, targets))
        )
        got = function(scores, targets.where(mask, ignored).to(dtype), ignore_index=ignored)
        assert got == pytest.approx(expected)


@pytest.mark.parametrize(
    ("scores", "targets"),
    [
        (numpy.eye(3), numpy.arange(3, dtype="uint16")),
        (list(torch.eye(3, requires_grad=True)), [0, 1, 2]),
        (numpy.eye(3).astype(object), [0, 1, 2]),  # as from a pandas frame of nullable floats
        (numpy.eye(3, dtype=">f4")[::-1], (2, 1, 0)),
    ],
)
def test_ordinary_containers(scores, targets):
    assert metrics.top_k_error(scores, targets) == 0


def test_variation_ratio():
    votes = nn.functional.one_hot(torch.tensor([[0, 2], [0, 1], [0, 2], [0, 0]]))
    assert metrics.variation_ratio(votes).tolist() == [0, 0.5]


def test_accuracy_against_coverage():
    coverage, accuracy = metrics.accuracy_coverage([0.5, 0.9, 0.5, 0.1], [0, 1, 1, 0])
    assert coverage.tolist() == [0.25, 0.5, 0.75, 1]
    assert accuracy.tolist() == pytest.approx([1, 0.75, 2 / 3, 0.5])


def test_the_permutation_test_on_hits_is_the_sign_test():
    first, second = torch.rand(50_000) < 0.705, torch.rand(50_000) < 0.7
    exact = scipy.stats.binomtest(int((first & ~second).sum()), int((first ^ second).sum())).pvalue
    assert 0.01 < exact < 0.9
    assert metrics.permutation_test(first, second) == pytest.approx(exact, abs=0.004)
    assert metrics.permutation_test(first, first) == 1


@pytest.mark.parametrize("pairs", [9, 100])
@pytest.mark.parametrize("scale", [1e-60, 1])
def test_the_permutation_test_on_real_numbers(pairs, scale):
    first, second = torch.randn(2, pairs, dtype=torch.float64).numpy()
    first += 0.2
    expected = scipy.stats.permutation_test(
        [first - second], numpy.mean, permutation_type="samples", n_resamples=100_000, rng=0
    ).pvalue
    assert 0.002 < expected < 0.95
    got = metrics.permutation_test(first * scale, second * scale)
    assert got == pytest.approx(expected, abs=4 * math.sqrt(expected / 50_000))


@pytest.mark.parametrize("rest", [numpy.ones(14), numpy.linspace(0.5, 1, 100)])
def test_one_outlier_does_not_defeat_the_permutation_test(rest):
    first = numpy.r_[1e7, rest]  # only two patterns of signs reach its sum
    assert metrics.permutation_test(first, numpy.zeros_like(first)) < 0.001


def test_sums_that_tie_but_for_rounding_count():
    tenths = torch.tensor([1, 2, -3, 4, 5, 7])
    exact = metrics.permutation_test(tenths, 0 * tenths)
    assert metrics.permutation_test(tenths / 10, 0 * tenths) == pytest.approx(exact, abs=0.004)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.prediction_interval(REGRESSION), "precision is required"),
        (lambda: metrics.prediction_interval(REGRESSION, [1, 0]), "precision holds 0"),
        (lambda: metrics.prediction_interval(REGRESSION, [1, 2, 3]), "precision has shape"),
        (lambda: metrics.conformal(REGRESSION, [0, 1], confidence=0.9), "2 rows.* needs 9"),
        (lambda: metrics.conformal(REGRESSION, [0, 1], confidence=90), "confidence is 90"),
        (lambda: metrics.top_k_error([[1, 2], [3]], [0, 1]), "scores holds entries of different"),
        (lambda: metrics.top_k_error([[1, 2]], ["cat"]), "targets must hold only numbers"),
        (lambda: metrics.top_k_error([[1, 2]], [-100]), "holds -100.* ignore_index"),
        (lambda: metrics.top_k_error([[1, 2]], [255], ignore_index=255), "nothing but"),
        (lambda: metrics.top_k_error(torch.rand(3, 4), [0, 1]), r"targets has shape \(2,\)"),
        (lambda: metrics.top_k_error(torch.rand(2, 4), [0, 4]), "targets holds 4"),
        (lambda: metrics.top_k_error(torch.rand(2, 4), [0, 0.5]), "targets holds 0.5"),
        (lambda: metrics.top_k_error(torch.rand(2, 4), [0, 1], 5), "k is 5"),
        (lambda: metrics.top_k_error(torch.rand(2), [0, 1]), "no classes"),
        (lambda: metrics.top_k_error([[0, math.nan]], [0]), "NaN"),
        (lambda: metrics.top_k_error(mcdrop.Prediction(*torch.rand(4, 2)), [0]), "whole Pred"),
        (lambda: metrics.mean_average_precision([[1, 2]], [[0, 2]]), "other values"),
        (lambda: metrics.mean_average_precision([[1, 2]], [[0, 0]]), "no positive"),
        (lambda: metrics.calibration_error([[3, -1]], [0]), "not logits"),
        (lambda: metrics.accuracy_coverage([], []), "empty"),
        (lambda: metrics.permutation_test([1, 2], [1, 2, 3]), "second has shape"),
        (lambda: metrics.required_samples([1], 0), "tolerance is 0"),
        (lambda: metrics.required_samples([1], 0.1, relative_to=[0]), "holds a zero"),
        (lambda: metrics.model_precision(0.5, 1, 10, 0), "weight_decay is 0"),
        (lambda: metrics.prediction_interval(mcdrop.Prediction(*torch.rand(6, 2)), 1), "identity"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
