"""Picks the model's arguments and the targets from a batch."""

import inspect
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..capture.outputs import tensors_by_path
from ..core import private
from ..wrapper import Wrapper

Inputs = str | int | Sequence[str | int] | Callable[[Any], Any] | None
LABELS = ("labels", "label")
"""Never passed to the model, which would compute a loss from them."""
TARGET_KEYS = (*LABELS, "targets", "target", "y")
ADVICE = (
    "say which are the model's arguments with inputs=: a key, positions such as (0, 1), or a "
    "function of the batch"
)


class Picked(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    targets: Any = None


def _is_sequence(batch: Any) -> bool:
    return isinstance(batch, tuple | list) and not isinstance(batch, PackedSequence)


def count_rows(value: Any) -> int:
    """The length of the first tensor in it, or else of the first object that has one."""
    leaves = private.tree_leaves(dict(value) if isinstance(value, Mapping) else value)
    for leaf in leaves:
        for tensor in tensors_by_path(leaf).values():
            if tensor.dim():
                return len(tensor)
    return next((len(x) for x in leaves if isinstance(x, Sized) and not isinstance(x, Tensor)), 1)


def on_device(value: Any, device: torch.device) -> Any:
    """Objects with a `to` of their own, such as graphs and packed sequences, move themselves."""

    def can_move(one: Any) -> bool:
        return callable(getattr(one, "to", None))

    return private.tree_map(lambda x: x.to(device) if can_move(x) else x, value, is_leaf=can_move)


def check_collated(batch: Any, examples: int) -> None:
    """A list of examples must not be taken for an input with its targets."""
    if not _is_sequence(batch) or not 1 < len(batch) == examples:
        return
    forms = {tuple((x.dim(), x.dtype) for x in tensors_by_path(one).values()) for one in batch}
    if len(forms) == 1 and (isinstance(batch, list) or count_rows(batch) != examples):
        raise ValueError(
            f"a batch of {examples} examples has {examples} entries of one form, so it could be a "
            f"list of the examples; {ADVICE}"
        )


def _parameters(model: nn.Module) -> list[inspect.Parameter]:
    """Those of the forward that finally gets the arguments."""
    while (inner := private.compiled_module_of(model)) is not model or isinstance(model, Wrapper):
        model = inner if inner is not model else model._module  # type: ignore[assignment]
    if isinstance(model, torch.jit.ScriptModule):
        return [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
    return list(inspect.signature(model.forward).parameters.values())


class Picker:
    """Follows `inputs`, or else the parameters of the model's forward."""

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        self._function = inputs if callable(inputs) else None
        self._keys = list(inputs) if isinstance(inputs, tuple | list) else [inputs]
        if inputs is None or self._function:
            self._keys = []
        elif not self._keys or not all(type(key) in (str, int) for key in self._keys):
            raise TypeError(f"inputs is {inputs!r}; expected a key, positions or a function")
        parameters, kind = _parameters(model), inspect.Parameter
        kinds = [one.kind for one in parameters]
        self._any_keyword, self._any_count = kind.VAR_KEYWORD in kinds, kind.VAR_POSITIONAL in kinds
        named = [x for x in parameters if x.kind not in (kind.VAR_KEYWORD, kind.VAR_POSITIONAL)]
        self._names = [one.name for one in named]
        self._positional = [one.name for one in named if one.kind is not kind.KEYWORD_ONLY]
        self._required = sum(x.default is x.empty and x.name in self._positional for x in named)

    def __call__(self, batch: Any) -> Picked:
        if self._function:
            chosen = self._function(batch)
            targets = self._targets(
                batch, range(len(batch) - 1 or 1) if _is_sequence(batch) else ()
            )
            if isinstance(chosen, Mapping):
                return Picked((), dict(chosen), targets)
            is_several = isinstance(chosen, tuple) and _is_sequence(chosen)
            return Picked(chosen if is_several else (chosen,), {}, targets)
        if self._keys:
            return self._by_keys(batch, self._keys)
        if isinstance(batch, Mapping):
            return self._from_mapping(batch)
        return self._from_sequence(batch) if _is_sequence(batch) else Picked((batch,), {})

    def _targets(self, batch: Any, taken: Sequence[Any]) -> Any:
        if isinstance(batch, Mapping):
            return next((batch[k] for k in TARGET_KEYS if k in batch and k not in taken), None)
        entries = enumerate(batch if _is_sequence(batch) else ())
        rest = (x for index, x in entries if index not in taken and index - len(batch) not in taken)
        return next(rest, None)

    def _by_keys(self, batch: Any, keys: Sequence[Any]) -> Picked:
        present: Any = range(-len(batch), len(batch)) if _is_sequence(batch) else ()
        for key in keys:
            if key not in (batch if isinstance(batch, Mapping) else present):
                entries = list(batch) if isinstance(batch, Mapping) else [*range(len(present) // 2)]
                raise ValueError(
                    f"inputs has {key!r}, but a batch is a {type(batch).__name__} with the entries "
                    f"{entries}"
                )
        by_name = {key: batch[key] for key in keys if key in self._names}
        args = tuple(batch[key] for key in keys if key not in by_name)
        return Picked(args, by_name, self._targets(batch, keys))

    def _from_mapping(self, batch: Mapping[str, Any]) -> Picked:
        keys = [key for key in batch if key not in LABELS]
        named = [key for key in keys if key in self._names]
        others = [key for key in keys if key not in named and key not in TARGET_KEYS]
        tensors = [key for key in others if isinstance(batch[key], Tensor)]
        if self._names and not named and len(tensors) == 1:
            return self._by_keys(batch, tensors)
        if self._any_keyword and (named or not self._required):
            return Picked((), {key: batch[key] for key in keys}, self._targets(batch, named))
        has_room = any(name not in named and name not in LABELS for name in self._names)
        if not named or (tensors and has_room):
            raise ValueError(
                f"a batch has the keys {list(batch)}, and the model takes {self._names}; {ADVICE}"
            )
        return self._by_keys(batch, named)

    def _from_sequence(self, batch: Sequence[Any]) -> Picked:
        if not batch:
            raise ValueError(f"a batch is an empty {type(batch).__name__}")
        if isinstance(batch[0], Mapping):
            args, kwargs, targets = self._from_mapping(batch[0])
            return Picked(args, kwargs, self._targets(batch, [0]) if targets is None else targets)
        count = max(1, self._required)
        has_room = self._any_count or len(self._positional) > count
        if len(batch) < count or (has_room and self._may_be_an_input(batch, count)):
            raise ValueError(
                f"a batch has {len(batch)} entries, and the model takes {self._names}; {ADVICE}"
            )
        return self._by_keys(batch, range(count))

    def _may_be_an_input(self, batch: Sequence[Any], index: int) -> bool:
        """The entry after those that the model needs. If it is the last, it is usually targets."""
        if len(batch) != index + 1:
            return len(batch) > index
        first, last = batch[0], batch[index]
        if "mask" not in "".join(self._positional[index : index + 1]):
            return False
        is_alike = isinstance(last, Tensor) and last.shape == getattr(first, "shape", ())[:2]
        return is_alike and bool(((last == 0) | (last == 1)).all())
