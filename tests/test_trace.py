"""Finding the chain in a module. Here the truth is the module's own forward, with our masks."""

import copy
import itertools

import pytest
import torch
import torchvision
from cases import sequential
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mcdrop import FusedMCHead, masks

SEED, SAMPLES = 5, 3


class WithMasks(TorchFunctionMode):
    """Turns every dropout on, with the masks of one sample."""

    def __init__(self, sample):
        super().__init__()
        self.samples, self.sites = range(sample, sample + 1), itertools.count()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not functional.dropout or not kwargs["p"]:
            return func(*args, **kwargs or {})
        rate = masks.threshold(kwargs["p"]) / masks.LEVELS
        keep = masks.keep(torch.tensor(SEED), next(self.sites), rate, self.samples, args[0].shape)
        return args[0] * keep[0] / (1 - rate)


def assert_samples(head, x, truth):
    """`truth` is a module in the mode in which it makes the right calls."""
    expected = []
    with torch.no_grad():
        for sample in range(SAMPLES):
            with WithMasks(sample):
                expected.append(truth(x.clone()))
        got = head.sample(x, seed=SEED, samples=SAMPLES)
    assert not torch.equal(got[0], got[1])
    torch.testing.assert_close(got, torch.stack(expected), rtol=1e-4, atol=1e-5)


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


FORWARDS = {
    "one dropout used twice": lambda m, x: m.b(m.drop(torch.tanh(m.a(m.drop(x[:, 0]))))),
    "functional": lambda m, x: m.b(functional.dropout(m.a(x).relu(), m.rate, m.training)),
    "train only": lambda m, x: m.b(functional.dropout(m.a(x), 0.4) if m.training else m.a(x)),
    "branches before": lambda m, x: m.b(m.drop(m.a(x) * m.scale + x + torch.ones(8))),
    "derived weight": lambda m, x: functional.linear(m.drop(x), m.a.weight.t() * 2),
    "keywords": lambda m, x: m.b(functional.elu(input=m.drop(x), alpha=0.5)),
    "in place": lambda m, x: m.b(functional.leaky_relu_(m.drop(m.a(x.mul_(2))), 0.3)),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_a_module_with_its_own_forward(name):
    module, x = Custom(FORWARDS[name]), torch.randn(5, 3, 8)
    original = x.clone()
    head = FusedMCHead(module, output="identity")
    assert head.fused
    assert_samples(head, x, module)
    assert torch.equal(x, original)


@pytest.mark.parametrize(
    "build",
    [
        lambda: torchvision.models.mobilenet_v3_small(num_classes=7),
        lambda: torchvision.models.efficientnet_b0(num_classes=7),
        lambda: nn.Sequential(
            Untraceable(nn.Conv2d(3, 2, 32)), nn.Flatten(), *sequential(2, 0.5, 7)
        ),
    ],
)
def test_a_whole_network_in_train_mode(build):
    module, x = build(), torch.randn(2, 3, 32, 32)
    with torch.no_grad():
        for _ in range(30):  # so that the running statistics let a signal through
            module(torch.randn(4, 3, 32, 32))
    before = copy.deepcopy(module)
    assert_samples(FusedMCHead(module, output="identity"), x, copy.deepcopy(module).eval())
    assert all(child.training for child in module.modules())
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_the_trunk_runs_once_with_its_hooks():
    module, calls = sequential(8, 8, "relu", 0.5, 4).eval(), []
    head = FusedMCHead(module, output="identity")
    module[0].register_forward_hook(lambda _, inputs, output: calls.append(output) or output + 1)
    head.predict(torch.randn(2, 8))
    assert len(calls) == 1
    assert_samples(head, torch.randn(2, 8), module)


def test_in_place_layers_leave_the_input_alone():
    x = torch.randn(3, 8)
    original = x.clone()
    for first in ([nn.Dropout(inplace=True)], [nn.Flatten(), nn.ReLU6(inplace=True), nn.Dropout()]):
        FusedMCHead(nn.Sequential(*first, nn.Linear(8, 4)), output="identity").predict(x)
        assert torch.equal(x, original)


def test_p_replaces_rates_or_adds_a_site():
    x, truth = torch.randn(3, 8), sequential(8, 0.25, 8, 0.0, "relu", 0.25, 4)
    module = copy.deepcopy(truth)
    module[0].p, module[4].p = 0.1, 0.6
    assert_samples(FusedMCHead(module, output="identity"), x, module)
    assert_samples(FusedMCHead(module, output="identity", p=0.25), x, truth)
    assert (module[0].p, module[4].p) == (0.1, 0.6)
    module[0].p = module[4].p = truth[0].p = 0.0
    assert_samples(FusedMCHead(module, output="identity", p=0.25), x, truth)
    assert_samples(FusedMCHead(truth[5], output="identity", p=0.25), x, truth[4:])


def test_changes_to_the_structure_show():
    module = nn.Sequential(
        nn.Dropout(0.0), Custom(FORWARDS["functional"]), nn.ReLU(), nn.Linear(4, 2)
    )
    head, x = FusedMCHead(module, output="identity"), torch.randn(5, 8)
    for change in (
        lambda: setattr(module[1], "rate", 0.6),
        lambda: setattr(module[0], "p", 0.3),
        lambda: module.__setitem__(2, nn.LeakyReLU(0.1)),
        lambda: setattr(module[2], "negative_slope", 0.9),
        lambda: setattr(head, "3", nn.Linear(4, 9)),
        lambda: nn.utils.parametrizations.weight_norm(module[3]),
        lambda: module[3].parametrizations.weight.original0.data.mul_(3),
    ):
        change()
        assert_samples(head, x, module)
    module[3].register_forward_hook(lambda *_: None)
    with pytest.raises(NotImplementedError, match="hooks"):
        head.predict(x)


def hidden_dropout(m, x):
    return x if x.sum() < -1e9 else m.b(m.drop(x))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Sequential(nn.Dropout(), nn.BatchNorm1d(8), nn.Linear(8, 4)), "BatchNorm1d '1'"),
        (nn.Sequential(nn.Dropout(), nn.Mish(), nn.Linear(8, 4)), "Mish '1'"),
        (nn.Sequential(nn.Dropout2d(), nn.Flatten(), *sequential(8, 0.5, 4)), "Flatten '1'"),
        (nn.Sequential(nn.AlphaDropout(), nn.Linear(8, 4)), "AlphaDropout '0'"),
        (nn.Sequential(nn.TransformerEncoderLayer(8, 2), *sequential(8, 0.5, 4)), "holds dropout"),
        (nn.Sequential(Untraceable(nn.Dropout()), *sequential(8, 0.5, 4)), "holds dropout"),
        (Custom(lambda m, x: m.b(m.a(y := m.drop(x)) + y)), "`add`"),
        (Custom(lambda m, x: m.b(m.drop(x)) if m.training else m.b(x).softmax(-1)), "differ"),
        (Custom(lambda m, x: m.b(m.drop(x + torch.randn(8)))), "differ"),
        (Custom(lambda m, x: (m.b(m.drop(x)), x)), "one tensor"),
        (Custom(hidden_dropout), "cannot be traced"),
        (nn.Dropout(), "no Linear"),
    ],
)
def test_what_is_not_a_chain_is_refused_by_name(module, message):
    with pytest.raises(NotImplementedError, match=message):
        FusedMCHead(module, output="identity")
