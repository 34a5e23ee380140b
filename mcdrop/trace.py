"""Splits a module into a prefix, which PyTorch runs once, and a chain for the kernels."""

import dataclasses
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from . import masks
from .chain import Chain, Step
from .nodes import ENDINGS, is_dropout, is_in_place, is_site, name_of, read_call, read_step
from .recording import Recording
from .settings import checked_fraction
from .twin import is_sealed, make_twin
from .watch import HOOKS, Watch


@dataclasses.dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    ending: str | None
    """The module's own softmax, log_softmax or sigmoid."""
    ending_axis: int | None
    prefix: Callable[..., tuple[Tensor, Sequence[Tensor], Sequence[Tensor | None]]]
    constants: list[Tensor]
    called: list[nn.Module]
    """The modules that the prefix calls, directly or not."""
    watch: Watch

    def run_prefix(self, module: nn.Module, x: Tensor) -> tuple[Tensor, Chain]:
        """Runs as in eval mode, whatever the module's flags say."""
        training = [child for child in self.called if child.training]
        if training:
            if any(map(is_sealed, training)):
                raise RuntimeError(
                    "a scripted or compiled part of the module is in train mode; call .eval() first"
                )
            module = make_twin(module, False, {})
        features, weights, biases = self.prefix(module, x, self.constants)
        return features, Chain(self.steps, weights, biases)


def _refuse(reason: str) -> NoReturn:
    raise NotImplementedError(
        f"mcdrop cannot sample this module: {reason}. From its first dropout on, a head must be a "
        "chain of Linear, Dropout, ReLU, LeakyReLU, ELU, GELU, SiLU, Tanh and Hardswish. Wrap the "
        "part of the model that is one."
    )


def _record(module: nn.Module, opaque: set[nn.Module]) -> tuple[Recording, Recording]:
    if is_sealed(module):
        _refuse("it is scripted or compiled, or its forward was replaced")
    try:
        return Recording(module, True, opaque), Recording(module, False, opaque)
    except Exception as error:  # a forward can answer a proxy with any exception
        _refuse(f"the forward of {type(module).__name__} cannot be traced ({error})")


def _has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in HOOKS)


def _may_drop(module: nn.Module) -> bool:
    """Judges a module that could not be traced by its attributes and the names in its code."""
    for child in module.modules():
        if isinstance(child, nn.modules.dropout._DropoutNd):
            if child.p:
                return True
        elif isinstance(rate := getattr(child, "dropout", None), Real):
            if rate:
                return True
        else:
            names = getattr(getattr(child.forward, "__code__", None), "co_names", ())
            if any(
                "dropout" in n and hasattr(nn.functional, n) and not hasattr(child, n)
                for n in names
            ):
                return True
    return False


def _survey(module: nn.Module) -> tuple[set[nn.Module], set[nn.Module]]:
    """The submodules to call whole, and those whose attributes decide where dropout acts.

    Whatever ends before the first dropout is called, so that its hooks and its Python code run.
    The exception is torch's own layers that the kernel has too.
    """
    opaque: set[nn.Module] = set()
    inlined, deciding = {module}, set[nn.Module]()
    for recording in _record(module, set()):
        nodes = list(recording.graph.nodes)
        sites = [index for index, node in enumerate(nodes) if is_site(node)]
        layers = [index for index, node in enumerate(nodes) if name_of(node) == "linear"]
        split = sites[0] if sites else max(layers, default=len(nodes))
        for visit in recording.visits:
            child, made = visit.module, nodes[visit.nodes.start : visit.nodes.stop]
            native = type(child).__module__.startswith("torch.nn.") and not _has_hooks(child)
            if visit.failure:
                if any(map(is_site, made)) or _may_drop(child):
                    _refuse(
                        f"{recording.describe(child)} holds dropout but cannot be traced "
                        f"({visit.failure})"
                    )
                opaque.add(child)
                deciding.update(child.modules())
            elif visit.nodes.stop > split or (
                native and all(read_step(n) or is_dropout(n) for n in made)
            ):
                inlined.add(child)
            elif visit.gave_tensor or _has_hooks(child):
                opaque.add(child)
            if any(map(is_dropout, made)):
                deciding.add(child)
            if child in inlined and _has_hooks(child):
                _refuse(f"{recording.describe(child)} has hooks, which the kernel would not run")
    if _has_hooks(module):
        _refuse("it has hooks, which the kernel would not run; register them on the head instead")
    return opaque - inlined, deciding


def _without_dropout(graph: fx.Graph) -> list[Any]:
    numbers: dict[fx.Node, tuple[str, int]] = {}
    listing: list[Any] = []
    for node in graph.nodes:
        call = read_call(node)
        if call and is_dropout(node):
            numbers[node] = numbers[call.input]
        else:
            numbers[node] = ("node", len(listing))
            listing.append((node.target, fx.map_arg((node.args, node.kwargs), numbers.__getitem__)))
    return listing


def _sampling_graph(module: nn.Module, opaque: set[nn.Module]) -> Recording:
    """Sampling is the eval computation with dropout on: the train one, if only that differs."""
    training, evaluating = _record(module, opaque)
    for visit in (*training.visits, *evaluating.visits):
        if visit.failure:
            _refuse(f"{training.describe(visit.module)} cannot be traced ({visit.failure})")
    same = _without_dropout(training.graph) == _without_dropout(evaluating.graph)
    if not same or not all(map(torch.equal, training.constants, evaluating.constants)):
        _refuse("its train and eval computations differ by more than dropout")
    for node in list(training.graph.nodes):
        call = read_call(node)
        if call and is_dropout(node) and not is_site(node):
            node.replace_all_uses_with(call.input)
            training.graph.erase_node(node)
    return training


def _rounded(steps: list[Step], p: float | None) -> tuple[Step, ...]:
    """Applies the caller's `p`, and rounds the rates as the masks do."""
    if p is not None and all(step.name != "dropout" for step in steps):
        last = max(index for index, step in enumerate(steps) if step.name == "linear")
        steps = [*steps[:last], Step("dropout"), *steps[last:]]
    rounded = []
    for name, value in steps:
        if name == "dropout":
            rate = checked_fraction("a dropout's p", value, zero_allowed=True) if p is None else p
            value = masks.threshold(rate) / masks.LEVELS
        if name != "dropout" or value:
            rounded.append(Step(name, value))
    if p != 0 and all(step.name != "dropout" for step in rounded):
        raise ValueError(
            "the module has no active dropout (a rate of at least 2**-16), so every σ would be "
            "zero; pass a rate such as p=0.1 to sample before its last Linear layer"
        )
    return tuple(rounded)


def _writes_to_input(module: nn.Module) -> bool:
    """Whether an in-place operation could reach the caller's tensor, or a view of it."""
    recording = Recording(module, False, ())
    aliases = {recording.input}
    for node in recording.graph.nodes:
        if node.args and isinstance(node.args[0], fx.Node) and node.args[0] in aliases:
            if is_in_place(node) and not is_dropout(node):
                return True
            if not name_of(node).startswith(("linear", "conv")):
                aliases.add(node)
    return False


def trace(module: nn.Module, p: float | None) -> Program:
    opaque, deciding = _survey(module)
    recording = _sampling_graph(module, opaque)
    graph = recording.graph
    order = list(graph.nodes)
    source = order[-1].args[0]
    if not isinstance(source, fx.Node):
        _refuse("it does not return one tensor")

    # Walks back from the output, for as long as each value has no other use.
    taken, steps, layers = [order[-1]], list[Step](), list[dict[str, Any]]()
    ending = read_call(source)
    if ending and ending.name in ENDINGS and ending.arguments.get("dtype") is None:
        taken.append(source)
        source = ending.input
    else:
        ending = None
    while len(source.users) == 1 and (step := read_step(source)) and (call := read_call(source)):
        taken.append(source)
        steps.insert(0, step)
        if step.name == "linear":
            layers.insert(0, call.arguments)
        source = call.input
    if not layers or any(is_site(node) and node not in taken for node in order):
        culprit = recording.describe(source.meta["owner"])
        what = "branches" if len(source.users) > 1 else "is in the way"
        operation = "" if name_of(source) == "__call__" else f"`{name_of(source)}` in "
        _refuse(
            "it has no Linear layer"
            if source is recording.input and not layers
            else f"{operation}{culprit} {what}"
        )
    if any(is_in_place(node) and node not in taken for node in order[order.index(taken[-1]) :]):
        _refuse("an in-place operation runs beside its last layers")

    for node in taken:
        graph.erase_node(node)
    graph.output((source, *([layer[key] for layer in layers] for key in ("weight", "bias"))))
    if source is not recording.input and _writes_to_input(module):
        with graph.inserting_before(order[3]):
            clone = graph.call_method("clone", (recording.input,))
        recording.input.replace_all_uses_with(clone, lambda user: user is not clone)
    for node in reversed(recording.lookups):
        if not node.users:
            graph.erase_node(node)

    visited = {visit.module for visit in recording.visits}
    called = {child for parent in visited & opaque for child in parent.modules()}
    traced = set(module.modules()) - called | (visited - opaque) | deciding
    return Program(
        steps=_rounded(steps, p),
        ending=ending.name if ending else None,
        ending_axis=ending.arguments.get("dim") if ending else None,
        prefix=fx.GraphModule(nn.Module(), graph).forward,
        constants=recording.constants,
        called=list(called),
        watch=Watch(module, traced),
    )
