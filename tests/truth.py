"""A module's own forward with mcdrop's masks, against which tracing and replay are checked."""

import itertools

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mcdrop import masks

SEED, SAMPLES = 5, 4


class WithMasks(TorchFunctionMode):
    """Turns every F.dropout on, with the masks of one sample."""

    def __init__(self, sample, unit_axis):
        super().__init__()
        self.samples, self.sites = range(sample, sample + 1), itertools.count()
        self.masks, self.unit_axis = masks.Masks(torch.tensor(SEED), by_rule=True), unit_axis

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not functional.dropout or not kwargs["p"]:
            return func(*args, **kwargs or {})
        x, rate = args[0], masks.rounded(kwargs["p"])
        keep = self.masks.keep(next(self.sites), rate, self.samples, x.shape, self.unit_axis)
        return (x.copy_ if kwargs["inplace"] else torch.clone)(x * keep[0] / (1 - rate))


def true_samples(truth, x, unit_axis=-1):
    """`truth` is a module in the mode in which it makes the right calls."""
    draws = []
    for sample in range(SAMPLES):
        with WithMasks(sample, unit_axis):
            draws.append(truth(x.clone()))
    return torch.stack(draws)


@torch.no_grad()
def assert_samples(head, x, truth, unit_axis=-1):
    expected, got = true_samples(truth, x, unit_axis), head.sample(x, seed=SEED, samples=SAMPLES)
    assert not torch.equal(got[0], got[1])
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)
    mean = head.predict(x, seed=SEED, samples=SAMPLES).mean
    torch.testing.assert_close(mean, expected.mean(0), rtol=1e-4, atol=1e-5)


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


class Custom(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.drop = nn.Linear(8, 8), nn.Linear(8, 4), nn.Dropout(0.3)
        self.scale, self.rate, self.function = torch.rand(8), 0.2, forward

    def forward(self, x):
        return self.function(self, x)


class Untraceable(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) if x.sum() > -1e9 else x
