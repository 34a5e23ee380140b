"""Works out whether a module is a prefix and a chain, and what that finding rests on."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from .chain import ACTIVATIONS
from .compiling import at_trace_time
from .guards import may_drop, role_of
from .kernel import chain_obstacle
from .matching import match, read_ending, simplify
from .moments import output_of
from .nodes import is_dropout, is_in_place, is_site, name_of, read_call, unit_axis_of
from .program import Program
from .recording import Recording, Unfusable
from .settings import NO_DROPOUT, Settings
from .sites import WEIGHT_LAYERS
from .watch import Watch, has_hooks

Flags = Callable[[nn.Module], Any]
_LITERALS = (bool, int, float, str, type(None))


@dataclasses.dataclass
class Structure:
    module: nn.Module
    watch: Watch
    defaults: list[tuple[str, Any]]
    """Of the arguments after the first."""
    program: Program | None
    obstacle: str
    """Why the kernel cannot take the module, if it cannot."""
    safe_to_train: set[nn.Module]
    """The modules whose flag was seen to switch nothing but dropout."""
    _stops_early: dict[Any, bool] = dataclasses.field(default_factory=dict)

    def is_usual(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether these are the arguments that were traced: an input, and the defaults."""
        if len(args) == 1 and not kwargs:
            return True
        given = [*zip([name for name, _ in self.defaults], args[1:]), *kwargs.items()]
        return 0 < len(args) <= 1 + len(self.defaults) and all(
            type(value) in _LITERALS and (name, value) in self.defaults for name, value in given
        )

    def stops_early(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the arguments ask for features, as timm's `pre_logits=True` does."""
        if (
            not args
            or self.is_usual(args, kwargs)
            or any(type(value) not in _LITERALS for value in (*args[1:], *kwargs.values()))
        ):
            return False
        return self._skips_last_layer(args[1:], tuple(kwargs.items()))

    @at_trace_time
    def _skips_last_layer(self, args: tuple[Any, ...], items: tuple[tuple[str, Any], ...]) -> bool:
        def layers(*args: Any, **kwargs: Any) -> list[nn.Module]:
            nodes = Recording(self.module, _eval, (), args, kwargs).graph.nodes
            return [node.meta["owner"] for node in nodes if name_of(node) in WEIGHT_LAYERS]

        if (args, items) not in self._stops_early:
            early = False
            with contextlib.suppress(Unfusable):
                usual, now = layers(), layers(*args, **dict(items))
                early = len(now) < len(usual) and now == usual[: len(now)]
            self._stops_early[args, items] = early
        return self._stops_early[args, items]


def _eval(_: nn.Module) -> bool:
    return False


def _survey(module: nn.Module, flags: Flags) -> tuple[set[nn.Module], set[nn.Module]]:
    """The submodules to call whole, and those whose attributes decide where dropout acts.

    Whatever ends before the first dropout is called, so that its hooks and its Python code run.
    The exception is torch's own layers that the kernel runs there too.
    """
    opaque: set[nn.Module] = set()
    inlined, deciding = {module}, set[nn.Module]()
    for recording in (Recording(module, flags, ()), Recording(module, _eval, ())):
        nodes = list(recording.graph.nodes)
        sites = [index for index, node in enumerate(nodes) if is_site(node)]
        layers = [index for index, node in enumerate(nodes) if unit_axis_of(node)]
        split = sites[0] if sites else max(layers, default=len(nodes))
        for visit in recording.visits:
            child, made = visit.module, nodes[visit.nodes.start : visit.nodes.stop]
            native = type(child).__module__.startswith("torch.nn.") and not has_hooks(child)
            if visit.failure:
                if any(map(is_site, made)) or any(map(may_drop, child.modules())):
                    raise Unfusable(
                        f"{recording.describe(child)} holds dropout but cannot be traced "
                        f"({visit.failure})"
                    )
                opaque.add(child)
                deciding.update(child.modules())
            elif visit.nodes.stop > split or (
                native
                and all(name_of(n) in ("linear", *ACTIVATIONS) or is_dropout(n) for n in made)
            ):
                inlined.add(child)
            elif visit.gave_tensor or has_hooks(child):
                opaque.add(child)
            if may_drop(child) or any(map(is_dropout, made)):
                deciding.add(child)
            if child in inlined and has_hooks(child):
                raise Unfusable(
                    f"{recording.describe(child)} has hooks, which the kernel would not run"
                )
    if has_hooks(module):
        raise Unfusable("it has hooks, which the kernel would not run")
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
            kwargs = {key: value for key, value in node.kwargs.items() if key != "dropout_p"}
            listing.append((node.target, fx.map_arg((node.args, kwargs), numbers.__getitem__)))
    return listing


def _sampling_graph(
    module: nn.Module, flags: Flags
) -> tuple[Recording, set[nn.Module], set[nn.Module]]:
    """The computation under `flags`, if it is that of eval mode but for dropout, and its survey."""
    opaque, deciding = _survey(module, flags)
    sampling, plain = Recording(module, flags, opaque), Recording(module, _eval, opaque)
    for visit in (*sampling.visits, *plain.visits):
        if visit.failure:
            raise Unfusable(f"{sampling.describe(visit.module)} cannot be traced ({visit.failure})")
    same = _without_dropout(sampling.graph) == _without_dropout(plain.graph)
    if not same or not all(map(torch.equal, sampling.constants, plain.constants)):
        raise Unfusable("its train and eval computations differ by more than dropout")
    for node in list(sampling.graph.nodes):
        call = read_call(node)
        if call and is_dropout(node) and not is_site(node):
            node.replace_all_uses_with(call.input)
            sampling.graph.erase_node(node)
    simplify(sampling.graph)
    return sampling, opaque, deciding


def _writes_to_input(module: nn.Module) -> bool:
    """Whether an in-place operation could reach the caller's tensor, or a view of it."""
    recording = Recording(module, _eval, ())
    aliases = {recording.input}
    for node in recording.graph.nodes:
        if node.args and isinstance(node.args[0], fx.Node) and node.args[0] in aliases:
            if is_in_place(node) and not is_dropout(node):
                return True
            if name_of(node) not in WEIGHT_LAYERS:
                aliases.add(node)
    return False


def _check(recording: Recording, settings: Settings) -> None:
    """Raises now what a call would raise later."""
    *nodes, output = recording.graph.nodes
    if settings.p is None and not any(map(is_site, nodes)):
        raise ValueError(NO_DROPOUT)
    last = output.args[0]
    if isinstance(last, fx.Node) and name_of(last) not in ("__call__", "getitem"):
        ending = read_ending(last)
        output_of(settings.output, ending and ending[1].name)


def _program(
    module: nn.Module, recording: Recording, settings: Settings, called: set[nn.Module]
) -> tuple[Program, str]:
    own, nodes, source, tensors = match(recording)
    chain = own.with_rates(settings.p)
    graph = recording.graph
    for node in reversed([*nodes, graph.output_node()]):
        graph.erase_node(node)
    graph.output((source, tensors))
    if source is not recording.input and _writes_to_input(module):
        with graph.inserting_before(list(graph.nodes)[3]):
            clone = graph.call_method("clone", (recording.input,))
        recording.input.replace_all_uses_with(clone, lambda user: user is not clone)
    for node in reversed(recording.lookups):
        if not node.users:
            graph.erase_node(node)
    output = output_of(settings.output, chain.ending)
    prefix = fx.GraphModule(nn.Module(), graph).forward
    program = Program(
        chain.text(),
        own.text(),
        chain.owners(),
        output,
        chain.ending,
        prefix,
        recording.constants,
        list(called),
    )
    return program, chain_obstacle(chain)


def _sampling_flag(module: nn.Module) -> Any:
    """The flag that the source calls for. Where that is unclear, the comparison decides."""
    role = role_of(module)
    return role.training or (role.forced and may_drop(module))


def trace(module: nn.Module, settings: Settings) -> Structure:
    program, traced, safe = None, set(module.modules()), set[nn.Module]()
    try:
        try:
            recording, opaque, deciding = _sampling_graph(module, lambda _: True)
            safe = {module, *(visit.module for visit in recording.visits)} - opaque
            safe = {child for child in safe if may_drop(child)}
        except Unfusable:  # such as for an auxiliary output, or stochastic depth
            recording, opaque, deciding = _sampling_graph(module, _sampling_flag)
        _check(recording, settings)
        visited = {visit.module for visit in recording.visits}
        called = {child for parent in visited & opaque for child in parent.modules()}
        program, obstacle = _program(module, recording, settings, called)
        traced = traced - called | (visited - opaque) | deciding
    except Unfusable as error:
        obstacle = str(error)
    defaults = []
    if program:
        defaults = [
            (name, one.default)
            for name, one in inspect.signature(module.forward).parameters.items()
        ][1:]
    return Structure(module, Watch(module, traced), defaults, program, obstacle, safe)
