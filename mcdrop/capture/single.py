"""Makes each outermost call into a model draw one sample, in one pass of the module's Python."""

import functools
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..core import private
from ..core.cache import remember
from ..core.layout import Layout
from ..core.masks import Masks, rounded
from . import flags, study, survey
from .bind import MOST_PASSES, NO_FIXED_PLACE
from .bound import Bound
from .draws import Draws
from .dropouts import Dropouts, Verdicts
from .entries import CALLS
from .flags import Flags, Switch
from .generators import rewound, seed_all
from .interceptor import Insertion, Interceptor
from .layouts import site_layouts
from .meanings import Lineage
from .outputs import Output, at, choose, tensors_by_path, with_gaussians
from .passes import Arguments, ModuleCall, Pass, never, run_under
from .rates import Rates
from .trace import Tracer


class Head(NamedTuple):
    """A module whose output gets a dropout at this rate, if none reaches it."""

    output: Output
    rate: float


class _Signs(NamedTuple):
    """What shows that a pass has taken the course for which a recipe was made."""

    reads: Mapping[Switch, bool] = {}
    sites: int = 0
    heads: int = 0
    calls: int = 0
    """Of torch's functions. They count only where there is one of the above."""


class _Recipe(NamedTuple):
    """For a call's pass. The default serves one that has nothing to do with dropout."""

    signs: _Signs = _Signs()
    is_on: Callable[[Switch], bool] = never
    frozen: Collection[int] = frozenset()
    insertions: tuple[Insertion, ...] = ()
    layouts: Sequence[Layout] = ()
    generators: Sequence[int] = ()


class _Known(NamedTuple):
    """Of one method of one module."""

    verdicts: Verdicts
    outlines: dict[Any, bool]
    """Of the traces that have been audited."""
    recipes: dict[Any, _Recipe]


_known = weakref.WeakKeyDictionary[nn.Module, dict[Any, _Known]]()
"""By the model, since a program that wants T samples is likely to start T times."""


def _sampled_tensors(returned: Any, output: Output) -> list[Tensor]:
    if output is None and not isinstance(returned, Mapping):
        return [x for x in tensors_by_path(returned).values() if x.is_floating_point()]
    if output is None and "logits" not in returned:
        return _sampled_tensors(list(returned.values()), None)
    returned = with_gaussians(returned, output)
    return [at(returned, choice.path) for choice in choose(returned, output)]


class SingleSamples:
    def __init__(
        self, model: nn.Module, rates: Rates, heads: dict[int, Head], masks: Masks
    ) -> None:
        """`heads` are by the ids of their modules."""
        self._model, self._rates, self._heads, self._masks = model, rates, heads, masks
        self.modules = {id(module): module for module in private.modules_of(model)}
        self.calls = 0
        self.samples = 0
        """How many of the calls have drawn."""
        self._settings = repr((vars(rates), heads))
        self._ends: list[tuple[Head, list[Tensor]]] = []
        """What each head has returned in the present pass."""
        self._warned: set[str] = set()

    def wants(self, module: nn.Module) -> bool:
        return id(module) in self._heads or not flags.is_in_pass(module)

    def take(
        self, module: nn.Module, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        head = self._heads.get(id(module)) if name in CALLS else None

        def function(*args: Any, **kwargs: Any) -> Any:
            returned = method(*args, **kwargs)
            if head is not None:
                self._ends.append((head, _sampled_tensors(returned, head.output)))
            return returned

        if flags.is_in_pass(module):
            return function(*args, **kwargs)
        call = ModuleCall(self._model, Arguments(args, kwargs), self._masks)
        call.function = function
        try:
            return self._sample(call, (id(module), name))
        finally:
            self._ends = []

    def _sample(self, call: ModuleCall, entry: tuple[int, str]) -> Any:
        study.check_scripts(call, thoroughly=not self.calls)
        call.initialise()
        # The first tensor has the examples. Others, such as a cache, may grow with every call.
        shapes = [x.shape for x in call.state.arguments.values()]
        key = self._settings, *shapes[:1], *map(len, shapes)
        known = _known.setdefault(self._model, {}).setdefault(entry, _Known(Verdicts(), {}, {}))
        recipe = known.recipes.get(key, _Recipe())
        returned, signs = self._draw(call, recipe)
        if signs != recipe.signs:
            call.state.restore()
            recipe = self._study(call, known)
            if not known.verdicts.hidden:  # whose present rates only a trial shows
                remember(known.recipes, key, recipe)
            returned, signs = self._draw(call, recipe)
        self.calls += 1
        self.samples += bool(signs.sites)
        return returned

    def _signs(self, reads: dict[Switch, bool], mode: Interceptor) -> _Signs:
        signs = _Signs(reads, mode.sites, len(self._ends))
        return signs._replace(calls=mode.calls) if any(signs) else signs

    def _draw(self, call: ModuleCall, recipe: _Recipe) -> tuple[Any, _Signs]:
        draws, self._ends = Draws(self._masks, recipe.layouts), []
        draws.samples = range(self.samples, self.samples + 1)
        used = [call.generators()[index] for index in recipe.generators]
        with rewound(used):
            seed_all(used, self._masks, self.samples)
            mode = Interceptor(call.state, self._rates, draws, recipe.insertions)
            answers = Flags(call.state.modules, recipe.frozen, recipe.is_on)
            returned = run_under(mode, answers, call.function, call.arguments)
        return returned, self._signs(answers.reads, mode)

    def _study(self, call: ModuleCall, known: _Known) -> _Recipe:
        dropouts, added = Dropouts(call, self._rates, known.verdicts), tuple[Insertion, ...]()
        for _ in range(MOST_PASSES):
            insertions, self._ends = dropouts.hidden + added, []
            tracer = functools.partial(
                Tracer, call.state, self._rates, call.plain_draws, insertions
            )
            try:
                with rewound(call.generators()) as moved:
                    done = call.run(tracer, dropouts.is_on)
                signs, trace = self._signs(done.reads, done.mode), done.mode.trace
                trace.reads, wanted = done.reads, self._added_dropouts(done)
                outline = trace.outline()
                are_right = dropouts.were_right_in(Bound(call, done), outline not in known.outlines)
            finally:
                call.state.restore()
            remember(known.outlines, outline, True)
            if are_right and wanted == added:
                dropouts.keep()
                for note in set(dropouts.notes(done.reads)) - self._warned:
                    self._warned.add(note)
                    warnings.warn(f"mcdrop: {note}", stacklevel=2)
                on = frozenset(filter(dropouts.is_on, known.verdicts.verdicts))
                layouts = site_layouts(trace)[0]
                return _Recipe(signs, on.__contains__, call.frozen, insertions, layouts, moved)
            added = wanted
        raise RuntimeError(NO_FIXED_PLACE)

    def _added_dropouts(self, done: Pass[Tracer]) -> tuple[Insertion, ...]:
        ends = [(head.rate, list(map(done.mode.value_of, own))) for head, own in self._ends]
        trace, has_noise = done.mode.trace, any(done.reads.values())
        added = [
            survey.added_dropouts(trace, Lineage(trace), values, rate, has_noise)
            for rate, values in ends
            if rounded(rate) and not survey.may_be_reached(trace, values)
        ]
        return tuple(dict.fromkeys(one for own in added for one in own))
