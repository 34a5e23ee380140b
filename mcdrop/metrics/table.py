"""The plain network against each behaviour, over a grid of T and p."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..capture.bound import Bound
from ..capture.outputs import tensors_by_path
from ..collector import Collector
from ..core.checks import checked_fraction, checked_samples
from ..core.masks import Masks, rounded
from ..core.meaning import Meaning
from ..data.batches import Inputs
from ..data.passes import Batch, DatasetPass
from ..head import FusedMCHead
from ..inference import collect
from ..prediction import Prediction
from ..run.route import results_of
from ..sampler import MCDropout
from ..settings import BEHAVIORS
from .classification import average_precisions, top_k_misses
from .inputs import checked, counted, matched
from .significance import permutation_test

TOP_K = (1, 3, 5)
PRECISION, SQUARED_ERROR = "mAP", "mean squared error"


class Row(NamedTuple):
    behavior: str
    """"plain" for one pass without dropout, which has no `samples`, `p` or `p_values`."""
    samples: int | None
    p: float | None
    values: dict[str, float]
    p_values: dict[str, float]
    """Of the paired permutation test against the plain row, with no correction for their number."""


class Table(list[Row]):
    """Prints as Markdown."""

    def __str__(self) -> str:
        def cell(row: Row, name: str) -> str:
            text = format(row.values[name], ".4g" if name == SQUARED_ERROR else ".2%")
            if not row.p_values:
                return text
            chance = row.p_values[name]
            return text + (" (P<0.001)" if chance < 0.001 else f" (P={chance:.3f})")

        names = list(self[0].values)
        lines = [["behaviour", "T", "p", *names]] + [
            [row.behavior, str(row.samples or ""), str(row.p or ""), *(cell(row, n) for n in names)]
            for row in self
        ]
        widths = [max(3, *map(len, column)) for column in zip(*lines)]
        lines.insert(1, ["-" * width for width in widths])
        return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _is_regression(scores: Tensor, targets: Tensor, meaning: Meaning) -> bool:
    return meaning.output == "identity" and targets.numel() == scores.numel()


def _measure(
    scores: Tensor, targets: Tensor, meaning: Meaning, ignore_index: int | None
) -> dict[str, Tensor]:
    """One batch's share of each column. Precision needs all the scores and targets together."""
    scores, axis = checked("the model's output", scores), meaning.axis
    if meaning.output == "sigmoid":
        pair = [scores.double(), matched("targets", targets, scores.shape).double()]
        pair = [t.movedim(axis, -1).flatten(0, -2) if t.dim() > 1 else t[:, None] for t in pair]
        return {PRECISION: torch.stack(pair, -1)}
    if _is_regression(scores, targets, meaning):
        targets = matched("targets", targets, scores.shape)
        errors = (scores.double() - targets).square()
        return {SQUARED_ERROR: _by_row(errors, counted(targets, ignore_index))}
    targets = matched("targets", targets, scores.select(axis, 0).shape)
    kept = counted(targets, ignore_index)
    return {
        f"top-{k} error": _by_row(top_k_misses(scores, targets * kept, k, class_axis=axis), kept)
        for k in TOP_K
        if k < scores.shape[axis]
    }


def _by_row(values: Tensor, kept: Tensor) -> Tensor:
    """Each row's total and count. The test must swap the pixels of one image together."""
    pair = torch.stack([values.double().where(kept, 0), kept], -1)
    return pair.reshape(len(values), -1, 2).sum(1)


def _joined(parts: Iterable[dict[str, Tensor]], ignore_index: int | None) -> dict[str, Tensor]:
    """What is tested for each column. Its mean is the column's value."""
    parts = list(parts)
    columns = {name: torch.cat([part[name] for part in parts]).unbind(-1) for name in parts[0]}
    if PRECISION in columns:
        return {PRECISION: average_precisions(*columns[PRECISION], ignore_index=ignore_index)}
    if not all(counts.any() for _, counts in columns.values()):
        raise ValueError(f"targets holds nothing but the ignore_index, {ignore_index}")
    return {name: totals / counts.mean() for name, (totals, counts) in columns.items()}


def _check_unchanged(returned: Any, plain: Tensor, targets: Tensor, meaning: Meaning) -> None:
    """The table scores the head, so what the model does after it must not change the scores."""
    shape = plain.squeeze().shape
    outputs = [x for x in tensors_by_path(returned).values() if x.squeeze().shape == shape]

    def is_equivalent(output: Tensor) -> bool:
        output = output.reshape(plain.shape).double()
        if _is_regression(plain, targets, meaning):
            return torch.allclose(output, plain.double(), equal_nan=True)
        axis = 0 if meaning.output == "sigmoid" else meaning.axis
        ranked, order = plain.sort(axis)
        falls = output.gather(axis, order).diff(dim=axis) < -1e-6 * output.abs().max()
        return not (falls & (ranked.diff(dim=axis) > 0)).any()

    if outputs and not any(map(is_equivalent, outputs)):
        raise ValueError(
            "the model changes its head's output, and a table scores the head; wrap the whole "
            "model, or enough of it that the head gives the model's output"
        )


def _values(name: str, given: Any) -> list[Any]:
    values = list(given) if isinstance(given, Iterable) else [given]
    if not values:
        raise ValueError(f"{name} is empty")
    return values


def table(
    model: nn.Module,
    loader: Any,
    *,
    inputs: Inputs = None,
    samples: int | Iterable[int] = (10, 100),
    p: float | Iterable[float] = (0.1, 0.5),
    output: str | None = None,
    ignore_index: int | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Table:
    """Evaluates every behaviour at every T and p. The trunk runs once for each batch.

    Batches are those of `predict_dataset`, with their targets after the inputs or under "labels".
    A model with no head is sampled as a whole, and then needs `output`.

    Class targets give top-1, top-3 and top-5 errors, tested over examples. A sigmoid gives the mean
    average precision, tested over labels. A regression gives the mean squared error.
    """
    counts = [checked_samples(count) for count in _values("samples", samples)]
    rates = [checked_fraction("p", rate, zero_allowed=False) for rate in _values("p", p)]
    if not all(map(rounded, rates)):
        raise ValueError(f"p is {min(rates)}; expected at least 2**-16")
    dataset = DatasetPass(model, loader, inputs, seed)
    model = dataset.model
    heads = [child for child in model.modules() if isinstance(child, MCDropout)]
    if not heads:
        model = FusedMCHead(model, output=output, p=rates[0])
    elif output is not None:
        raise ValueError("output is for a model with no head, and this one's head has its own")
    grid = list(itertools.product(counts, rates))

    def visit(head: MCDropout, bound: Bound, masks: Masks) -> tuple[list[Tensor], Meaning]:
        """The scores of each cell and behaviour."""
        if len(bound.form.paths) > 1:
            raise ValueError(f"output is {head.output!r}; a table takes one output")
        assert bound.route is not None
        scores = []
        for count, rate in grid:
            results = results_of(
                bound.route.at_rate(rounded(rate)), masks, head._request(count, False)
            )
            scores += [getattr(Prediction(*results[0]), name) for name in BEHAVIORS]
        return scores, bound.form.meanings[0]

    def measure(batch: Batch) -> list[dict[str, Tensor]]:
        if batch.targets is None:
            raise ValueError(
                'a batch has no targets; expected them after the inputs, or under "labels"'
            )
        targets = checked("targets", batch.targets)
        collector = Collector(
            None, batch.seed, batch.row_offset, visit=visit, wishes={"p": rates[0]}
        )
        (_, ((scores, meaning), plain)), *others = collect(
            model, collector, batch.args, batch.kwargs
        )
        if others:
            raise ValueError(f"the model has {1 + len(others)} heads; a table takes one")
        _check_unchanged(collector.returned, plain, targets, meaning)
        return [_measure(one, targets, meaning, ignore_index) for one in (plain, *scores)]

    with torch.compiler.set_stance("force_eager"):
        batches = [part.value for part in dataset.run(measure, progress)]
    plain, *others = (_joined(parts, ignore_index) for parts in zip(*batches))

    def means(columns: dict[str, Tensor]) -> dict[str, float]:
        return {name: float(column.mean()) for name, column in columns.items()}

    rows = Table([Row("plain", None, None, means(plain), {})])
    for (cell, behavior), columns in zip(itertools.product(grid, BEHAVIORS), others):
        chances = {name: permutation_test(columns[name], plain[name]) for name in columns}
        rows.append(Row(behavior, *cell, means(columns), chances))
    return rows
