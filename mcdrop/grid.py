"""Predictions at several T and p, from one run of what precedes the first dropout."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from . import network, ops
from .chain import Tensors, parse, run_steps
from .collector import Collector
from .masks import Masks
from .moments import Outcome, Sampling
from .prediction import Prediction


def _hand_over(collector: Collector, cells: list[list[Tensor]], settled: Sampling) -> list[Tensor]:
    collector.predictions += [Prediction(*cell) for cell in cells]
    collector.output, collector.class_axis = settled.output or "identity", settled.axis
    return cells[-1]


def of_chain(
    x: Tensor,
    tensors: Tensors,
    own_text: str,
    fused: bool,
    masks: Masks,
    sampling: Sampling,
    collector: Collector,
) -> list[Tensor]:
    grid = collector.grid
    chains = [parse(own_text).with_rates(p) for _, p in grid]
    settled = ops.plan_of(x, tensors, chains[0].text(), fused, sampling).shapes.sampling
    once, _, count = chains[0].split()
    with torch.autocast(x.device.type, enabled=False):
        x = run_steps(x.movedim(once.unit_axis, -1), once, tensors).movedim(-1, once.unit_axis)
    results = []
    for (samples, _), chain in zip(grid, chains):
        text = chain._replace(steps=chain.steps[len(once.steps) :]).text()
        results.append(
            ops.run(x, tensors[count:], text, fused, masks, sampling._replace(samples=samples))
        )
    return _hand_over(collector, results, settled)


def of_network(
    request: network.Request,
    tensors: Sequence[Tensor],
    masks: Masks,
    sampling: Sampling,
    collector: Collector,
) -> tuple[list[Tensor], Outcome]:
    grid = collector.grid
    with network.opened(dataclasses.replace(request, p=grid[0][1]), tensors, masks) as opened:
        opened.start(sampling)
        results = []
        for samples, p in grid:
            opened.p = p
            results.append(opened.summarise(opened.draw(range(1)), samples))
        return _hand_over(collector, results, opened.sampling), opened.outcome
