"""Records the operations of a pass that depend on a draw. All else becomes their constants.

A graph has no in-place operations, but a module does. So the recorder follows memory: a write makes
a new value, and any other view of that memory is worked out again from it when it is next read.
"""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import autocast, private
from ..graph import functions
from ..graph.call import SLOT, Call, Operand, tensors_in
from ..graph.chain import describe
from ..graph.graph import Drop, Node, Noise, Operation, Write


class _Geometry(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "_Geometry":
        if tensor.layout != torch.strided or tensor.is_nested:
            return _Geometry((), (), id(tensor), tensor.dtype)
        return _Geometry(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)  # type: ignore[arg-type]

    def is_same(self, other: "_Geometry") -> bool:
        """For any values of symbolic sizes, which `==` would tie to those of the example."""
        sizes = ([*one.shape, *one.strides, one.offset] for one in (self, other))
        return self.dtype is other.dtype and private.are_always_equal(*sizes)

    def memory_order(self) -> list[int] | None:
        """The axes from the slowest to the fastest, if the tensor has no gaps and no overlaps."""
        shape, strides = (list(map(private.example_size, x)) for x in (self.shape, self.strides))
        order, step = sorted(range(len(shape)), key=strides.__getitem__), 1
        for axis in order:
            if shape[axis] > 1 and strides[axis] != step:
                return None
            step *= shape[axis]
        return order[::-1]


@dataclasses.dataclass
class _Memory:
    """A storage whose contents differ between samples."""

    storage: weakref.ref[Any]
    root: _Geometry
    """That of a tensor which fills it."""
    requires_grad: bool
    whole: int | None
    """The present value of that tensor, or else the next: of all elements in a row, or both."""
    flat: int | None = None
    views: dict[int, tuple[weakref.ref[Tensor], int]] = dataclasses.field(default_factory=dict)
    """The tensors whose values are known to be up to date."""


class _Pending(NamedTuple):
    call: Call
    inputs: tuple[int, ...]
    operands: list[Any]
    written: Tensor | None


class Recorder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.events: list[int | None] = []
        """For each node, the index of its event in the trace, if it has one."""
        self.constants: list[Any] = []
        self.obstacle = ""
        """Why the recording cannot stand for the module, if that is known."""
        self.has_all_gradients = True
        """False if the module differentiates some operation in a way of its own."""
        self._count = 0
        self._memories: dict[int, _Memory] = {}
        self._captured: dict[int, dict[int, int]] = {}
        """By the id of a storage, and then of a tensor: the constants that lie in it."""
        self._had_grad = torch.is_grad_enabled()
        self._is_faking = private.is_faking()
        self._roots: dict[int, Tensor] = {}
        """Among fakes, the first tensor to fill each storage. Export may not know a view's base."""

    def key(self) -> tuple[Any, ...]:
        return *self.nodes, self.obstacle, *map(type, self.constants)

    def _refuse(self, cause: str) -> None:
        self.obstacle = self.obstacle or cause

    def constant(self, operand: Any) -> int:
        if not isinstance(operand, Tensor):
            self.constants.append(operand)
            return -len(self.constants)
        known = self._captured.setdefault(id(private.storage_of(operand)), {})
        if id(operand) not in known:
            known[id(operand)] = len(self.constants)
            self.constants.append(operand)
        return ~known[id(operand)]

    def preserve(self, tensor: Tensor) -> None:
        """Copies the constants that share its memory, which is about to change."""
        for index in self._captured.pop(id(private.storage_of(tensor)), {}).values():
            with torch.set_grad_enabled(self._had_grad):
                self.constants[index] = self.constants[index].clone()

    def _add(
        self, operation: Operation, inputs: Sequence[int], event: int | None, count: int = 1
    ) -> tuple[int, ...]:
        results = tuple(range(self._count, self._count + count))
        detached = self._had_grad and not torch.is_grad_enabled()
        self.nodes.append(Node(operation, tuple(inputs), results, autocast.current(), detached))
        self.events.append(event)
        self._count += count
        return results

    def _memory_of(self, tensor: Tensor) -> _Memory | None:
        storage = private.storage_of(tensor)
        memory = self._memories.get(id(storage))
        return memory if memory is not None and memory.storage() is storage else None

    def _new_memory(self, root: Tensor, value: int) -> _Memory:
        storage = private.storage_of(root)
        memory = _Memory(weakref.ref(storage), _Geometry.of(root), root.requires_grad, value)
        self._memories[id(storage)] = memory
        return memory

    def _bind(self, tensor: Tensor, value: int) -> None:
        memory = self._memory_of(tensor) or self._new_memory(tensor, value)
        memory.views[id(tensor)] = weakref.ref(tensor), value

    def sampled(self, operand: Any) -> int | None:
        """Its value in the graph, if it differs between samples."""
        memory = self._memory_of(operand) if isinstance(operand, Tensor) else None
        if memory is None:
            return None
        # To tell a view's history, torch may run operators, which export would write down.
        has_history = self._had_grad and operand.requires_grad and not self._is_faking
        if has_history and private.has_custom_gradient(operand):
            self.has_all_gradients = False
        known = memory.views.get(id(operand))
        if known is not None and known[0]() is operand:
            return known[1]
        value = self._read(memory, operand)
        self._bind(operand, value)
        return value

    def value_of(self, operand: Any) -> int:
        value = self.sampled(operand)
        return self.constant(operand) if value is None else value

    # Views of memory that has been written

    def _emit(self, function: Any, *args: Any, write: bool = False) -> int:
        """`Operand(value)` stands for a value of the graph."""
        template = [object() if isinstance(arg, Operand) else arg for arg in args]
        call, operands = Call.of(function, template, {})
        values = {id(slot): arg.position for slot, arg in zip(template, args) if slot is not arg}
        inputs = [values[id(x)] if id(x) in values else self.constant(x) for x in operands]
        with torch.set_grad_enabled(self._had_grad):
            return self._add(Write(call) if write else call, inputs, None)[0]

    def _flat(self, memory: _Memory) -> int:
        if memory.flat is None:
            assert memory.whole is not None
            order = memory.root.memory_order()
            if order is None:
                self._refuse("it writes to a sampled tensor that has gaps or overlaps in memory")
            ordered = self._emit(Tensor.permute, Operand(memory.whole), order or [])
            memory.flat = self._emit(Tensor.reshape, Operand(ordered), -1)
        return memory.flat

    def _places(self, memory: _Memory, view: Tensor) -> Tensor:
        """Where each of the view's elements lies in the flat form."""
        shape, strides, offset, dtype = _Geometry.of(view)
        if dtype is not memory.root.dtype:
            self._refuse("it views the memory of a sampled tensor as another dtype")
        places = torch.full((), offset - memory.root.offset, device=view.device)
        for size, stride in zip(shape, strides):
            places = places[..., None] + torch.arange(size, device=view.device) * stride
        return places

    def _read(self, memory: _Memory, view: Tensor) -> int:
        is_root = _Geometry.of(view).is_same(memory.root)
        if is_root and memory.whole is not None:
            return memory.whole
        flat = Operand(self._flat(memory))
        if is_root and view.is_contiguous():
            return self._emit(Tensor.reshape, flat, view.shape)
        return self._emit(Tensor.__getitem__, flat, self._places(memory, view))

    def _written(self, view: Tensor, value: int) -> None:
        memory = self._memory_of(view)
        assert memory is not None
        if _Geometry.of(view).is_same(memory.root):
            memory.whole, memory.flat = value, None
        else:
            flat, places = Operand(self._flat(memory)), self._places(memory, view)
            memory.flat = self._emit(Tensor.__setitem__, flat, places, Operand(value), write=True)
            memory.whole = None
        memory.requires_grad |= view.requires_grad
        memory.views.clear()
        self._bind(view, value)

    def _adopt(self, view: Tensor) -> None:
        """The memory of a constant is about to receive a sampled value."""
        root = self._roots.get(id(private.storage_of(view)), private.base_of(view))
        if not _fills_its_memory(root):
            root = root.as_strided((root.untyped_storage().nbytes() // root.itemsize,), (1,), 0)
        self._new_memory(root, self.constant(root))

    # What the tracer calls

    def before(self, call: Call, operands: list[Any], written: list[Tensor]) -> _Pending | None:
        """Returns what `after` needs, if the call is to be recorded."""
        pending, name = None, call.name
        for tensor in filter(_fills_its_memory, tensors_in(operands)) if self._is_faking else ():
            self._roots.setdefault(id(private.storage_of(tensor)), tensor)
        if self._memories and not self.obstacle and name != "requires_grad_":
            data = functions.data_operands(name, len(operands))
            sampled = [i for i in data if self.sampled(operands[i]) is not None]
            if sampled:
                self._refuse(_obstacle(call, operands, sampled, written))
                inputs = tuple([self.value_of(operand) for operand in operands])
                pending = _Pending(call, inputs, operands, written[0] if written else None)
        if pending and written and not self.obstacle:
            memory = self._memory_of(written[0])
            if memory is None:
                self._adopt(written[0])
            elif memory.requires_grad and not (
                written[0].requires_grad and torch.is_grad_enabled()
            ):
                self.has_all_gradients = False  # autograd is not told of this write
        for tensor in written:
            self.preserve(tensor)
        return None if self.obstacle else pending

    def after(self, pending: _Pending, made: list[Tensor], event: int) -> None:
        call, inputs, operands, written = pending
        if written is not None:
            if call.name == "copy_" and inputs[1] >= 0 and _fits(operands[1], written):
                return self._written(written, inputs[1])
            return self._written(written, self._add(_as_value(call, operands), inputs, event)[0])
        if not made:
            return self._refuse(f"`{call.name}` hands a sampled value to Python")
        if private.is_foreign_operator(call.function) and not made[0].is_floating_point():
            return self._refuse(f"the shape of what `{call.name}` returns may depend on the sample")
        results = self._add(_for_any_strides(call), inputs, event, len(made))
        fixed = [operand for operand, value in zip(operands, inputs) if value < 0]
        shared = {id(private.storage_of(one)) for one in fixed if isinstance(one, Tensor)}
        for tensor, value in zip(
            made, results[: 1 if call.name in private.PACKING_FUNCTIONS else None]
        ):
            if id(private.storage_of(tensor)) not in shared:  # or it is a view of a constant
                self._bind(tensor, value)

    def drawn(self, operation: Drop | Noise, x: Tensor, result: Tensor, event: int) -> None:
        if not self.obstacle:
            if isinstance(operation, Noise):
                x = result.new_empty(()).expand(result.shape)
            self._bind(result, self._add(operation, [self.value_of(x)], event)[0])


def _fills_its_memory(tensor: Tensor) -> bool:
    storage, size = private.storage_of(tensor), tensor.numel() * tensor.itemsize
    if not isinstance(storage, torch.UntypedStorage):
        return True
    return private.example_size(storage.nbytes()) == private.example_size(size)


def _fits(source: Tensor, target: Tensor) -> bool:
    same = describe(source) == describe(target)
    return same and (torch.is_grad_enabled() or not source.requires_grad)


def _as_value(call: Call, operands: list[Any]) -> Call | Write:
    kwargs = dict(call.kwargs)
    if kwargs.pop("inplace", False):
        return call._replace(kwargs=tuple(kwargs.items()))
    if call.name == "__setitem__" and len(operands) == 2 and call.args[1] == SLOT:
        target, mask = operands  # vmap cannot assign through a mask that differs between samples
        if getattr(mask, "dtype", None) is torch.bool and mask.shape == target.shape:
            return call._replace(function=Tensor.masked_fill)
    name, dtypes = call.name.rstrip("_"), {x.dtype for x in operands if isinstance(x, Tensor)}
    is_method = call.function is getattr(Tensor, call.name, None)
    if name in functions.POINTWISE and is_method and dtypes - {torch.bool} == {operands[0].dtype}:
        is_float = operands[0].is_floating_point() and not torch.is_autocast_enabled()
        return call._replace(function=getattr(Tensor, name)) if is_float else Write(call)
    return Write(call)


def _for_any_strides(call: Call) -> Call:
    """Samples in a batch do not lie in memory as the pass's own tensor did."""
    name = call.name
    if name == "view" and not any(isinstance(x, torch.dtype) for x in call.args):
        return Call(Tensor.reshape, (*call.args, *(value for _, value in call.kwargs)))
    if name == "view_as":
        return call._replace(function=Tensor.reshape_as)
    if name == "data":
        return Call(Tensor.detach, (SLOT,))
    if name in ("contiguous", "clone"):
        return Call(getattr(Tensor, name), (SLOT,))
    return call


def _obstacle(call: Call, operands: list[Any], sampled: list[int], written: list[Tensor]) -> str:
    """What is known, before the call, to keep it from being run on other samples."""
    name = call.name
    if written and (name in functions.REBIND or len(written) > 1 or written[0] is not operands[0]):
        return f"`{name}` changes a sampled tensor in a way that cannot be replayed"
    if name in ("grad", "as_strided"):
        return f"it calls `{name}` on a sampled value"
    shaped = name in functions.SHAPED_BY_VALUES or (name == "where" and len(call.args) == 1)
    shaped |= name == "one_hot" and call.read("tensor", num_classes=-1)["num_classes"] == -1
    for position in sampled:
        one = operands[position]
        if not one.is_floating_point() and (position or name in functions.FACTORIES):
            is_mask = one.dtype in (torch.bool, torch.uint8)
            shaped |= is_mask and name in ("__getitem__", "masked_select")
            shaped |= name in ("repeat_interleave", "tensor_split")
            shaped |= not is_mask and one.dim() == 0  # torch takes it for a size
    return f"the shape of what `{name}` returns depends on a sampled value" if shaped else ""
