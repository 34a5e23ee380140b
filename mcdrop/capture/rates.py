"""The rate at which each dropout is sampled, given the caller's `p`."""

import fnmatch
from collections.abc import Mapping

from torch import nn
from torch.ao.nn import quantized

from ..core import private
from ..core.checks import checked_fraction
from ..core.masks import rounded

P = float | Mapping[str, float | None] | None


class NoDropoutError(ValueError):
    """Its argument names the output."""

    def __str__(self) -> str:
        return (
            "the module has no active dropout (a rate of at least 2**-16) that reaches "
            f"{self.args[0]}, so every σ would be zero; pass a rate such as p=0.1 to sample before "
            "its last weight layer"
        )


def sampling_rate(own: float, p: float | None) -> float:
    """A single `p` replaces every rate but zero."""
    if own and p is not None:
        return rounded(p)
    return rounded(checked_fraction("a dropout's p", own, zero_allowed=True))


def is_weight_layer(module: nn.Module) -> bool:
    """Also a library's own, such as GPT-2's: anything with a matrix called `weight`."""
    if isinstance(module, nn.Linear | private.CONVOLUTION | quantized.Linear):
        return True
    weight = private.parameters_of(module).get("weight")
    return weight is not None and weight.dim() > 1 and not isinstance(module, nn.Embedding)


class Rates:
    def __init__(self, p: P, root: nn.Module) -> None:
        self.common = None if isinstance(p, Mapping) else p
        """The one rate that the caller gave for all dropouts."""
        self.named: dict[int, float | None] = {}
        """By the id of each module that a pattern matches, or that lies inside such a one."""
        self.before: dict[int, float] = {}
        """By the id of each weight layer that gets a dropout before it."""
        self.within: dict[int, float] = {}
        """What takes the place of `common` inside a head of the model, by each module's id."""
        if isinstance(p, Mapping):
            self._resolve(p, root)
        self.allows_zero = (
            ("*" in p and set(p.values()) == {0}) if isinstance(p, Mapping) else p == 0
        )

    def add_within(self, p: P, head: nn.Module) -> None:
        if isinstance(p, Mapping):
            self._resolve(p, head)
        elif p is not None:
            self.within |= dict.fromkeys(map(id, head.modules()), p)
            self.allows_zero |= p == 0

    def _resolve(self, p: Mapping[str, float | None], root: nn.Module) -> None:
        named = root.named_modules(remove_duplicate=False)
        modules = {name: private.unwrapped(module) for name, module in named}
        for pattern, rate in p.items():
            names = [pattern] if pattern in modules else fnmatch.filter(modules, pattern)
            if not names:
                known = ", ".join(map(repr, list(modules)[1:9])) or "none but its own, ''"
                raise ValueError(
                    f"the pattern {pattern!r} in p matches no module; names are those of "
                    f"named_modules(), such as {known}"
                )
            if rate and pattern in modules and is_weight_layer(modules[pattern]):
                self.before.setdefault(id(modules[pattern]), rounded(rate))
            for name in names:
                if id(modules[name]) not in self.named:
                    for inner in private.modules_of(modules[name]):
                        self.named.setdefault(id(inner), rate)

    def of_dropout(self, own: float, acts: bool, module: nn.Module | None) -> float:
        """`acts` is false for one that is switched off in train mode."""
        if id(module) in self.named:
            rate = self.named[id(module)]
            return sampling_rate(own, None) if rate is None else rounded(rate)
        return sampling_rate(own, self.of_module(module)) if acts else 0

    def of_module(self, module: nn.Module | None) -> float | None:
        return self.named.get(id(module), self.within.get(id(module), self.common))
