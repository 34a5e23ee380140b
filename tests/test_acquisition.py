"""acquire, against scores worked out from plain PyTorch's draws, and against enumeration."""

import copy

import pytest
import torch
from cases import sequential
from torch import nn
from torch.special import entr
from torch.utils.data import DataLoader, SubsetRandomSampler
from truth import SAMPLES, SEED, true_samples

import mcdrop
from mcdrop import acquisition, batch_bald


def acquire(model, loader, count, method="bald", **arguments):
    arguments = {"seed": SEED, "progress": False} | arguments
    return mcdrop.acquire(model, loader, count, method=method, **arguments).tolist()


def classifier(output="softmax", classes=4, **settings):
    module = sequential(8, 16, "relu", 0.4, classes).eval()
    return mcdrop.FusedMCHead(module, output=output, **{"samples": SAMPLES} | settings)


def true_scores(draws, method):
    """From `[T, ..., classes]`."""
    entropy = entr(draws.mean(0)).sum(-1)
    if method == "variation_ratio":
        return 1 - nn.functional.one_hot(draws.argmax(-1)).double().mean(0).amax(-1)
    return entropy if method == "entropy" else entropy - entr(draws).sum(-1).mean(0)


def assert_best(picks, scores):
    assert len(set(picks)) == len(picks)
    torch.testing.assert_close(scores[picks], scores.topk(len(picks)).values, rtol=0, atol=1e-6)


def true_logits(module, x, unit_axis=-1):
    return true_samples(copy.deepcopy(module).double(), x.double(), unit_axis).detach()


@pytest.mark.parametrize("output", ["softmax", "sigmoid"])
@pytest.mark.parametrize("method", ["bald", "entropy", "variation_ratio"])
def test_the_highest_scores_of_a_pool(device, method, output):
    head, x, pool = classifier(output), 3 * torch.randn(60, 8), torch.randperm(60)[:40]
    logits = true_logits(nn.Sequential(*head), x[pool])
    if output == "sigmoid":
        scores = true_scores(torch.stack([-logits, logits], -1).sigmoid(), method).mean(1)
    else:
        scores = true_scores(logits.softmax(-1), method)
    loader = DataLoader(x, 7, sampler=SubsetRandomSampler(pool))
    picks = acquire(nn.Sequential(head).to(device).eval(), loader, 10, method)
    assert_best([pool.tolist().index(pick) for pick in picks], scores)


@pytest.mark.parametrize("method", ["bald", "variation_ratio"])
def test_an_image_gets_the_mean_of_its_pixels(method):
    module, x = nn.Sequential(nn.Dropout(0.4), nn.Conv2d(5, 3, 1)).eval(), torch.randn(20, 5, 4, 6)
    draws = true_logits(module, x, -3).softmax(2).movedim(2, -1)
    head = mcdrop.MCDropout(module, output="softmax", samples=SAMPLES)
    assert_best(acquire(head, x.split(6), 8, method), true_scores(draws, method).mean((1, 2)))


class Tagger(nn.Sequential):
    def forward(self, x, attention_mask):
        return super().forward(x)


def test_padding_has_no_part_in_a_sentences_score():
    module, x = sequential(8, 0.4, 3).eval(), torch.randn(20, 6, 8)
    mask = torch.arange(6) < torch.randint(1, 7, (20, 1))
    scores = true_scores(true_logits(module, x).softmax(-1), "bald")
    head = mcdrop.MCDropout(Tagger(*module).eval(), output="softmax", samples=SAMPLES)
    picks = acquire(head, [{"x": x, "attention_mask": mask.long()}], 20)
    assert_best(picks, (scores * mask).sum(1) / mask.sum(1))


def test_power_bald_draws_in_proportion_to_the_information():
    head, x = classifier(shared_masks=True), torch.randn(3, 8) * torch.tensor([[1], [3], [6]])
    scores = true_scores(head.sample(x, seed=SEED).detach().double(), "bald")
    picks = acquire(head, [x.repeat(30_000, 1)], 2000, "power_bald")
    shares = (torch.tensor(picks) % 3).bincount() / 2000
    assert shares.tolist() == pytest.approx((scores / scores.sum()).tolist(), abs=0.04)


def joint_information(draws):
    """Of all rows of `[T, rows, classes]` together, by enumerating their labels."""
    joint = torch.ones(len(draws), 1, dtype=torch.float64)
    for row in draws.unbind(1):
        joint = (joint[:, :, None] * row[:, None]).flatten(1)
    return float(entr(joint.mean(0)).sum() - entr(draws).sum() / len(draws))


def gains_after(draws, picked):
    rows = range(draws.shape[1])
    return torch.tensor(
        [0 if row in picked else joint_information(draws[:, [*picked, row]]) for row in rows]
    )


@pytest.mark.parametrize(("output", "classes"), [("softmax", 3), ("sigmoid", 1)])
def test_batch_bald_is_the_greedy_choice_by_enumeration(monkeypatch, output, classes):
    monkeypatch.setattr(batch_bald, "BLOCK_COLUMNS", 6)  # so that most rows keep an old gain
    head, x = classifier(output, classes, samples=20, p=0.6), 4 * torch.randn(40, 8)
    picks = acquire(head, DataLoader(x, 7), 6, "batch_bald")
    assert not head.shared_masks
    head.shared_masks = True
    draws = head.sample(x, seed=SEED).detach().double()
    draws = torch.cat([1 - draws, draws], -1) if output == "sigmoid" else draws
    assert picks == [int(gains_after(draws, picks[:count]).argmax()) for count in range(6)]


def test_drawn_labellings_give_the_gains_of_all():
    draws = (2 * torch.randn(30, 12, 4, dtype=torch.float64)).softmax(-1)
    pool = batch_bald.Pool(draws.transpose(0, 1).split(5))
    labellings = batch_bald.Labellings(30, 4000, torch.Generator().manual_seed(0))
    for row in range(8):
        labellings.add(pool[row])
    assert len(labellings.weights) <= 4000
    got = pool.gains(torch.arange(8, 12), labellings.weights, labellings.posteriors)
    expected = gains_after(draws, range(8))[8:] - joint_information(draws[:, :8])
    torch.testing.assert_close(got.float(), expected, rtol=0.1, atol=0)


def test_batch_bald_does_not_take_copies_of_one_example():
    head = classifier(samples=100, shared_masks=True)
    x = (10 * torch.randn(12, 8)).repeat(5, 1)
    assert len({pick % 12 for pick in acquire(head, x, 4, "bald")}) == 1
    assert len({pick % 12 for pick in acquire(head, x, 4, "batch_bald")}) >= 3


@pytest.mark.parametrize("method", acquisition.METHODS)
def test_the_whole_pool_once_though_the_sampler_repeats(method):
    loader = DataLoader(100 * torch.randn(9, 8), 4, sampler=[8, 1, 1, 5, 8, 2, 0, 7, 3, 4])
    assert sorted(acquire(classifier(classes=10), loader, 8, method)) == [0, 1, 2, 3, 4, 5, 7, 8]


def test_too_large_a_pool_is_refused_at_its_first_batch():
    calls, model = [], nn.Sequential(classifier(classes=1000, samples=100)).eval()
    model.register_forward_hook(lambda *_: calls.append(1))
    with pytest.raises(ValueError, match=r"10,000 rows.*power_bald"):
        acquire(model, torch.zeros(10_000, 8), 5, "batch_bald")
    assert len(calls) == 1


def test_a_compiled_model():
    model, x = nn.Sequential(classifier()).eval(), torch.randn(9, 8)
    assert acquire(torch.compile(model, fullgraph=True), x, 3) == acquire(model, x, 3)


def test_progress(capsys):
    mcdrop.acquire(classifier(), torch.randn(9, 8), 2, method="batch_bald")
    shown = capsys.readouterr().err
    assert "batch" in shown
    assert "2/2" in shown


@pytest.mark.parametrize(
    ("output", "loader", "count", "method", "message"),
    [
        ("softmax", torch.ones(5, 8), 2, "random", "method is 'random'"),
        ("softmax", torch.ones(5, 8), 0, "bald", "count is 0"),
        ("softmax", torch.ones(5, 8), 6, "bald", "count is 6, but the pool has 5"),
        ("softmax", [torch.ones(5, 8)], 6, "batch_bald", "count is 6, but the pool has 5"),
        ("softmax", torch.ones(5, 3, 8), 2, "batch_bald", "one label for each example"),
        ("softmax", torch.full((5, 8), torch.nan), 2, "variation_ratio", "NaN"),
        ("softmax", torch.full((5, 8), torch.nan), 2, "batch_bald", "NaN"),
        ("identity", torch.ones(5, 8), 2, "bald", "output is 'identity'"),
        ("gaussian", torch.ones(5, 8), 2, "bald", "output is 'gaussian'"),
    ],
)
def test_bad_input(output, loader, count, method, message):
    with pytest.raises(ValueError, match=message):
        acquire(classifier(output), loader, count, method)


def test_rows_that_are_not_the_examples_are_refused():
    model = nn.Sequential(nn.Flatten(0, 1), classifier()).eval()
    with pytest.raises(ValueError, match="15 rows for a batch of 5"):
        acquire(model, torch.randn(5, 3, 8), 2)


def test_a_loader_whose_order_is_its_own_is_refused():
    class Reversed(DataLoader):
        def __iter__(self):
            return iter(self.dataset.flip(0).split(4))

    with pytest.raises(ValueError, match="indices are not known"):
        acquire(classifier(), Reversed(torch.randn(8, 8), 4), 2)
