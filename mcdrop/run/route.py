"""The one interface of all routes, and how autograd sees them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..core import private
from ..core.masks import Masks
from ..core.meaning import Meaning
from ..core.moments import Request, Results
from ..graph.graph import Graph, with_rate
from . import ops, standard
from .gradients import gradients_of
from .plan import plan_for
from .program import Program

EXPORTERS = "use torch.export, or torch.onnx.export without dynamo=False"


class Route(Protocol):
    """A call whose prefix has run. It gives the draws or the moments of any samples."""

    @property
    def meanings(self) -> Sequence[Meaning]: ...
    @property
    def tensors(self) -> Sequence[Any]:
        """What a gradient may flow to."""

    def run(self, tensors: Sequence[Any], masks: Masks, request: Request) -> Results: ...
    def gradients(
        self,
        tensors: Sequence[Any],
        wanted: Sequence[int],
        masks: Masks,
        request: Request,
        results: Results,
        grads: Results,
    ) -> Sequence[Tensor | None]: ...
    def at_rate(self, rate: float) -> "Route":
        """With this rate for every dropout that is sampled."""


class GraphRoute(NamedTuple):
    graph: Graph
    tensors: Sequence[Any]
    """The graph's constants."""

    @property
    def meanings(self) -> Sequence[Meaning]:
        return self.graph.meanings

    def run(self, tensors: Sequence[Any], masks: Masks, request: Request) -> Results:
        return plan_for(self.graph).run(tensors, masks, request)

    def gradients(
        self,
        tensors: Sequence[Any],
        wanted: Sequence[int],
        masks: Masks,
        request: Request,
        results: Results,
        grads: Results,
    ) -> Sequence[Tensor | None]:
        plan = plan_for(self.graph)
        return gradients_of(plan, tensors, wanted, masks, request, results, grads)

    def program(self, shared_masks: bool, request: Request) -> Program:
        return plan_for(self.graph).program(self.tensors, shared_masks, request)

    def obstacle(self, shared_masks: bool, request: Request) -> str:
        """Why some weight layer does not run in the kernels."""
        return plan_for(self.graph).obstacle(self.tensors, shared_masks, request)

    def at_rate(self, rate: float) -> "GraphRoute":
        return self._replace(graph=with_rate(self.graph, rate))


def needs_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class _Sampled(torch.autograd.Function):
    """Keeps only the results. Backward draws the samples again, a chunk at a time."""

    @staticmethod
    def forward(route: Route, masks: Masks, request: Request, seed: Tensor, *tensors: Any) -> Any:
        results = route.run(tensors, masks._replace(seed=seed), request)
        return tuple(tensor for result in results for tensor in result)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.route, ctx.masks, ctx.request, seed, *operands = inputs
        ctx.others = [None if isinstance(x, Tensor) else x for x in operands]
        tensors = [x if isinstance(x, Tensor) else None for x in operands]
        results = ctx.request.grouped(output, ctx.route.meanings)
        needed = [] if ctx.request.draws else [x for result in results for x in result[:2]]
        ctx.save_for_backward(seed, *tensors, *needed)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        seed, *saved = ctx.saved_tensors
        route, count = ctx.route, len(ctx.others)
        tensors = [other if x is None else x for x, other in zip(saved, ctx.others)]
        results = [saved[count + 2 * index :][:2] for index in range(len(route.meanings))]
        grouped = ctx.request.grouped(grads, route.meanings)
        wanted = [index for index, needs in enumerate(ctx.needs_input_grad[4:]) if needs]
        masks = ctx.masks._replace(seed=seed)
        found = dict(
            zip(wanted, route.gradients(tensors, wanted, masks, ctx.request, results, grouped))
        )
        return None, None, None, None, *map(found.get, range(count))

    @staticmethod
    def vmap(info: Any, axes: Any, *inputs: Any) -> Any:
        calls = [
            _Sampled.apply(
                *(x.select(a, index) if isinstance(a, int) else x for x, a in zip(inputs, axes))
            )
            for index in range(info.batch_size)
        ]
        return tuple(map(torch.stack, zip(*calls))), 0


def is_watched(tensors: Sequence[Any]) -> bool:
    """Whether autograd, a transform or a tracer has to see what is done with them."""
    return (
        private.is_traced()
        or private.is_transforming()
        or (torch.is_grad_enabled() and any(map(needs_gradient, tensors)))
    )


def results_of(route: Route, masks: Masks, request: Request) -> Results:
    """Runs the route in a way that whatever is watching torch can follow."""
    tensors = route.tensors
    if not is_watched(tensors):
        return route.run(tensors, masks, request)
    if private.is_traced():
        if private.is_jit_tracing():
            raise RuntimeError(f"torch.jit cannot trace a sampling head; {EXPORTERS}")
        assert isinstance(route, GraphRoute)
        if private.is_exporting_to_onnx():
            return standard.results(route.graph, tensors, masks.shared, request)
        return ops.sample(route.graph, tensors, masks, request)
    flat = _Sampled.apply(route, masks, request, masks.seed, *tensors)
    return request.grouped(flat, route.meanings)
