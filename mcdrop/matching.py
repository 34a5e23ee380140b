"""Finds the chain at the end of a recorded graph."""

import operator
from typing import Any, NamedTuple

from torch import fx
from torch.nn import functional

from .chain import ACTIVATIONS, RESHAPES, TENSORS, Chain, Step, maxout
from .moments import ENDINGS
from .nodes import (
    Call,
    is_in_place,
    is_site,
    name_of,
    read_call,
    read_step,
    read_tail,
    unit_axis_of,
)
from .recording import Recording, Unfusable


class Match(NamedTuple):
    chain: Chain
    """With the module's own rates."""
    nodes: list[fx.Node]
    """Those that the chain replaces, in order."""
    source: fx.Node
    tensors: list[Any]


def _is_row_count(size: Any, x: Any) -> bool:
    """Whether it is `x.size(0)` or `x.shape[0]`."""
    if isinstance(size, fx.Node) and size.target is operator.getitem and size.args[1] == 0:
        whole: Any = size.args[0]
        return (whole.target, whole.args) in ((getattr, (x, "shape")), ("size", (x,)))
    return isinstance(size, fx.Node) and (size.target, size.args) == ("size", (x, 0))


def _replace(node: fx.Node, op: str, target: Any, *args: Any) -> None:
    unused = node.all_input_nodes
    node.op, node.target, node.args, node.kwargs = op, target, args, {}
    for other in unused:
        if not other.users and other in node.graph.nodes:
            unused += other.all_input_nodes
            node.graph.erase_node(other)


def simplify(graph: fx.Graph) -> None:
    """Rewrites common spellings into the ones that `match` knows."""
    for node in list(graph.nodes):
        x, *rest = node.args or [None]
        if not isinstance(x, fx.Node):
            continue
        if node.target in ("view", "reshape") and rest[1:] == [-1] and _is_row_count(rest[0], x):
            _replace(node, "call_method", "flatten", x, 1)
        # vmap has no rule for what torch does inside this one.
        if node.target is functional.adaptive_avg_pool2d and rest in ([1], [(1, 1)]):
            _replace(node, "call_method", "mean", x, (-2, -1), True)
        sizes: Any = (
            x.args[2]
            if name_of(x) == "unflatten" and x.args[1:2] == (-1,) and len(x.args) == 3
            else ()
        )
        if (
            node.target == "amax"
            and (rest, node.kwargs) == ([-1], {})
            and len(sizes) == 2
            and sizes[0] == -1
        ):
            _replace(node, "call_function", maxout, x.args[0], sizes[1])


def read_ending(node: fx.Node) -> tuple[fx.Node, Call] | None:
    """The softmax, log_softmax or sigmoid that the output is. A sigmoid may then be reshaped."""
    names: tuple[str, ...] = ENDINGS
    while (tail := read_tail(node)) and tail.name in RESHAPES:
        node, names = node.all_input_nodes[0], ("sigmoid",)
    call = read_call(node)
    return (node, call) if call and call.name in names else None


def _input_of(node: fx.Node) -> Any:
    return node.args[0] if node.args else node.kwargs["input"]


def _path_to(node: fx.Node, ending: fx.Node | None) -> tuple[fx.Node, list[fx.Node]]:
    """Walks back for as long as each value has no other use, and could be in a chain."""
    path: list[fx.Node] = []
    while len(node.users) == 1 and (node is ending or read_step(node) or read_tail(node)):
        path.insert(0, node)
        node = _input_of(node)
    return node, path


def _flatten_first(path: list[fx.Node], first: int) -> int:
    """Dropout and then a flatten is the same as the reverse. Returns the dropout's new place."""
    dropout, flatten = path[first], path[first + 1] if first + 1 < len(path) else None
    call = flatten and read_call(flatten)
    if not flatten or not call or call.name != "flatten" or call.arguments["start_dim"] != 1:
        return first
    source = _input_of(dropout)
    flatten.replace_all_uses_with(dropout)
    flatten.replace_input_with(dropout, source)
    dropout.replace_input_with(source, flatten)
    dropout.prepend(flatten)
    path[first : first + 2] = flatten, dropout
    return first + 1


def match(recording: Recording) -> Match:
    def blocked(node: fx.Node) -> Unfusable:
        operation = "" if name_of(node) == "__call__" else f"`{name_of(node)}` in "
        what = "branches" if len(node.users) > 1 else "is in the way"
        return Unfusable(f"{operation}{recording.describe(node.meta['owner'])} {what}")

    order = list(recording.graph.nodes)
    last = order[-1].args[0]
    if not isinstance(last, fx.Node):
        raise Unfusable("it does not return one tensor")
    ending = read_ending(last)
    source, path = _path_to(last, ending and ending[0])
    sites = [node for node in order if is_site(node)]
    layers = [node for node in path if unit_axis_of(node)]
    if not layers and source is recording.input:
        raise Unfusable("it has no Linear layer or 1×1 convolution")
    if not layers or not set(sites) <= set(path):
        raise blocked(source)

    unit_axis = unit_axis_of(layers[-1]) or -1
    first = _flatten_first(path, path.index(sites[0])) if sites else path.index(layers[-1])
    # The CPU kernel is also the faster for the Linear layers just before the first dropout.
    while (
        first
        and unit_axis == -1
        and name_of(path[first - 1]).rstrip("_") in ("linear", *ACTIVATIONS)
        and read_step(path[first - 1])
    ):
        first -= 1
    path = path[first:]

    steps, tensors, tail = list[Step](), list[Any](), list[Any]()
    for node in path:
        step, call = read_step(node), read_call(node)
        on_last_axis = step and step.name in ("layer_norm", "maxout")
        if ending and node is ending[0]:
            continue
        if (
            step
            and call
            and not tail
            and (-1 if on_last_axis else unit_axis_of(node)) in (None, unit_axis)
        ):
            steps.append(step)
            tensors += [call.arguments.get(name) for name in TENSORS.get(step.name, ())]
        elif (after := read_tail(node)) is not None:
            tail.append((node, after))
        else:
            raise blocked(tail[0][0] if tail else node)
    if all(step.name != "linear" for step in steps):
        raise Unfusable("no Linear layer or 1×1 convolution follows its dropout")
    order = list(recording.graph.nodes)
    if any(is_in_place(node) and node not in path for node in order[order.index(path[0]) :]):
        raise Unfusable("an in-place operation runs beside its last layers")
    if is_in_place(path[0]) and len(_input_of(path[0]).users) > 1:
        raise blocked(_input_of(path[0]))

    name, axis = (ending[1].name, ending[1].arguments.get("dim")) if ending else (None, None)
    if not isinstance(axis, int | None):
        raise blocked(last)
    chain = Chain(steps, unit_axis, [call for _, call in tail], name, axis)
    return Match(chain, path, _input_of(path[0]), tensors)
