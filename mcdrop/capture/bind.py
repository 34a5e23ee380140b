"""Binds a call: makes one pass through the module, and chooses the route for its samples.

What trials have shown is kept by the course that the pass takes, so it cannot go stale: a change to
the module gives another trace, which is then studied in its turn.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import autocast, private
from ..core.cache import remember
from ..core.layout import Layout
from ..core.masks import rounded
from ..core.meaning import Meaning
from ..run.route import GraphRoute
from . import study, survey
from .bound import Bound, Form, WithLoopGradients
from .draws import Draws
from .dropouts import Dropouts, Verdicts
from .interceptor import Insertion
from .layouts import site_layouts
from .loop import Loop
from .meanings import Lineage
from .outputs import Choice, Output, at, choose
from .passes import ModuleCall, Pass
from .rates import NoDropoutError, P, Rates
from .recorder import Recorder
from .study import Finding
from .switches import Kind
from .trace import Tracer

MOST_PASSES = 8
NO_FIXED_PLACE = (
    "the module calls other functions on every pass, so the dropout that p adds has no fixed "
    "place; put an nn.Dropout into it, or name its last layer in p"
)


class Wishes(NamedTuple):
    """The settings that decide what is sampled."""

    output: Output
    p: P
    class_axis: int | None
    shared_masks: bool


class _Outputs(NamedTuple):
    """The sampled outputs of a pass."""

    choices: Sequence[Choice]
    tensors: Sequence[Tensor]
    values: tuple[int, ...]
    """In the trace."""
    recorded: tuple[int, ...]
    """In the recording."""


class _Survey(NamedTuple):
    """All that follows from one trace."""

    finding: Finding
    added: tuple[Insertion, ...]
    """The dropouts that `p` adds."""
    meanings: Sequence[Meaning]
    layouts: Sequence[Layout]
    unreached: Sequence[int]
    recording: survey.Recording | None
    obstacle: str
    notes: Sequence[str]


@dataclasses.dataclass
class Knowledge(Verdicts):
    """What a head's earlier calls have shown."""

    findings: dict[Any, Finding] = dataclasses.field(default_factory=dict)
    """By a trace's outline, as is the next."""
    early_stops: dict[Any, bool] = dataclasses.field(default_factory=dict)
    surveys: dict[Any, _Survey] = dataclasses.field(default_factory=dict)
    """By the whole trace."""
    # As the last call ended up making its pass.
    added: tuple[Insertion, ...] = ()
    copies_inputs: bool = False


def bind(
    call: ModuleCall,
    wishes: Wishes,
    knowledge: Knowledge,
    recording: bool = True,
    explaining: bool = False,
) -> Bound:
    """Without `recording`, the route is the loop.

    `explaining` puts the modules into the trace, and allows an output that no dropout reaches.
    """
    binder = _Binder(call, wishes, knowledge, recording, explaining)
    call.output, call.copies_inputs = wishes.output, knowledge.copies_inputs
    study.check_scripts(call, thoroughly=False)
    call.initialise()
    for _ in range(MOST_PASSES):
        bound = None
        try:
            bound = binder.attempt()
        finally:
            if bound is None:
                call.state.restore()
        if bound is not None:
            binder.dropouts.keep()
            knowledge.added, knowledge.copies_inputs = binder.added, call.copies_inputs
            return bound
    raise RuntimeError(NO_FIXED_PLACE)


class _Binder:
    def __init__(
        self,
        call: ModuleCall,
        wishes: Wishes,
        knowledge: Knowledge,
        recording: bool,
        explaining: bool,
    ) -> None:
        self._call, self._wishes, self._knowledge = call, wishes, knowledge
        self._records, self._explains = recording, explaining
        self._rates = Rates(wishes.p, call.module)
        self.dropouts, self.added = Dropouts(call, self._rates, knowledge), knowledge.added
        self._passing: dict[Any, Finding] = {}
        """Findings that hold for this call only."""

    def _tracer(self, draws: Draws | None = None) -> Tracer:
        """For the real pass, or else for a trial with these draws."""
        return Tracer(
            self._call.state,
            self._rates,
            draws or self._call.plain_draws,
            self.dropouts.hidden + self.added,
            recorder=Recorder() if self._records and draws is None else None,
            naming=self._explains or draws is not None,
        )

    def attempt(self) -> Bound | None:
        """Makes the real pass. Returns None if what it shows calls for another."""
        done = self._call.run(self._tracer, self.dropouts.is_on)
        tracer, recorder, trace = done.mode, done.mode.recorder, done.mode.trace
        trace.reads = done.reads
        kinds = [self._knowledge.verdict(one).kind for one, is_on in done.reads.items() if is_on]
        bound = Bound(self._call, done, is_plain=all(kind is Kind.DROPOUT for kind in kinds))
        if study.may_stop_early(self._call) and self._stops_early(bound):
            return None if bound.is_undone else bound

        choices = tuple(choose(done.output, self._wishes.output))
        tensors = [at(done.output, choice.path) for choice in choices]
        values = tuple(map(tracer.value_of, tensors))
        outputs = _Outputs(
            choices, tensors, values, tuple(map(recorder.value_of, tensors)) if recorder else ()
        )
        key = trace.key(), recorder and recorder.key(), choices, *outputs[2:], repr(self._wishes)
        known = self._knowledge.surveys.get(key)
        outline = None if known else (trace.outline(), values, recorder and recorder.obstacle)
        finding = (
            known.finding
            if known
            else self._passing.get(outline) or self._knowledge.findings.get(outline)
        )
        if not self.dropouts.were_right_in(bound, is_new=finding is None):
            return None

        if known is None:
            lineage = Lineage(trace)
            added = self._added_dropouts(bound, lineage, values)
            if added != self.added and not any(site.is_own_dropout for _, site in trace.sites()):
                self.added = added
                return None
            known = self._survey(bound, outputs, lineage, added, outline, finding)
            if known.finding.is_conclusive:
                remember(self._knowledge.surveys, key, known)
        if known.added != self.added or (bound.is_undone and not known.finding.obstacle):
            self.added = known.added
            return None
        self._choose_route(bound, outputs, known)
        return bound

    def _stops_early(self, bound: Bound) -> bool:
        call, trace = self._call, bound.done.mode.trace
        outline = trace.outline()
        early = self._knowledge.early_stops.get(outline)
        if early is None:
            bound.undo()
            early = study.stops_early(call, trace, lambda: self._tracer(call.plain_draws))
            remember(self._knowledge.early_stops, outline, early)
        return early

    def _added_dropouts(
        self, bound: Bound, lineage: Lineage, values: Sequence[int]
    ) -> tuple[Insertion, ...]:
        rate = self._rates.common
        if not rate or not rounded(rate):
            return ()
        return survey.added_dropouts(
            bound.done.mode.trace, lineage, values, rate, not bound.is_plain
        )

    def _survey(
        self,
        bound: Bound,
        outputs: _Outputs,
        lineage: Lineage,
        added: tuple[Insertion, ...],
        outline: Any,
        finding: Finding | None,
    ) -> _Survey:
        trace, recorder = bound.done.mode.trace, bound.done.mode.recorder
        meanings = [
            survey.meaning_of(lineage, value, tensor, choice, self._wishes.class_axis)
            for choice, tensor, value in zip(*outputs[:3])
        ]
        layouts, lost = site_layouts(trace)
        if finding is None:
            finding = self._check(bound, outputs, layouts)
            remember(
                self._knowledge.findings if finding.is_conclusive else self._passing,
                outline,
                finding,
            )
        recording, obstacle = None, finding.obstacle
        if recorder and not obstacle:
            recording = survey.recording_of(recorder, outputs.recorded, layouts, meanings)
            recording = survey.described(recording, recorder, trace, finding.owners)
            if not survey.has_weight_layer(trace):
                obstacle = "it has no Linear layer or 1×1 convolution"
        elif survey.may_be_reached(trace, outputs.values):
            added = ()
        unreached = [] if self._rates.allows_zero else survey.unreached(trace, outputs.values)
        notes = self._notes(bound.done, bool(lost))
        return _Survey(finding, added, meanings, layouts, unreached, recording, obstacle, notes)

    def _check(self, bound: Bound, outputs: _Outputs, layouts: Sequence[Layout]) -> Finding:
        done, replayed = bound.done, None
        recorder = done.mode.recorder
        if private.is_faking() or private.is_transforming() or outputs.tensors[0].is_meta:
            return study.check_without_values(done.mode)
        if recorder and not recorder.obstacle:
            as_they_are = [Meaning("identity")] * len(outputs.choices)
            raw = survey.recording_of(recorder, outputs.recorded, layouts, as_they_are)
            replayed = study.replayed_sample(raw.graph, raw.constants(recorder))
        bound.undo()
        return study.check(
            self._call, done, self._tracer, self.dropouts.is_on, layouts, outputs.choices, replayed
        )

    def _notes(self, done: Pass[Tracer], has_lost_examples: bool) -> list[str]:
        notes = list(self.dropouts.notes(done.reads))
        if has_lost_examples and self._wishes.shared_masks:
            notes.append(
                "the examples cannot be followed to every dropout, so shared_masks shares along "
                "the first axis there"
            )
        return list(dict.fromkeys(notes))

    def _choose_route(self, bound: Bound, outputs: _Outputs, known: _Survey) -> None:
        recorder, choices = bound.done.mode.recorder, outputs.choices
        unreached = [index for index in known.unreached if not choices[index].is_variance]
        errors = [(index, str(choices[index])) for index in unreached]
        if errors and known.recording and not self._explains:
            raise NoDropoutError(errors[0][1])
        dtypes = [tensor.dtype for tensor in outputs.tensors]
        bound.form = Form([choice.path for choice in choices], known.meanings, dtypes)
        bound.obstacle, bound.notes = known.obstacle, known.notes
        bound.slow, bound.is_checked = known.finding.obstacle, known.finding.is_conclusive
        if recorder is None or known.recording is None:
            bound.undo()
            bound.route = self._loop(bound, choices, known, errors)
            return
        needs_loop = (
            not recorder.has_all_gradients
            and not private.is_faking()
            and not private.is_transforming()
        )
        if needs_loop or not bound.is_plain:
            for written in self._call.state.written:
                recorder.preserve(written.tensor)
            bound.undo()
        replay = GraphRoute(known.recording.graph, known.recording.constants(recorder))
        bound.route = (
            WithLoopGradients(replay, self._loop(bound, choices, known, []))
            if needs_loop
            else replay
        )

    def _loop(self, bound: Bound, choices: Sequence[Choice], known: _Survey, errors: Any) -> Loop:
        call = self._call
        # A script uses its weights unseen, so all of those count.
        weights = call.module.parameters()
        own = [call.replacements.get(id(x), x) for x in (*call.state.arguments.values(), *weights)]
        tensors = {id(x): x for x in own + bound.done.mode.differentiable if x.requires_grad}
        return Loop(
            call=call,
            rates=self._rates,
            is_on=self.dropouts.is_on,
            insertions=self.dropouts.hidden + self.added,
            layouts=known.layouts,
            choices=choices,
            meanings=known.meanings,
            tensors=list(tensors.values()),
            grad_enabled=torch.is_grad_enabled(),
            autocast=autocast.current(),
            generators=known.finding.generators,
            must_vary=errors,
        )
