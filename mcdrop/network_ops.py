"""The `mcdrop::run_network` operator, through which autograd, compile and export see a network.

A Python module cannot be an operator's argument, so the operator takes a key to it.
"""

import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import network
from .masks import Masks
from .moments import ENDINGS, OUTPUTS, Outcome, Sampling
from .network import Network, Request
from .ops import SAMPLING_SCHEMA

_CALL = f"Tensor[] tensors, Tensor seed, str key, SymInt row_offset, {SAMPLING_SCHEMA}"
_library = torch.library.Library("mcdrop", "FRAGMENT")
_library.define(f"run_network({_CALL}) -> Tensor[]")
_library.define(
    f"run_network_backward(Tensor[] moments, Tensor[] grads, int[] wanted, {_CALL}) -> Tensor[]"
)
_requests = weakref.WeakValueDictionary[str, Request]()
_ENDINGS = (None, *ENDINGS)


def register(request: Request) -> str:
    """A key that holds for as long as the request lives."""
    key = uuid.uuid4().hex
    _requests[key] = request
    return key


def _unpack(
    seed: Tensor, key: str, row_offset: int, *fields: Any
) -> tuple[Request, Masks, Sampling]:
    if key not in _requests:
        raise RuntimeError(
            "this program samples a module that is not fused, so it runs only in the process that "
            "exported it; save the module's state_dict instead"
        )
    sampling = Sampling(*fields)
    return _requests[key], Masks(seed, row_offset, sampling.shared_masks), sampling


def _marker(done: Network, seed: Tensor) -> Tensor:
    """An outcome as the shape and dtype of an empty tensor, which a compiler can read."""
    output, ending, dtype, is_bare = done.outcome
    shape = 0, OUTPUTS.index(output), _ENDINGS.index(ending), int(is_bare)
    return seed.new_empty(shape, dtype=dtype)


def _run(tensors: list[Tensor], seed: Tensor, *rest: Any) -> list[Tensor]:
    request, masks, sampling = _unpack(seed, *rest)
    results, done = network.run(request, tensors, masks, sampling)
    return [*results, _marker(done, seed)]


def _run_fake(tensors: list[Tensor], seed: Tensor, *rest: Any) -> list[Tensor]:
    request, masks, sampling = _unpack(seed, *rest)
    with network.opened(request, tensors, masks, replay=False) as done:
        first = done.start(sampling)
    return [
        *map(first.new_empty, done.sampling.result_shapes(first.shape[1:])),
        _marker(done, seed),
    ]


def _run_backward(
    results: list[Tensor], grads: list[Tensor], wanted: list[int], tensors: list[Tensor], *rest: Any
) -> list[Tensor]:
    request, masks, sampling = _unpack(*rest)
    return network.backward(request, tensors, wanted, masks, sampling, results, grads)


def _run_backward_fake(
    results: list[Tensor], grads: list[Tensor], wanted: list[int], tensors: list[Tensor], *_: Any
) -> list[Tensor]:
    return [tensors[index].new_empty(tensors[index].shape) for index in wanted]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    tensors, seed, *ctx.call = inputs
    ctx.request = _requests[ctx.call[0]]
    ctx.wanted = [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
    ctx.moments = 0 if len(output) == 2 else 2
    ctx.save_for_backward(seed, *output[: ctx.moments], *tensors)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    seed, *saved = ctx.saved_tensors
    results, tensors = saved[: ctx.moments], saved[ctx.moments :]
    found = torch.ops.mcdrop.run_network_backward(
        results, grads[:-1], ctx.wanted, tensors, seed, *ctx.call
    )
    by_index = dict(zip(ctx.wanted, found))
    return [by_index.get(index) for index in range(len(tensors))], None, *[None] * len(ctx.call)


_library.impl("run_network", _run, "CompositeExplicitAutograd")
_library.impl("run_network_backward", _run_backward, "CompositeExplicitAutograd")
torch.library.register_fake("mcdrop::run_network", _run_fake, lib=_library)
torch.library.register_fake("mcdrop::run_network_backward", _run_backward_fake, lib=_library)
torch.library.register_autograd(
    "mcdrop::run_network", _differentiate, setup_context=_save, lib=_library
)


def run(
    key: str, tensors: list[Tensor], masks: Masks, sampling: Sampling
) -> tuple[list[Tensor], Outcome]:
    *results, marker = torch.ops.mcdrop.run_network(
        tensors, masks.seed, key, masks.row_offset, *sampling
    )
    _, output, ending, is_bare = marker.shape
    return results, Outcome(OUTPUTS[output], _ENDINGS[ending], marker.dtype, is_bare == 1)
