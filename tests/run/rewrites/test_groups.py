import pytest
import torch
from cases import unsettled
from rewriting import names, rewritten
from torch import nn
from torch.nn import functional

from mcdrop import MCDropout, _native
from mcdrop.run.rewrites.groups import group_norms_in_kernel, normalise_groups


@pytest.mark.parametrize(("scale", "mean"), [(1, 0), (1, 100), (1e10, 0), (1e-2, 1)])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((1, 9000), 1), ((6, 5), 2), ((12, 7, 61), 12), ((8, 9, 8, 9), 4), ((515, 40), 5), ((4,), 1)],
)
def test_as_accurate_as_pytorch(shape, groups, scale, mean):
    x, affine = torch.randn(2, 3, *shape) * scale + mean, torch.randn(2, shape[0])
    expected = functional.group_norm(x.flatten(0, 1).double(), groups, *affine.double())
    allowed = 2 * (functional.group_norm(x.flatten(0, 1), groups, *affine) - expected).abs().max()
    for instruction_set in range(len(_native.INSTRUCTION_SETS)):
        got = normalise_groups(x, groups, *affine, 1e-5, instruction_set)
        assert (got.flatten(0, 1) - expected).abs().max() <= allowed


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_only_its_group(bad):
    x = torch.randn(1, 2, 6, 50)
    x[0, 1, 2, 7] = bad
    expected = functional.group_norm(x[0], 3)
    torch.testing.assert_close(
        normalise_groups(x, 3, None, None, 1e-5)[0], expected, equal_nan=True
    )


@pytest.mark.parametrize(
    ("norm", "name"),
    [
        (nn.GroupNorm(2, 6, eps=0.1), "GroupNorm"),
        (nn.InstanceNorm2d(6), "GroupNorm"),
        (unsettled(nn.InstanceNorm2d(6, affine=True, track_running_stats=True)), "instance_norm"),
    ],
)
def test_norms_that_take_their_own_statistics(norm, name):
    module, x = nn.Sequential(nn.Dropout(), norm), torch.randn(3, 6, 5, 4)
    assert names(rewritten(module, x, group_norms_in_kernel)) == ["Drop", name]


@pytest.mark.parametrize("route", ["", "pytorch"])
@torch.no_grad()
def test_a_large_mean_costs_a_group_norm_no_digits(route, monkeypatch):
    monkeypatch.setenv("MCDROP_ROUTE", route)
    module = nn.Sequential(nn.Dropout(), nn.Conv2d(3, 8, 3), nn.GroupNorm(8, 8)).eval()
    module[1].bias.fill_(100)
    x, head = torch.randn(2, 3, 40, 40), MCDropout(module, output="identity", samples=3)
    got = head.sample(x, seed=1)
    assert (got - head.double().sample(x.double(), seed=1)).abs().max() < 1e-3
