import pytest
import torch
from rewriting import Function, names, rewritten
from torch import nn
from torch.nn import functional

from mcdrop.run.rewrites.pooling import pooling_in_kernel

SETTINGS = [
    {"kernel_size": 2},
    {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True},
    {"kernel_size": 2, "stride": 1, "dilation": 3},
    {"kernel_size": 3, "stride": 1, "padding": 1, "dilation": 2},
    {"kernel_size": 1, "stride": 2},
]


def pooled(x, *layers):
    return names(rewritten(nn.Sequential(nn.Dropout(0.1), *layers), x, pooling_in_kernel))[1:]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize(
    "shape", [(4, 13, 21), (3, 1, 9, 8), (2, 59, 31, 20), (2, 12, 5, 6, 7)], ids=str
)
def test_any_window(threads, shape, settings):
    threads(2)
    x = torch.randn(shape)
    x.view(-1)[::97], x.view(-1)[5::89] = torch.nan, -torch.inf
    assert pooled(x, getattr(nn, f"MaxPool{len(shape) - 2}d")(**settings)) == ["MaxPooling"]


@pytest.mark.parametrize(
    "pool",
    [
        lambda _, x: functional.max_pool2d(x, (1, 3), (2, 1), (0, 1)),
        lambda _, x: torch.max_pool2d(x, [2], [], [1]),
        lambda _, x: functional.max_pool2d(x, x.shape[2:]),
    ],
    ids=["by axis", "lists", "whole"],
)
def test_any_spelling(pool):
    assert pooled(torch.randn(2, 5, 7, 9), Function(pool)) == ["MaxPooling"]


def test_a_relu_on_either_side_is_taken_too():
    x = torch.randn(2, 9, 6, 6) - 1
    x[0, 0, 0, 0] = torch.nan
    assert pooled(x, nn.ReLU(), nn.MaxPool2d(2)) == ["MaxPooling"]
    assert pooled(x, nn.MaxPool2d(2), nn.ReLU()) == ["MaxPooling"]


def test_a_result_that_is_also_used_before_its_relu_is_kept():
    def both(_, x):
        y = functional.max_pool2d(x, 2)
        return y + y.relu()

    assert pooled(torch.randn(2, 9, 6, 6) - 1, Function(both)) == ["MaxPooling", "relu", "add"]


def test_a_window_that_is_all_padding():
    pool = nn.MaxPool2d((2, 1), 1, (1, 0), (3, 1))
    x = torch.randn(2, 3, 2, 4)
    module = Function(lambda m, x: torch.cat([pool(m.drop(x).relu()), m.drop(x)], 2))
    assert {"relu", "MaxPooling"} <= set(names(rewritten(module, x, pooling_in_kernel)))


def test_other_dtypes_stay_with_torch():
    assert pooled(torch.randn(2, 3, 4, 4).double(), nn.MaxPool2d(2)) == ["max_pool2d"]
