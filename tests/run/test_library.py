"""The library route against plain PyTorch, for every instruction set and for CUDA."""

import math

import corners
import pytest
import torch
from cases import (
    DTYPES,
    Case,
    assert_accurate,
    assert_captures,
    kernel_job,
    ragged_cases,
    sequential,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from test_accuracy import runner
from test_memory import growth
from torch import nn
from truth import Custom, assert_same, assert_samples

from mcdrop import FusedMCHead, Prediction, _native
from mcdrop.capture.passes import Arguments
from mcdrop.core import moments
from mcdrop.run import kernel, library, stages
from mcdrop.run.fused import FusedAfterPrefix
from mcdrop.run.plan import plan_for


def forget_jobs():
    plan_for.cache_clear()
    kernel._job.cache_clear()


@pytest.fixture(autouse=True)
def _library_route(monkeypatch):
    monkeypatch.setenv("MCDROP_ROUTE", "library")


@pytest.fixture(params=[*_native.INSTRUCTION_SETS, pytest.param("cuda", marks=pytest.mark.cuda)])
def target(request, monkeypatch):
    """Selects the kernels, and returns their device."""
    if request.param == "cuda":
        return "cuda"
    index, fill = _native.INSTRUCTION_SETS.index(request.param), library.LibraryJob.fill
    monkeypatch.setattr(library.LibraryJob, "fill", lambda *given: fill(*given[:-1], index))
    return "cpu"


@pytest.fixture
def small_tiles(monkeypatch):
    """Small heads then take several blocks of points, and several rounds."""
    monkeypatch.setattr(moments, "GPU_CHUNK_ELEMENTS", 1 << 14)
    monkeypatch.setattr(stages, "SHARED_VALUES", 1 << 12)
    forget_jobs()
    yield
    forget_jobs()


def check(case, dtype, device):
    head, x = case.build(dtype, device)
    before = x.clone()
    assert_accurate(head.predict(x, **case.call), head, x, dtype, **case.call)
    assert_accurate(head.sample(x, **case.call), head, x, dtype, **case.call)
    assert_same(x, before)


@settings(max_examples=30)
@given(case=ragged_cases(), dtype=st.sampled_from(DTYPES), count=st.sampled_from([1, 2, 3]))
def test_ragged_shapes(target, small_tiles, threads, case, dtype, count):
    threads(count)
    check(case, dtype, target)


@pytest.mark.parametrize(
    "case",
    [
        Case((12, 300), (530, "relu", 0.5, 1100, "relu", 0.5, 300), samples=100),
        Case((900, 13), (0.05, 50, "relu", 0.05, 1), "identity", samples=30),
        Case((2, 40), (0.2, 20001), samples=17),
        Case((9, 70), (0.2, "layer_norm", 600, "maxout", "batch_norm", "gelu", 0.3, 7), "sigmoid"),
        Case((1, 13), (0.05, 50, "relu", 0.05, 1), "identity", samples=10_000),
    ],
    ids=str,
)
def test_larger_shapes(target, case):
    check(case, torch.float32, target)


@pytest.mark.parametrize("samples", corners.SAMPLES)
@pytest.mark.parametrize("corner", corners.CHECKS)
def test_numerical_corners(target, corner, samples):
    corner(runner(target), samples)


@pytest.mark.parametrize("output", ["identity", "softmax", "sigmoid"])
def test_many_rounds_add_no_error(device, output):
    corners.many_rounds(runner(device), output, 2**18 + 1)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_a_stage_rounds_as_torch_does(target, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).to(target)[:, None]
    # The rescale is 4/3, which leaves values between those of the dtype and beyond its largest.
    module = sequential(1, 0.25, 1, bias=False).to(target, dtype).requires_grad_(False)
    module[1].weight.fill_(1)
    head = FusedMCHead(module, output="identity", samples=2)
    kept = head.sample(torch.ones_like(values), seed=1) != 0
    expected = module[1]((values.float() * (kept * (4 / 3))).to(dtype)).float()
    torch.testing.assert_close(
        head.sample(values, seed=1), expected, rtol=0, atol=0, equal_nan=True
    )


def test_a_rate_of_zero_gives_the_plain_pass(device):
    head, x = Case((3, 8), (9, "relu", 0.3, 5)).build(device=device)
    head.p = 0
    plain, got = head._module(x).softmax(-1), head.predict(x)
    torch.testing.assert_close(got.mean, plain)
    assert not got.std.any()
    torch.testing.assert_close(head.sample(x), plain.expand(10, 3, 5))


def test_convolutions_and_a_recorded_module(device):
    pointwise = nn.Sequential(nn.Conv2d(6, 9, 1), nn.ReLU(), nn.Dropout(0.3), nn.Conv2d(9, 4, 1))
    custom = Custom(lambda self, x: self.b(self.drop(self.a(x).relu()))[None])
    for module, shape, axis in ((pointwise, (2, 6, 3, 5), -3), (custom, (3, 8), -1)):
        head = FusedMCHead(module.to(device).eval(), output="identity")
        x = torch.randn(shape, device=device)
        assert_samples(head, x, module, axis)
        assert head.fused
        assert "the library route" in head.explain(x)


def test_gradients_are_those_of_the_fused_route(device, monkeypatch):
    head, x = Case((3, 8), (9, "gelu", 0.3, 5)).build(device=device)
    weights = list(head.requires_grad_().parameters())
    got = torch.autograd.grad(head.predict(x, seed=1).std.sum(), weights)
    monkeypatch.setenv("MCDROP_ROUTE", "fused")
    torch.testing.assert_close(got, torch.autograd.grad(head.predict(x, seed=1).std.sum(), weights))


def test_autocast(device):
    case = Case((3, 8), (24, "relu", 0.3, 20, "layer_norm", 5))
    head, x = case.build(device=device)
    with torch.autocast(device, torch.bfloat16):
        got = head.predict(x, **case.call)
    assert_accurate(got, head, x, torch.bfloat16, **case.call)


def test_no_rows(device):
    head, x = Case((0, 8), (0.3, 5)).build(device=device)
    assert head.predict(x).mean.shape == (0, 5)


def test_memory_does_not_grow_with_the_samples():
    assert growth("FusedMCHead", "forward", 512, 10_240) < 1024


@settings(max_examples=30)
@given(case=ragged_cases(most_samples=20), dtype=st.sampled_from(DTYPES))
def test_the_fused_kernel_after_a_prefix_in_torch(small_tiles, monkeypatch, case, dtype):
    """That is how a GPU takes a head whose first layers come before its dropout."""
    monkeypatch.setenv("MCDROP_ROUTE", "fused")
    monkeypatch.setattr(kernel, "FusedJob", FusedAfterPrefix)
    head, x = case.build(dtype)
    job, (x, *tensors) = kernel_job(head, x)
    masks = head._masks(Arguments((x,), {}), **case.call)
    assert type(job) is FusedAfterPrefix
    assert "the fused route" in job.describe(x, tensors, masks)
    assert_accurate(Prediction(*job.run(x, tensors, masks)), head, x, dtype, **case.call)


@pytest.mark.parametrize(
    ("steps", "tile", "message"),
    [
        ([], (3, 1, 0, 1), "first point"),
        ([], (1, 3, 0, 1), "points"),
        ([], (0, 1, 9000, 1001), "samples"),
        ([], (0, 1, 0, _native.MAX_STAGE_SAMPLES + 1), "samples"),
        ([("linear", 2, 0)], (0, 1, 0, 1), "layers"),
    ],
)
def test_a_stage_refuses_a_tile_outside_its_job(steps, tile, message):
    job = _native.Job("float32", 4, steps, 3, 1, "identity", 10_000, False, math.pi)
    with pytest.raises(ValueError, match=message):
        _native.Stage(job, [0, 0, 0], 0, (0, 0), tile, 0, 0, False)


@pytest.mark.cuda
def test_a_captured_graph_sees_new_inputs_and_draws_new_masks():
    head, x = Case((40, 512), (300, "relu", 0.5, 1024, "relu", 0.2, 10)).build(device="cuda")
    assert_captures(head, x, torch.testing.assert_close)
