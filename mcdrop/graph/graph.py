"""The graph, and the kinds of operation in it. No operation changes a value once it is made."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import private
from ..core.autocast import Autocast
from ..core.layout import Layout
from ..core.meaning import Meaning
from .batched import Along, Batched, ByExample
from .call import Call
from .chain import Chain

_SELU_FLOOR = -1.7580993408473766


class Write(NamedTuple):
    """An in-place call. Its value is that of its first operand afterwards."""

    call: Call


class Drop(NamedTuple):
    """One of torch's dropouts."""

    rate: float
    site: int = 0
    mask_axes: int | None = None
    """For channel dropout, how many of the first axes the mask has."""
    alpha: bool = False
    layout: Layout = Layout()
    """Of the mask."""

    def mask_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return shape[: self.mask_axes]

    def apply(self, x: Tensor, keep: Tensor, rank: int) -> Tensor:
        """`rank` is that of one sample. Either tensor may have an axis of samples in front."""
        keep = keep[(..., *[None] * max(0, rank - (self.mask_axes or rank)))]
        if not self.alpha:
            return (x * keep).div_(1 - self.rate)
        scale = 1 / math.sqrt((1 - self.rate) * (1 + self.rate * _SELU_FLOOR**2))
        return ((x - _SELU_FLOOR) * keep + (1 - self.rate) * _SELU_FLOOR) * scale


class Noise(NamedTuple):
    """Uniform or standard normal draws, with the shape and dtype of the operand."""

    normal: bool
    site: int = 0
    layout: Layout = Layout()


Operation = Call | Write | Drop | Noise | Chain | Batched


class Node(NamedTuple):
    operation: Operation
    inputs: tuple[Any, ...]
    """Numbers of values. The graph's constant k is `~k`. A chain has None for a missing tensor."""
    results: tuple[int, ...]
    autocast: Autocast = None
    detached: bool = False
    """Whether the module ran it under `no_grad`."""

    @property
    def call(self) -> Call | None:
        return call_of(self.operation)


def call_of(operation: Operation | None) -> Call | None:
    call = operation.call if isinstance(operation, Write | Along | ByExample) else operation
    return call if isinstance(call, Call) else None


def draws(operation: Operation) -> bool:
    if isinstance(operation, Chain):
        return operation.has_dropout
    return (
        operation.draws if isinstance(operation, Batched) else isinstance(operation, Drop | Noise)
    )


class Spec(NamedTuple):
    """What rewrites need to know of one sample of a value."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None
    """None for an operand that is no tensor."""
    is_ordinary: bool = True
    """A dense tensor, of no class that gives its values a meaning of its own."""

    @staticmethod
    def of(value: Any) -> "Spec":
        if not isinstance(value, Tensor):
            return Spec((), None)
        is_dense = value.layout == torch.strided and not value.is_nested
        shape = () if value.is_nested else tuple(map(private.example_size, value.shape))
        return Spec(shape, value.dtype, is_dense and type(value) in private.ORDINARY_TENSORS)


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Its constants travel beside it, as a list. Caches know a graph by its identity."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    meanings: tuple[Meaning, ...]
    specs: Mapping[int, Spec] = dataclasses.field(default_factory=dict)
    """Of the nodes' results, if the graph serves only the sizes that it was recorded at."""
    owners: Mapping[int, str] = dataclasses.field(default_factory=dict)
    """The modules that made those results, for messages."""


def pruned(graph: Graph) -> tuple[Graph, list[int]]:
    """Without what no output needs, and which of the former constants it still takes, in order."""
    needed, nodes = set(graph.outputs), list[Node]()
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.results):
            needed.update(node.inputs)
            nodes.append(node)
    kept = sorted(~value for value in needed if value is not None and value < 0)
    numbers = {~old: ~new for new, old in enumerate(kept)}

    def renumbered(values: Iterable[int]) -> tuple[int, ...]:
        return tuple(numbers.get(value, value) for value in values)

    nodes = [node._replace(inputs=renumbered(node.inputs)) for node in reversed(nodes)]
    return Graph(tuple(nodes), renumbered(graph.outputs), graph.meanings), kept


def with_rate(graph: Graph, rate: float) -> Graph:
    """With every dropout at that rate, which is above zero."""

    def changed(operation: Operation) -> Operation:
        if isinstance(operation, Chain):
            steps = [s._replace(value=rate) if s.name == "dropout" else s for s in operation.steps]
            return operation._replace(steps=tuple(steps))
        return operation._replace(rate=rate) if isinstance(operation, Drop) else operation

    nodes = tuple(node._replace(operation=changed(node.operation)) for node in graph.nodes)
    return dataclasses.replace(graph, nodes=nodes)


def chain_graph(chain: Chain, present: Sequence[bool], meaning: Meaning) -> Graph:
    """Its constants are the chain's input, and those of its tensors that are `present`."""
    numbers = itertools.count(1)
    inputs = ~0, *(~next(numbers) if has else None for has in present)
    return Graph((Node(chain, inputs, (0,)),), (0,), (meaning,))
