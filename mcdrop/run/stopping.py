"""Early stopping: draws from a route in rounds, until each row meets the rule or the cap."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import private
from ..core.masks import Masks
from ..core.meaning import Meaning, result_dtype
from ..core.moments import Request, Results
from ..core.tolerance import Rule
from .route import GraphRoute, Route, results_of
from .subsets import Subsets


def counts_of_all(samples: Tensor, mean: Tensor, meaning: Meaning) -> Tensor:
    """Where rows stop together, their one T along the output's first axis but for the classes."""
    shape = list(mean.shape)
    if meaning.output == "softmax":
        del shape[meaning.axis]
    return samples.reshape(()).expand(shape[:1]).contiguous()


def _along(values: Tensor, axis: int | None, like: Tensor) -> Tensor:
    """One value for each row, ready to broadcast with a tensor that has its rows on that axis."""
    shape = [-1 if index == axis else 1 for index in range(like.dim())]
    return values.to(like.device, like.dtype).view(shape)


class _Total:
    """One output's moments over the rounds so far, in float64, with the rows on axis 0.

    An `axis` of None makes the whole output one row.
    """

    def __init__(self, fields: Sequence[Tensor], meaning: Meaning, axis: int | None) -> None:
        first = fields[0]
        self._meaning, self._axis, self._dtype = meaning, axis, first.dtype
        self._wide = torch.float32 if first.is_mps else torch.float64  # MPS has no float64
        # Each is a mean over samples: of the values, of their squared deviations, of the entropies.
        self._means = [x.clone() for x in self._parts(fields, None)]

    def _rows_first(self, x: Tensor) -> Tensor:
        return x[None] if self._axis is None else x.unsqueeze(0).transpose(0, self._axis + 1)

    def _as_output(self, x: Tensor) -> Tensor:
        return x[0] if self._axis is None else x.transpose(0, self._axis + 1)[0]

    def _parts(self, fields: Sequence[Tensor], rows: int | None) -> list[Tensor]:
        mean, std, *entropies = (x.to(self._wide) for x in (*fields[:2], *fields[4:]))
        parts = [mean, std.square()]
        if entropies:
            own, has_classes = entropies[0] - entropies[1], self._meaning.output == "softmax"
            parts.append(own.unsqueeze(self._meaning.axis) if has_classes else own)
        return [self._rows_first(x)[:rows] for x in parts]

    def add(self, fields: Sequence[Tensor], rows: Tensor, share: float) -> None:
        """A round's results for those rows, which are that share of their samples so far."""
        rows = rows.to(fields[0].device)
        old, new = [x[rows] for x in self._means], self._parts(fields, len(rows))
        # A value that is always infinite, as a masked logit is, has not moved.
        steps = [(b - a).where(b != a, 0) for a, b in zip(old, new)]
        merged = [a + share * step for a, step in zip(old, steps)]
        merged[0] = merged[0].where(old[0].isfinite(), old[0] + new[0])
        merged[1] += share * (1 - share) * steps[0].square()
        for total, values in zip(self._means, merged):
            total[rows] = values

    def is_open(self, rule: Rule, rows: Tensor, samples: int) -> Tensor:
        """For each of those rows."""
        mean, variance = (self._as_output(x[rows.to(x.device)]) for x in self._means[:2])
        values = self._rows_first(rule.is_open(mean, variance.sqrt(), samples, self._meaning))
        return values.reshape(len(rows), values[0].numel()).any(1).to(rows.device)

    def results(self, counts: Tensor, z: float) -> list[Tensor]:
        mean, variance, *entropies = map(self._as_output, self._means)
        std, meaning = variance.sqrt(), self._meaning
        margin = z * std / _along(counts, self._axis, std).sqrt()
        fields = [mean, std, mean + margin, mean - margin]
        if entropies:
            entropy, own, spread = meaning.entropy(mean), entropies[0], std
            if meaning.output == "softmax":
                own, spread = own.squeeze(meaning.axis), std.sum(meaning.axis)
            fields += [entropy, (entropy - own).clamp_min(0) * (spread != 0)]
        return [x.to(self._dtype, copy=True, memory_format=torch.contiguous_format) for x in fields]


def _grads_of_round(
    grads: Sequence[Tensor],
    meaning: Meaning,
    axis: int | None,
    counts: Tensor,
    samples: range,
    z: float,
) -> list[Tensor]:
    """What gives a fixed run of those samples their part in the gradient of each row's results."""
    by_mean, by_std, by_optimistic, by_pessimistic, *by_entropies = grads
    own = _along(counts, axis, by_mean)
    share = _along(counts >= samples.stop, axis, by_mean) * len(samples) / own
    by_mean = by_mean + by_optimistic + by_pessimistic
    by_std = by_std + z / own.sqrt() * (by_optimistic - by_pessimistic)
    none = torch.zeros_like(by_mean)
    for_entropies = share.squeeze(meaning.axis) if meaning.output == "softmax" else share
    return [share * by_mean, share * by_std, none, none, *(for_entropies * x for x in by_entropies)]


class _InRounds:
    """A route for one call, whose request has the cap. It remembers where each row has stopped."""

    def __init__(self, route: Route, replay: GraphRoute | None, rule: Rule) -> None:
        self._route, self._replay, self._rule = route, replay, rule
        self.meanings, self.tensors = route.meanings, route.tensors
        self.axes: Sequence[int | None] = [None] * len(self.meanings)
        """That of the rows in each output, or None if they stop together."""
        self.counts = torch.empty(0)

    def at_rate(self, rate: float) -> "_InRounds":
        replay = self._replay and self._replay.at_rate(rate)
        return _InRounds(self._route.at_rate(rate), replay, self._rule)

    @torch.no_grad()
    def run(self, tensors: Sequence[Any], masks: Masks, request: Request) -> Results:
        rule, meanings, subsets = self._rule, self.meanings, None
        judged = rule.judged(meanings)
        if self._replay:
            subsets = Subsets(self._replay.graph, self._replay.tensors, request.samples)
            self.axes = subsets.axes or self.axes

        def draw(rows: Tensor | None, samples: range) -> Results:
            own = masks._replace(first_sample=samples.start), request._replace(samples=len(samples))
            return subsets.run(rows, *own) if subsets else self._route.run(tensors, *own)

        looks = rule.looks(meanings, request.samples)
        done = next(looks)
        first = draw(None, range(done))
        totals = [_Total(*output) for output in zip(first, meanings, self.axes)]
        mean, axis = first[0][0], self.axes[0]
        rows = torch.arange(1 if axis is None else mean.shape[axis], device=mean.device)
        self.counts = counts = torch.full_like(rows, done)
        for look in looks:
            are_open = (totals[index].is_open(rule, rows, done) for index in judged)
            rows = rows[functools.reduce(operator.or_, are_open)]
            if not len(rows):
                break
            results = draw(rows if len(rows) < len(counts) else None, range(done, look))
            for total, fields in zip(totals, results):
                total.add(fields, rows, (look - done) / look)
            counts[rows] = done = look
        return [total.results(counts, request.z) for total in totals]

    def gradients(
        self,
        tensors: Sequence[Any],
        wanted: Sequence[int],
        masks: Masks,
        request: Request,
        results: Results,
        grads: Results,
    ) -> list[Tensor | None]:
        """With each row's T held fixed."""
        totals: list[Tensor | None] = [None] * len(wanted)
        for start, stop in itertools.pairwise([0, *self.counts.unique().tolist()]):
            own_grads = [
                _grads_of_round(*output, self.counts, range(start, stop), request.z)
                for output in zip(grads, self.meanings, self.axes)
            ]
            own = masks._replace(first_sample=start), request._replace(samples=stop - start)
            found = self._route.gradients(tensors, wanted, *own, results, own_grads)
            for index, (total, part) in enumerate(zip(totals, found)):
                if part is not None:
                    part = part.to(result_dtype(part.dtype))
                    totals[index] = part if total is None else total + part
        return totals


def _check_values_are_known(seed: Tensor) -> None:
    is_captured = seed.is_cuda and torch.cuda.is_current_stream_capturing()
    if private.is_traced() or private.is_transforming() or seed.is_meta or is_captured:
        raise RuntimeError(
            "with a tolerance the work depends on the values, which export, CUDA graphs, "
            "torch.func and meta tensors cannot follow; set tolerance to None"
        )


def results_until(
    rule: Rule, route: Route, replay: GraphRoute | None, masks: Masks, request: Request
) -> Results:
    """Each output's fields, and after them each row's T. `replay` is the route's graph, if any."""
    _check_values_are_known(masks.seed)
    rounds = _InRounds(route, replay, rule)
    results = results_of(rounds, masks, request)
    for fields, meaning, axis in zip(results, route.meanings, rounds.axes):
        counts = rounds.counts.to(fields[0].device, copy=True)
        fields.append(counts_of_all(counts, fields[0], meaning) if axis is None else counts)
    return results
