"""Turns torch's many spellings into a few batched operations, which the other rewrites know."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...core import private
from ...graph import functions
from ...graph.batched import Along, ByExample, Concatenate, Expand, Product
from ...graph.call import SLOT, Call
from ...graph.chain import ACTIVATIONS
from ...graph.draft import Draft, DraftNode, Value
from ...graph.graph import Drop, Write
from ...graph.places import permutation

Reader = Callable[[Draft, DraftNode], Value | list[Value] | None]
"""Gives what replaces the node's results, or None to leave it to vmap."""


def _only_first_is_sampled(node: DraftNode) -> bool:
    assert node.call is not None
    return node.call.args[:1] == (SLOT,) and not any(x.is_sampled for x in node.inputs[1:])


def _along(draft: Draft, node: DraftNode, call: Any, mixed: tuple[int, ...], data: int) -> Value:
    shape = node.result.shape
    return draft.add(Along(call, mixed, data, len(shape)), node.inputs, shape, node.result.dtype)


def _axis(given: dict[str, Any]) -> Any:
    return given.get("axis", given["dim"])


def _reshape(draft: Draft, node: DraftNode) -> Value | None:
    x, y = node.inputs[0], node.result
    return draft.reshape(x, *y.shape) if x.is_sampled and x.dtype is y.dtype else None


def _expand(draft: Draft, node: DraftNode) -> Value | None:
    x, shape = node.inputs[0], node.result.shape
    x = draft.reshape(x, *[1] * (len(shape) - len(x.shape)), *x.shape)
    return x if x.shape == shape else draft.add(Expand(shape), [x], shape)


def _permute(draft: Draft, node: DraftNode) -> Value | None:
    assert node.call is not None
    x, *sizes = node.inputs
    return None if sizes else draft.permute(x, *permutation(node.call, len(x.shape)))


def _cast(draft: Draft, node: DraftNode) -> Value | None:
    x, dtype = node.inputs[0], node.result.dtype
    call = Along(Call(Tensor.to, (SLOT, dtype)), (), 1, len(x.shape))
    return x if x.dtype is dtype else draft.add(call, [x], x.shape, dtype)


def _index(draft: Draft, node: DraftNode) -> Value | None:
    x, index = node.read("input", "index").values()
    items = [item for item in (index if isinstance(index, tuple) else [index]) if item is not None]
    is_basic = len(node.inputs) == 1 and all(
        type(item) is int or item is ... or (type(item) is slice and item.step in (None, 1))
        for item in items
    )
    if not is_basic:
        return None
    spread = [slice(None)] * (len(x.shape) + 1 - len(items))
    items = [one for item in items for one in (spread if item is ... else [item])]
    for axis, item in enumerate(items):
        taken = range(x.shape[axis])[slice(item, item + 1 or None) if type(item) is int else item]
        x = draft.narrow(x, axis, taken.start, len(taken))
    return draft.reshape(x, *node.result.shape)


def _part(draft: Draft, node: DraftNode) -> Value | None:
    """Of `select` and `narrow`."""
    given = node.read("input", "dim", "index" if node.name == "select" else "start", length=1)
    x, axis, start, length = list(given.values())[:4]
    if len(node.inputs) > 1:
        return None
    part = draft.narrow(x, axis, start % x.shape[axis], length)
    return draft.reshape(part, *node.result.shape)


def _parts(draft: Draft, node: DraftNode) -> list[Value] | None:
    """Of `unbind`, `chunk` and `split`."""
    x, parts, start = node.inputs[0], list[Value](), 0
    axis = _axis(node.read("input", *["sizes"] * (node.name != "unbind"), dim=0))
    for result in node.results:
        length = result.size * x.shape[axis] // x.size
        parts.append(draft.reshape(draft.narrow(x, axis, start, length), *result.shape))
        start += length
    return parts


def _join(draft: Draft, node: DraftNode) -> Value | None:
    parts, shape = list[Value](x for x in node.inputs if x.size), node.result.shape
    axis = _axis(node.read("tensors", dim=0)) % len(shape)
    if node.name == "stack":
        parts = [draft.reshape(x, *shape[:axis], 1, *shape[axis + 1 :]) for x in parts]
    if len(parts) == 1 and parts[0].dtype is node.result.dtype:  # an empty cache has been left out
        return parts[0]
    return draft.add(Concatenate(axis), parts, shape, node.result.dtype)


def _elementwise(draft: Draft, node: DraftNode) -> Value | None:
    # With an axis of samples, a scalar would count in torch's choice of the result's dtype.
    has_scalar = any(x.is_sampled and not x.shape for x in node.inputs)
    return None if has_scalar else _along(draft, node, node.call, (), len(node.inputs))


def _linear(draft: Draft, node: DraftNode) -> Value | None:
    _, weight, bias = node.read("input", "weight", "bias").values()
    has_usual_shapes = len(weight.shape) == 2 and (not bias or bias.shape == weight.shape[:1])
    fits = has_usual_shapes and _only_first_is_sampled(node)
    return _along(draft, node, node.call, (-1,), 1) if fits else None


def _layer_norm(draft: Draft, node: DraftNode) -> Value | None:
    axes = node.read("input", "normalized_shape")["normalized_shape"]
    if not _only_first_is_sampled(node) or isinstance(axes, int):
        return None
    return _along(draft, node, node.call, tuple(range(-len(axes), 0)), 1)


def _softmax(draft: Draft, node: DraftNode) -> Value | None:
    axis, rank = _axis(node.read("input", dim=None)), len(node.result.shape)
    if type(axis) is not int or not rank:
        return None
    axis = axis % rank - rank
    call = Call(getattr(torch, node.name), (SLOT, axis), (("dtype", node.result.dtype),))
    return _along(draft, node, call, (axis,), 1)


def _reduction(draft: Draft, node: DraftNode) -> Value | None:
    x, axes = node.inputs[0], _axis(node.read("input", dim=None))
    axes, rank = [axes] if type(axes) is int else axes, len(x.shape)
    if not axes or not rank or x.dtype is not node.result.dtype or len(node.inputs) > 1:
        return None
    mixed = tuple(axis % rank - rank for axis in axes)
    call = Call(getattr(torch, node.name), (SLOT, ("tuple", *mixed), True))
    shape = [1 if axis - rank in mixed else size for axis, size in enumerate(x.shape)]
    return draft.reshape(draft.add(Along(call, mixed, 1, rank), [x], shape), *node.result.shape)


def _product(draft: Draft, node: DraftNode) -> Value | None:
    assert node.call is not None
    if node.call.kwargs or min(len(x.shape) for x in node.inputs) < 2:
        return None
    return draft.add(Product(len(node.result.shape)), node.inputs, node.result.shape)


def _product_with_bias(draft: Draft, node: DraftNode) -> Value | None:
    assert node.call is not None
    if node.call.kwargs or len(node.call.args) != 3:
        return None
    (bias, *factors), shape = node.inputs, node.result.shape
    product = draft.add(Product(2), factors, shape)
    return draft.add(Along(Call(torch.add, (SLOT, SLOT)), (), 2, 2), [product, bias], shape)


def _by_example(draft: Draft, node: DraftNode) -> Value | None:
    assert node.call is not None
    name, shape = node.name, node.result.shape
    if name in functions.CONVOLUTIONS | functions.POOLS:
        fits = len(shape) == int(name[-2]) + 2  # or it has no axis of examples
    elif name == "pad":
        fits = len(node.read("input", "pad")["pad"]) <= 2 * (len(shape) - 2)
    elif name in ("batch_norm", "instance_norm"):  # in which running statistics are only read
        given = node.read("input", "mean", "variance", "weight", "bias", training=False)
        fits = node.call.function is getattr(functional, name) and not given["training"]
    else:
        fits = len(shape) > 1
    if not fits or len(node.results) > 1 or not _only_first_is_sampled(node):
        return None
    return draft.add(ByExample(node.call), node.inputs, shape, node.result.dtype)


_READERS: dict[str, Reader] = {
    **dict.fromkeys(functions.RESHAPES, _reshape),
    **dict.fromkeys(functions.PERMUTATIONS, _permute),
    **dict.fromkeys(functions.ELEMENTWISE, _elementwise),
    **dict.fromkeys(functions.REDUCTIONS, _reduction),
    **dict.fromkeys(functions.MATRIX_PRODUCTS, _product),
    **dict.fromkeys(functions.CONVOLUTIONS | functions.POOLS, _by_example),
    **dict.fromkeys(("batch_norm", "instance_norm", "group_norm", "prelu"), _by_example),
    **dict.fromkeys(("interpolate", "pad"), _by_example),
    **dict.fromkeys(("to", "type_as", "detach"), _cast),
    **dict.fromkeys(("select", "narrow"), _part),
    **dict.fromkeys(("unbind", "chunk", "split"), _parts),
    **dict.fromkeys(("cat", "concat", "concatenate", "stack"), _join),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
    **dict.fromkeys(("expand", "expand_as", "broadcast_to"), _expand),
    "__getitem__": _index,
    "addmm": _product_with_bias,
    "linear": _linear,
    "layer_norm": _layer_norm,
}


def is_plain(node: DraftNode, may_have_empty_parts: bool = False) -> bool:
    """Whether its tensors are dense and not empty, and autocast has no say in it."""
    values = [x for x in (*node.inputs, *node.results) if x is not None]
    filled = [x for x in values if x.is_sampled] if may_have_empty_parts else values
    return not node.autocast and all(x.is_ordinary for x in values) and all(x.size for x in filled)


def _without_autocast(draft: Draft, node: DraftNode) -> None:
    """Autocast casts a product's operands on each call. Here the shared ones are cast once."""
    dtype = node.result.dtype
    others = {x for x in node.inputs if x and x.dtype not in (dtype, torch.bool, None)}
    if node.name in functions.WEIGHT_LAYERS | functions.MATRIX_PRODUCTS:
        for x in others:
            cast = Along(Call(Tensor.to, (SLOT, dtype)), (), 1, len(x.shape))
            draft.rewire(node, x, draft.add(cast, [x], x.shape, dtype))
    elif others or not (isinstance(node.operation, Drop) or node.name in _READERS):
        return
    node.autocast = None


def _with_one_axis_of_units(draft: Draft, node: DraftNode, drop: Drop) -> None:
    x = node.inputs[0]
    merged = draft.reshape(x, *drop.layout.merged(x.shape))
    drop = drop._replace(layout=drop.layout._replace(unit_span=1))
    draft.replace(node.result, draft.reshape(draft.add(drop, [merged], merged.shape), *x.shape))


def canonical(draft: Draft) -> None:
    for node in draft.sampled_nodes():
        if node.autocast and all(x.is_ordinary for x in node.inputs if x):
            _without_autocast(draft, node)
        operation, name = node.operation, node.name
        if not is_plain(node, may_have_empty_parts=name in functions.JOINS):
            continue
        if isinstance(operation, Drop) and operation.layout.unit_span > 1:
            _with_one_axis_of_units(draft, node, operation)
        if isinstance(operation, Write) and name.removesuffix("_") in ACTIVATIONS:
            name = name.removesuffix("_")
            operation = node.operation = operation.call._replace(function=getattr(functional, name))
        if not isinstance(operation, Call) or isinstance(operation.function, private.OPERATORS):
            continue
        found = _READERS[name](draft, node) if name in _READERS else None
        draft.replace_all(zip(node.results, [found] if isinstance(found, Value) else found or []))
