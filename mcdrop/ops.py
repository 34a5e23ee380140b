"""The `mcdrop::run` operator, through which autograd, compile and export see a chain."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import chunks, moments
from .chain import Tensors, parse, with_gaps
from .masks import Masks
from .moments import Sampling
from .plan import Plan, plan_for
from .shapes import check, describe

SAMPLING_SCHEMA = (
    "str? output, int samples, bool shared_masks, float z, int? class_axis, bool draws"
)
# `tensors` leaves out those that a chain lacks, and `present` says which they are.
_CALL = (
    "Tensor x, Tensor[] tensors, Tensor seed, bool[] present, str chain, bool fused, "
    f"SymInt row_offset, {SAMPLING_SCHEMA}"
)
_library = torch.library.Library("mcdrop", "FRAGMENT")
_library.define(f"run({_CALL}) -> Tensor[]")
_library.define(f"run_backward(Tensor[] moments, Tensor[] grads, {_CALL}) -> Tensor[]")


def plan_of(x: Tensor, tensors: Tensors, text: str, fused: bool, sampling: Sampling) -> Plan:
    return plan_for(
        text, fused, sampling, *[None if t is None else describe(t) for t in (x, *tensors)]
    )


def _unpack(
    x: Tensor,
    given: Sequence[Tensor],
    seed: Tensor,
    present: Sequence[bool],
    text: str,
    fused: bool,
    row_offset: int,
    *fields: Any,
) -> tuple[Plan, Tensor, Tensors, Masks]:
    if seed.dtype is not torch.int64 or seed.dim() != 0 or seed.device != x.device:
        raise TypeError(f"seed is {seed!r}; expected one int64 on {x.device}")
    tensors, sampling = with_gaps(given, present), Sampling(*fields)
    masks = Masks(seed, row_offset, sampling.shared_masks)
    return plan_of(x, tensors, text, fused, sampling), x, tensors, masks


def _run(*arguments: Any) -> list[Tensor]:
    return Plan.run(*_unpack(*arguments))


def _run_fake(
    x: Tensor, given: list[Tensor], _: Tensor, present: list[bool], text: str, *rest: Any
) -> list[Tensor]:
    tensors = [None if t is None else describe(t) for t in with_gaps(given, present)]
    output, sampling = check(parse(text), Sampling(*rest[2:]), describe(x), tensors)[2:]
    dtype = moments.result_dtype(x.dtype)
    return [x.new_empty(shape, dtype=dtype) for shape in sampling.result_shapes(output)]


def _run_backward(results: list[Tensor], grads: list[Tensor], *arguments: Any) -> list[Tensor]:
    plan, x, tensors, masks = _unpack(*arguments)
    return chunks.backward(x, plan.chain, tensors, masks, plan.shapes, results, grads)


def _run_backward_fake(
    results: list[Tensor], grads: list[Tensor], x: Tensor, tensors: list[Tensor], *_: Any
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (x, *tensors)]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    x, tensors, seed, *ctx.call = inputs
    ctx.moments = 0 if len(output) == 1 else 2
    ctx.save_for_backward(x, seed, *output[: ctx.moments], *tensors)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    x, seed, *saved = ctx.saved_tensors
    results, tensors = saved[: ctx.moments], saved[ctx.moments :]
    by_x, *by_tensors = torch.ops.mcdrop.run_backward(results, grads, x, tensors, seed, *ctx.call)
    return by_x, by_tensors, None, *[None] * len(ctx.call)


_library.impl("run", _run, "CompositeExplicitAutograd")
_library.impl("run_backward", _run_backward, "CompositeExplicitAutograd")
torch.library.register_fake("mcdrop::run", _run_fake, lib=_library)
torch.library.register_fake("mcdrop::run_backward", _run_backward_fake, lib=_library)
torch.library.register_autograd("mcdrop::run", _differentiate, setup_context=_save, lib=_library)

_PLAIN = {Tensor, torch.nn.Parameter, type(None)}


def _is_observed(x: Tensor, tensors: Tensors) -> bool:
    """Whether anything in torch has to see the call."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or type(x) not in _PLAIN
        or not _PLAIN.issuperset(map(type, tensors))
        or (
            torch.is_grad_enabled()
            and any(t is not None and t.requires_grad for t in (x, *tensors))
        )
    )


def arguments_of(
    x: Tensor, tensors: Tensors, text: str, fused: bool, masks: Masks, sampling: Sampling
) -> tuple[Any, ...]:
    given, present = [t for t in tensors if t is not None], [t is not None for t in tensors]
    return x, given, masks.seed, present, text, fused, masks.row_offset, *sampling


def run(
    x: Tensor, tensors: Tensors, text: str, fused: bool, masks: Masks, sampling: Sampling
) -> list[Tensor]:
    """The fields of a prediction, or the draws alone. `fused` allows the kernel."""
    if not _is_observed(x, tensors):
        # The dispatcher would take longer than the kernel does on a small head.
        return plan_of(x, tensors, text, fused, sampling).run(x, tensors, masks)
    results: list[Tensor] = torch.ops.mcdrop.run(
        *arguments_of(x, tensors, text, fused, masks, sampling)
    )
    return results
