"""Takes a loader's batches in a known order, and says which examples each one holds."""

import copy
import itertools
import numbers
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.utils import data

from .batches import count_rows
from .ranks import gathered

BATCH_SIZE = 32
"""For a tensor or a data set that stands in for a loader."""


class Loaded(NamedTuple):
    batch: Any
    row_offset: int
    """The number of examples before it."""
    indices: Tensor | None
    """Those that the sampler gave for it, if they are integers."""


def as_loader(source: Any) -> Iterable[Any]:
    if isinstance(source, Tensor | numpy.ndarray):
        return data.DataLoader(source, BATCH_SIZE)  # type: ignore[arg-type]
    has_examples = hasattr(source, "__getitems__") or (
        hasattr(source, "__getitem__") and not isinstance(source, Iterable)
    )
    if has_examples or isinstance(source, data.Dataset):
        return data.DataLoader(source, BATCH_SIZE)
    if not isinstance(source, Iterable) or isinstance(source, str | dict):
        raise TypeError(
            f"loader is a {type(source).__name__}; expected a DataLoader, a list of batches, a "
            "Dataset or a tensor"
        )
    if isinstance(source, data.DataLoader) and not issubclass(type(source), data.DataLoader):
        return _unwrapped(source)
    return source


def _unwrapped(wrapper: Any) -> Iterable[Any]:
    """The loader inside a wrapper that only claims its class, as accelerate's does."""
    if isinstance(wrapper.dataset, data.IterableDataset):
        return wrapper  # type: ignore[no-any-return]
    inner = [x for x in vars(wrapper).values() if issubclass(type(x), data.DataLoader)]
    return inner[0] if len(inner) == 1 else wrapper  # type: ignore[no-any-return]


def _in_order(sampler: Any, size: int) -> Iterable[Any]:
    """Without the shuffling, sharding and dropping of torch's own samplers."""
    if type(sampler) is data.BatchSampler:
        keys = _in_order(sampler.sampler, size)
        return data.BatchSampler(keys, sampler.batch_size, drop_last=False)
    if hasattr(sampler, "process_index") and hasattr(sampler, "batch_sampler"):
        return _in_order(sampler.batch_sampler, size)  # accelerate's shard of another sampler
    if type(sampler) is data.SubsetRandomSampler:
        return sampler.indices
    is_shuffle = type(sampler) is data.RandomSampler and not sampler.replacement
    if (is_shuffle and len(sampler) == size) or isinstance(sampler, data.DistributedSampler):
        return range(size)
    return sampler  # type: ignore[no-any-return]


def _is_index(key: Any) -> bool:
    return isinstance(key, numbers.Integral) or (isinstance(key, Tensor) and key.dim() == 0)


def _listed(keys: Any) -> list[Any]:
    """The keys of one batch, which is a single key if the loader does not collate."""
    is_many = isinstance(keys, Iterable) and not isinstance(keys, str) and not _is_index(keys)
    return list(keys) if is_many else [keys]


def _indices(keys: Any) -> Tensor | None:
    own = _listed(keys)
    return torch.tensor(list(map(int, own))) if all(map(_is_index, own)) else None


class _WatchedSampler:
    def __init__(self, keys: list[Any]) -> None:
        self.keys, self.is_used = keys, False

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[Any]:
        self.is_used = True
        return iter(self.keys)


class Share:
    """One rank's batches. Every rank must make its own at the same point."""

    def __init__(self, source: Any, rank: int, world: int) -> None:
        loader: Any = as_loader(source)
        self._loader, self._rank, self._world = loader, rank, world
        is_torch = issubclass(kind := type(loader), data.DataLoader)
        self.collates_by_hand = is_torch and loader.collate_fn not in (
            data.default_collate,
            data.default_convert,
        )
        self._keys: list[Any] | None = None
        """For each batch of all ranks."""
        if is_torch and not isinstance(loader.dataset, data.IterableDataset):
            self._sampler_name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            size = len(loader.dataset) if isinstance(loader.dataset, Sized) else 0
            keys = list(_in_order(getattr(loader, self._sampler_name), size))
            self._keys = gathered(keys, world)[0]
        self._is_plain = self._keys is not None and kind.__iter__ is data.DataLoader.__iter__
        self.follows_sampler = self._is_plain
        """Whether the batches were those of their `indices`. A subclass shows that by its end."""
        self.is_unbatched = bool(self._keys) and all(map(_is_index, self._keys or ()))
        """Whether each batch is one item of the data set."""

    @property
    def has_lost_indices(self) -> bool:
        """After a pass: whether the data set has indices, and the batches' are not known."""
        return self._keys is not None and not self.follows_sampler

    @property
    def examples(self) -> int | None:
        """Of all ranks, if that is known beforehand."""
        if self._keys is None or not self._is_plain or self.is_unbatched:
            return None
        return sum(len(_listed(keys)) for keys in self._keys)

    @property
    def batches(self) -> int | None:
        known = self._loader if self._keys is None else self._keys
        is_known = isinstance(known, list | tuple)
        return len(range(self._rank, len(known), self._world)) if is_known else None

    def _with_sampler(self, sampler: Iterable[Any]) -> Any:
        """A copy keeps the class and the generator. DataLoader refuses to have these set."""
        own = copy.copy(self._loader)
        vars(own).update({self._sampler_name: sampler}, persistent_workers=False, in_order=True)
        return own

    def _counted(self, batches: Iterable[Any], keys: list[Any]) -> Iterator[Loaded]:
        """Every rank loads all of them, to count the rows before its own."""
        offset, count = 0, 0
        for count, batch in enumerate(batches, 1):
            if (count - 1) % self._world == self._rank:
                yield Loaded(
                    batch, offset, _indices(keys[count - 1]) if count <= len(keys) else None
                )
            offset += count_rows(batch)
        self.follows_sampler = count == len(keys)

    def __iter__(self) -> Iterator[Loaded]:
        if self._keys is None:
            yield from self._counted(self._loader, [])
        elif not self._is_plain or self.is_unbatched:
            sampler = _WatchedSampler(self._keys)
            yield from self._counted(self._with_sampler(sampler), self._keys)
            self.follows_sampler &= sampler.is_used
        else:
            own = slice(self._rank, None, self._world)
            offsets = [0, *itertools.accumulate(len(_listed(keys)) for keys in self._keys)]
            loader = self._with_sampler(self._keys[own])
            yield from map(Loaded, loader, offsets[own], map(_indices, self._keys[own]))
