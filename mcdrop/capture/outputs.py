"""Picks the outputs to sample from what a module returns, and puts results in their places."""

import copy
import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.meaning import OUTPUTS
from .gaussian import GAUSSIAN, Gaussian, in_place_of, is_pair, problem_with, split

Output = str | Sequence[Any] | Mapping[Any, Any] | None
"""One of NAMES, or a tuple or mapping of such and of None."""
Path = tuple[Any, ...]
NAMES = (*OUTPUTS, GAUSSIAN)
MAIN_KEYS = ("logits", "out")


class Choice(NamedTuple):
    path: Path
    """The keys, indices and attribute names that lead to the tensor."""
    output: str | None
    is_variance: bool = False
    """Of a Gaussian. It may be a constant, which no dropout reaches."""

    def __str__(self) -> str:
        return "its output" + "".join(f"[{key!r}]" for key in self.path)


def checked_output(output: Any) -> Output:
    def checked(one: Any) -> Any:
        if isinstance(one, Mapping):
            return {key: checked(value) for key, value in one.items()}
        if isinstance(one, tuple | list):
            return tuple(map(checked, one))
        if one is not None and one not in NAMES:
            raise ValueError(
                f"output is {output!r}; expected one of {NAMES}, or a tuple or mapping of them"
            )
        names.append(one)
        return one

    names: list[str | None] = []
    result: Output = checked(output)
    if result is not None and not any(names):
        raise ValueError(f"output is {output!r}, which leaves nothing to sample")
    return result


def entries_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return vars(value) if isinstance(value, types.SimpleNamespace) else {}


def tensors_by_path(value: Any, path: Path = ()) -> dict[Path, Tensor]:
    if isinstance(value, Tensor):
        return {path: value}
    inner = [tensors_by_path(entry, (*path, key)) for key, entry in entries_of(value).items()]
    return {key: tensor for found in inner for key, tensor in found.items()}


def at(value: Any, path: Path) -> Any:
    for key in path:
        value = entries_of(value)[key]
    return value


def _main_path(value: Any) -> Path:
    entries = entries_of(value)
    fields = getattr(value, "_fields", ())  # of a named tuple
    for name in MAIN_KEYS:
        key = fields.index(name) if name in fields else name
        if isinstance(entries.get(key), Tensor):
            return (key,)
    if isinstance(value, tuple | list) and value and value[0] is not None:
        return 0, *_main_path(value[0])
    found = tensors_by_path(value)
    if len(found) != 1:
        raise TypeError(
            f"the module returns a {type(value).__name__} with tensors under {list(found)}; "
            'expected a tensor, a tuple, or a mapping with "logits" or "out". Otherwise say which '
            'entries to sample, as in output={"scores": "softmax"}'
        )
    return next(iter(found))


def _gaussian_path(value: Any) -> Path:
    if isinstance(value, tuple | list) and value and not isinstance(value[0], Tensor):
        return 0, *_gaussian_path(value[0])
    entries = {} if is_pair(value) else entries_of(value)
    return next(((key,) for key in MAIN_KEYS if key in entries), ())


def _matched(value: Any, output: Output) -> Iterator[tuple[Any, Any]]:
    """Each entry of `output` that is not None, with the key that it has in `value`."""
    keys = list(entries_of(value))
    fields, by_name = getattr(value, "_fields", ()), isinstance(output, Mapping)
    for index, (key, inner) in enumerate(entries_of(output).items()):
        if by_name and key in fields:
            key = fields.index(key)
        elif not by_name and index < len(keys):
            key = keys[index]
        if inner is not None:
            yield key, inner


def with_gaussians(value: Any, output: Output) -> Any:
    """With a `Gaussian` wherever `output` asks for one. `choose` reports what does not fit."""
    if output == GAUSSIAN:
        own = at(value, path := _gaussian_path(value))
        return value if problem_with(own) else replaced(value, path, split(own))
    for key, inner in _matched(value, output) if isinstance(output, tuple | dict) else ():
        entry = entries_of(value).get(key)
        if (new := with_gaussians(entry, inner)) is not entry:
            value = replaced(value, (key,), new)
    return value


def _choose_gaussian(value: Any, path: Path) -> list[Choice]:
    own = at(value, inner := _gaussian_path(value))
    if not isinstance(own, Gaussian):
        raise TypeError(
            f'{Choice(path + inner, None)} {problem_with(own)}; "gaussian" expects a Normal, or a '
            "mean and a log-variance, as a pair or as the two halves of the last axis"
        )
    return [Choice((*path, *inner, half), "identity", is_variance=half == 1) for half in (0, 1)]


def choose(value: Any, output: Output, path: Path = ()) -> list[Choice]:
    """The outputs to sample, in the order of `output`, from what `with_gaussians` returns."""
    if output == GAUSSIAN:
        return _choose_gaussian(value, path)
    if output is None or isinstance(output, str):
        choice = Choice(path + (main := _main_path(value)), output)
        if not at(value, main).is_floating_point():
            raise TypeError(f"{choice} is {at(value, main).dtype}; expected floating-point numbers")
        return [choice]
    entries, choices = entries_of(value), list[Choice]()
    for key, inner in _matched(value, output):
        if entries.get(key) is None:
            names = list(getattr(value, "_fields", entries))
            raise ValueError(
                f"output has an entry {key!r}, but {Choice(path, None)} is a "
                f"{type(value).__name__} with the entries {names}"
            )
        choices += choose(entries[key], inner, (*path, key))
    return choices


def names_in(output: Output) -> list[str | None]:
    """Of the sampled outputs, in order."""
    if output is None or isinstance(output, str):
        return [output]
    named = [inner for inner in entries_of(output).values() if inner is not None]
    return [name for inner in named for name in names_in(inner)]


def in_form_of(
    output: Output, results: list[Any], pair: Callable[[Any, Any], Any] = Gaussian
) -> Any:
    """Takes a result from the front of the list for each name, and a `pair` for a Gaussian."""
    if output is None or isinstance(output, str):
        return pair(results.pop(0), results.pop(0)) if output == GAUSSIAN else results.pop(0)
    entries = {
        key: None if inner is None else in_form_of(inner, results, pair)
        for key, inner in entries_of(output).items()
    }
    return entries if isinstance(output, Mapping) else tuple(entries.values())


def replaced(value: Any, path: Path, new: Any) -> Any:
    """A shallow copy of what a module returned, with one entry changed."""
    if not path:
        return new
    key, rest = path[0], path[1:]
    if isinstance(value, tuple):
        items = [*value[:key], replaced(value[key], rest, new), *value[key + 1 :]]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        entries = {**value, key: replaced(value[key], rest, new)}
        return type(value)(**entries) if dataclasses.is_dataclass(value) else type(value)(entries)  # type: ignore[call-arg]
    value = copy.copy(value)
    if isinstance(value, list):
        value[key] = replaced(value[key], rest, new)
    else:
        object.__setattr__(value, key, replaced(getattr(value, key), rest, new))
    return value


def emptied(returned: Any, output: Any, paths: Sequence[Path]) -> Any:
    """What a module returned, with empty tensors for those at these paths of its split `output`."""
    for path in paths:
        empty = torch.empty(0)
        if isinstance(at(output, path[:-1]), Gaussian):
            path, empty = path[:-1], in_place_of(at(returned, path[:-1]), empty, empty)
        returned = replaced(returned, path, empty)
    return returned


def with_own_containers(value: Any, is_shared: Callable[[Any], bool]) -> Any:
    """With copies of the shared ones, such as a dict of features that was also the argument."""
    entries = {} if isinstance(value, Tensor) else entries_of(value)
    for key, entry in entries.items():
        if (new := with_own_containers(entry, is_shared)) is not entry:
            value = replaced(value, (key,), new)
    return copy.copy(value) if entries and is_shared(value) else value


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Through tuples, lists and dicts. One with no tensor to change stays the same object."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple | list | dict):
        for key, entry in entries_of(value).items():
            if (new := map_tensors(function, entry)) is not entry:
                value = replaced(value, (key,), new)
    return value
