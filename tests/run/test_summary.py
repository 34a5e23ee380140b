"""The kernels that sum up chunks of a module's outputs, against torch's statistics in float64."""

import math

import pytest
import torch
from summary_cases import (
    ARRANGEMENTS,
    ENDINGS,
    INF,
    KINDS,
    OUTPUTS,
    SHAPES,
    Z,
    assert_summary_accurate,
    exact_fields,
    exact_samples,
)

from mcdrop import _native
from mcdrop.core.meaning import Meaning
from mcdrop.core.moments import Request
from mcdrop.run import summary


@pytest.fixture(params=[*_native.INSTRUCTION_SETS, pytest.param("cuda", marks=pytest.mark.cuda)])
def summarise(request, monkeypatch):
    device = "cuda" if request.param == "cuda" else "cpu"
    if device == "cpu":
        index = _native.INSTRUCTION_SETS.index(request.param)
        monkeypatch.setattr(summary._OnCpu, "instruction_set", index)

    def summarise(chunks, meaning, samples=None, draws=False):
        wanted = Request(samples or sum(map(len, chunks)), Z, draws)
        results = summary.summarise(([x.to(device)] for x in chunks), [meaning], wanted)
        return [field.cpu() for field in results[0]]

    return summarise


@pytest.mark.parametrize(("shape", "axis"), SHAPES, ids=str)
@pytest.mark.parametrize(("output", "ending"), KINDS)
def test_every_shape_and_meaning(summarise, threads, output, ending, shape, axis):
    threads(2)
    meaning = Meaning(output, axis, ending)
    values = ENDINGS[ending](2 * torch.randn(14, *shape), axis)
    # Each chunk has other strides.
    chunks = [arrange(x) for arrange, x in zip(ARRANGEMENTS.values(), values.split([1, 9, 3, 1]))]
    for draws in (False, True):
        assert_summary_accurate(summarise(chunks, meaning, draws=draws), values, meaning)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_sixteen_bits(summarise, dtype, arrangement):
    for shape, axis in SHAPES:
        values, meaning = torch.randn(3, *shape).to(dtype), Meaning("softmax", axis)
        assert_summary_accurate(
            summarise([ARRANGEMENTS[arrangement](values)], meaning), values, meaning
        )


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize(("shape", "axis"), SHAPES[2:], ids=str)
def test_equal_samples_have_no_spread(summarise, output, shape, axis):
    one, meaning = torch.randn(1, *shape), Meaning(output, axis)
    alone = summarise([one], meaning, samples=100)
    assert not alone[1].any()
    assert output == "identity" or not alone[5].any()
    many = summarise([one.expand(count, *shape) for count in (1, 70, 29)], meaning)
    assert all(map(torch.equal, many, alone))
    draws = summarise([one], meaning, samples=5, draws=True)[0]
    assert torch.equal(draws, alone[0].expand(5, *shape))


@pytest.mark.parametrize("size", [1, 7, 300])
def test_any_scale(summarise, size):
    values = (2 * torch.rand(300, 75) - 1) * torch.logspace(-35, 38.4, 75)
    assert_summary_accurate(
        summarise(values.split(size), Meaning("identity")), values, Meaning("identity")
    )
    logits = torch.randn(300, 9, 40) + torch.linspace(0, -76, 40)
    for meaning in (Meaning("softmax"), Meaning("sigmoid")):
        assert_summary_accurate(summarise(logits.split(size), meaning), logits, meaning)


@pytest.mark.parametrize("size", [1, 3, 6])
def test_outputs_that_are_not_finite(summarise, size):
    values = torch.randn(6, 10)
    values[:, 0], values[:, 1] = INF, -INF
    values[0, 2] = values[5, 3] = values[:3, 4] = values[:3, 5] = INF
    values[3:, 5], values[0, 6], values[4, 7] = -INF, math.nan, math.nan
    got = summarise(values.split(size), Meaning("identity"))
    expected = exact_fields(values.double(), Meaning("identity"))
    expected[1][:2], expected[2][:2], expected[3][:2] = 0, values[0, :2], values[0, :2]
    torch.testing.assert_close(got, [x.float() for x in expected], equal_nan=True)


@pytest.mark.parametrize("output", OUTPUTS[1:])
@pytest.mark.parametrize("classes", [5, 45])
def test_masked_classes_and_spoilt_rows(summarise, output, classes):
    values, meaning = torch.randn(6, 20, classes), Meaning(output)
    values[..., 0] = values[..., -1] = values[2, 11] = -INF
    values[4, 3, 2], values[1, 7, 1] = math.nan, INF
    got = summarise(values.split(4), meaning)
    expected = exact_fields(exact_samples(values, meaning), meaning)
    torch.testing.assert_close(got, [x.float() for x in expected], equal_nan=True)
    assert not torch.stack(got[:4])[:, 0, [0, -1]].any()


@pytest.mark.parametrize("output", OUTPUTS)
def test_many_chunks_lose_nothing(summarise, output):
    meaning, values = Meaning(output), 3 + torch.randn(40_000, 1, 3) / 100
    mean, std, *_ = summarise(values.split(40), meaning)
    exact = exact_samples(values, meaning)
    torch.testing.assert_close(mean, exact.mean(0).float(), rtol=1.2e-7, atol=0)
    torch.testing.assert_close(std, exact.std(0, correction=0).float(), rtol=1e-6, atol=0)


def test_each_output_takes_the_kernel_or_torch_by_itself():
    outputs = [torch.randn(6, 4, 3).double(), torch.randn(6), torch.randn(6, 0, 3)]
    meanings = [Meaning("softmax"), Meaning("identity"), Meaning("sigmoid")]
    chunks = zip(*(x.split(4) for x in outputs))
    wide, scalar, empty = summary.summarise(chunks, meanings, Request(6, Z, False))
    torch.testing.assert_close(wide, exact_fields(outputs[0].softmax(-1), meanings[0]))
    assert_summary_accurate(scalar, outputs[1], meanings[1])
    assert [x.shape for x in empty] == [(0, 3)] * 6


def test_chunks_must_fit_the_request(summarise):
    meaning = Meaning("identity")
    with pytest.raises(ValueError, match="got 3 samples; expected 5"):
        summarise([torch.ones(3, 2)], meaning, samples=5)
    with pytest.raises(ValueError, match="more than the 5 samples"):
        summarise([torch.ones(6, 2)], meaning, samples=5)
    with pytest.raises(ValueError, match=r"\(2,\) in one sample, and \(3,\)"):
        summarise([torch.ones(1, 2), torch.ones(1, 3)], meaning)
