"""What people do with samples: a regression with its noise, and picking examples to label."""

import dataclasses
import functools

import pytest
import torch
from architectures import TwoHeads
from measure import assert_like_draws
from network_contestants import DRAWS, dropping, in_a_loop
from torch import nn
from torch.special import entr
from torch.utils.data import DataLoader

import mcdrop
from mcdrop import batch_bald
from mcdrop.baseline import BatchedHead

PICKS, POOL_BATCH = 10, 1000


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    rows: int
    samples: int

    def __str__(self):
        return self.name

    def facts(self):
        return vars(self)

    def shrunk(self):
        return dataclasses.replace(self, rows=20, samples=10)


class Regressor(TwoHeads):
    def __init__(self, form):
        super().__init__(9, 100, 0.1)
        self.form = form

    def parts(self, x):
        x = self.body(x)
        return self.mean(x), self.log_variance(x)

    def forward(self, x):
        mean, log_variance = self.parts(x)
        if self.form == "Normal":
            return torch.distributions.Normal(mean, (log_variance / 2).exp())
        return (mean, log_variance) if self.form == "pair" else torch.cat([mean, log_variance], -1)


class Regression(Task):
    """Its name is the form in which the network returns its Gaussian."""

    def build(self):
        torch.manual_seed(0)
        return Regressor(self.name).eval(), torch.randn(self.rows, 9)

    def _draws(self, draw, model, x):
        return draw(lambda x: torch.cat(model.parts(x), -1), x, self.samples).chunk(2, -1)

    def contestant(self, name, module):
        if name == "mcdrop":
            return mcdrop.FusedMCHead(module, output="gaussian", samples=self.samples).predict
        model = dropping(module)
        summarise = BatchedHead(nn.Sequential(nn.Dropout()), "identity", self.samples).summarise

        def predict(x):
            means, log_variances = self._draws(DRAWS[name], model, x)
            return summarise(means).extended(aleatoric_std=log_variances.exp().mean(0).sqrt())

        return predict

    def judge(self, result, module, x):
        means, log_variances = self._draws(in_a_loop, dropping(module, fast=False), x)
        assert_like_draws(result, means, self.samples)
        noise = log_variances.exp().mean(0).sqrt()
        torch.testing.assert_close(result.aleatoric_std, noise, rtol=0.1, atol=0)
        return {}


def digits():
    """scikit-learn's, of 8 × 8 pixels, and their labels."""
    pixels, labels = pytest.importorskip("sklearn.datasets").load_digits(return_X_y=True)
    return torch.tensor(pixels).float() / 16, torch.tensor(labels)


@functools.cache
def digit_classifier():
    """Trained on 50 digits, as early in active learning, and the others."""
    pixels, labels = digits()
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.5)),
        *(nn.Linear(128, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with torch.enable_grad():
        for _ in range(200):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pixels[:50]), labels[:50]).backward()
            optimizer.step()
    return model.eval(), pixels[50:]


def information(draws):
    return entr(draws.mean(0)).sum(-1) - entr(draws).sum(-1).mean(0)


def joint_information(draws, labellings=100_000):
    """Of all rows of `[T, rows, classes]` together, from labellings drawn for each sample."""
    torch.manual_seed(0)
    samples = len(draws)
    draws = draws.double().cpu().transpose(0, 1)
    chances = torch.ones(samples, labellings // samples * samples, dtype=torch.float64)
    for row in draws:
        chances *= row[:, row.multinomial(labellings // samples, True).flatten()]
    return float(-chances.mean(0).log().mean() - entr(draws).sum() / samples)


class Pool(Task):
    """Ten picks. Past the 1,747 digits, the pool has copies of them with noise."""

    def build(self):
        model, others = digit_classifier()
        torch.manual_seed(0)
        x = others[torch.arange(self.rows) % len(others)]
        x[len(others) :] += 0.1 * torch.randn_like(x[len(others) :])
        return model, x

    def _head(self, module, **settings):
        return mcdrop.FusedMCHead(module, output="softmax", samples=self.samples, **settings)

    def contestant(self, name, module):
        if name == "bald in PyTorch":
            sample = BatchedHead(module, "softmax", self.samples).sample
            return lambda x: (
                torch.cat([information(sample(rows)) for rows in x.split(POOL_BATCH // 10)])
                .topk(PICKS)
                .indices
            )
        head = self._head(module)
        return lambda x: mcdrop.acquire(
            head, DataLoader(x, POOL_BATCH), PICKS, method=name, seed=0, progress=False
        )

    def judge(self, result, module, x):
        assert len(result.unique()) == PICKS
        draws = self._head(module, shared_masks=True).sample(x[result], seed=0)
        return {"information": joint_information(draws)}


class AgainstBaal(Pool):
    """baal gets the same samples, ready made, and draws as many labellings."""

    def contestant(self, name, module):
        if name != "baal":
            return super().contestant(name, module)
        heuristics = pytest.importorskip("baal.active.heuristics")
        heuristic = heuristics.BatchBALD(PICKS, num_draw=batch_bald.DRAWS // self.samples)
        draws = self._head(module, shared_masks=True).sample(self.build()[1], seed=0)
        given = draws.permute(1, 2, 0).contiguous().numpy()
        return lambda _: torch.tensor(heuristic(given)[:PICKS].copy())


REGRESSIONS = [Regression(form, 500, 200) for form in ("pair", "halves", "Normal")]
LARGE_POOL = Pool("100,000 rows", 100_000, 100)
SMALL_POOLS = [AgainstBaal(f"{rows:,} rows", rows, 100) for rows in (200, 500)]
