"""One pass over a data set, in one process or shared among several."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..core.checks import checked_seed
from .batches import Inputs, Picker, check_collated, count_rows, on_device
from .loaders import Loaded, Share
from .ranks import gathered, place


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    targets: Any
    seed: int
    row_offset: int


class Part(NamedTuple):
    """What became of one batch."""

    value: Any
    rows: int
    """The length of its first input."""
    indices: Tensor | None
    """Of its examples in the data set."""
    is_one_item: bool
    """Whether it is an item of the data set as it came, which may have no axis of rows."""


class DatasetPass:
    """Under torchrun every rank must make one and run it, at the same points."""

    def __init__(self, model: nn.Module, loader: Any, inputs: Inputs, seed: int | None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}; expected an nn.Module")
        # DistributedDataParallel's forward would wait for ranks that have run out of batches.
        self.model = (
            model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        )
        self._picker, self._is_told = Picker(self.model, inputs), inputs is not None
        self._rank, self._world = place()
        self.seed = self.agreed(
            int(torch.randint(1 << 62, ())) if seed is None else checked_seed(seed)
        )
        self._share = Share(loader, self._rank, self._world)
        self.examples = self._share.examples
        """How many there are, if that is known beforehand."""

    def agreed(self, value: Any) -> Any:
        """The first rank's."""
        return gathered(value, self._world)[0]

    @property
    def has_lost_indices(self) -> bool:
        return self._share.has_lost_indices

    def shows(self, progress: bool) -> bool:
        return progress and self._rank == 0

    def _part(self, loaded: Loaded, work: Callable[[Batch], Any]) -> Part:
        if self._share.collates_by_hand and not self._is_told and loaded.indices is not None:
            check_collated(loaded.batch, len(loaded.indices))
        args, kwargs, targets = self._picker(loaded.batch)
        device = next(self.model.parameters(), torch.empty(0)).device
        args, kwargs = on_device((args, kwargs), device)
        rows = count_rows((args, kwargs))
        value = work(Batch(args, kwargs, targets, self.seed, loaded.row_offset))
        return Part(value, rows, loaded.indices, self._share.is_unbatched)

    @torch.no_grad()
    def run(self, work: Callable[[Batch], Any], progress: bool) -> list[Part]:
        """What `work` gives for each batch, in order, whichever rank it ran on."""
        share, is_quiet = self._share, not self.shows(progress)
        bar = tqdm(iter(share), "mcdrop", share.batches, unit="batch", disable=is_quiet)
        own = [self._part(loaded, work) for loaded in bar]
        turns = itertools.zip_longest(*gathered(own, self._world))
        parts = [part for turn in turns for part in turn if part is not None]
        if not parts:
            raise ValueError("the loader gave no batch")
        return parts if share.follows_sampler else [part._replace(indices=None) for part in parts]
