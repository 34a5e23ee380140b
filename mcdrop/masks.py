"""The mask rule of csrc/philox.h, in PyTorch. Words are 32-bit values in int64 tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

LEVELS = 1 << 16
WORD_UNITS = 32
_LOW = 0xFFFFFFFF


def threshold(rate: float) -> int:
    """A unit is dropped when its 16-bit draw is below this."""
    return min(round(rate * LEVELS), LEVELS - 1)


def philox(counter: Sequence[Tensor], key: Tensor) -> list[Tensor]:
    """Philox4x32-10 of four words that broadcast, under a 64-bit key."""
    a, b, c, d = counter
    key_low, key_high = key, key >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = ((second >> 32) ^ b ^ key_low) & _LOW, second & _LOW
        c, d = ((first >> 32) ^ d ^ key_high) & _LOW, first & _LOW
        key_low, key_high = (key_low & _LOW) + 0x9E3779B9, key_high + 0xBB67AE85
    return [a, b, c, d]


def keep(
    seed: Tensor,
    site: int,
    rate: float,
    samples: range,
    shape: Sequence[int],
    row_offset: int = 0,
    shared: bool = False,
) -> Tensor:
    """Which units stay, as `[len(samples), *shape]` booleans. A 1-D shape is one row."""
    *leading, width = shape
    rows, positions = math.prod(leading[:1]), math.prod(leading[1:])
    words = -(-width // WORD_UNITS)

    def count(first: int, last: int) -> Tensor:
        return torch.arange(first, last, device=seed.device)

    index = count(0, positions * words)
    sample = count(samples.start, samples.stop)[:, None, None]
    row = (count(0, 1) if shared else count(row_offset, row_offset + rows))[:, None]

    # From the last bit up, `kept` says whether the draw's tail is at least the threshold's.
    bound = threshold(rate)
    kept = index.new_full((len(samples), len(row), len(index)), _LOW)
    for quarter in (3, 2, 1, 0):
        if bound % (LEVELS >> 4 * quarter) == 0:
            continue
        planes = philox([index, sample, row, index.new_full((), 4 * site + quarter)], seed)
        for plane in (3, 2, 1, 0):
            bit = bound >> (15 - 4 * quarter - plane) & 1
            kept = kept & planes[plane] if bit else kept | planes[plane]

    bits = (kept[..., None] & (1 << count(0, WORD_UNITS))).bool()
    units = bits.view(len(samples), len(row), positions, words * WORD_UNITS)[..., :width]
    return units.expand(-1, rows, -1, -1).reshape(len(samples), *shape)
