"""A call's random draws: the mask rule of csrc/philox.h, and noise that follows the same seed."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import private
from .checks import checked_seed
from .layout import Layout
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


def seed_tensor(seed: int | None, device: torch.device | None) -> Tensor:
    """Without a seed, torch's generator gives one."""
    if seed is None:
        return torch.randint(-(1 << 63), (1 << 63) - 1, (), device=device)
    return torch.full((), checked_seed(seed), dtype=torch.int64, device=device)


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
    seed: Tensor,
    site: int,
    rate: float,
    starts: list[int],
    shape: list[int],
    row_indices: Tensor | None = None,
) -> Tensor:
    """Mask words, `[samples, rows, words in a row]`, from the sample and the row in `starts`."""
    sample, row, index = (
        torch.arange(start, start + size, device=seed.device)
        for start, size in zip([*starts, 0], shape)
    )
    row = row if row_indices is None else row_indices.long() + starts[1]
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


def _unpacked(words: Tensor, axis: int, width: int) -> Tensor:
    """Booleans for `width` units, in place of the words on that axis from the end."""
    shifts = torch.arange(min(width, WORD_UNITS), dtype=torch.int32, device=words.device)
    bits = words.contiguous().unsqueeze(axis) & (1 << shifts).view(-1, *[1] * (-1 - axis))
    return bits.bool().flatten(axis - 1, axis).narrow(axis, 0, width)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _empty_masks(
    seed: Tensor, rate: float, starts: list[int], stride: int, shape: list[int], unpacked: bool
) -> Tensor:
    if unpacked:
        return seed.new_empty(size=shape, dtype=torch.bool)
    return seed.new_empty(size=[*shape[:4], -(-shape[4] // WORD_UNITS)], dtype=torch.int32)


def _masks_by_rule(
    seed: Tensor,
    rate: float,
    starts: list[int],
    stride: int,
    shape: list[int],
    unpacked: bool,
    row_indices: Tensor | None = None,
) -> Tensor:
    (sample, site, row), (samples, sites, rows, positions, width) = starts, shape
    count = -(-width // WORD_UNITS)
    sizes = [samples, rows, positions * count]
    each = [
        words_by_rule(seed, site + i * stride, rate, [sample, row], sizes, row_indices)
        for i in range(sites)
    ]
    words = torch.stack(each, 1) if each else seed.new_empty(0, dtype=torch.int32)
    words = words.view(*shape[:4], count)
    return _unpacked(words, -1, width).contiguous() if unpacked else words


def _masks(
    seed: Tensor,
    rate: float,
    starts: list[int],
    stride: int,
    shape: list[int],
    unpacked: bool,
    row_indices: Tensor | None = None,
) -> Tensor:
    """Of `shape`, which is `[samples, sites, rows, positions, units]`.

    `starts` has the first of each of the first three, and the sites are `stride` apart. Unless
    `unpacked`, there are words in place of units, whose spare bits mean nothing.
    """
    device = seed.device
    if device_obstacle(device) or 0 in shape:
        return _masks_by_rule(seed, rate, starts, stride, shape, unpacked, row_indices)
    masks = _empty_masks(seed, rate, starts, stride, shape, unpacked)
    addresses = seed.data_ptr(), masks.data_ptr(), _address(row_indices)
    job = _native.MaskJob(rate, starts, stride, shape, unpacked, *addresses)
    if seed.is_cpu:
        job.run_cpu(torch.get_num_threads())
    else:
        job.run_cuda(device.index, stream_of(device))
    return masks


# An operator, since under torch.func's transforms no tensor has an address.
_library = torch.library.Library("mcdrop", "FRAGMENT")
_library.define(
    "masks(Tensor seed, float rate, SymInt[] starts, int stride, SymInt[] shape, bool unpacked) "
    "-> Tensor"
)
_library.impl("masks", _masks, "CompositeExplicitAutograd")
torch.library.register_fake("mcdrop::masks", _empty_masks, lib=_library)

Select = Callable[[Tensor], Tensor]


@functools.lru_cache(maxsize=1024)
def _geometry(layout: Layout, shape: tuple[int, ...]) -> tuple[int, int, int, bool]:
    return *layout.sizes(shape), layout.is_in_order(shape)


class Masks(NamedTuple):
    """The draws of one call."""

    seed: Tensor
    """On a device, so that a compiled or captured call can draw a new one each time."""
    row_offset: int = 0
    shared: bool = False
    by_rule: bool = False
    """Draws masks in PyTorch even where a kernel could."""
    first_sample: int = 0
    """The number in the mask rule of what a route calls sample 0."""
    row_indices: Tensor | None = None
    """If a route takes only some rows of a batch, their indices in it, to which `row_offset` adds.

    They are contiguous int32, on the seed's device, with one for each row that the route takes.
    """

    def on(self, device: torch.device) -> "Masks":
        if self.seed.device == device:
            return self
        indices = None if self.row_indices is None else self.row_indices.to(device)
        return self._replace(seed=self.seed.to(device), row_indices=indices)

    def of_rows(self, rows: range) -> "Masks":
        """For a route that takes only those."""
        if self.row_indices is None:
            return self._replace(row_offset=self.row_offset + rows.start)
        return self._replace(row_indices=self.row_indices[rows.start : rows.stop])

    def indices_address(self, rows: int) -> int:
        """Of `row_indices`, for a kernel that reads so many. Zero if there are none."""
        if self.row_indices is None:
            return 0
        if len(self.row_indices) != rows:
            raise ValueError(f"there are {len(self.row_indices)} row indices for {rows} rows")
        return self.row_indices.data_ptr()

    def _rows(self, layout: Layout, rows: int) -> tuple[int, int]:
        """The first row that needs draws of its own, and how many do."""
        if self.shared or not layout.has_examples:
            return 0, 1
        check_rows(self.row_offset, rows)
        return self.row_offset, rows

    def keep(
        self,
        site: int,
        rate: float,
        samples: range,
        shape: Sequence[int],
        layout: Layout,
        select: Select | None = None,
    ) -> Tensor:
        """Which units stay, as booleans `[len(samples), *shape]` that are only to be read.

        `select` takes a part of them while they are still words, `[len(samples), *layout.merged(
        shape)]` with words in place of units. It must leave that axis whole, and as far from the
        last. The result then has the shape of that part.
        """
        return self._keep(range(site, site + 1), rate, samples, shape, layout, (), select)

    def keep_stacked(
        self, sites: range, rate: float, samples: range, shape: Sequence[int], layout: Layout
    ) -> Tensor:
        """The same for each of several sites, `[len(samples), len(sites), *shape]`."""
        return self._keep(sites, rate, samples, shape, layout, (len(sites),), None)

    def _keep(
        self,
        sites: range,
        rate: float,
        samples: range,
        shape: Sequence[int],
        layout: Layout,
        site_axis: tuple[int, ...],
        select: Select | None,
    ) -> Tensor:
        # The operator takes longer than a small mask does, and a symbolic size has no hash.
        is_plain = not (private.is_traced() or private.is_transforming())
        geometry = _geometry if is_plain else _geometry.__wrapped__
        rows, positions, width, is_in_order = geometry(layout, tuple(shape))
        first_row, own_rows = self._rows(layout, rows)
        draw = _masks_by_rule if self.by_rule else _masks if is_plain else torch.ops.mcdrop.masks
        starts = [self.first_sample + samples.start, sites.start, first_row]
        unpacked = is_in_order and not select
        sizes = [len(samples), len(sites), own_rows, positions, width]
        is_indexed = layout.has_examples and not self.shared and self.indices_address(rows)
        indices = [self.row_indices] if is_indexed else []
        masks: Tensor = draw(self.seed, rate, starts, sites.step, sizes, unpacked, *indices)
        if own_rows != rows:
            masks = masks.expand(-1, -1, rows, -1, -1)
        if not unpacked:
            # Words are put in order before they become bits, which are 32 times as many.
            words = layout.join(masks if site_axis else masks[:, 0], shape)
            masks = _unpacked(select(words) if select else words, layout.unit_axis, width)
        if select:
            span = layout.unit_span
            return masks if span == 1 else torch.unflatten(masks, -1, shape[-span:])
        return masks.reshape(len(samples), *site_axis, *shape)

    def seed_for(self, *numbers: int) -> int:
        """A seed for some other generator, which differs for any other `numbers`."""
        text = repr((int(self.seed), *numbers)).encode()
        return int.from_bytes(hashlib.blake2b(text, digest_size=7).digest(), "little")

    def noise(
        self, site: int, normal: bool, samples: range, like: Tensor, layout: Layout
    ) -> Tensor:
        """Standard normal or uniform draws, `[len(samples), *like.shape]`."""
        rows, positions, width = layout.sizes(like.shape)
        first_row, own_rows = self._rows(layout, rows)
        assert self.row_indices is None, "a row's noise depends on the rows before it"
        first = self.first_sample
        generator, draw = torch.Generator(like.device), torch.randn if normal else torch.rand
        options = {"dtype": torch.float32, "device": like.device}
        draws = [
            draw(own_rows, positions, width, generator=generator.manual_seed(seed), **options)  # type: ignore[call-overload]
            for seed in (self.seed_for(site, first + sample, first_row) for sample in samples)
        ]
        values = layout.join(torch.stack(draws).expand(-1, rows, -1, -1), like.shape)
        values = values.reshape(len(samples), *like.shape).to(like.dtype).contiguous()
        # Rounding to 16 bits could give 1, which a uniform draw never is.
        return values if normal else values.clamp_max(1 - torch.finfo(like.dtype).eps / 2)
