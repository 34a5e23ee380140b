"""Reads the nodes of a recording: which are steps of a chain, and which are dropouts."""

import operator
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

from .chain import ACTIVATIONS, SPACES, TAILS, Step, TailCall, maxout

IN_PLACE_OPERATORS = ("iadd", "isub", "imul", "itruediv")
_CONVOLUTION = {"weight": None, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1}
# The arguments after the input, in order, with their defaults. The first is an activation's value.
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "linear": {"weight": None, "bias": None},
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _CONVOLUTION),
    "batch_norm": dict.fromkeys(
        ("running_mean", "running_var", "weight", "bias", "training", "momentum", "eps")
    ),
    "layer_norm": {"normalized_shape": (), "weight": None, "bias": None, "eps": 1e-5},
    "maxout": {"pieces": None},
    "dropout": {"p": 0.5, "training": True},
    "leaky_relu": {"negative_slope": 0.01},
    "elu": {"alpha": 1.0},
    "gelu": {"approximate": "none"},
    "softmax": {"dim": None, "dtype": None},
    "log_softmax": {"dim": None, "dtype": None},
    "flatten": {"start_dim": 0, "end_dim": -1},
}


class Call(NamedTuple):
    name: str
    input: Any
    arguments: dict[str, Any]


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def is_in_place(node: fx.Node) -> bool:
    name = name_of(node)
    by_name = name in IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    return by_name or bool(node.kwargs.get("inplace")) or "out" in node.kwargs


def read_call(node: fx.Node) -> Call | None:
    """The call that the node makes, if it is one of torch's own with no unknown arguments."""
    name = name_of(node)
    known = any(node.target is getattr(space, name, None) for space in (torch, functional))
    if node.op != "call_method" and not known and node.target is not maxout:
        return None
    name = name.rstrip("_")
    names = _ARGUMENTS.get("dropout" if "dropout" in name else name, {})
    given = dict(zip(["input", *names], node.args)) | {
        "training" if key == "train" else key: value
        for key, value in node.kwargs.items()
        if key not in ("inplace", "_stacklevel")
    }
    source = given.pop("input", None)
    if len(node.args) > 1 + len(names) or not given.keys() <= names.keys():
        return None
    return Call(name, source, names | given)


def is_dropout(node: fx.Node) -> bool:
    call = read_call(node)
    return call is not None and "dropout" in call.name


def is_site(node: fx.Node) -> bool:
    """Whether the node drops anything, in whatever way."""
    call, name = read_call(node), name_of(node)
    if call is not None and "dropout" in call.name:
        return bool(call.arguments["p"] != 0) and call.arguments["training"] is not False
    if name == "scaled_dot_product_attention":
        return bool(node.kwargs.get("dropout_p", (*node.args[4:], 0)[0]) != 0)
    if name == "multi_head_attention_forward":
        return bool(node.args[10] != 0)
    return "dropout" in name and node.target is not operator.getitem


def unit_axis_of(node: fx.Node) -> int | None:
    """For a weight layer, the axis of its units."""
    name = name_of(node)
    return (
        -1
        if name == "linear"
        else -1 - int(name[-2])
        if name in _ARGUMENTS and "conv" in name
        else None
    )


def _is_pointwise(node: fx.Node, arguments: dict[str, Any]) -> bool:
    owner = node.meta["owner"]
    return (
        isinstance(owner, nn.modules.conv._ConvNd)
        and {*owner.kernel_size, *owner.stride, owner.groups} == {1}
        and (arguments["stride"], arguments["groups"]) == (owner.stride, 1)
        and arguments["padding"] in ("same", "valid", (0,) * len(owner.stride))
    )


def read_step(node: fx.Node) -> Step | None:
    """The step that the node is, if the kernels have it. A dropout's rate is not yet rounded."""
    call = read_call(node)
    if call is None or not isinstance(call.input, fx.Node) or call.input in call.arguments.values():
        return None
    name, arguments = call.name, call.arguments
    value = arguments.get("eps", next(iter(arguments.values()), 0.0))
    if unit_axis_of(node):
        return Step("linear") if name == "linear" or _is_pointwise(node, arguments) else None
    if name == "gelu":
        return {"none": Step("gelu"), "tanh": Step("gelu_tanh")}.get(str(value))
    shape = arguments.get("normalized_shape")
    is_step = {
        "dropout": arguments.get("training") is True,
        "batch_norm": node.target is functional.batch_norm and arguments.get("training") is False,
        "layer_norm": isinstance(shape, tuple | list) and len(shape) == 1,
        "maxout": True,
    }.get(name, name in ACTIVATIONS)
    return Step(name, float(value)) if is_step and isinstance(value, Real) else None


def _is_literal(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def read_tail(node: fx.Node) -> TailCall | None:
    """The call that the node makes, if it is one that may follow a chain."""
    name = name_of(node)
    spaces = [key for key, space in SPACES.items() if node.target is getattr(space, name, None)]
    space = "method" if node.op == "call_method" else next(iter(spaces), "")
    name = (
        name[1:]
        if name in IN_PLACE_OPERATORS
        else "reshape"
        if name == "view"
        else name.rstrip("_")
    )
    kwargs = {key: value for key, value in node.kwargs.items() if key != "inplace"}
    if (
        name in TAILS
        and hasattr(SPACES.get(space), name)
        and node.args
        and isinstance(node.args[0], fx.Node)
        and _is_literal([node.args[1:], *kwargs.values()])
    ):
        return TailCall(space, name, list(node.args[1:]), kwargs)
    return None
