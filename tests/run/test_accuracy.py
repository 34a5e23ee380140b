"""The installed kernels against plain PyTorch, for every instruction set and for CUDA."""

import copy

import corners
import pytest
import torch
from cases import ACTIVATIONS, DTYPES, Case, assert_accurate, ragged_cases, sequential
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from truth import chain_prediction, chain_samples

from mcdrop import FusedMCHead, Prediction, _native
from mcdrop.core import masks
from mcdrop.core.layout import Layout
from mcdrop.graph import chain


@pytest.fixture(autouse=True)
def _fused_route(monkeypatch):
    monkeypatch.setenv("MCDROP_ROUTE", "fused")


def force(monkeypatch, place, value):
    """Overrides one of the last arguments of the CPU kernel."""
    run = _native.Job.run_cpu
    monkeypatch.setattr(
        _native.Job, "run_cpu", lambda *given: run(*given[:place], value, *given[place + 1 :])
    )


@pytest.fixture(params=[*_native.INSTRUCTION_SETS, pytest.param("cuda", marks=pytest.mark.cuda)])
def target(request, monkeypatch):
    """Selects a fused kernel, and returns its device."""
    if request.param == "cuda":
        return "cuda"
    index = _native.INSTRUCTION_SETS.index(request.param)
    force(monkeypatch, 5, index)
    return "cpu"


def force_product(monkeypatch, product):
    force(monkeypatch, 6, product)


def check(case, dtype, device):
    head, x = case.build(dtype, device)
    # The CPU kernel works in float32 whatever the weights are stored in.
    working = dtype if device == "cuda" else torch.float32
    assert_accurate(head.predict(x, **case.call), head, x, working, **case.call)
    assert_accurate(head.sample(x, **case.call), head, x, working, **case.call)


@settings(max_examples=150)
@given(case=ragged_cases(), dtype=st.sampled_from(DTYPES), count=st.sampled_from([1, 2, 3, 7]))
def test_ragged_shapes(target, threads, case, dtype, count):
    threads(count)
    check(case, dtype, target)


LARGER = [
    Case((3, 2500), (1030, "relu", 0.5, 1100, "relu", 0.5, 1000), samples=100),
    Case((1, 700), (0.1, 300, "gelu", 0.1, 21), samples=1000, zeros=False),
    Case((900, 13), (0.05, 50, "relu", 0.05, 1), "identity", samples=30),
    Case((2, 40), (0.2, 20001), samples=17),
    Case((40, 300), (0.3, 200, "relu", 102), "sigmoid", samples=270),
    Case((5, 40), (0.1, 48, "silu") * 8 + (0.1, 5), samples=20),
    Case((4, 20), (30, "tanh", 0.4), "identity"),
    Case((9, 70), (0.2, "layer_norm", 600, "maxout", "batch_norm", "gelu", 0.3, 7), samples=40),
    Case((1, 13), (0.05, 50, "relu", 0.05, 1), "identity", samples=30_000),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", LARGER, ids=str)
def test_larger_shapes(target, case, dtype):
    check(case, dtype, target)


@pytest.mark.parametrize("product", _native.CPU_PRODUCTS)
@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize(
    "case",
    [
        Case((1, 333), (0.2, 227), samples=300),
        Case((23, 2, 65), (0.1, 33, "relu", 0.5, 3), samples=9, zeros=False),
        Case((2, 5), (0.25, 1), "sigmoid", samples=2),
    ],
    ids=str,
)
def test_each_first_layer_product(target, monkeypatch, threads, product, count, case):
    force_product(monkeypatch, product)
    threads(count)
    check(case, torch.float32, target)


@pytest.mark.parametrize("product", ["add", "subtract", "subsets"])
def test_live_inputs_that_lie_far_apart(target, monkeypatch, product):
    force_product(monkeypatch, product)
    case = Case((4, 2100), (0.3, 21), "identity", 23, zeros=False)
    head, x = case.build(device=target)
    x[0, 10:1300] = 0
    x[1] *= torch.arange(2100, device=target) % 19 == 0
    x[2] = 0
    for rows in (x, x[1:2], x[3:]):
        assert_accurate(head.sample(rows, **case.call), head, rows, **case.call)


def test_an_outlier_leaves_no_trace_in_the_samples_that_drop_it(target, monkeypatch):
    force_product(monkeypatch, "subtract")
    head, x = Case((4, 200), (0.1, 40), samples=200).build(device=target)
    x[:, 7], x[:, 100] = 1e7, -1e4
    exact = chain_samples(head, x, seed=1)
    both_dropped = exact.amax(-1) < 0.9
    assert both_dropped.any()
    assert (head.sample(x, seed=1) - exact)[both_dropped].abs().max() < 1e-6


def test_the_tests_cover_every_activation():
    assert ACTIVATIONS.keys() == chain.ACTIVATIONS.keys()


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_over_their_range(target, name):
    sizes = torch.cat([torch.logspace(-35, 37, 3600), torch.linspace(0, 12, 4000)])
    x = torch.cat([sizes, -sizes])[:, None].to(target)
    module = sequential(1, 0.5, 1, name, bias=False).to(target).requires_grad_(False)
    module[1].weight.fill_(0.5)
    head = FusedMCHead(module, output="identity", samples=4)
    exact = chain_samples(head, x, seed=1)
    # A GELU's tail is tiny beside its input, and PyTorch's own has no correct digit there.
    scale = torch.maximum(exact.abs(), x.abs().clamp_max(1) / 2)
    assert ((head.sample(x, seed=1) - exact).abs() <= 4 * torch.finfo().eps * scale).all()


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_every_finite_16_bit_weight_is_read_exactly(target, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    normal = (values == 0) | (values.float().abs() >= torch.finfo().tiny)
    values = values[values.isfinite() & normal].to(target)
    layer = nn.Linear(8, len(values), bias=False).to(target, dtype).requires_grad_(False)
    layer.weight.zero_()[:, 3] = values
    head = FusedMCHead(layer, output="identity", p=0)
    assert torch.equal(head.predict(torch.ones(8, dtype=dtype, device=target)).mean, values.float())


def test_a_small_spread_on_a_large_mean(target):
    head, x = Case((3, 50), (0.3, 4), "identity", samples=20_000).build(device=target)
    head._module[1].bias.fill_(1e4)
    got, exact = head.predict(x, seed=1), chain_prediction(head, x, seed=1)
    torch.testing.assert_close(got.std.double(), exact.std, rtol=1e-3, atol=0)


@pytest.mark.parametrize("case", [*LARGER[:3], LARGER[-1]], ids=str)
def test_the_bits_do_not_depend_on_the_threads(target, threads, case):
    head, x = case.build(device=target)
    threads(1)
    first = head.predict(x, seed=1)
    for count in (2, 3, 16):
        threads(count)
        assert all(a is b or torch.equal(a, b) for a, b in zip(head.predict(x, seed=1), first))


def runner(device):
    """The `run` of tests/corners.py."""

    def run(head, x, draws=False):
        head = copy.deepcopy(head).to(device)
        got = (head.sample if draws else head.predict)(x.to(device), seed=corners.SEED)
        return got.cpu() if draws else Prediction(*(f if f is None else f.cpu() for f in got))

    return run


@pytest.mark.parametrize("product", _native.CPU_PRODUCTS)
@pytest.mark.parametrize("samples", corners.SAMPLES)
@pytest.mark.parametrize("corner", corners.CHECKS)
def test_numerical_corners(target, monkeypatch, corner, samples, product):
    force_product(monkeypatch, product)
    corner(runner(target), samples)


@pytest.mark.parametrize("product", _native.CPU_PRODUCTS)
def test_inputs_and_weights_near_the_smallest_normal_number(monkeypatch, product):
    force_product(monkeypatch, product)
    corners.tiny_operands(runner("cpu"), 300)


@pytest.mark.parametrize("output", ["identity", "softmax", "sigmoid"])
def test_the_statistics_keep_converging_past_the_integers_of_float32(device, output):
    corners.many_rounds(runner(device), output, 2**24 + 2**20 + 1)


@pytest.mark.parametrize("product", _native.CPU_PRODUCTS)
def test_an_overflow_leaves_no_trace_in_the_samples_that_drop_its_cause(monkeypatch, product):
    force_product(monkeypatch, product)
    head, x = Case((3, 70), (0.5, 11), "identity", 40).build()
    head._module[1].weight[9, 66], x[1:, 66], x[0, 66] = -3e38, 1, 0
    exact = chain_samples(head, x, seed=1).float()
    assert exact.isinf().any()
    torch.testing.assert_close(head.sample(x, seed=1), exact)


def native_job(inputs, steps, rows=1, samples=100):
    return _native.Job(
        dtype="float32",
        inputs=inputs,
        steps=steps,
        rows=rows,
        positions=1,
        output="identity",
        samples=samples,
        shared_masks=False,
        z=1.0,
    )


def test_a_dropout_takes_the_site_that_it_is_given():
    seed, x, draws = torch.tensor(7), torch.ones(3, 40), torch.empty(5, 3, 40)
    job = native_job(40, [("dropout", 0.5, 9), ("relu", 0, 0), ("dropout", 0.5, 4)], 3, 5)
    addresses = [tensor.data_ptr() for tensor in (seed, x, draws)]
    job.run_cpu(addresses=addresses, row_offset=0, first_sample=2, threads=1)
    first, second = (
        masks.Masks(seed, by_rule=True).keep(site, 0.5, range(2, 7), x.shape, Layout())
        for site in (9, 4)
    )
    assert torch.equal(draws, 4.0 * (first & second))


def test_the_description_names_each_weight_layers_product():
    hidden = [("linear", 4096, 0), ("relu", 0, 0), ("dropout", 0.5, 0)]
    vgg = native_job(25088, [*hidden, *hidden, ("layer_norm", 1e-5, 0), ("linear", 2, 0)])
    once, shared, last = vgg.describe_cpu(threads=2).split(", ")
    assert (once, last) == ("dots", "dense")
    assert shared in ("add", "subsets")
