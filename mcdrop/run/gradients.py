"""A graph's backward, which draws the samples again from the seed, a chunk at a time."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import moments, private
from ..core.masks import Masks
from ..core.meaning import result_dtype
from ..core.moments import Request, Results
from .plan import Plan
from .replay import values_of


def gradients_of(
    plan: Plan,
    constants: Sequence[Any],
    wanted: Sequence[int],
    masks: Masks,
    request: Request,
    results: Results,
    grads: Results,
) -> list[Tensor]:
    """Those of the constants at the `wanted` places."""
    if not torch.is_grad_enabled():  # no second derivative is wanted
        given = list(constants), results, grads
        constants, results, grads = private.tree_map_only(Tensor, Tensor.detach, given)
    replay, meanings = plan.replay, plan.graph.meanings
    read = {x for node in replay.nodes for x in node.inputs} | set(plan.graph.outputs)
    made = {x for node in replay.once for x in node.results}
    varied = [x for x in (*(~index for index in wanted), *sorted(made)) if x in read]

    def start(*tensors: Tensor) -> list[Tensor]:
        changed = dict(zip(wanted, tensors))
        values = replay.start([changed.get(index, x) for index, x in enumerate(constants)])
        return [values[x] for x in varied]

    def draw(samples: range, *tensors: Tensor) -> list[Tensor]:
        outputs = replay.draw(shared | dict(zip(varied, tensors)), masks, samples)
        return [meaning.to_sample(x) for x, meaning in zip(outputs, meanings)]

    # oneDNN's LSTM keeps what its backward needs only if this is on outside the transform too.
    with torch.enable_grad():
        inputs, pull_start = torch.func.vjp(start, *(constants[index] for index in wanted))[:2]
        shared = values_of(constants)
        shared.update(zip(varied, inputs))
        totals = [torch.zeros_like(x, dtype=result_dtype(x.dtype)) for x in inputs]
        size = plan.replay_chunk_size(constants)
        for samples in moments.cut(range(request.samples), size):
            values, pull = torch.func.vjp(functools.partial(draw, samples), *inputs)[:2]
            by_values = [
                moments.gradient_of_draws(own, samples, meaning, request, result, grad)
                for own, meaning, result, grad in zip(values, meanings, results, grads)
            ]
            by_values = [grad.to(own.dtype) for grad, own in zip(by_values, values)]
            totals = [total + part for total, part in zip(totals, pull(by_values))]
        return list(pull_start([total.to(x.dtype) for total, x in zip(totals, inputs)]))
