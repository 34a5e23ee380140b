"""The definition of what a head computes: the module's own Python, once for each sample.

Nothing is recorded or replayed, and no kernel runs. The masks follow the rule as it is written in
PyTorch, the arithmetic is in `dtype`, and the statistics are torch's own.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .capture.bind import Knowledge, bind
from .capture.interceptor import written_by
from .capture.loop import Loop
from .capture.outputs import in_form_of, map_tensors
from .capture.passes import Arguments, ModuleCall
from .core import private
from .core.meaning import Meaning
from .core.tolerance import Rule
from .graph import functions
from .graph.call import name_of
from .prediction import Prediction, with_noise
from .run.program import row_axis
from .run.stopping import counts_of_all
from .run.subsets import Subsets
from .sampler import MCDropout, check_no_tolerance

# These may return a view, which must be one of the tensor itself.
_KEEP_THEIR_OPERANDS = functions.METADATA | functions.RESHAPES | functions.PERMUTATIONS
_KEEP_THEIR_OPERANDS |= functions.CASTS | {"__getitem__", "select", "narrow", "grad"}


class _InDtype(TorchFunctionMode):
    """Gives torch's functions their floating-point operands in one dtype."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype, self._weights = dtype, dict[nn.Parameter, Tensor]()
        self._had_grad = torch.is_grad_enabled()

    def cast(self, x: Tensor) -> Tensor:
        if not isinstance(x, nn.Parameter) or not x.is_floating_point():
            return x.to(self._dtype) if x.is_floating_point() else x
        if x not in self._weights:
            with torch.set_grad_enabled(self._had_grad):
                self._weights[x] = x.to(self._dtype)
        return self._weights[x]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if name_of(func) == "dtype" and args[0].is_floating_point():
            return self._dtype  # a recurrent layer compares its weights' with its input's
        if name_of(func) not in _KEEP_THEIR_OPERANDS:
            written = set(map(id, written_by(func, args, kwargs)))
            args, kwargs = map_tensors(
                lambda x: x if id(x) in written else self.cast(x), (args, kwargs)
            )
        return func(*args, **kwargs)


def _is_bound_to_its_dtype(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or private.is_quantised(module)


def _draws(
    head: MCDropout,
    arguments: Arguments,
    samples: int | None,
    seed: int,
    row_offset: int,
    dtype: torch.dtype,
) -> list[tuple[Tensor, Meaning]]:
    count = head._request(samples, True).samples
    masks = head._masks(arguments, seed, row_offset)._replace(by_rule=True)
    call = ModuleCall(head._module, arguments, masks)
    bound = bind(call, head._engine.wishes(head._settings), Knowledge(), recording=False)
    loop = bound.route
    if not isinstance(loop, Loop):
        raise ValueError("with these arguments the module stops before its last layer")
    if not any(map(_is_bound_to_its_dtype, head._module.modules())):
        call.outer_mode = mode = _InDtype(dtype)
        call.replacements = {key: mode.cast(x) for key, x in call.state.arguments.items()}
    outputs = zip(*loop.draws(masks, range(count)))
    return [(torch.stack(own).to(dtype), meaning) for own, meaning in zip(outputs, loop.meanings)]


def sample(
    head: MCDropout,
    /,
    *args: Any,
    seed: int,
    samples: int | None = None,
    row_offset: int = 0,
    dtype: torch.dtype = torch.float64,
    **kwargs: Any,
) -> Any:
    """What `head.sample` returns."""
    check_no_tolerance(kwargs)
    outputs = _draws(head, Arguments(args, kwargs), samples, seed, row_offset, dtype)
    return in_form_of(head._settings.output, [draws for draws, _ in outputs])


def _statistics(draws: Tensor, meaning: Meaning, z: float) -> Prediction:
    mean, std = draws.mean(0), draws.std(0, correction=0)
    margin = z * std / math.sqrt(len(draws))
    if meaning.output == "identity":
        return Prediction(mean, std, mean + margin, mean - margin)
    entropy = meaning.entropy(mean)
    information = (entropy - meaning.entropy(draws).mean(0)).clamp_min(0)
    return Prediction(mean, std, mean + margin, mean - margin, entropy, information)


def _row_axes(head: MCDropout, arguments: Arguments) -> Sequence[int] | None:
    """Only a recording can show that rows are independent. It gives none of the values."""
    call = ModuleCall(head._module, arguments, head._masks(arguments, 0, 0))
    bound = bind(call, head._engine.wishes(head._settings), Knowledge())
    try:
        route = bound.replay
        return route and Subsets(route.graph, route.tensors, head._settings.samples).axes
    finally:
        bound.undo()


def _until(rule: Rule, outputs: Sequence[tuple[Tensor, Meaning]]) -> tuple[list[Prediction], int]:
    """For rows that stop together, their predictions and their T."""
    meanings = [meaning for _, meaning in outputs]
    for count in rule.looks(meanings, len(outputs[0][0])):
        found = [_statistics(draws[:count], meaning, rule.z) for draws, meaning in outputs]
        if not any(
            rule.is_open(*found[index][:2], count, meanings[index]).any()
            for index in rule.judged(meanings)
        ):
            break
    return found, count


def _stopped(
    rule: Rule, outputs: Sequence[tuple[Tensor, Meaning]], axes: Sequence[int] | None
) -> list[Prediction]:
    device = outputs[0][0].device
    if axes is None:
        found, count = _until(rule, outputs)
        return [
            one.extended(samples=counts_of_all(torch.tensor(count, device=device), one.mean, own))
            for one, (_, own) in zip(found, outputs)
        ]
    rows = zip(*(draws.split(1, axis + 1) for (draws, _), axis in zip(outputs, axes)))
    meanings = [meaning for _, meaning in outputs]
    counts = [_until(rule, list(zip(row, meanings)))[1] for row in rows]
    predictions = []
    for (draws, meaning), axis in zip(outputs, axes):
        each = [
            _statistics(row[:count], meaning, rule.z)
            for row, count in zip(draws.split(1, axis + 1), counts)
        ]
        fields = [own for own in zip(*each) if own[0] is not None]
        joined = [
            torch.cat(own, row_axis(axis, own[0].dim(), draws.dim() - 1, meaning)) for own in fields
        ]
        predictions.append(
            Prediction(*joined).extended(samples=torch.tensor(counts, device=device))
        )
    return predictions


def predict(
    head: MCDropout,
    /,
    *args: Any,
    seed: int,
    samples: int | None = None,
    row_offset: int = 0,
    tolerance: float | str | None = None,
    dtype: torch.dtype = torch.float64,
    **kwargs: Any,
) -> Any:
    """What `head.predict` returns. With a tolerance, it first draws as many samples as the cap."""
    arguments, settings = Arguments(args, kwargs), head._settings
    rule = settings.rule(tolerance)
    outputs = _draws(head, arguments, samples, seed, row_offset, dtype)
    if rule is None:
        predictions = [_statistics(*output, settings.z) for output in outputs]
    else:
        predictions = _stopped(rule, outputs, _row_axes(head, arguments))
    return in_form_of(settings.output, predictions, with_noise)
