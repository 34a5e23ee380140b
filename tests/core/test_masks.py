"""The mask rule, and the kernels' masks as read from a head that passes them through."""

import itertools
import math

import pytest
import torch
from cases import sequential
from torch import nn

from mcdrop import FusedMCHead
from mcdrop.core import masks
from mcdrop.core.layout import Layout

# Counter, key and output, as published with Random123 by D. E. Shaw Research.
KNOWN_ANSWERS = [
    ([0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def philox(counter, key):
    return [int(word) for word in masks.philox(torch.tensor(counter), torch.tensor(key))]


def kernel_masks(device, rates, shape, samples, **call):
    """Which units survive all of `rates`, and the head's outputs for an input of ones."""
    module = sequential(shape[-1], *rates, shape[-1], bias=False).to(device).requires_grad_(False)
    nn.init.eye_(module[-1].weight)
    head = FusedMCHead(module, output="identity", shared_masks=call.pop("shared_masks", False))
    values = head.sample(torch.ones(shape, device=device), samples=samples, **call).cpu()
    return values > 0.5, values


@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN_ANSWERS)
def test_philox_known_answers(counter, key, expected):
    signed = (key[0] | key[1] << 32) - (key[1] >> 31 << 64)
    assert philox(counter, signed) == expected


def test_the_kernel_gives_a_known_answer(device):
    # At p = 0.5 the first mask word is the first word of Philox, here at counter and key zero.
    kept = kernel_masks(device, [0.5], (1, 32), 2, seed=0)[0][0, 0]
    assert sum(int(bit) << unit for unit, bit in enumerate(kept)) == KNOWN_ANSWERS[0][2][0]


@pytest.mark.parametrize("rate", [0.5, 0.1, 0.75, 0.3, 2**-4 + 2**-16])
def test_a_unit_stays_when_its_draw_reaches_the_threshold(device, rate):
    seed, offset, shape = -0x123456789ABCDEF, 11, (2, 3, 40)
    expected = torch.zeros(2, *shape, dtype=torch.bool)
    for sample, row, position, word in itertools.product(range(2), range(2), range(3), range(2)):
        counters = [[position * 2 + word, sample, row + offset, quarter] for quarter in range(4)]
        planes = [plane for counter in counters for plane in philox(counter, seed)]
        for unit in range(32 * word, min(40, 32 * word + 32)):
            draw = sum((plane >> unit % 32 & 1) << 15 - bit for bit, plane in enumerate(planes))
            expected[sample, row, position, unit] = draw >= round(rate * 65536)
    for by_rule in (False, True):
        drawn = masks.Masks(torch.tensor(seed, device=device), offset, by_rule=by_rule)
        assert torch.equal(drawn.keep(0, rate, range(2), shape, Layout()).cpu(), expected)
    assert torch.equal(
        kernel_masks(device, [rate], shape, 2, seed=seed, row_offset=offset)[0], expected
    )


@pytest.mark.parametrize("rate", [2**-16, 0.001, 0.1, 0.5, 0.9, 0.999])
def test_rate_and_rescale(device, rate):
    kept, values = kernel_masks(device, [rate], (64, 128), 1000, seed=1)
    rounded = round(rate * 65536) / 65536
    error = math.sqrt(rounded * (1 - rounded) / kept.numel())
    assert abs((~kept).double().mean() - rounded) < 4 * error
    torch.testing.assert_close(
        values[kept], torch.full_like(values[kept], 1 / (1 - rounded)), rtol=2e-6, atol=0
    )


def assert_uncorrelated(a, b):
    correlation = torch.stack([a.flatten(), b.flatten()]).double().corrcoef()[0, 1]
    assert abs(correlation) < 4.5 / math.sqrt(a.numel())


@pytest.mark.parametrize("rate", [0.5, 0.2])
def test_independence(device, rate):
    shape = (40, 4, 96)
    kept = kernel_masks(device, [rate], shape, 64, seed=7)[0]
    for axis, lag in [(0, 1), (0, 16), (1, 1), (1, 8), (2, 1), (3, 1), (3, 32), (3, 64)]:
        length = kept.shape[axis] - lag
        assert_uncorrelated(kept.narrow(axis, 0, length), kept.narrow(axis, lag, length))
    for seed in (8, 7 + 2**32):
        assert_uncorrelated(kept, kernel_masks(device, [rate], shape, 64, seed=seed)[0])
    second_site = kernel_masks(device, [rate, rate], shape, 64, seed=7)[0][kept].double()
    assert abs(second_site.mean() - (1 - rate)) < 4.5 * second_site.std() / math.sqrt(
        len(second_site)
    )


def test_masks_do_not_depend_on_batches_or_on_later_samples(device):
    whole = kernel_masks(device, [0.3], (10, 70), 300, seed=5)[0]
    assert torch.equal(kernel_masks(device, [0.3], (4, 70), 20, seed=5)[0], whole[:20, :4])
    assert torch.equal(
        kernel_masks(device, [0.3], (6, 70), 300, seed=5, row_offset=4)[0], whole[:, 4:]
    )


def test_shared_masks_are_the_same_for_every_row(device):
    kept = kernel_masks(device, [0.3], (9, 70), 20, seed=5, shared_masks=True, row_offset=3)[0]
    assert torch.equal(kept, kept[:, :1].expand_as(kept))
    assert not torch.equal(kept[0], kept[1])


def test_agrees_in_distribution_with_torch_dropout(device):
    samples = 20_000
    module = sequential(20, 0.2, 30, "relu", 0.6, 4).to(device).requires_grad_(False)
    x = torch.randn(3, 20, device=device)
    ours = FusedMCHead(module, output="softmax").sample(x, samples=samples)
    theirs = module.train()(x.expand(samples, -1, -1)).softmax(-1)
    # Kolmogorov and Smirnov's two-sample test for each output, at a level of 1e-4.
    order = torch.cat([ours, theirs]).argsort(0)
    distance = torch.where(order < samples, 1, -1).cumsum(0).abs().max() / samples
    assert distance < math.sqrt(-math.log(1e-4 / 2) / samples)


LAYOUTS = [
    ((5, 7), Layout()),
    ((3, 1, 100), Layout()),
    ((67, 9, 33), Layout()),
    ((4, 3, 40), Layout(row_axis=1)),
    ((2, 35, 3, 5), Layout(unit_axis=-3)),
    ((2, 3, 5, 9), Layout(unit_span=2)),
    ((6, 64), Layout(row_axis=None, has_examples=False)),
    ((0, 5), Layout()),
]


def keep_by_definition(drawn, site, rate, samples, shape, layout):
    rows, positions, width = layout.sizes(shape)
    index = torch.arange(positions)[:, None] * -(-width // 32) + torch.arange(width) // 32
    row = (torch.arange(rows) + drawn.row_offset) * (layout.has_examples and not drawn.shared)
    counter = [index, torch.tensor(samples)[:, None, None, None], row[:, None, None]]
    draws = 0
    for quarter in range(4):
        for plane in masks.philox([*counter, torch.tensor(4 * site + quarter)], drawn.seed.cpu()):
            draws = 2 * draws + (plane >> torch.arange(width) % 32 & 1)
    return layout.join(draws >= round(rate * 65536), shape).reshape(len(samples), *shape)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("shape", "layout"), LAYOUTS, ids=str)
def test_stacked_sites(device, shape, layout, shared):
    drawn = masks.Masks(torch.tensor(-5, device=device), 2**32 - 70, shared)
    for sites in (range(3, 10, 3), range(2**30 - 1, 0, -(2**29))):
        arguments = masks.rounded(0.3), range(2, 5), shape, layout
        expected = torch.stack([keep_by_definition(drawn, site, *arguments) for site in sites], 1)
        for one in (drawn, drawn._replace(by_rule=True)):
            assert torch.equal(one.keep_stacked(sites, *arguments).cpu(), expected)
            assert torch.equal(one.keep(sites[1], *arguments).cpu(), expected[:, 1])
    assert drawn.keep_stacked(range(0), *arguments).shape == (3, 0, *shape)


@pytest.mark.parametrize(("shape", "layout"), LAYOUTS, ids=str)
def test_a_selection_is_that_of_the_whole_mask(device, shape, layout):
    drawn, arguments = (
        masks.Masks(torch.tensor(9, device=device)),
        (1, 0.25, range(4), shape, layout),
    )
    whole = drawn.keep(*arguments)
    assert torch.equal(drawn.keep(*arguments, lambda words: words[:, 1:]), whole[:, 1:])
    if shape[0]:
        assert torch.equal(drawn.keep(*arguments, lambda words: words[:, -1]), whole[:, -1])


def test_threads_share_a_mask(threads):
    drawn, arguments = masks.Masks(torch.tensor(3)), (0, 0.125, range(7), (101, 5, 37), Layout())
    expected = keep_by_definition(drawn, *arguments)
    threads(3)
    assert torch.equal(drawn.keep(*arguments), expected)
    assert torch.equal(drawn.keep(*arguments, lambda words: words), expected)


@pytest.mark.parametrize("by_rule", [False, True])
def test_some_rows_from_a_later_sample(device, by_rule):
    seed, rows = torch.tensor(3, device=device), torch.tensor([8, 0, 5], device=device)
    whole = masks.Masks(seed, 40, by_rule=True).keep(2, 0.25, range(9), (9, 2, 75), Layout())
    some = masks.Masks(seed, 40, by_rule=by_rule, first_sample=5, row_indices=rows.int())
    assert torch.equal(some.keep(2, 0.25, range(1, 4), (3, 2, 75), Layout()), whole[6:, rows])
    with pytest.raises(ValueError, match="3 row indices for 4 rows"):
        some.keep(2, 0.25, range(1), (4, 75), Layout())
