"""Reads the nodes of a recording: which are steps of a chain, and which are dropouts."""

from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.nn import functional

from .chain import ACTIVATIONS, Step

ENDINGS = ("softmax", "log_softmax", "sigmoid")
# The arguments after the input, in order, with their defaults. The first is a step's value.
_ARGUMENTS: dict[str, dict[str, Any]] = {
    "linear": {"weight": None, "bias": None},
    "dropout": {"p": 0.5, "training": True},
    "leaky_relu": {"negative_slope": 0.01},
    "elu": {"alpha": 1.0},
    "gelu": {"approximate": "none"},
    "softmax": {"dim": None, "dtype": None},
    "log_softmax": {"dim": None, "dtype": None},
}


class Call(NamedTuple):
    name: str
    input: Any
    arguments: dict[str, Any]


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def is_in_place(node: fx.Node) -> bool:
    name = name_of(node)
    return bool(node.kwargs.get("inplace")) or (name.endswith("_") and not name.endswith("__"))


def read_call(node: fx.Node) -> Call | None:
    """The call that the node makes, if it is one of torch's own with no unknown arguments."""
    name = name_of(node)
    known = any(node.target is getattr(space, name, None) for space in (torch, functional))
    if node.op != "call_method" and not known:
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
    call = read_call(node)
    if call is not None and "dropout" in call.name:
        return bool(call.arguments["p"] != 0) and call.arguments["training"] is not False
    return bool(node.kwargs.get("dropout_p", 0) != 0)


def read_step(node: fx.Node) -> Step | None:
    """The step that the node is, if the kernels have it. A dropout's rate is not yet rounded."""
    call = read_call(node)
    if call is None or not isinstance(call.input, fx.Node):
        return None
    name, value = call.name, next(iter(call.arguments.values()), 0.0)
    if name == "linear":
        return None if call.input in call.arguments.values() else Step(name)
    if name == "gelu":
        return {"none": Step("gelu"), "tanh": Step("gelu_tanh")}.get(str(value))
    if (name == "dropout" and call.arguments["training"] is True) or name in ACTIVATIONS:
        return Step(name, float(value)) if isinstance(value, Real) else None
    return None
