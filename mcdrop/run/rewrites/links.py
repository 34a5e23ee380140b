"""Reads nodes as the steps of a chain."""

from collections.abc import Callable
from typing import NamedTuple

from ...core.layout import Layout
from ...graph.batched import Along, ByExample, View
from ...graph.chain import ACTIVATIONS, GELUS, TENSORS, Step
from ...graph.draft import DraftNode, Value
from ...graph.graph import Drop
from .canonical import is_plain
from .convolution import Convolution


class Link(NamedTuple):
    step: Step
    result: Value
    tensors: tuple[Value | None, ...] = ()
    unit_axis: int | None = None
    """The one that it needs, if it minds. Likewise the next."""
    layout: Layout | None = None


def _dropout(node: DraftNode, drop: Drop) -> Link | None:
    layout, rank = drop.layout, len(node.result.shape)
    fits = rank and (layout.unit_axis == -1 or rank + layout.unit_axis in (0, 1))
    if drop.alpha or drop.mask_axes is not None or not fits:
        return None
    return Link(Step("dropout", drop.rate, drop.site), node.result, (), layout.unit_axis, layout)


def _maxout(node: DraftNode, view: View) -> Link | None:
    """The last axis is split in two, and the new last axis is reduced."""
    before, largest = node.inputs[0].shape, node.result.only_user
    if not view.keeps_order or view.shape[:-2] != before[:-1] or len(view.shape) != len(before) + 1:
        return None
    if (
        largest is None
        or largest.name != "amax"
        or getattr(largest.operation, "mixed", ()) != (-1,)
    ):
        return None
    last = largest.result.only_user
    if last is None or last.operation != View.reshape(view.shape[:-1]):
        return None
    return Link(Step("maxout", view.shape[-1]), last.result, (), -1)


def _linear(node: DraftNode, _: Value) -> Link | None:
    given = node.read("input", "weight", bias=None)
    return Link(Step("linear"), node.result, (given["weight"], given["bias"]), -1)


def _convolution(node: DraftNode, _: Value) -> Link | None:
    layer = Convolution.of(node)
    if layer is None or {*layer.window, *layer.stride} != {1} or any(layer.padding):
        return None
    return Link(Step("linear"), node.result, (layer.weight, layer.bias), -1 - len(layer.window))


def _batch_norm(node: DraftNode, x: Value) -> Link | None:
    names = "input", "running_mean", "running_var", "weight", "bias", "training", "momentum"
    given = node.read(*names, eps=1e-5)
    tensors = tuple(given[name] for name in TENSORS["batch_norm"])
    return Link(Step("batch_norm", given["eps"]), node.result, tensors, 1 - len(x.shape))


def _layer_norm(node: DraftNode, _: Value) -> Link | None:
    given = node.read("input", "normalized_shape", "weight", "bias", eps=1e-5)
    tensors = given["weight"], given["bias"], None, None
    fits = len(given["normalized_shape"]) == 1
    return Link(Step("layer_norm", given["eps"]), node.result, tensors, -1) if fits else None


def _activation(node: DraftNode, _: Value) -> Link | None:
    name = node.name
    if name == "gelu":
        return Link(Step(GELUS[node.read("input", approximate="none")["approximate"]]), node.result)
    assert node.call is not None
    parameter, default = ACTIVATIONS[name][2:]
    value = node.read("input", **{parameter: default})[parameter] if parameter else 0.0
    fits = isinstance(value, int | float) and len(node.call.args) <= 2
    return Link(Step(name, float(value)), node.result) if fits else None


def _add(node: DraftNode, x: Value) -> Link | None:
    assert node.call is not None
    others = [other for other in node.inputs if other is not x]
    if len(node.inputs) != 2 or len(others) != 1 or node.call.kwargs or len(node.call.args) != 2:
        return None
    fits = (others[0].shape, others[0].dtype) == (x.shape, x.dtype)
    return Link(Step("add"), node.result, (others[0],)) if fits else None


_READERS: dict[str, Callable[[DraftNode, Value], Link | None]] = {
    **dict.fromkeys(ACTIVATIONS, _activation),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    "linear": _linear,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "add": _add,
}


def link_of(node: DraftNode, x: Value) -> Link | None:
    """What the node does to `x`, if a chain can do that."""
    operation = node.operation
    if not is_plain(node) or not node.results or not x.shape or node.result.dtype is not x.dtype:
        return None
    if isinstance(operation, Drop):
        return _dropout(node, operation)
    if isinstance(operation, View):
        return _maxout(node, operation)
    is_known = isinstance(operation, Along | ByExample) and node.name in _READERS
    return _READERS[node.name](node, x) if is_known else None
