"""Residual steps and sampled operands, on both routes and in PyTorch."""

import pytest
import torch
from cases import DTYPES
from hypothesis import given, settings
from hypothesis import strategies as st
from residuals import SEED, Blocks, ragged_blocks
from test_library import small_tiles  # noqa: F401 (a fixture)
from truth import assert_same

from mcdrop import _native
from mcdrop.core.layout import Layout
from mcdrop.core.masks import Masks
from mcdrop.graph.chain import Chain, Step, describe
from mcdrop.run import costs, kernel
from mcdrop.run.replay import chain_in_torch

BLOCK = ("fork", "layer_norm", 400, "relu", 0.2, 200, 0.1, "join")


def masks_on(device):
    return Masks(torch.tensor(SEED, device=device))


def check(blocks, dtype, device, working, instruction_set=0):
    chain, operands = blocks.build(dtype, device)
    before = [x if x is None else x.clone() for x in operands]
    for draws, first in ((True, 7), (False, 0)):
        job = blocks.job(chain, operands, draws)
        got = job.run(operands[0], operands[1:], masks_on(device), first, instruction_set)
        blocks.assert_accurate(got, operands, working, first)
    assert_same(operands, before)


@pytest.mark.parametrize("route", kernel.ROUTES)
@settings(max_examples=60)
@given(
    blocks=ragged_blocks(),
    dtype=st.sampled_from(DTYPES),
    instruction_set=st.sampled_from(range(len(_native.INSTRUCTION_SETS))),
)
@pytest.mark.usefixtures("small_tiles")
def test_ragged_blocks(monkeypatch, device, route, blocks, dtype, instruction_set):
    monkeypatch.setenv("MCDROP_ROUTE", route)
    working = torch.float32 if (route, device) == ("fused", "cpu") else dtype
    check(blocks, dtype, device, working, instruction_set)


@pytest.mark.parametrize("rows", [1, 9])
def test_threads_that_share_a_tile_keep_the_residuals_apart(threads, rows):
    threads(3)
    blocks = Blocks((rows, 200), ("add*", *BLOCK, *BLOCK), 40, True)
    check(blocks, torch.float32, "cpu", torch.float32)


@settings(max_examples=25)
@given(blocks=ragged_blocks(most_samples=5))
def test_a_chain_and_its_halves_in_torch(blocks):
    chain, operands = blocks.build(torch.float64)
    expected, samples = blocks.draws(operands, torch.float64), range(blocks.samples)
    once, rest, count = chain.split()
    halves = [once.run(operands[0], operands[1 : 1 + count]) if once.steps else operands[0]]
    for own in ((chain, operands), (rest, halves + operands[1 + count :])):
        got = chain_in_torch(*own, masks_on("cpu"), samples)
        torch.testing.assert_close(got.expand(expected.shape), expected)


@pytest.mark.parametrize("run", [kernel.chain_in_kernel, chain_in_torch])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_channels_stay_last_in_memory(run, dtype):
    blocks = Blocks((2, 3, 4, 6), ("add", 0.5, "relu", "add*"), 5, True)
    chain, operands = blocks.build(dtype)
    chain = chain._replace(layout=Layout(unit_axis=-3))
    got = run(chain, [x.movedim(-1, -3) for x in operands], masks_on("cpu"), range(5))
    assert got.dtype == dtype
    assert got.movedim(-3, -1).is_contiguous()
    blocks.assert_accurate([got.movedim(-3, -1)], operands, dtype)


def test_operands_that_have_their_channels_last_are_not_copied():
    blocks = Blocks((2, 3, 4, 6), ("add", "add*"), 5, True)
    chain, operands = blocks.build()
    chain, operands = (
        chain._replace(layout=Layout(unit_axis=-3)),
        [x.movedim(-1, -3) for x in operands],
    )
    read = blocks.job(chain, operands, True).operands(operands[0], operands[1:])
    assert [x.data_ptr() for x in read] == [x.data_ptr() for x in operands]


@pytest.mark.parametrize(
    ("steps", "shapes", "sampled", "message"),
    [
        (["join"], [(2, 4)], (), "a join of 4 features follows no fork"),
        (["fork", "linear", "join"], [(2, 4), (3, 4), (3,)], (), "follows a fork of 4"),
        (["add"], [(2, 4), (4,)], (), r"an add gets .* \(4,\), but the values .* \(2, 4\)"),
        (["add"], [(5, 2, 4), (6, 2, 4)], (0, 1), "different numbers of samples"),
        (["relu"], [(6, 2, 4)], (0,), "5 samples are wanted, but an operand has 6"),
        (["linear"], [(2, 4), (5, 3, 4), (3,)], (1,), "operand 1 of the chain cannot have"),
    ],
)
def test_operands_that_do_not_fit(steps, shapes, sampled, message):
    chain = Chain(tuple(map(Step, steps)), Layout(), sampled)
    with pytest.raises(ValueError, match=message):
        kernel.chain_in_kernel(chain, list(map(torch.zeros, shapes)), masks_on("cpu"), range(5))


def test_too_many_adds_are_an_obstacle():
    chain = Chain((Step("add"),) * (_native.MAX_ADDENDS + 1), Layout())
    assert "the head has 9" in kernel.obstacle(chain, torch.float32, torch.device("cpu"))


@pytest.mark.parametrize(
    ("width", "parts", "instances", "expected"),
    [
        (768, (768,), 240, False),
        (96, (288,), 9600, False),
        (96, ("fork", 384, "relu", 0.1, 96, 0.1, "join", "layer_norm"), 9600, True),
        (200, BLOCK, 100, True),
    ],
)
def test_a_lone_product_is_left_to_torch(width, parts, instances, expected):
    chain, operands = Blocks((1, width), parts, 1, True).build()
    x, *tensors = [x if x is None else describe(x) for x in operands]
    assert costs.prefers_kernel(chain, chain.widths(x, tensors), instances, *x[1:3]) == expected
