"""Settles which of a module's switches are on in a call, and which dropouts are to be inserted."""

import dataclasses
from collections.abc import Collection, Iterator

from . import study
from .bound import Bound
from .flags import Switch
from .interceptor import Insertion
from .passes import ModuleCall
from .rates import Rates
from .switches import Kind, Verdict, audit, hidden_dropouts

_UNKNOWN = Verdict(Kind.TRAINING)


@dataclasses.dataclass
class Verdicts:
    """What earlier calls have shown of the switches."""

    verdicts: dict[Switch, Verdict] = dataclasses.field(default_factory=dict)
    # How the last call ended up making its pass, which is how the next one starts.
    hidden: tuple[Insertion, ...] = ()
    frozen: Collection[int] = frozenset()

    def verdict(self, switch: Switch) -> Verdict:
        return self.verdicts.get(switch, _UNKNOWN)


class Dropouts:
    def __init__(self, call: ModuleCall, rates: Rates, known: Verdicts) -> None:
        self._call, self._rates, self._known = call, rates, known
        call.frozen, self.hidden = known.frozen, known.hidden
        self._is_audited = False
        self._hiding: set[Switch] | None = None
        """The switches behind which `hidden` has been looked for in this call."""

    def is_on(self, switch: Switch) -> bool:
        kind = self._known.verdict(switch).kind
        if kind is Kind.DROPOUT or kind is Kind.TRAINING:
            return kind is Kind.DROPOUT
        module = switch.module()
        is_wanted = kind is Kind.LAYER or id(module) in self._rates.named
        return is_wanted and self._rates.of_module(module) != 0

    def were_right_in(self, bound: Bound, is_new: bool) -> bool:
        """Finds out which switches are to be on, and whether the pass still stands."""
        call, known, reads = self._call, self._known, bound.done.reads
        before = call.frozen, self.hidden
        if is_new and not self._is_audited:
            self._is_audited = True
            study.check_scripts(call, thoroughly=True)
            if reads or call.frozen or call.overrides_train():
                bound.undo()
                call.find_frozen()
            if reads or call.frozen != before[0]:
                alive = {one: old for one, old in known.verdicts.copy().items() if one.module()}
                known.verdicts = alive | audit(call, call.output)
        if any(self.is_on(one) != answer for one, answer in reads.items()):
            return False
        hiding = {one for one, on in reads.items() if not on and known.verdict(one).hides_dropout}
        if hiding != self._hiding:
            self._hiding, self.hidden = hiding, ()
            if hiding:
                bound.undo()
                self.hidden = hidden_dropouts(call, call.output, self.is_on, hiding)
        return before == (call.frozen, self.hidden) and not bound.is_undone

    def keep(self) -> None:
        """For the next call."""
        self._known.frozen, self._known.hidden = self._call.frozen, self.hidden

    def notes(self, reads: dict[Switch, bool]) -> Iterator[str]:
        """What the caller should be warned of."""
        root = self._call.module
        for switch, is_on in reads.items():
            kind, module = self._known.verdict(switch).kind, switch.module()
            rate = self._rates.of_module(module)
            if kind is Kind.UNCLEAR and not is_on and rate != 0:
                yield (
                    f"{study.label_of(module, root)} makes random draws in train mode that could "
                    "be dropout or augmentation, so they are off; "
                    f"p={{{study.name_of(module, root)!r}: None}} turns them on"
                )
            elif is_on and kind is not Kind.DROPOUT and rate:
                yield (
                    f"{study.label_of(module, root)} draws its own masks, so it is sampled at its "
                    f"own rate and not at p={rate}"
                )
