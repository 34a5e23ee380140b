"""What a pass through a module could change, saved so that the pass can be undone.

The module itself runs, and never a copy: closures, hooks and aliases would still point at the
original. Containers and objects are saved shallowly, each by itself, and a tensor only when it is
about to be written.
"""

import collections
import functools
import itertools
import operator
import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from ..core import private
from .generators import GENERATOR_TYPES

# A module can refer to a trainer, and that to a data set. These keep the walk short.
DEPTH, MOST_ITEMS, MOST_ARRAY_BYTES = 6, 1000, 1 << 20

_ATOMS = frozenset(
    {int, float, bool, str, bytes, complex, type(None), torch.dtype, torch.device, torch.Size}
    | {type, types.ModuleType, types.BuiltinFunctionType, *weakref.ProxyTypes}
)
_LOCKS = frozenset({type(threading.Lock()), type(threading.RLock()), threading.Condition})
# Other threads work on the objects of these packages, and their progress must not be undone.
_SHARED = ("logging", "threading", "queue", "asyncio", "multiprocessing", "concurrent", "mcdrop")
_MISSING = object()


class _Written(NamedTuple):
    tensor: Tensor
    memory: Tensor
    values: Tensor
    required_grad: bool


class _Variable(NamedTuple):
    """A global, a class attribute, a slot or a closure's cell."""

    owner: Any
    name: str
    value: Any


def _slots_of(kind: type) -> list[str]:
    members = [item for base in kind.__mro__[:-1] for item in vars(base).items()]
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _read(owner: Any, name: str) -> Any:
    if type(owner) is dict:
        return owner.get(name, _MISSING)
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # an empty slot, or an empty cell
        return _MISSING


def _same(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def _contents_of(mappings: list[Any]) -> list[Any]:
    """All keys and values in one list, which can be compared without a loop in Python."""
    views: tuple[Iterable[Any], ...] = *map(dict.keys, mappings), *map(dict.values, mappings)
    return list(itertools.chain.from_iterable(views))


def _brief(value: Any) -> Any:
    return value if type(value) in _ATOMS else type(value)


class State:
    def __init__(self, root: nn.Module, arguments: Any, others: Iterable[Tensor] = ()) -> None:
        """`others` are further tensors whose writes are to be undone."""
        self._others = list(others)
        self.modules: dict[int, nn.Module] = {}
        """The module and its descendants, by id, as are the next two."""
        self.arguments: dict[int, Tensor] = {}
        """The tensors in the arguments, in order, also those inside objects."""
        self.held: dict[int, Tensor] = {}
        self.generators: list[Any] = []
        self.written: list[_Written] = []
        self._empty: list[Any] = []
        self._mappings: list[tuple[Any, dict[Any, Any]]] = []
        self._contents: list[Any] | None = None
        """Of all those mappings, as `_contents_of` lists them."""
        self._collections: list[tuple[Any, list[Any]]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._variables: list[_Variable] = []
        self._storages: dict[int, object] | None = None

        self._add_module(root)
        self._seen = set(self.modules)
        self._walk(arguments, DEPTH + 2, self.arguments)
        self.lazy = [
            module
            for module in self.modules.values()
            if isinstance(module, nn.modules.lazy.LazyModuleMixin)
            and module.has_uninitialized_params()
        ]
        """Their first call makes their weights, which is not to be undone."""
        for module in self.modules.values():
            if module not in self.lazy:
                self._save_mapping(vars(module), DEPTH, self.held)
        for kind in {type(module) for module in self.modules.values()}:
            if not kind.__module__.startswith("torch."):
                self._save_class(kind)

    def _add_module(self, module: nn.Module) -> None:
        self.modules[id(module)] = module
        for child in (private.unwrapped(module), *private.children_of(module).values()):
            if child is not None and id(child) not in self.modules:
                self._add_module(child)

    def _walk(self, values: Iterable[Any], depth: int, tensors: dict[int, Tensor]) -> None:
        for value in values:
            kind = type(value)
            if kind in _ATOMS:
                continue
            if (kind is collections.OrderedDict or kind is dict or kind is set) and not value:
                self._empty.append(value)  # most of a module's attributes are these
            elif isinstance(value, Tensor):
                tensors[id(value)] = value
            elif depth and id(value) not in self._seen:
                self._seen.add(id(value))
                self._save(value, depth - 1, tensors)

    def _save_mapping(self, mapping: Any, depth: int, tensors: dict[int, Tensor]) -> None:
        saved = dict(dict.items(mapping))
        self._mappings.append((mapping, saved))
        if len(saved) <= MOST_ITEMS:
            self._walk(saved.values(), depth, tensors)

    def _save_variables(self, owner: Any, names: Iterable[str], depth: int, tensors: Any) -> None:
        saved = [_Variable(owner, name, _read(owner, name)) for name in names]
        self._variables += saved
        self._walk([variable.value for variable in saved], depth, tensors)

    def _save_class(self, kind: type) -> None:
        """What its `forward` names: class attributes and globals."""
        forward = getattr(kind, "forward", None)
        if isinstance(forward, types.FunctionType):
            own = vars(kind)
            names = [name for name in forward.__code__.co_names if name in own]
            data = [name for name in names if not hasattr(own[name], "__get__")]
            self._save_variables(kind, data, DEPTH, self.held)
            self._walk([forward], DEPTH, self.held)

    def _save(self, value: Any, depth: int, tensors: dict[int, Tensor]) -> None:
        kind = type(value)
        if isinstance(value, dict):
            self._save_mapping(value, depth, tensors)
        elif isinstance(value, tuple | list | set | collections.deque):
            items = list(value)
            if not isinstance(value, tuple):
                self._collections.append((value, items))
            self._walk(items if len(items) <= MOST_ITEMS else (), depth, tensors)
        elif kind is types.FunctionType:
            for cell in value.__closure__ or ():
                self._save_variables(cell, ["cell_contents"], depth, tensors)
            space = value.__globals__
            names = [name for name in value.__code__.co_names if not callable(space.get(name, id))]
            self._save_variables(space, names, depth, tensors)
            self._walk(value.__defaults__ or (), depth, tensors)
        elif kind is types.MethodType:
            self._walk([value.__self__, value.__func__], depth + 1, tensors)
        elif isinstance(value, functools.partial):
            self._walk([value.func, *value.args, *value.keywords.values()], depth + 1, tensors)
        elif isinstance(value, numpy.ndarray):
            if value.flags.writeable and value.nbytes <= MOST_ARRAY_BYTES:
                self._arrays.append((value, value.copy()))
        elif isinstance(value, GENERATOR_TYPES):
            self.generators.append(value)
        elif not isinstance(value, type | types.ModuleType):
            self._save_object(value, depth, tensors)

    def _save_object(self, value: Any, depth: int, tensors: dict[int, Tensor]) -> None:
        kind = type(value)
        if kind.__module__.partition(".")[0] in _SHARED:
            return
        attributes = vars(value) if kind.__dictoffset__ else {}
        if _LOCKS.isdisjoint(map(type, list(attributes.values()))):
            self._save_mapping(attributes, depth, tensors)
            if hasattr(kind, "__slots__"):
                self._save_variables(value, _slots_of(kind), depth, tensors)

    def includes_any(self, keys: set[int | str]) -> bool:
        """Of the objects with these ids, and the variables with these names."""
        names = [variable.name for variable in self._variables]
        owners = [id(variable.owner) for variable in self._variables]
        return not keys.isdisjoint([*self._seen, *map(id, self._empty), *names, *owners])

    def includes(self, container: Any) -> bool:
        return id(container) in self._seen or id(container) in map(id, self._empty)

    def holds(self, storage: object) -> bool:
        """Whether that memory was there before the pass."""
        if self._storages is None:
            tensors = [*self.arguments.values(), *self.held.values(), *self._others]
            self._storages = {id(own): own for own in map(private.storage_of, tensors)}
        return id(storage) in self._storages

    def before_write(self, tensor: Tensor) -> None:
        if self.holds(private.storage_of(tensor)):
            memory = tensor.data
            self.written.append(_Written(tensor, memory, memory.clone(), tensor.requires_grad))

    def _changes(self) -> Iterable[tuple[Any, Callable[[], Any]]]:
        """For each change, a description that two passes can be compared by, and its undoing."""
        for container in filter(None, self._empty):
            yield (id(container), len(container)), container.clear
        if self._contents is None:
            self._contents = _contents_of([saved for _, saved in self._mappings])
        are_same = _same(_contents_of([own for own, _ in self._mappings]), self._contents)
        for mapping, saved in () if are_same else self._mappings:
            has_same_keys = saved.keys() == dict.keys(mapping)
            if not has_same_keys or not _same(dict.values(mapping), saved.values()):
                now = [(key, _brief(value)) for key, value in dict.items(mapping)]
                yield (id(mapping), now), functools.partial(_refill_mapping, mapping, saved)
        for collection, items in self._collections:
            if not _same(list(collection), items):
                yield (
                    (id(collection), len(collection)),
                    functools.partial(_refill, collection, items),
                )
        for array, saved in self._arrays:
            if array.tobytes() != saved.tobytes():
                yield id(array), functools.partial(numpy.copyto, array, saved)
        for variable in self._variables:
            now = _read(variable.owner, variable.name)
            if now is not variable.value and not (type(now) in _ATOMS and now == variable.value):
                yield (variable.name, _brief(now)), functools.partial(_assign, *variable)
        for written in reversed(self.written):
            yield id(private.storage_of(written.memory)), functools.partial(_rewrite, written)

    def has_changed(self) -> bool:
        return any(True for _ in self._changes())

    def restore(self) -> list[Any]:
        """Returns descriptions of what had changed."""
        changes = list(self._changes())
        for _, undo in changes:
            undo()
        self.written = []
        return [description for description, _ in changes]


def _refill_mapping(mapping: Any, saved: dict[Any, Any]) -> None:
    # Key by key, or another thread could find a module with no attributes.
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    for key in dict.keys(mapping) - saved.keys():
        base.__delitem__(mapping, key)
    for key, value in saved.items():
        base.__setitem__(mapping, key, value)


def _refill(collection: Any, items: list[Any]) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(items)


def _assign(owner: Any, name: str, value: Any) -> None:
    if type(owner) is dict:
        owner[name] = value
    elif value is _MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _rewrite(written: _Written) -> None:
    tensor, memory, values, required_grad = written
    once = tuple(slice(None) if stride else slice(1) for stride in memory.stride())  # if expanded
    with torch.inference_mode(memory.is_inference()):
        memory[once].copy_(values[once])
    if private.storage_of(tensor) is not private.storage_of(memory) or tensor.shape != memory.shape:
        tensor.data = memory
    if tensor.is_leaf:
        tensor.requires_grad_(required_grad)
    elif not required_grad:  # the write has given it a history
        private.base_of(tensor).detach_()
