"""Active learning: which examples of a pool to label next."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from . import batch_bald
from .capture.bound import Bound
from .collector import Collector
from .core import private
from .core.checks import checked_integer
from .core.masks import Masks
from .core.meaning import Meaning, dissent
from .data.batches import Inputs
from .data.passes import Batch, DatasetPass, Part
from .inference import collect
from .prediction import Prediction
from .run.route import results_of
from .sampler import MCDropout

METHODS = ("bald", "power_bald", "batch_bald", "entropy", "variation_ratio")
MOST_PROBABILITIES = 1 << 29
"""Rows × T × classes, which "batch_bald" holds all at once: 2 GiB in float32."""


def _as_classes(draws: Tensor, meaning: Meaning) -> Tensor:
    """With the classes last. Each label of a sigmoid has two."""
    if meaning.output == "sigmoid":
        return torch.stack([1 - draws, draws], -1)
    return draws.movedim(meaning.axis, -1)


def _by_example(scores: Tensor, batch: Batch) -> Tensor:
    """The mean over an example's pixels, labels or tokens, less those that are padding."""
    weights, mask = torch.ones_like(scores), batch.kwargs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 2 and mask.shape == scores.shape[:2]:
        weights = weights * (mask != 0).reshape(*mask.shape, *[1] * (scores.dim() - 2))
    scores, weights = (x.reshape(len(x), -1) for x in (scores.where(weights > 0, 0), weights))
    return scores.sum(1) / weights.sum(1).clamp_min(1)


class _Scorer:
    """Gives each row of a batch its score, or for "batch_bald" its draws."""

    def __init__(self, dataset: DatasetPass, method: str, samples: int | None) -> None:
        self._dataset, self._method, self._samples = dataset, method, samples

    def _visit(self, head: MCDropout, bound: Bound, masks: Masks) -> tuple[Tensor]:
        meaning, *others = bound.form.meanings
        if others or meaning.output == "identity":
            raise ValueError(
                f'output is {head.output!r}; acquire takes one "softmax" or "sigmoid". For a '
                "regression, rank the std that predict_dataset gives"
            )
        assert bound.route is not None
        request = head._request(self._samples, self._method in ("batch_bald", "variation_ratio"))
        result = results_of(bound.route, masks, request)[0]
        if request.draws:
            draws = _as_classes(result[0], meaning)
            return (draws if self._method == "batch_bald" else dissent(draws),)
        name = "entropy" if self._method == "entropy" else "mutual_information"
        return (getattr(Prediction(*result), name),)

    def _for_pool(self, draws: Tensor, batch: Batch) -> Tensor:
        samples, *rows, classes = draws.shape
        if any(size != 1 for size in rows[1:]):
            raise ValueError(
                f'method is "batch_bald", which takes one label for each example, and these have '
                f'{tuple(rows[1:])}; use "power_bald"'
            )
        draws = draws.reshape(samples, -1, classes).transpose(0, 1)
        examples = self._dataset.examples or batch.row_offset + len(draws)
        if examples * samples * classes > MOST_PROBABILITIES:
            raise ValueError(
                f'method is "batch_bald", which would hold {examples:,} rows × {samples} samples × '
                f"{classes} classes, and the limit is {MOST_PROBABILITIES:,}; pass a part of the "
                'pool or fewer samples, or use "power_bald"'
            )
        return batch_bald.zero_negligible_(draws.contiguous())

    def __call__(self, batch: Batch) -> Tensor:
        wishes = {"shared_masks": True} if self._method == "batch_bald" else {}
        collector = Collector(None, batch.seed, batch.row_offset, visit=self._visit, wishes=wishes)
        found = collect(self._dataset.model, collector, batch.args, batch.kwargs)
        if len(found) > 1:
            raise ValueError(f"the model has {len(found)} heads; acquire takes one")
        [(_, ((values,), _))] = found
        if self._method == "batch_bald":
            return self._for_pool(values, batch).cpu()
        return _by_example(torch.atleast_1d(values), batch).cpu()


def _indices(parts: Sequence[Part]) -> Tensor:
    """Of the scored rows. An iterable has none of its own, so its rows are counted."""
    for part in parts:
        examples = part.rows if part.indices is None else len(part.indices)
        is_whole_batch = part.is_one_item and len(part.value) == part.rows
        if len(part.value) != examples and not is_whole_batch:
            raise ValueError(
                f"the head gives {len(part.value)} rows for a batch of {examples} examples, so "
                "they have no indices; wrap the whole model, with the examples on its first axis"
            )
        if part.value.isnan().any():
            raise ValueError("the model's output holds NaN, so the examples cannot be ranked")
    known = [x.indices for x in parts if x.indices is not None and len(x.indices) == len(x.value)]
    if len(known) == len(parts):
        return torch.cat(known)
    return torch.arange(sum(len(part.value) for part in parts))


def _check_count(count: int, examples: int | None) -> None:
    if examples is not None and count > examples:
        raise ValueError(f"count is {count}, but the pool has {examples} examples")


def acquire(
    model: nn.Module,
    loader: Any,
    count: int,
    *,
    method: str = "bald",
    inputs: Inputs = None,
    seed: int | None = None,
    samples: int | None = None,
    progress: bool = True,
) -> Tensor:
    """The indices in the data set of the `count` examples to label next, the best first.

    It takes the model, the loader and the other arguments of `predict_dataset`.

    Args:
        method: "bald" ranks by the mutual information, "entropy" by that of the mean, and
            "variation_ratio" by the share of samples that vote against the majority. "power_bald"
            draws examples in proportion to their mutual information. "batch_bald" picks those
            that tell most together, from masks that all examples share.
    """
    if method not in METHODS:
        raise ValueError(f"method is {method!r}; expected one of {METHODS}")
    count = checked_integer("count", count, 1, 1 << 62)
    dataset = DatasetPass(model, loader, inputs, seed)
    _check_count(count, dataset.examples)
    with private.uncompiled():
        parts = dataset.run(_Scorer(dataset, method, samples), progress)
    if dataset.has_lost_indices:
        raise ValueError(
            "the loader does not give one batch for each of its sampler's, so the examples' "
            "indices are not known; pass a plain DataLoader or its data set"
        )
    indices, values = _indices(parts), [part.value for part in parts]
    _check_count(count, len(indices.unique()))
    generator = torch.Generator().manual_seed(dataset.seed)
    if method == "batch_bald":
        rows = batch_bald.picks(batch_bald.Pool(values), generator)
    else:
        scores = torch.cat(values).double()
        if method == "power_bald":  # a race of exponential clocks draws without replacement
            clocks = torch.empty_like(scores).exponential_(generator=generator)
            scores = scores.clamp_min(torch.finfo().tiny) / clocks
        rows = iter(scores.argsort(descending=True, stable=True).tolist())
    chosen = dict[int, None]()  # a sampler may give an example twice
    is_quiet = method != "batch_bald" or not dataset.shows(progress)
    with tqdm(desc="mcdrop", total=count, unit="pick", disable=is_quiet) as bar:
        while len(chosen) < count:
            chosen[int(indices[next(rows)])] = None
            bar.update(len(chosen) - bar.n)
    return torch.tensor(dataset.agreed(list(chosen)))
