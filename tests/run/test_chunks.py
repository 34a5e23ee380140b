"""Chains in PyTorch: calls that the kernel cannot take, and gradients."""

import pytest
import torch
from cases import Case, assert_accurate, sequential
from torch import nn

from mcdrop import FusedMCHead, _native, reference
from mcdrop.core import moments, native


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    monkeypatch.setattr(moments, "CHUNK_SAMPLES", 5)


def assert_falls_back(head, x, reason):
    with pytest.warns(UserWarning, match=reason):
        got = head.predict(x, seed=1)
    # A second warning would be an error here.
    draws = head.sample(x, seed=1)
    torch.testing.assert_close(got, reference.predict(head, x, seed=1, dtype=x.dtype))
    torch.testing.assert_close(draws, reference.sample(head, x, seed=1, dtype=x.dtype))


@pytest.mark.parametrize("output", ["softmax", "sigmoid", "identity"])
def test_float64(device, output):
    case = Case((3, 2, 9), (12, "elu", 0.3, 20, 0.5, 4), output, samples=23)
    assert_falls_back(*case.build(torch.float64, device), "float64")


def test_a_softmax_over_another_axis(device):
    head, x = Case((3, 5, 9), (0.3, 4)).build(device=device)
    head.class_axis = 1
    assert_accurate(head.predict(x, seed=1), head, x, seed=1, row_offset=0)
    torch.testing.assert_close(head.predict(x).mean.sum(1), x.new_ones(3, 4))


def test_too_many_layers(device):
    with pytest.warns(UserWarning, match=f"has {_native.MAX_LAYERS + 1}"):
        head, x = Case((3, 9), (0.1, 9) * (_native.MAX_LAYERS + 1)).build(device=device)
    assert not head.fused
    assert_accurate(head.predict(x, seed=1), head, x, seed=1, row_offset=0)


def test_batch_norm_across_another_axis_than_the_units(device):
    module = nn.Sequential(*sequential(3, 0.3, "batch_norm"), nn.Linear(9, 4)).to(device)
    assert_falls_back(
        FusedMCHead(module, output="softmax"), torch.randn(2, 3, 9, device=device), "BatchNorm1d"
    )


def test_a_build_without_cuda_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(_native, "CUDA_BUILD", None)
    reason = native.device_obstacle.__wrapped__(torch.device("cuda", 0))
    assert "nvcc" in reason
    assert "MCDROP_CUDA=1 pip install" in reason


@pytest.mark.parametrize("call", ["predict", "sample"])
@pytest.mark.parametrize("output", ["softmax", "sigmoid", "identity"])
def test_gradients(device, output, call):
    module = sequential(9, 12, "gelu", 0.3, 20, "tanh", 0.5, 4).to(device)
    module[3].bias = None
    head = FusedMCHead(module, output=output, samples=23)
    x = torch.randn(3, 9, device=device, requires_grad=True)

    def gradients(result):
        torch.manual_seed(1)
        fields = [field for field in result if field is not None]
        loss = sum((field * torch.randn(field.shape, device=device)).sum() for field in fields)
        return torch.autograd.grad(loss, [x, *module.parameters()])

    expected = gradients(getattr(reference, call)(head, x, seed=1))
    torch.testing.assert_close(
        gradients(getattr(head, call)(x, seed=1)), expected, rtol=1e-4, atol=1e-5
    )


def test_gradients_without_spread_are_finite(device):
    module, x = sequential(9, 4).to(device).eval(), torch.randn(3, 9, device=device)
    head = FusedMCHead(module, output="softmax", p=0, behavior="optimistic")
    got = torch.autograd.grad(head(x)[:, 0].sum(), module[0].weight)
    torch.testing.assert_close(
        got, torch.autograd.grad(module(x).log_softmax(-1)[:, 0].sum(), module[0].weight)
    )
