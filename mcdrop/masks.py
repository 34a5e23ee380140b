"""Dropout masks: the rule of csrc/philox.h in PyTorch, and the same bits from the kernels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .native import _native, device_obstacle, stream_of

ROW_LIMIT = 1 << 32
LEVELS = 1 << 16
WORD_UNITS = 32
_LOW = 0xFFFFFFFF


def threshold(rate: float) -> int:
    """A unit is dropped when its 16-bit draw is below this."""
    return min(round(rate * LEVELS), LEVELS - 1)


def rounded(rate: float) -> float:
    return threshold(rate) / LEVELS


def check_rows(row_offset: int, rows: int) -> None:
    # A symbolic size is checked when the program runs.
    if type(rows) is int and row_offset + rows > ROW_LIMIT:
        raise ValueError(f"row_offset is {row_offset} with {rows} rows; the limit is 2**32 in all")


def philox(counter: Sequence[Tensor], key: Tensor) -> list[Tensor]:
    """Philox4x32-10 of four 32-bit words in int64 tensors that broadcast, under a 64-bit key."""
    a, b, c, d = counter
    key_low, key_high = key, key >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = ((second >> 32) ^ b ^ key_low) & _LOW, second & _LOW
        c, d = ((first >> 32) ^ d ^ key_high) & _LOW, first & _LOW
        key_low, key_high = (key_low & _LOW) + 0x9E3779B9, key_high + 0xBB67AE85
    return [a, b, c, d]


def words_by_rule(
    seed: Tensor, site: int, rate: float, starts: list[int], shape: list[int]
) -> Tensor:
    """Mask words, `[samples, rows, words in a row]`, from the sample and the row in `starts`."""
    sample, row, index = (
        torch.arange(start, start + size, device=seed.device)
        for start, size in zip([*starts, 0], shape)
    )
    # From the last bit up, `kept` says whether the draw's tail is at least the threshold's.
    bound, kept = threshold(rate), index.new_full(shape, _LOW)
    for quarter in (3, 2, 1, 0):
        if bound % (LEVELS >> 4 * quarter) == 0:
            continue
        last = index.new_full((), 4 * site + quarter)
        planes = philox([index, sample[:, None, None], row[:, None], last], seed)
        for plane in (3, 2, 1, 0):
            bit = bound >> (15 - 4 * quarter - plane) & 1
            kept = kept & planes[plane] if bit else kept | planes[plane]
    return (kept - (kept >> 31 << 32)).int()


def _words(seed: Tensor, site: int, rate: float, starts: list[int], shape: list[int]) -> Tensor:
    if device_obstacle(seed.device) or 0 in shape:
        return words_by_rule(seed, site, rate, starts, shape)
    words = seed.new_empty(shape, dtype=torch.int32)
    sizes = starts[0], shape[0], starts[1], shape[1], shape[2]
    job = _native.MaskJob(site, rate, *sizes, seed.data_ptr(), words.data_ptr())
    if seed.is_cpu:
        job.run_cpu(torch.get_num_threads())
    else:
        job.run_cuda(seed.device.index, stream_of(seed.device))
    return words


# An operator, since under torch.func's transforms no tensor has an address.
_library = torch.library.Library("mcdrop", "FRAGMENT")
_library.define(
    "mask_words(Tensor seed, int site, float rate, SymInt[] starts, SymInt[] shape) -> Tensor"
)
_library.impl("mask_words", _words, "CompositeExplicitAutograd")


def _words_fake(
    seed: Tensor, site: int, rate: float, starts: list[int], shape: list[int]
) -> Tensor:
    return seed.new_empty(shape, dtype=torch.int32)


torch.library.register_fake("mcdrop::mask_words", _words_fake, lib=_library)


class Masks(NamedTuple):
    """The masks of one call."""

    seed: Tensor
    row_offset: int = 0
    shared: bool = False
    by_rule: bool = False
    """Draws them in PyTorch even where a kernel could."""

    def keep(
        self, site: int, rate: float, samples: range, shape: Sequence[int], unit_axis: int = -1
    ) -> Tensor:
        """Which units stay, as booleans that broadcast to `[len(samples), *shape]`.

        Units run along `unit_axis`, and positions along the others but the first. A shape whose
        first axis is the units' is one row.
        """
        axis = unit_axis % len(shape)
        rows, width, inner = shape[0] if axis else 1, shape[axis], math.prod(shape[axis + 1 :])
        outer, count = math.prod(shape[1:axis]), -(-width // WORD_UNITS)
        check_rows(self.row_offset, rows)
        rows, first_row = (1, 0) if self.shared else (rows, self.row_offset)
        draw = words_by_rule if self.by_rule else torch.ops.mcdrop.mask_words
        sizes = [len(samples), rows, outer * inner * count]
        words: Tensor = draw(self.seed, site, rate, [samples.start, first_row], sizes)
        words = words.view(len(samples), rows * outer, inner, count).mT.contiguous()
        shifts = torch.arange(min(width, WORD_UNITS), dtype=torch.int32, device=words.device)
        bits = (words[..., None, :] & (1 << shifts)[:, None]).bool()
        units = bits.flatten(2, 3)[:, :, :width]
        return units.reshape(len(samples), *([rows, *shape[1:]] if axis else shape))
