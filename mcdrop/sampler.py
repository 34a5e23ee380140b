"""MCDropout: the calls that users make."""

import dataclasses
import types
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .capture.bind import bind
from .capture.bound import Form
from .capture.entries import taker_of
from .capture.outputs import Output, at, in_form_of
from .capture.passes import Arguments, ModuleCall
from .capture.rates import NoDropoutError
from .collector import Collector, active
from .compiled import Compilable
from .core import private
from .core.checks import checked_integer, checked_samples
from .core.masks import ROW_LIMIT, Masks, seed_tensor
from .core.moments import Request, Results
from .core.tolerance import Rule
from .engine import Engine
from .explain import explanation
from .introspection import LikeModule
from .methods import through_wrapper
from .neighbours import with_neighbour
from .prediction import prediction_of, with_noise
from .scores import prediction_of_draws, with_scores
from .settings import NAMES, Settings


def check_no_tolerance(kwargs: Mapping[str, Any]) -> None:
    if "tolerance" in kwargs:
        raise TypeError(
            "sample gives every row the same number of draws, so it takes no tolerance; use predict"
        )


class MCDropout(Compilable):
    """Samples any module's dropout in eval mode.

    The module runs once, and only what depends on a dropout is repeated. In train mode this is the
    module itself. Its `state_dict` is the module's own, and each keyword argument can be set later.

    Args:
        module: any module.
        output: "softmax", "sigmoid" or "identity", applied to each sample before the statistics.
            Required unless the module ends in a softmax, log-softmax or sigmoid. A tuple or a
            mapping of these samples several of the module's outputs, from the same masks.
            "gaussian" is for a module that gives a mean and a log-variance, or a `Normal`.
        samples: T, at least 2. With a tolerance, the most that a row gets.
        p: replaces every non-zero dropout rate while sampling. If none reaches the output, it adds
            a dropout before the last weight layer. A mapping gives rates by patterns for the
            modules' names, as in `{"encoder.*": 0.1, "*": 0}`.
        confidence: the level of z in E ± zσ/√T.
        behavior: the score that `forward` returns: "mean", "optimistic" or "pessimistic".
        shared_masks: gives every example the same T masks.
        class_axis: the softmax's axis. By default it is where the last weight layer's units end up.
        tolerance: each row stops once its E is within this of its limit, at `confidence`. With
            "top", it stops once its class is settled. `result.samples` has each row's T.
    """

    _expects_fusing: ClassVar[bool] = False

    def __init__(
        self,
        module: nn.Module,
        *,
        output: Output = None,
        samples: int = 100,
        p: float | Mapping[str, float | None] | None = None,
        confidence: float = 0.99,
        behavior: str = "mean",
        shared_masks: bool = False,
        class_axis: int | None = None,
        tolerance: float | str | None = None,
    ) -> None:
        super().__init__(module)
        vars(self).update(_engine=Engine(self._expects_fusing))
        self._configure(
            Settings(output, samples, p, confidence, behavior, shared_masks, class_axis, tolerance)
        )

    def _configure(self, settings: Settings) -> None:
        try:
            self._engine.check(self._module, settings)
        except NoDropoutError as error:
            raise with_neighbour(error, self, self._module) from None
        vars(self).update(_settings=settings)

    @property
    def fused(self) -> bool:
        """Whether every weight layer after the first dropout runs in the kernel.

        Until a call shows otherwise, it is judged from the module's layers.
        """
        return self._engine.is_fused(self._module, self._settings)

    def _request(self, samples: int | None, draws: bool) -> Request:
        own = self._settings
        return Request(own.samples if samples is None else checked_samples(samples), own.z, draws)

    def _masks(self, arguments: Arguments, seed: Any, row_offset: Any) -> Masks:
        """The seed is a tensor, so that a compiled or captured call draws a new one each time."""
        first = arguments.args[0] if arguments.args else None
        if not isinstance(first, Tensor):
            leaves = [*private.tree_leaves(tuple(arguments)), *self.parameters()]
            first = next((x for x in leaves if isinstance(x, Tensor) and not x.is_meta), None)
        device = None if first is None else first.device
        if seed is not None and private.is_exporting_to_onnx():
            raise ValueError("in ONNX the runtime draws the masks, so they cannot follow a seed")
        row_offset = checked_integer("row_offset", row_offset, 0, ROW_LIMIT - 1)
        return Masks(seed_tensor(seed, device), row_offset, self._settings.shared_masks)

    def _collected_masks(self, arguments: Arguments, collector: Collector) -> Masks:
        if not torch.compiler.is_dynamo_compiling() or collector.as_tensors is None:
            return self._masks(arguments, collector.seed, collector.row_offset)
        seed, row_offset = collector.as_tensors
        own = self._masks(arguments, None if seed is None else 0, 0)
        return Masks(own.seed if seed is None else seed.to(own.seed.device), row_offset, own.shared)  # type: ignore[arg-type]

    def _run(
        self,
        arguments: Arguments,
        masks: Masks,
        request: Request,
        needs_output: bool,
        rule: Rule | None,
    ) -> tuple[Results, Form, Any]:
        if torch.compiler.is_dynamo_compiling():
            if rule is None:
                return self._run_compiled(arguments, masks, request, needs_output)
            private.break_graph("mcdrop: with a tolerance the work depends on the values")
            masks = masks._replace(row_offset=int(masks.row_offset))  # which may be a tensor
            return torch.compiler.disable(self._run)(arguments, masks, request, needs_output, rule)  # type: ignore[no-any-return]
        self._follow_tables()
        run = self._engine.run
        if private.is_under_dynamo():  # which has given up on this function
            run = torch.compiler.disable(run)
        try:
            return run(self._module, self._settings, arguments, masks, request, needs_output, rule)
        except NoDropoutError as error:
            raise with_neighbour(error, self, self._module) from None

    def _results(
        self,
        arguments: Arguments,
        samples: int | None,
        seed: int | None,
        row_offset: int,
        draws: bool,
        rule: Rule | None = None,
    ) -> Results:
        request, masks = self._request(samples, draws), self._masks(arguments, seed, row_offset)
        results = self._run(arguments, masks, request, False, rule)[0]
        if not results:
            raise ValueError(
                "with these arguments the module stops before its last layer, so it gives no "
                "prediction; call it as usual for its features"
            )
        return results

    def _in_form(self, results: Results, draws: bool) -> Any:
        output = self._settings.output
        if draws:
            return in_form_of(output, [result[0] for result in results])
        return in_form_of(output, [prediction_of(result) for result in results], with_noise)

    def predict(
        self,
        /,
        *args: Any,
        samples: int | None = None,
        seed: int | None = None,
        row_offset: int = 0,
        tolerance: float | str | None = None,
        **kwargs: Any,
    ) -> Any:
        """The `Prediction` of T samples, in either mode. Other arguments go to the module.

        If `output` is a tuple or a mapping, this is one of predictions. Without a `seed`, torch's
        generator gives a new one. Row i gets the masks of row `row_offset + i`, so a data set's
        masks need not depend on how it is cut into batches.
        """
        arguments, rule = Arguments(args, kwargs), self._settings.rule(tolerance)
        results = self._results(arguments, samples, seed, row_offset, False, rule)
        return self._in_form(results, False)

    def sample(
        self,
        /,
        *args: Any,
        samples: int | None = None,
        seed: int | None = None,
        row_offset: int = 0,
        **kwargs: Any,
    ) -> Any:
        """The T outputs themselves, `[T, *shape]`, in the form and from the masks of `predict`.

        No row stops early, whatever the head's tolerance.
        """
        check_no_tolerance(kwargs)
        results = self._results(Arguments(args, kwargs), samples, seed, row_offset, True)
        return self._in_form(results, True)

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """Each source of randomness on this input, what runs once, and what takes the rest."""
        arguments, engine = Arguments(args, kwargs), self._engine
        masks = self._masks(arguments, 0, 0)
        call = ModuleCall(self._module, arguments, masks)
        bound = bind(call, engine.wishes(self._settings), engine.knowledge, explaining=True)
        try:
            direct = engine.direct_route(self._module, self._settings, arguments)
            return explanation(
                bound,
                engine.knowledge,
                direct and direct[0],
                masks,
                self._request(None, False),
                self._settings.rule(),
            )
        finally:
            bound.undo()

    @LikeModule
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """In eval mode, what the module returns, with the chosen score for each sampled output."""
        arguments, collector = Arguments(args, kwargs), active.collector
        is_eager = not torch.compiler.is_dynamo_compiling()
        if (is_eager and taker_of(self._module)) or self.training:
            return self._module(*args, **kwargs)
        if collector is None:
            masks, request = self._masks(arguments, None, 0), self._request(None, False)
            rule = self._settings.rule()
        else:
            masks = self._collected_masks(arguments, collector)
            request = self._request(collector.samples, collector.draws)
            rule = None if collector.draws else self._settings.rule(collector.tolerance)
            if collector.visit is not None:
                return self._visited(arguments, masks, collector)
        results, form, output = self._run(arguments, masks, request, True, rule)
        if request.draws:
            predictions = [prediction_of_draws(result[0], request) for result in results]
        else:
            predictions = [prediction_of(result) for result in results]
        if collector is not None and results:
            collector.found.append((self._engine.key, self._in_form(results, request.draws)))
        return with_scores(output, self._settings, form, predictions)

    def _visited(self, arguments: Arguments, masks: Masks, collector: Collector) -> Any:
        assert collector.visit is not None
        wishes = self._engine.wishes(self._settings)._replace(**collector.wishes)
        masks = masks._replace(shared=wishes.shared_masks)
        bound = self._engine.bind(
            ModuleCall(self._module, arguments, masks), wishes, self._request(None, False)
        )
        visited = bound.route is not None and collector.visit(self, bound, masks)
        output = bound.finish(True)
        if visited:
            plain = at(output, bound.form.paths[0]).clone()
            collector.found.append((self._engine.key, (visited, plain)))
        return output

    def extra_repr(self) -> str:
        inner = f"{type(self._module).__name__}({self._module.extra_repr()})".removesuffix("()")
        return ", ".join([inner, self._settings.label, f"fused={self.fused}"])

    def __getattr__(self, name: str) -> Any:
        if name in NAMES and name not in private.children_of(self):
            return getattr(self._settings, name)
        found = super().__getattr__(name)
        if torch.compiler.is_dynamo_compiling() or type(found) is not types.MethodType:
            return found
        is_own = found.__self__ is self._module
        return through_wrapper(self, name, found, self._engine.warn) if is_own else found

    def __setattr__(self, name: str, value: Any) -> None:
        if name in NAMES and not isinstance(value, nn.Module):
            self._configure(dataclasses.replace(self._settings, **{name: value}))
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_engine"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Format 1 also has these three, which were empty or a record of warnings.
        unused = "_structure", "_compiled", "_warned"
        nn.Module.__setstate__(
            self, {name: value for name, value in state.items() if name not in unused}
        )
        vars(self).update(_engine=Engine(self._expects_fusing))
