"""The convolution kernel against PyTorch in float64, on random shapes and every instruction set."""

import random

import pytest
import torch
from torch.nn import functional

from mcdrop import _native
from mcdrop.run.convolution import Convolver, phases_of


def problem(seed):
    generator = random.Random(seed)
    axes, transposed = generator.randint(1, 3), seed % 3 == 0
    window = [generator.randint(1, 4) for _ in range(axes)]
    stride = [generator.randint(1, min(3, size) if transposed else 3) for size in window]
    padding = [generator.randint(0, size - 1 if transposed else 4) for size in window]
    dilation = [1 if transposed else generator.randint(1, 2) for _ in window]
    sides = [generator.randint(7, {1: 250, 2: 15, 3: 8}[axes]) for _ in window]
    samples, rows, channels = (generator.choice(x) for x in ([1, 2, 9], [1, 3], [1, 5, 40]))
    x = torch.randn(*[samples] * (seed % 2), rows, channels, *sides)
    weight = torch.randn(generator.choice([1, 9, 16, 35]), channels, *window)
    keep = torch.rand(samples, rows, channels) < generator.choice([0.1, 0.5, 1])
    return x, weight, keep, (stride, padding, dilation), transposed


def in_torch(x, weight, bias, keep, settings, transposed):
    (stride, padding, dilation), axes = settings, weight.dim() - 2
    x = (x * keep[(..., *[None] * axes)] * 1.5).flatten(0, 1)
    if transposed:
        layer = getattr(functional, f"conv_transpose{axes}d")
        y = layer(x, weight.transpose(0, 1), bias, stride, padding)
    else:
        y = getattr(functional, f"conv{axes}d")(x, weight, bias, stride, padding, dilation)
    return y.unflatten(0, keep.shape[:2])


@pytest.mark.parametrize("seed", range(36))
def test_as_accurate_as_pytorch(seed):
    torch.manual_seed(seed)
    x, weight, keep, settings, transposed = problem(seed)
    bias, axes = torch.randn(len(weight)), weight.dim() - 2
    expected = in_torch(x.double(), weight.double(), bias.double(), keep, settings, transposed)
    allowed = 3 * (in_torch(x, weight, bias, keep, settings, transposed) - expected).abs().max()
    shape = expected.shape[1:]
    phases = [phases_of(*own, transposed) for own in zip(shape[2:], weight.shape[2:], *settings)]
    convolver = Convolver(x.shape[-2 - axes :], shape, phases)
    for instruction_set in range(len(_native.INSTRUCTION_SETS)):
        got = convolver.run(x, convolver.pack(weight, bias), len(keep), keep, 1.5, instruction_set)
        assert (got - expected).abs().max() <= allowed


def test_threads_change_no_bit():
    x, weight = torch.randn(4, 3, 20, 30, 30), torch.randn(40, 20, 3, 3)
    convolver = Convolver(x.shape[1:], (3, 40, 30, 30), [phases_of(30, 3, 1, 1, 1, False)] * 2)
    usual, keep, found = torch.get_num_threads(), torch.rand(4, 3, 20) < 0.5, []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            found.append(
                [convolver.run(own, convolver.pack(weight, None), 4, keep) for own in (x, x[0])]
            )
    finally:
        torch.set_num_threads(usual)
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)
