"""The path of a head's call: read or record the module, draw from the route, and warn once."""

import contextlib
import uuid
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .capture import layers
from .capture.bind import Knowledge, Wishes, bind
from .capture.bound import Bound, Form
from .capture.passes import Arguments, ModuleCall
from .capture.rates import Rates
from .capture.repeat import Repeats
from .core import private
from .core.masks import Masks
from .core.moments import Request, Results
from .core.tolerance import Rule
from .run import first_use, kernel
from .run.route import EXPORTERS, GraphRoute, Route, results_of
from .run.stopping import results_until
from .settings import Settings
from .shortcut import Shortcut

BARE = ((),)
"""The paths of a module that returns one tensor."""


class Engine:
    """What a head learns and says in its calls. A copy of the head starts with a new one."""

    def __init__(self, expects_fusing: bool) -> None:
        self.expects_fusing, self.knowledge = expects_fusing, Knowledge()
        self.key = uuid.uuid4().hex
        self.was_fused: bool | None = None
        """In the last recorded call."""
        self.compiled: list[Any] = []
        """What compiled programs refer to."""
        self._reading: layers.Reading | None = None
        self._shortcut: Shortcut | None = None
        self._repeats: tuple[Settings, Repeats] | None = None
        self._warned: set[str] = set()

    def warn(self, message: str) -> None:
        """Once for each message."""
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"mcdrop: {message}", stacklevel=5)

    def warn_unfused(self, obstacle: str, device: torch.device | None = None) -> None:
        if obstacle and device and not self.expects_fusing:
            first_use.check_for_masks(device)
        elif obstacle and self.expects_fusing:
            self.warn(
                f"this head is not fused, because {obstacle}. PyTorch takes over from the "
                "kernel where it must, with the same statistics. mcdrop.MCDropout does that "
                "without a warning."
            )

    def wishes(self, settings: Settings) -> Wishes:
        return Wishes(settings.output, settings.p, settings.class_axis, settings.shared_masks)

    def _read(self, module: nn.Module) -> tuple[layers.Reading, list[Any]] | None:
        reading = self._reading
        tensors = reading.tensors() if reading else None
        if reading is None or tensors is None:
            found = layers.read(module)
            reading = self._reading = layers.Reading(module, *found) if found else None
            tensors = reading.tensors() if reading else None
        if reading is None or tensors is None:
            return None
        is_ordinary = private.ORDINARY_TENSORS.issuperset(map(type, tensors))
        return (reading, tensors) if is_ordinary else None

    def direct(
        self, module: nn.Module, settings: Settings, rank: int | None
    ) -> tuple[layers.Direct, Sequence[layers.Entry], list[Any]] | None:
        """The module as a chain that needs no pass, with its entries and tensors."""
        found = self._read(module) if settings.is_simple else None
        if found is None:
            return None
        reading, tensors = found
        present = tuple([tensor is not None for tensor in tensors])
        own = settings.output, settings.p, settings.class_axis
        direct = layers.direct(reading.entries, present, rank, *own)
        return direct and (direct, reading.entries, tensors)

    def _layers_obstacle(self, module: nn.Module, settings: Settings) -> str | None:
        """What keeps a module that needs no pass from the kernel. None for any other module."""
        found = self.direct(module, settings, None)
        return found and kernel.obstacle(found[0].chain, found[2][0].dtype, found[2][0].device)

    def check(self, module: nn.Module, settings: Settings) -> None:
        """Raises and warns now, of as much as can be known without a call."""
        Rates(settings.p, module)
        if found := self.direct(module, settings, None):
            self.warn_unfused(kernel.obstacle(found[0].chain, torch.float32, torch.device("cpu")))

    def is_fused(self, module: nn.Module, settings: Settings) -> bool:
        obstacle = self._layers_obstacle(module, settings)
        if obstacle is not None:
            return not obstacle and self.was_fused is not False
        if self.was_fused is not None:
            return self.was_fused
        weight = next(module.parameters(), torch.empty(0))
        return not kernel.tensor_obstacle(weight.dtype, weight.device) and layers.looks_fusable(
            module
        )

    def direct_route(
        self, module: nn.Module, settings: Settings, arguments: Arguments
    ) -> tuple[GraphRoute, layers.Direct] | None:
        args, kwargs = arguments
        if kwargs or len(args) != 1:
            return None
        x = args[0]
        is_ordinary = type(x) in private.ORDINARY_TENSORS and x is not None
        found = self.direct(module, settings, x.dim() if is_ordinary else None)
        if found is None or not is_ordinary:
            if found and not isinstance(x, Tensor):
                raise TypeError(f"the head's input is a {type(x).__name__}; expected a tensor")
            return None
        direct, entries, tensors = found
        return GraphRoute(direct.graph, layers.constants_of(x, entries, tensors)), direct

    def bind(self, call: ModuleCall, wishes: Wishes, request: Request) -> Bound:
        """Runs the module's pass, and warns of what it shows."""
        if private.is_traced():
            bound = _bind_for_export(call, wishes)
        else:
            bound = bind(call, wishes, self.knowledge)
        if bound.route is None:
            return bound
        obstacle, route = bound.obstacle, bound.replay
        if not obstacle and route is not None:
            with private.untraced() if private.is_traced() else contextlib.nullcontext():
                obstacle = route.obstacle(wishes.shared_masks, request)
        self.was_fused = not obstacle
        try:
            for note in bound.notes:
                self.warn(note)
            if bound.slow:
                start = "this head is not fused, and" if self.expects_fusing else "this module"
                self.warn(f"{start} runs whole once for each sample, because {bound.slow}")
            else:
                self.warn_unfused(obstacle, call.device)
        except Warning:  # the caller has made it an error
            bound.undo()
            raise
        return bound

    def run(
        self,
        module: nn.Module,
        settings: Settings,
        arguments: Arguments,
        masks: Masks,
        request: Request,
        needs_output: bool,
        rule: Rule | None = None,
    ) -> tuple[Results, Form, Any]:
        """The results, the form of the sampled outputs, and what the plain pass returned.

        With a `rule`, the results are those of `results_until`.
        """
        shortcut = self._shortcut if rule is None else None
        if shortcut and (taken := shortcut.run(settings, arguments, masks, request)):
            return taken
        if self._repeats is None or self._repeats[0] is not settings:
            self._repeats = settings, Repeats(module)
        repeats = self._repeats[1]
        if repeated := repeats.follow(arguments, needs_output):
            results = _draw(repeated.route, repeated.route, masks, request, rule)
            return results, repeated.form, repeated.output
        if found := self.direct_route(module, settings, arguments):
            route, direct = found
            results, x = _draw(route, route, masks, request, rule), route.tensors[0]
            self.warn_unfused(kernel.obstacle(direct.chain, x.dtype, x.device), x.device)
            form, self.was_fused = Form(BARE, (direct.meaning,), (x.dtype,)), None
            if rule is None:
                self._shortcut = Shortcut.of(self._reading, settings, route, form, request)
            return results, form, None
        bound = self.bind(ModuleCall(module, arguments, masks), self.wishes(settings), request)
        results = (
            [] if bound.route is None else _draw(bound.route, bound.replay, masks, request, rule)
        )
        if not (private.is_traced() or private.is_transforming()):
            repeats.learn(bound, needs_output)
        return results, bound.form, bound.finish(needs_output and tuple(bound.form.paths) != BARE)


def _draw(
    route: Route, replay: GraphRoute | None, masks: Masks, request: Request, rule: Rule | None
) -> Results:
    if rule is None:
        return results_of(route, masks, request)
    return results_until(rule, route, replay, masks, request)


def _bind_for_export(call: ModuleCall, wishes: Wishes) -> Bound:
    """Only the last pass is to be part of the program."""
    if not private.is_faking():
        raise RuntimeError(
            "a module with code of its own cannot be sampled under torch.jit.trace or a tracer on "
            f"real tensors; {EXPORTERS}"
        )
    knowledge = Knowledge()
    with private.untraced(), private.with_sizes_left_free():
        bind(call, wishes, knowledge).undo()
    bound = bind(call, wishes, knowledge)
    if bound.slow:
        raise RuntimeError(f"this module cannot be exported, because {bound.slow}")
    return bound
