"""A graph while it is being rewritten, whose values know their shapes, makers and users."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..core.autocast import Autocast
from ..core.meaning import Meaning
from .batched import Narrow, Shape, View
from .call import Call
from .graph import Graph, Node, Operation, Spec, call_of, draws
from .places import Place


@dataclasses.dataclass(eq=False)
class Value:
    shape: Shape
    """Of one sample."""
    dtype: torch.dtype | None
    is_ordinary: bool = True
    maker: "DraftNode | None" = None
    """None for a constant."""
    is_sampled: bool = False
    users: list["DraftNode"] = dataclasses.field(default_factory=list)
    """Once for each time that they take it. `Draft.end` takes the outputs."""

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype, self.is_ordinary)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def operation(self) -> Operation | None:
        return self.maker.operation if self.maker else None

    @property
    def only_user(self) -> "DraftNode | None":
        return self.users[0] if len(self.users) == 1 else None


@dataclasses.dataclass(eq=False)
class DraftNode:
    operation: Operation | None
    inputs: list[Any]
    """Values. A chain has None for a missing tensor."""
    results: list[Value] = dataclasses.field(default_factory=list)
    autocast: Autocast = None
    owner: str = ""

    @property
    def call(self) -> Call | None:
        return call_of(self.operation)

    @property
    def name(self) -> str:
        """Empty but for a call."""
        return call.name if (call := self.call) else ""

    @property
    def result(self) -> Value:
        return self.results[0]

    def read(self, *names: str, **defaults: Any) -> dict[str, Any]:
        """Its call's arguments by name, with a Value for each operand."""
        assert self.call is not None
        return self.call.read(*names, **defaults, operands=self.inputs)


class Draft:
    def __init__(
        self,
        constants: Sequence[Spec],
        meanings: Sequence[Meaning],
        device: torch.device,
        samples: int,
        has_kernels: bool,
    ) -> None:
        """`samples` is T, for costs. `has_kernels` says whether the native ones may be used."""
        self.device, self.samples, self.has_kernels = device, samples, has_kernels
        self.constants, self.meanings = [Value(*spec) for spec in constants], list(meanings)
        self.end = DraftNode(None, [])
        self._owner = ""

    def with_constants(self, constants: Sequence[Spec]) -> "Draft":
        """An empty draft with the same settings."""
        return Draft(constants, self.meanings, self.device, self.samples, self.has_kernels)

    def copy(self) -> "Draft":
        copy = self.with_constants([x.spec for x in self.constants])
        graph = self.graph()
        copy.read(graph, graph.specs)
        return copy

    def read(self, graph: Graph, specs: Mapping[int, Spec]) -> None:
        """Starts from the graph."""
        values: dict[Any, Any] = {None: None} | {~i: x for i, x in enumerate(self.constants)}
        for node in graph.nodes:
            self._owner = graph.owners.get(node.results[0], "")
            inputs = [values[x] for x in node.inputs]
            made = self.add_node(node.operation, inputs, [specs[x] for x in node.results])
            made.autocast = node.autocast
            values.update(zip(node.results, made.results))
        self.finish([values[x] for x in graph.outputs])

    def finish(self, outputs: Sequence[Value]) -> None:
        self.end.inputs = list(outputs)
        for output in outputs:
            output.users.append(self.end)

    # Making values

    def add_node(
        self, operation: Operation, inputs: Sequence[Any], specs: Sequence[Spec]
    ) -> DraftNode:
        node, given = DraftNode(operation, list(inputs), owner=self._owner), filter(None, inputs)
        is_sampled = draws(operation)
        for value in given:
            value.users.append(node)
            is_sampled |= value.is_sampled
        node.results = [Value(*spec, node, is_sampled) for spec in specs]
        return node

    def add(
        self,
        operation: Operation,
        inputs: Sequence[Any],
        shape: Sequence[int],
        dtype: torch.dtype | None = None,
    ) -> Value:
        """A node with one result, by default of its first input's dtype."""
        spec = Spec(tuple(shape), dtype or inputs[0].dtype)
        return self.add_node(operation, inputs, [spec]).result

    def call(
        self, function: Any, *args: Any, shape: Sequence[int] | None = None, **kwargs: Any
    ) -> Value:
        """Any argument may be a Value. The result is like the first of them, but for `shape`."""
        call, inputs = Call.of(function, args, kwargs)
        return self.add(call, inputs, inputs[0].shape if shape is None else shape)

    def ones(self, shape: Shape, dtype: torch.dtype | None) -> Value:
        call = Call.of(torch.ones, [shape], {"dtype": dtype, "device": self.device})[0]
        return self.add(call, [], shape, dtype)

    def view(self, x: Value, view: View) -> Value:
        return x if view.keeps_order and view.shape == x.shape else self.add(view, [x], view.shape)

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.view(x, View.reshape(shape))

    def permute(self, x: Value, *order: int) -> Value:
        return self.view(x, View.permute(x.shape, order))

    def narrow(self, x: Value, place: Place | int, start: int, length: int) -> Value:
        if isinstance(place, int):
            place = Place(place % len(x.shape), x.shape[place])
        if length == place.extent:
            return x
        return self.add(Narrow(place, start, length), [x], place.resized(x.shape, length))

    # Changing the graph

    def replace(self, old: Value, new: Value) -> None:
        self.replace_all([(old, new)])

    def replace_all(self, replacements: Iterable[tuple[Value, Value]]) -> None:
        """All that took an old value takes the new one, which must not depend on it.

        What is then unused goes.
        """
        pairs = list(replacements)
        for old, new in pairs:
            assert (old.shape, old.is_sampled) == (new.shape, new.is_sampled)
            for user in old.users:
                user.inputs = [new if x is old else x for x in user.inputs]
            new.users += old.users
            old.users = []
        self.discard(*itertools.chain(*pairs))

    def rewire(self, node: DraftNode, old: Value, new: Value) -> None:
        """One node takes `new`, which depends on `old`, in its place."""
        new.users += [user for user in old.users if user is node]
        old.users = [user for user in old.users if user is not node]
        node.inputs = [new if x is old else x for x in node.inputs]

    def discard(self, *values: Value) -> None:
        """Removes their makers if nothing uses them, and so on."""
        unused = list(values)
        while unused:
            node = unused.pop().maker
            if node is not None and not any(result.users for result in node.results):
                inputs, node.inputs = [x for x in node.inputs if x is not None], []
                for value in inputs:
                    value.users.remove(node)
                unused += inputs

    def nodes(self) -> list[DraftNode]:
        """Those that the outputs need, each after the makers of its inputs."""
        ordered, seen, stack = list[DraftNode](), {self.end}, [(self.end, iter(self.end.inputs))]
        while stack:
            for value in stack[-1][1]:
                if value is not None and value.maker is not None and value.maker not in seen:
                    seen.add(value.maker)
                    stack.append((value.maker, iter(value.maker.inputs)))
                    break
            else:
                ordered.append(stack.pop()[0])
        return ordered[:-1]

    def each_node(self, backwards: bool = False) -> Iterator[DraftNode]:
        """For a rewrite to go through. It skips those that have been replaced in the meantime."""
        for node in self.nodes()[:: -1 if backwards else 1]:
            if any(result.users for result in node.results):
                self._owner = node.owner
                yield node

    def sampled_nodes(self, backwards: bool = False) -> Iterator[DraftNode]:
        return (node for node in self.each_node(backwards) if node.result.is_sampled)

    def graph(self) -> Graph:
        numbers: dict[Any, Any] = {None: None} | {x: ~i for i, x in enumerate(self.constants)}
        nodes, specs, owners = list[Node](), dict[int, Spec](), dict[int, str]()
        for node in self.nodes():
            for result in node.results:
                number = numbers[result] = len(specs)
                specs[number], owners[number] = result.spec, node.owner
            inputs, results = (tuple(map(numbers.get, x)) for x in (node.inputs, node.results))
            nodes.append(Node(node.operation, inputs, results, node.autocast))  # type: ignore[arg-type]
        outputs = tuple(numbers[x] for x in self.end.inputs)
        return Graph(tuple(nodes), outputs, tuple(self.meanings), specs, owners)
