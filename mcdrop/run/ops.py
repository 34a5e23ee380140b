"""The `mcdrop::sample` operator, which is how a graph appears in a compiled or exported program."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import private
from ..core.masks import Masks
from ..core.moments import Request, Results
from ..graph.graph import Graph
from ..graph.text import from_text, to_text
from .gradients import gradients_of
from .plan import Plan, plan_for

# The graph's constants are the tensors and the sizes; `is_size` says which comes next.
# `fused` is ignored, but stored programs pass it.
# `more_rows` adds to `row_offset`. Being a tensor, it can change without a new compilation.
_CALL = (
    "Tensor[] tensors, Tensor seed, Tensor? more_rows, SymInt[] sizes, bool[] is_size, str graph, "
    "bool fused, SymInt row_offset, bool shared_masks, int samples, float z, bool draws"
)
_library = torch.library.Library("mcdrop", "FRAGMENT")
_library.define(f"sample({_CALL}) -> Tensor[]")
_library.define(
    f"sample_backward(Tensor[] results, Tensor[] grads, int[] wanted, {_CALL}) -> Tensor[]"
)


def _unpack(
    tensors: Sequence[Tensor],
    seed: Tensor,
    more_rows: Tensor | None,
    sizes: Sequence[int],
    is_size: Sequence[bool],
    text: str,
    _fused: bool,
    row_offset: int,
    shared_masks: bool,
    *request: Any,
) -> tuple[Plan, list[Any], Masks, Request]:
    if seed.dtype is not torch.int64 or seed.dim() != 0:
        raise TypeError(f"seed is {seed!r}; expected one int64")
    sources = iter(tensors), iter(sizes)
    constants = [next(sources[own]) for own in is_size]
    row_offset += int(more_rows) if more_rows is not None and not private.is_faking() else 0
    return (
        plan_for(from_text(text)),
        constants,
        Masks(seed, row_offset, shared_masks),
        Request(*request),
    )


@private.as_outside_operators()
def _sample(*arguments: Any) -> list[Tensor]:
    return [tensor for result in Plan.run(*_unpack(*arguments)) for tensor in result]


def _sample_fake(*arguments: Any) -> list[Tensor]:
    if private.is_exporting_to_onnx():
        raise RuntimeError(
            "this program holds mcdrop's own operator, which ONNX lacks; give torch.onnx.export "
            "the model itself, and not what torch.export or torch.compile made of it"
        )
    plan, constants, _, request = _unpack(*arguments)
    return [tensor for result in plan.empty_results(constants, request) for tensor in result]


@private.as_outside_operators()
def _backward(
    results: list[Tensor], grads: list[Tensor], wanted: list[int], *arguments: Any
) -> list[Tensor]:
    plan, constants, masks, request = _unpack(*arguments)
    places = [index for index, constant in enumerate(constants) if isinstance(constant, Tensor)]
    grouped = (request.grouped(tensors, plan.graph.meanings) for tensors in (results, grads))
    found = gradients_of(
        plan, constants, [places[index] for index in wanted], masks, request, *grouped
    )
    return [grad.contiguous() for grad in found]


def backward_fake(
    results: Any, grads: Any, wanted: list[int], tensors: list[Tensor], *_: Any
) -> list[Tensor]:
    return [tensors[index].new_empty(tensors[index].shape) for index in wanted]


def register(
    library: torch.library.Library, name: str, forward: Any, fake: Any, backward: Any
) -> None:
    """For an operator whose first arguments are `tensors, seed, more_rows`, and its backward."""

    def save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        tensors, seed, more_rows, *ctx.rest = inputs
        ctx.wanted = [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
        ctx.count = len(tensors)
        ctx.save_for_backward(seed, more_rows, *tensors, *output)

    def differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        seed, more_rows, *saved = ctx.saved_tensors
        tensors, results = saved[: ctx.count], saved[ctx.count :]
        operator = getattr(torch.ops.mcdrop, f"{name}_backward")
        found = operator(results, grads, ctx.wanted, tensors, seed, more_rows, *ctx.rest)
        by_index = dict(zip(ctx.wanted, found))
        # An empty list counts as one of tensors, and so needs a list of gradients.
        rest: list[Any] = [[] if isinstance(one, list) and not one else None for one in ctx.rest]
        return [by_index.get(index) for index in range(ctx.count)], None, None, *rest

    library.impl(name, forward, "CompositeExplicitAutograd")
    library.impl(f"{name}_backward", backward, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mcdrop::{name}", fake, lib=library)
    torch.library.register_fake(f"mcdrop::{name}_backward", backward_fake, lib=library)
    torch.library.register_autograd(
        f"mcdrop::{name}", differentiate, setup_context=save, lib=library
    )


register(_library, "sample", _sample, _sample_fake, _backward)


def split_offset(row_offset: Any) -> tuple[Tensor | None, int]:
    """As the operators' `more_rows` and `row_offset`."""
    return (row_offset, 0) if isinstance(row_offset, Tensor) else (None, row_offset)


def arguments_of(
    text: str, constants: Sequence[Any], masks: Masks, request: Request
) -> tuple[Any, ...]:
    is_size = [not isinstance(constant, Tensor) for constant in constants]
    tensors = [constant for constant, own in zip(constants, is_size) if not own]
    sizes = [constant for constant, own in zip(constants, is_size) if own]
    for size in sizes:
        if not isinstance(size, int | torch.SymInt):
            raise RuntimeError(
                f"the sampled part takes a {type(size).__name__}, which a program cannot hold"
            )
    more_rows, offset = split_offset(masks.row_offset)
    return (
        tensors,
        masks.seed,
        more_rows,
        sizes or [0],  # AOTInductor would hand over an empty list as None
        is_size,
        text,
        True,
        offset,
        masks.shared,
        *request,
    )


def sample(graph: Graph, constants: Sequence[Any], masks: Masks, request: Request) -> Results:
    flat = torch.ops.mcdrop.sample(*arguments_of(to_text(graph), constants, masks, request))
    return request.grouped(flat, graph.meanings)
