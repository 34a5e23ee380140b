"""The steps kernel on a network's own tensors."""

import functools
import math

import pytest
import torch
from cases import DTYPES
from steps_cases import IMAGE, SAMPLES, StepsCase, assert_steps_accurate, channels_last, in_torch

from mcdrop import _native
from mcdrop.core.layout import Layout
from mcdrop.core.masks import Masks
from mcdrop.run import kernel, stages, steps
from mcdrop.run.kernel import steps_in_kernel

EVERY_STEP = "batch_norm", "gelu", 0.1, "fork", "add*", "layer_norm", "add", 0.5, "join", "tanh"
BLOCK = "batch_norm", "relu", "add*", 0.3


@pytest.fixture(params=[*_native.INSTRUCTION_SETS, pytest.param("cuda", marks=pytest.mark.cuda)])
def target(request, monkeypatch):
    """A device, on which the kernel is forced to one instruction set."""
    if request.param == "cuda":
        return "cuda"
    index = _native.INSTRUCTION_SETS.index(request.param)
    take = functools.partialmethod(steps.StepsJob.take, instruction_set=index)
    monkeypatch.setattr(steps.StepsJob, "take", take)
    return "cpu"


def masks_on(device, **options):
    return Masks(torch.tensor(-12345, device=device), 7, **options)


def check(case, device, dtype=torch.float32, **options):
    chain, operands = case.build(dtype, device)
    masks = masks_on(device, **options)
    assert_steps_accurate(steps_in_kernel(chain, operands, masks, SAMPLES), chain, operands, masks)


@pytest.mark.parametrize("width", [1, 3, 8, 12, 20, 33, 64, 100, 1030, 17001])
@pytest.mark.parametrize("sampled", [False, True])
def test_every_width(target, threads, width, sampled):
    threads(3)
    rows = max(1, 5000 // width)
    check(StepsCase((rows, 3, width), BLOCK, sampled), target)
    check(StepsCase((1 + rows // 9, width), EVERY_STEP, sampled), target, shared=sampled)


@pytest.mark.parametrize("rate", [2**-16, 2**-12, 2**-8, 0.05, 0.25, 0.5, 0.999])
def test_masks_follow_the_rule(target, rate):
    chain, (x,) = StepsCase((90, 7, 40), (rate,), False).build(device=target)
    masks = masks_on(target)
    got = steps_in_kernel(chain, [x.fill_(1)], masks, SAMPLES)
    assert torch.equal(got.cpu() != 0, in_torch(chain, [x], masks, SAMPLES, x.dtype) != 0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "case",
    [
        StepsCase((1, 13), EVERY_STEP, False),
        StepsCase((2, 12, 5, 7), BLOCK, layout=IMAGE),
        StepsCase((9, 4, 20), ("add", "silu", 0.2), layout=Layout(row_axis=1)),
        StepsCase((12, 2, 10), ("elu", 0.2), layout=Layout(outer=2, inner=3)),
        StepsCase((3, 4, 5, 6), ("add*", "leaky_relu", 0.2), layout=Layout(unit_span=3)),
        StepsCase((6, 40), (0.4,), False, Layout(row_axis=None, has_examples=False)),
        StepsCase((4, 9), ("hardswish",), False),
        StepsCase((4, 9), ("fork",)),
    ],
    ids=str,
)
def test_layouts_and_dtypes(target, case, dtype):
    check(case, target, dtype)


ARRANGEMENTS = {
    "channels last": channels_last,
    "some channels": lambda x: channels_last(torch.cat([x, x], -3))[..., x.shape[-3] :, :, :],
    "equal samples": lambda x: channels_last(x[:1]).expand_as(x),
    "some samples": lambda x: channels_last(x.repeat_interleave(2, 0))[::2],
    "contiguous": lambda x: x,
    "negated": lambda x: torch.complex(x, x).conj().imag,
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("in_place", [False, True])
def test_any_strides_give_channels_last(target, arrangement, in_place):
    chain, operands = StepsCase((2, 12, 9, 11), BLOCK, layout=IMAGE).build(device=target)
    for place in chain.sampled:
        operands[place] = ARRANGEMENTS[arrangement](operands[place])
    masks, before = masks_on(target), [operand.clone() for operand in operands]
    got = steps_in_kernel(chain, operands, masks, SAMPLES, in_place)
    assert_steps_accurate(got, chain, before, masks)
    assert got.flatten(0, 1).is_contiguous(memory_format=torch.channels_last)
    is_written = in_place and arrangement == "channels last"
    assert (got.data_ptr() == operands[0].data_ptr()) == is_written
    assert all(map(torch.equal, operands[is_written:], before[is_written:]))


def test_a_shared_input_is_never_written(target):
    chain, (x,) = StepsCase((4, 16), (0.5,), False).build(device=target)
    before = x.clone()
    steps_in_kernel(chain, [x], masks_on(target), range(1), in_place=True)
    assert torch.equal(x, before)


def test_an_input_may_be_its_own_addend(target):
    chain, (x, _) = StepsCase((40, 33), ("relu", 0.5, "add*", "tanh")).build(device=target)
    masks, before = masks_on(target), x.clone()
    got = steps_in_kernel(chain, [x, x], masks, SAMPLES, in_place=True)
    assert_steps_accurate(got, chain, [before, before], masks)


@pytest.mark.parametrize("instances", [7, 50])
def test_a_large_job_is_cut_into_tiles(target, monkeypatch, instances):
    monkeypatch.setattr(stages, "SHARED_VALUES", 32 * instances)
    monkeypatch.setattr(kernel, "steps_job", steps.steps_job.__wrapped__)
    check(StepsCase((4, 5, 20), (*BLOCK, "add")), target)
    check(StepsCase((4, 5, 20), BLOCK, False), target)


def test_what_is_not_finite_stays_so_and_in_its_row(target):
    for names in (("relu", 0.5), ("layer_norm", 0.5)):
        chain, operands = StepsCase((6, 12), names).build(device=target)
        operands[0][:, 1, 11], operands[0][:, 4, 0] = math.nan, math.inf
        masks = masks_on(target)
        expected = in_torch(chain, operands, masks, SAMPLES, torch.float32)
        got = steps_in_kernel(chain, operands, masks, SAMPLES).cpu()
        torch.testing.assert_close(got, expected, equal_nan=True)


def test_no_rows(target):
    chain, operands = StepsCase((0, 12, 3, 3), BLOCK, layout=IMAGE).build(device=target)
    assert steps_in_kernel(chain, operands, masks_on(target), SAMPLES).shape == (5, 0, 12, 3, 3)


def test_operands_must_fit(target):
    chain, operands = StepsCase((4, 8), BLOCK).build(device=target)
    with pytest.raises(ValueError, match="2 samples are wanted"):
        steps_in_kernel(chain, operands, masks_on(target), range(2))
    with pytest.raises(ValueError, match="an add gets"):
        steps_in_kernel(chain, [*operands[:-1], operands[-1][:, :2]], masks_on(target), SAMPLES)
    chain, operands = StepsCase((4, 8), ("maxout",)).build(device=target)
    with pytest.raises(ValueError, match="no chain with a linear or a maxout"):
        steps_in_kernel(chain, operands, masks_on(target), SAMPLES)
