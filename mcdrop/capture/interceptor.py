"""Finds the random draws and the in-place writes in a pass through a module."""

import collections
import functools
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..core import private
from ..core.layout import Layout
from ..graph import functions
from ..graph.call import Call, name_of, tensors_in
from ..graph.graph import Drop, Noise
from . import inlined
from .draws import Draws
from .rates import Rates, is_weight_layer
from .stack import calling_line, running_modules
from .state import State

_BY_UNIT = {"dropout", "alpha_dropout", "native_dropout"}
_BY_CHANNEL = {"dropout1d", "dropout2d", "dropout3d", "feature_dropout", "feature_alpha_dropout"}
_NORMS = {"batch_norm": "training", "instance_norm": "use_input_stats"}
ATTENTION_DROPOUT, RECURRENT_DROPOUT = "attention dropout", "recurrent dropout"


Address = tuple[Any, ...]
"""A call, by its function, the module's line that makes it, and how often that line has before.

Unlike a running number, it holds for a sample that has taken another branch on the way there.
"""


class Insertion(NamedTuple):
    """A dropout that the pass does not call itself."""

    uses: tuple[tuple[Address, int], ...]
    """Each call that gets the dropped tensor, and which operand it is there."""
    rate: float
    name: str = "dropout"
    module: weakref.ref[nn.Module] | None = None
    """Whose dropout it is. None if the caller's `p` adds it."""


class Site(NamedTuple):
    """Where a pass draws, or where it would if the dropout were on."""

    operation: Drop | Noise
    name: str
    own_rate: float
    added: bool = False
    knows_layout: bool = False

    @property
    def is_noise(self) -> bool:
        return isinstance(self.operation, Noise)

    @property
    def is_own_dropout(self) -> bool:
        return not self.is_noise and not self.added

    @property
    def is_inside_layer(self) -> bool:
        return self.name in (ATTENTION_DROPOUT, RECURRENT_DROPOUT)


class InputWritten(BaseException):
    """Ends a pass that is about to write to the caller's tensor. No `except Exception` stops it."""


def _is_in_place(name: str) -> bool:
    by_suffix = name.endswith("_") and not name.endswith("__")
    return by_suffix or name in functions.IN_PLACE_OPERATORS or name in ("__setitem__", "__set__")


def written_by(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    name = name_of(function)
    if isinstance(function, private.OPERATORS):
        places = private.written_arguments(function)
        return tensors_in([args[i] if i < len(args) else kwargs.get(key) for i, key in places])
    if _is_in_place(name) or (kwargs and kwargs.get("inplace")):
        return tensors_in(args[0] if args else next(iter(kwargs.values())))
    if name in _NORMS and kwargs.get(_NORMS[name]):
        return tensors_in([*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")])
    return tensors_in(kwargs["out"]) if "out" in kwargs else []


def _mask_axes(name: str, rank: int) -> int | None:
    if name not in _BY_CHANNEL:
        return None
    return 1 if (name, rank) in (("dropout1d", 2), ("dropout3d", 4)) else 2


class Interceptor(TorchFunctionMode):
    """Hands each draw to `draws`, and tells `state` of each write before it happens."""

    def __init__(
        self,
        state: State,
        rates: Rates,
        draws: Draws,
        insertions: Sequence[Insertion] = (),
        neutral: bool = False,
    ) -> None:
        """A `neutral` pass calls attention and recurrent layers whole, as eval mode does."""
        super().__init__()
        self.state, self.rates, self.insertions = state, rates, tuple(insertions)
        self.replacements: dict[int, Tensor] = {}
        """Tensors to use in place of those with these ids."""
        self.protected: set[int] = set()
        """The ids of storages that must not be written."""
        self.has_copies = False
        """Whether the pass gets copies of the tensors in those."""
        self.other_random = ""
        """A function that has drawn from torch's own generator."""
        self._draws, self._neutral = draws, neutral
        self.sites, self.calls, self._depth = 0, 0, 0
        self._address: Address = ()
        self._needs_addresses = bool(insertions or rates.common or rates.within or neutral)
        self._turns = collections.Counter[Address]()
        self._inserted: dict[Insertion, Tensor] = {}
        self._insert_at = {address for one in insertions for address, _ in one.uses}
        self._seed = torch.initial_seed()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        handler, kwargs = handler_of(func), kwargs or {}
        if self.replacements:
            args, kwargs = private.tree_map_only(Tensor, self.replaced, (args, kwargs))
        if handler is None:
            return func(*args, **kwargs)
        self.calls += 1
        if self._needs_addresses and not self._depth:
            line = name_of(func), *calling_line()
            self._turns[line] += 1
            self._address = *line, self._turns[line]
            if self._address in self._insert_at:
                args, kwargs = self._insert(*Call.of(func, args, kwargs))
        return handler(self, func, args, kwargs)

    def replaced(self, tensor: Tensor) -> Tensor:
        return self.replacements.get(id(tensor), tensor)

    def has_values(self) -> bool:
        """Whether the pass's tensors hold the numbers that they stand for."""
        return not private.is_faking()

    # What a tracer adds to

    def begin(self, arguments: Sequence[Tensor]) -> None:
        """The pass is about to start, with these tensors in its arguments."""

    def run(self, function: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
        return function(*args, **kwargs)

    def draw(self, x: Tensor, site: Site) -> Tensor:
        if isinstance(site.operation, Drop):
            return self._draws.drop(x, site.operation)
        return self._draws.noise(x, site.operation)

    def skip(self, site: Site) -> None:
        """A dropout is off."""

    def enter_sequence_layer(self, x: Tensor, batch_axis: int) -> None:
        """An attention or recurrent layer is about to take its examples from that axis."""

    # Handlers, which take a function, its args and its kwargs

    def _ordinary(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        written = written_by(function, args, kwargs)
        for tensor in written:
            self._before_write(tensor)
        return self.run(function, args, kwargs, written)

    def _before_write(self, tensor: Tensor) -> None:
        if id(private.storage_of(tensor)) in self.protected:
            raise InputWritten
        self.state.before_write(tensor)

    def _to_numpy(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The array shares the tensor's memory, and no mode sees what is written through it."""
        if not self.has_copies or id(private.storage_of(args[0])) not in self.protected:
            self._before_write(args[0])
        return self.run(function, args, kwargs, [])

    def _argument_check(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A distribution's. It can only raise, so it is no part of the samples or of a program."""
        return not self.has_values() or bool(function(*args, **kwargs))

    def _weight_layer(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.rates.before:
            call, operands = Call.of(function, args, kwargs)
            rate = self._rate_before(operands)
            data = [i for i, one in enumerate(operands) if id(one) not in self.state.held]
            if rate:
                at = 0 if call.name in functions.WEIGHT_LAYERS else next(iter(data), 0)
                operands[at] = self._site(operands[at], Drop(rate), "dropout", 0, added=True)
                args, kwargs = call.arguments(operands)
        return self._ordinary(function, args, kwargs)

    def _rate_before(self, operands: list[Any]) -> float:
        module = self._module()
        if module is not None and is_weight_layer(module):
            return self.rates.before.get(id(module), 0)
        # Attention, for one, uses the weight of a layer that it never calls.
        for key, rate in self.rates.before.items():
            weight = private.parameters_of(self.state.modules[key]).get("weight")
            if any(one is weight for one in operands):
                return rate
        return 0

    def _dropout(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name_of(function)
        given = dict(zip(("input", "p", "training"), args)) | kwargs
        x, acts = given["input"], given.get("training", given.get("train"))
        own = float(given["p"])
        rate = self._rate(own, acts is not False, name)
        if name == "native_dropout":
            scale = self._dropped(torch.ones_like(x), "dropout", rate, own)
            return self._within(lambda: (x * scale, scale != 0))
        dropped = self._dropped(x, name.rstrip("_"), rate, own)
        if rate and (name.endswith("_") or given.get("inplace")):
            return self._within(x.copy_, dropped)
        return dropped

    def _attention(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale"
        given = dict(zip(names, args)) | kwargs
        own = given.pop("dropout_p", 0.0)
        rate = self._rate(own, True, ATTENTION_DROPOUT)
        if rate and not self._neutral:
            drop = self._dropper(ATTENTION_DROPOUT, rate, own)
            return self._within(inlined.attention, drop, **given)
        result = self._ordinary(function, [given.pop(name) for name in names[:3]], given)
        return self._dropped(result, ATTENTION_DROPOUT, rate, own)

    def _recurrent(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        at = inlined.recurrent_rate_position(args)
        layers, own, acts = args[at - 1 : at + 2]
        if at == 5:
            self.enter_sequence_layer(args[0], int(not args[8]))
        rate = self._rate(own, acts, RECURRENT_DROPOUT) if layers > 1 else 0
        if name_of(function) in functions.QUANTISED_RECURRENT:  # no backward needs its train mode
            args = *args[: at + 1], False, *args[at + 2 :]
        if rate and not self._neutral:
            drop = self._dropper(RECURRENT_DROPOUT, rate, own)
            return self._within(
                inlined.recurrent, drop, functools.partial(function, **kwargs), *args
            )
        first, *rest = self._ordinary(function, (*args[:at], 0.0, *args[at + 1 :]), kwargs)
        return self._dropped(first, RECURRENT_DROPOUT, rate, own), *rest

    def _multi_head_attention(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.enter_sequence_layer(args[0], 1)
        if self.rates.named and id(module := self._module()) in self.rates.named:
            # torch would not call a dropout that has no rate, or is not training.
            args = *args[:10], self.rates.of_dropout(args[10], True, module), *args[11:]
            kwargs = kwargs | {"training": True}
        with self:
            return inlined.multi_head_attention(*args, **kwargs)

    def _gumbel_softmax(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with self:
            return inlined.gumbel_softmax(*args, **kwargs)

    def _noise(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name_of(function)
        if kwargs.get("generator") is not None or torch.initial_seed() != self._seed:
            return self._ordinary(function, args, kwargs)  # the module may want the same draws
        if "out" in kwargs or isinstance(function, types.FunctionType):  # as those of nn.init are
            return self._other_random(function, args, kwargs)

        def source(normal: bool, like: Tensor) -> Tensor:
            return self._without(self._site, like, Noise(normal), name, 0)

        kwargs = {key: value for key, value in kwargs.items() if key != "generator"}
        return self._within(inlined.NOISE[name], source, *args, **kwargs)

    def _other_random(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name_of(function)
        if kwargs.get("generator") is None and kwargs.get("training", "rrelu" not in name):
            self.other_random = name
        return self._ordinary(function, args, kwargs)

    # Sites

    def _module(self) -> nn.Module | None:
        return next(iter(running_modules(self.state.modules)), None)

    def _rate(self, own: float, acts: bool, name: str) -> float:
        module = self._module() if self.rates.named or self.rates.within else None
        rate = self.rates.of_dropout(own, acts, module)
        if not rate:
            self.skip(Site(Drop(0), name, own))
        return rate

    def _site(self, x: Tensor, operation: Drop | Noise, name: str, own: float, **more: bool) -> Any:
        self.sites += 1
        return self.draw(x, Site(operation._replace(site=self.sites - 1), name, own, **more))

    def _dropped(self, x: Tensor, name: str, rate: float, own: float, added: bool = False) -> Any:
        drop = Drop(rate, mask_axes=_mask_axes(name, x.dim()), alpha="alpha" in name)
        return self._site(x, drop, name, own, added=added) if rate else x

    def _dropper(self, name: str, rate: float, own: float) -> inlined.Dropper:
        def drop(x: Tensor, row_axis: int | None = None) -> Tensor:
            operation, known = Drop(rate, layout=Layout(row_axis)), row_axis is not None
            return self._without(self._site, x, operation, name, own, knows_layout=known)

        return drop

    def _insert(self, call: Call, operands: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        for one in self.insertions:
            for address, at in one.uses:
                x = operands[at] if address == self._address and at < len(operands) else None
                if isinstance(x, Tensor) and x.is_floating_point():
                    if one not in self._inserted:
                        rate = self.rates.of_dropout(
                            one.rate, True, one.module() if one.module else None
                        )
                        added = one.module is None
                        self._inserted[one] = self._dropped(x, one.name, rate, one.rate, added)
                    operands[at] = self._inserted[one]
        return call.arguments(operands)

    def _within(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs one of ours under this mode, which torch has left while a handler runs."""
        self._depth += 1
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            self._depth -= 1

    def _without(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """From inside `_within`, runs one of ours as a handler would."""
        TorchFunctionMode.__exit__(self, None, None, None)
        try:
            return function(*args, **kwargs)
        finally:
            TorchFunctionMode.__enter__(self)


_HANDLERS = {
    **dict.fromkeys(functions.OTHER_RANDOM | {"rrelu", "rrelu_"}, Interceptor._other_random),
    **dict.fromkeys(inlined.NOISE, Interceptor._noise),
    **{name + end: Interceptor._dropout for name in _BY_UNIT | _BY_CHANNEL for end in ("", "_")},
    **dict.fromkeys(functions.RECURRENT | functions.QUANTISED_RECURRENT, Interceptor._recurrent),
    **dict.fromkeys(
        functions.WEIGHT_LAYERS | functions.MATRIX_PRODUCTS | {"addmm"}, Interceptor._weight_layer
    ),
    functions.ATTENTION: Interceptor._attention,
    functions.MULTI_HEAD_ATTENTION: Interceptor._multi_head_attention,
    **dict.fromkeys(("numpy", "__array__"), Interceptor._to_numpy),
    "gumbel_softmax": Interceptor._gumbel_softmax,
    private.ARGUMENT_CHECK: Interceptor._argument_check,
}


@functools.lru_cache(maxsize=4096)
def handler_of(function: Any) -> Callable[..., Any] | None:
    """None for a function that only asks about a tensor."""
    name = name_of(function)
    if name in functions.METADATA or (name.startswith("is_") and name != "is_nonzero"):
        return None
    if private.is_quantised_linear(function):
        return Interceptor._weight_layer
    if private.is_foreign_operator(function):
        return Interceptor._ordinary  # another library's, whatever its name
    return _HANDLERS.get(name, Interceptor._ordinary)
