"""A call whose pass has run: the route that draws its samples, and what is left to do after."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.masks import Masks
from ..core.meaning import Meaning
from ..core.moments import Request, Results
from ..run.route import GraphRoute, Route
from .loop import Loop
from .outputs import Path, at
from .passes import ModuleCall, Pass
from .trace import Tracer


class Form(NamedTuple):
    """Of the sampled outputs, as the module returns them. None at all if it stops early."""

    paths: Sequence[Path] = ()
    meanings: Sequence[Meaning] = ()
    dtypes: Sequence[torch.dtype] = ()


class WithLoopGradients(NamedTuple):
    """The route for a module with derivatives of its own, which only its Python can give."""

    replay: GraphRoute
    loop: Loop

    @property
    def meanings(self) -> Sequence[Meaning]:
        return self.loop.meanings

    @property
    def tensors(self) -> Sequence[Tensor]:
        return self.loop.tensors

    def run(self, tensors: Sequence[Any], masks: Masks, request: Request) -> Results:
        return self.replay.run(self.replay.tensors, masks, request)

    def gradients(self, *args: Any, **kwargs: Any) -> Sequence[Tensor | None]:
        return self.loop.gradients(*args, **kwargs)

    def at_rate(self, rate: float) -> "WithLoopGradients":
        return WithLoopGradients(self.replay.at_rate(rate), self.loop.at_rate(rate))


@dataclasses.dataclass
class Bound:
    """Draw from `route`, and then `finish` or `undo`."""

    call: ModuleCall
    done: Pass[Tracer]
    is_undone: bool = False
    """Whether the pass had changed the module, and that has been taken back."""
    is_plain: bool = True
    """Whether the pass has computed what eval mode does."""
    is_checked: bool = False
    """Whether a real sample has shown that the route is right."""
    route: Route | None = None
    form: Form = dataclasses.field(default_factory=Form)
    obstacle: str = ""
    """Why some weight layer is not part of a chain."""
    slow: str = ""
    """Why the module runs once for each sample."""
    notes: Sequence[str] = ()

    @property
    def replay(self) -> GraphRoute | None:
        route = self.route.replay if isinstance(self.route, WithLoopGradients) else self.route
        return route if isinstance(route, GraphRoute) else None

    def plain_outputs(self) -> list[Tensor]:
        """The sampled outputs as the pass gave them."""
        return [at(self.done.output, path) for path in self.form.paths]

    def undo(self) -> None:
        """Leaves the module untouched."""
        self.is_undone |= bool(self.call.state.restore())

    def finish(self, needs_output: bool) -> Any:
        """Leaves the module as one plain call does, and returns what that call returns."""
        if self.is_undone or (needs_output and not self.is_plain):
            return self.call.run_plainly()
        return self.done.returned
