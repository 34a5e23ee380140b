"""Runs one call of a torch function on several samples, which lie along a new first axis."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import private
from ..graph import functions
from ..graph.batched import Chunk, Concatenate, Product
from ..graph.call import Call
from ..graph.chain import ACTIVATIONS

Compute = Callable[..., list[Tensor]]
"""From the operands of one sample to its results."""
Way = Callable[[Compute, Sequence[Any], Sequence[bool]], list[Tensor]]
"""Takes that, the operands, and which of them are sampled."""

# vmap's rules for these leave a symbolic size symbolic. Those for norms and convolutions do not.
_FOR_ANY_SIZES = functions.ELEMENTWISE | functions.RESHAPES | functions.PERMUTATIONS
_FOR_ANY_SIZES |= functions.REDUCTIONS | {"mm", "bmm"}
_FOR_ANY_SIZES |= {"softmax", "log_softmax", "chunk", "unbind", "stack", "expand", "addmm", "to"}


def one_by_one(compute: Compute, operands: Sequence[Any], sampled: Sequence[bool]) -> list[Tensor]:
    count = len(operands[list(sampled).index(True)])
    samples = [
        compute(*(x[sample] if own else x for x, own in zip(operands, sampled)))
        for sample in range(count)
    ]
    return [values[0][None] if count == 1 else torch.stack(values) for values in zip(*samples)]


def vmapped(compute: Compute, operands: Sequence[Any], sampled: Sequence[bool]) -> list[Tensor]:
    def of_sampled(*own: Tensor) -> list[Tensor]:
        rest = iter(own)
        return compute(*(next(rest) if is_own else x for x, is_own in zip(operands, sampled)))

    results: list[Tensor] = torch.vmap(of_sampled)(*(x for x, own in zip(operands, sampled) if own))
    return results


def _as_it_is(compute: Compute, operands: Sequence[Any], _: Sequence[bool]) -> list[Tensor]:
    return compute(*operands)


def _folded(axes: Sequence[int]) -> Way:
    """Merges the samples with the batch, which is on `axes` in the first operands and results."""

    def run(compute: Compute, operands: Sequence[Any], sampled: Sequence[bool]) -> list[Tensor]:
        count, operands = len(operands[list(sampled).index(True)]), list(operands)
        for index, axis in enumerate(axes):
            x = operands[index] if sampled[index] else operands[index][None]
            operands[index] = x.expand(count, *x.shape[1:]).movedim(0, axis).flatten(axis, axis + 1)
        results = zip(compute(*operands), axes)
        return [
            x.unflatten(axis, (count, x.shape[axis] // count)).movedim(axis, 0)
            for x, axis in results
        ]

    return run


def _attention(operands: Sequence[Any], sampled: Sequence[bool]) -> Way:
    query, *others = (x.shape[own:] for x, own in zip(operands, sampled))
    alike = [len(query) == len(other) > 2 and query[0] == other[0] for other in others]
    is_shared = (
        len(others) == 3 and not sampled[3] and (len(others[2]) < len(query) or others[2][0] == 1)
    )
    if alike[:2] == [True, True] and (all(alike) or is_shared):
        return _folded([0] * (3 if is_shared else len(operands)))
    return one_by_one


def way_to_batch(call: Call, operands: Sequence[Any], sampled: Sequence[bool]) -> Way:
    """vmap, but for the functions that it has no rule for, or that need none."""
    name = call.name
    if private.is_foreign_operator(call.function) or name in private.PACKING_FUNCTIONS:
        return one_by_one
    if any(isinstance(x, torch.ScriptObject) for x in operands):  # as quantised weights are
        return one_by_one
    if not all(type(x) in private.ORDINARY_TENSORS for x in operands if isinstance(x, Tensor)):
        return one_by_one
    if any(x.layout != torch.strided for x in operands if isinstance(x, Tensor)):
        return one_by_one
    if (name == "linear" or name in ACTIVATIONS) and not any(sampled[1:]):
        return _as_it_is
    if name == functions.ATTENTION:
        return _attention(operands, sampled)
    if name not in functions.RECURRENT | functions.CELLS:
        return vmapped
    axes = recurrent_batch_axes(call)
    return one_by_one if not axes or any(sampled[len(axes) :]) else _folded(axes)


def _vmap_written_out(
    compute: Compute, operands: Sequence[Any], sampled: Sequence[bool]
) -> list[Tensor]:
    return list(private.without_transforms(lambda *own: vmapped(compute, own, sampled), *operands))


def _as(operation: Concatenate | Product) -> Way:
    def run(_: Compute, operands: Sequence[Any], sampled: Sequence[bool]) -> list[Tensor]:
        samples = range(len(operands[list(sampled).index(True)]))
        return operation.run(list(operands), sampled, Chunk(None, samples))  # type: ignore[arg-type]

    return run


def way_for_onnx(call: Call, operands: Sequence[Any], sampled: Sequence[bool]) -> Way:
    """One that ties the program to no size, and leaves no vmap in it, which a loop cannot hold."""
    name, way = call.name, way_to_batch(call, operands, sampled)
    if way is not vmapped:
        return way
    if name == "layer_norm" and not any(sampled[1:]):
        return _as_it_is
    if name == "batch_norm" and dict(call.kwargs).get("training") is False and not any(sampled[1:]):
        return _folded([0])
    tensors = [x for x in operands if isinstance(x, Tensor)]
    ranks = [x.dim() - own for x, own in zip(operands, sampled) if isinstance(x, Tensor)]
    if name == "matmul":
        return _as(Product(max(ranks))) if min(ranks) > 1 else one_by_one
    if name == "cat" and len(tensors) == len(operands) and all(x.numel() for x in tensors):
        given = call.read("tensors", dim=0)
        return _as(Concatenate(given.get("axis", given["dim"]) % ranks[0]))
    is_slice = name == "__getitem__" and len(tensors) == 1
    return _vmap_written_out if is_slice or name.rstrip("_") in _FOR_ANY_SIZES else one_by_one


def recurrent_batch_axes(call: Call) -> list[int]:
    """Those of a layer's or a cell's input and of its states. None at all for packed sequences."""
    states = 2 if call.name.startswith("lstm") else 1
    if call.name in functions.CELLS:
        return [0] * (1 + states)
    return [int(not call.args[8]), *[1] * states] if isinstance(call.args[3], bool) else []
