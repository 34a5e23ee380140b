"""Finding the chain in a module. Here the truth is the module's own forward, with our masks."""

import copy

import pytest
import torch
import torchvision
from cases import sequential, unsettled
from torch import nn
from torch.nn import functional
from truth import Custom, Untraceable, assert_samples

from mcdrop import FusedMCHead


def updated_through_an_alias(m, x):
    y = alias = m.a(x)
    alias += 1
    return m.b(m.drop(y))


FORWARDS = {
    "one dropout used twice": lambda m, x: m.b(m.drop(torch.tanh(m.a(m.drop(x[:, 0]))))),
    "functional": lambda m, x: m.b(functional.dropout(m.a(x).relu(), m.rate, m.training)),
    "train only": lambda m, x: m.b(functional.dropout(m.a(x), 0.4) if m.training else m.a(x)),
    "branches before": lambda m, x: m.b(m.drop(m.a(x) * m.scale + x + torch.ones(8))),
    "derived weight": lambda m, x: functional.linear(m.drop(x), m.a.weight.t() * 2),
    "keywords": lambda m, x: m.b(functional.elu(input=m.drop(x), alpha=0.5)),
    "in place": lambda m, x: m.b(functional.leaky_relu_(m.drop(m.a(x.mul_(2))), 0.3)),
    "an alias": updated_through_an_alias,
    "a residual": lambda m, x: m.b(m.a(y := m.drop(x)) + y),
    "two heads": lambda m, x: torch.cat([m.b(y := m.drop(x)), m.a(y)], -1),
    "a temperature": lambda m, x: m.b(m.drop(x)) / 1.5,
    "pooled positions": lambda m, x: m.b(m.drop(x)).softmax(-1).amax(1),
    "reshaped": lambda m, x: (y := m.b(m.drop(x))).view(y.size(0), -1),
    "a question": lambda m, x: m.b(m.drop(x if isinstance(x, torch.Tensor) else -x)),
    "a branch on the input": lambda m, x: x if x.sum() < -1e9 else m.b(m.drop(x)),
    "a maxout": lambda m, x: m.b(m.drop(x.repeat(1, 1, 2)).unflatten(-1, (8, 2)).amax(-1)),
    "merged rows": lambda m, x: m.b(m.drop(x.flatten(0, 1))).unflatten(0, x.shape[:2]),
    "flattened after": lambda m, x: m.b(m.drop(x[:, :1]).flatten(1)),
}

# Rows that have been merged with positions keep their masks.
FORWARDS_TRUTH = {"merged rows": lambda m: lambda x: m.b(m.drop(x))}


@pytest.mark.parametrize("name", FORWARDS)
def test_a_module_with_its_own_forward(name):
    module, x = Custom(FORWARDS[name]), torch.randn(5, 3, 8)
    original = x.clone()
    head = FusedMCHead(module, output="identity")
    assert head.fused
    assert_samples(head, x, FORWARDS_TRUTH.get(name, lambda m: m)(module))
    assert head.fused
    assert torch.equal(x, original)


@pytest.mark.parametrize(
    "build",
    [
        lambda: torchvision.models.mobilenet_v3_small(num_classes=7),
        lambda: torchvision.models.efficientnet_b0(num_classes=7),
        lambda: torchvision.models.googlenet(num_classes=7, init_weights=False),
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
    module[3].register_forward_hook(lambda _, inputs, output: output * 2)
    assert_samples(head, x, module)
    assert head.fused


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("pooled", [False, True])
def test_pointwise_convolutions(axes, pooled):
    conv, norm, pool = (
        getattr(nn, f"{name}{axes}d") for name in ("Conv", "BatchNorm", "AdaptiveMaxPool")
    )
    layers = [
        conv(3, 40, 3),
        nn.Dropout(0.2),
        conv(40, 9, 1),
        unsettled(norm(9)),
        nn.SiLU(),
        conv(9, 4, 1),
    ]
    module = nn.Sequential(*layers, *[pool(1), nn.Flatten()] * pooled).eval()
    head, x = FusedMCHead(module, output="softmax"), torch.randn(2, 3, *[5, 6, 4][:axes])
    assert head.fused
    assert_samples(head, x, lambda x: module(x).softmax(1), -1 - axes)
    assert head.predict(x).entropy.shape == module(x).sum(1).shape


def test_norms_are_live():
    module = sequential(8, 0.3, "batch_norm", 20, "layer_norm", 20, "maxout", 4).eval()
    head, x = FusedMCHead(module, output="identity"), torch.randn(1, 8)
    assert_samples(head, x, module)
    module[1].eps = 0.5
    for norm in (module[1], module[3]):
        unsettled(norm)
    assert_samples(head, x, module)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Sequential(nn.Dropout(), nn.Mish(), nn.Linear(8, 4)), "Mish '1'"),
        (nn.Sequential(nn.Dropout(), nn.Conv1d(3, 4, 3)), "Conv1d '1'"),
        (nn.Sequential(nn.Dropout(), nn.Conv1d(3, 4, 1, stride=2)), "Conv1d '1'"),
        (nn.Sequential(nn.Dropout(), nn.Conv1d(3, 4, 1, padding=1)), "Conv1d '1'"),
        (nn.Sequential(nn.Dropout(), nn.Conv1d(3, 6, 1, groups=3)), "Conv1d '1'"),
        (nn.Sequential(nn.Dropout(), nn.LayerNorm([3, 8]), nn.Linear(8, 2)), "LayerNorm '1'"),
        (nn.Sequential(nn.Dropout(), nn.Softmax(1), nn.Linear(8, 2)), "Softmax '1'"),
        (Custom(lambda m, x: m.b(m.a(y := m.drop(x)) * y)), "`mul`"),
        (nn.Dropout(), "no Linear"),
    ],
)
def test_what_is_not_a_chain_is_named_once_and_still_right(module, message):
    head, x = FusedMCHead(module, output="identity"), torch.randn(5, 3, 8)
    with pytest.warns(UserWarning, match=message):
        head.predict(x)
    assert not head.fused
    is_convolution = any(isinstance(layer, nn.Conv1d) for layer in module.modules())
    assert_samples(head, x, module, -2 if is_convolution else -1)


def test_layers_on_different_axes():
    module = nn.Sequential(nn.Dropout(), nn.Conv1d(3, 4, 1), nn.Linear(8, 2))
    head = FusedMCHead(module, output="identity")
    assert_samples(head, torch.randn(5, 3, 8), module, -2)
    assert head.fused


def test_an_eval_only_softmax_is_kept():
    module = Custom(lambda m, x: m.b(m.drop(x)) if m.training else m.b(m.drop(x)).softmax(-1))
    assert_samples(FusedMCHead(module), torch.randn(5, 8), module.eval())


def test_a_sigmoid_may_be_reshaped():
    module = Custom(lambda m, x: m.b(m.drop(x)).sigmoid().unsqueeze(1)).eval()
    head, x = FusedMCHead(module), torch.randn(5, 8)
    assert_samples(head, x, module)
    assert head.predict(x).mutual_information.shape == (5, 1, 4)
