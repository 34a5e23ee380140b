"""Predictions at several T and p, from one run of what precedes the first dropout."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from . import network, ops
from .chain import Tensors, parse, run_steps
from .masks import Masks
from .moments import Sampling

Grid = Sequence[tuple[int, float]]
"""T and p. The first p is above zero."""


def of_chain(
    x: Tensor,
    tensors: Tensors,
    own_text: str,
    fused: bool,
    masks: Masks,
    sampling: Sampling,
    grid: Grid,
) -> tuple[list[list[Tensor]], Sampling]:
    """The fields of each prediction, and the settled sampling."""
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
    return results, settled


def of_network(
    request: network.Request,
    tensors: Sequence[Tensor],
    masks: Masks,
    sampling: Sampling,
    grid: Grid,
) -> tuple[list[list[Tensor]], network.Network]:
    with network.opened(dataclasses.replace(request, p=grid[0][1]), tensors, masks) as opened:
        opened.start(sampling)
        results = []
        for samples, p in grid:
            opened.p = p
            results.append(opened.summarise(opened.draw(range(1)), samples))
        return results, opened
