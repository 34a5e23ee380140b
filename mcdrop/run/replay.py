"""Evaluates a graph: what is the same for all samples once, and the rest a chunk at a time."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import autocast, private
from ..core.layout import Layout
from ..core.masks import Masks
from ..graph.batched import Batched, Chunk
from ..graph.call import tensors_in
from ..graph.chain import Chain, Step, describe
from ..graph.graph import Drop, Graph, Node, Noise, Spec, Write, draws
from . import batching

Values = dict[int | None, Any]
"""By number. A chain's missing tensor is None, and so is its number."""
ChainRunner = Callable[[Chain, Sequence[Any], Masks, range], Tensor]
_NO_CHUNK: Any = None


def values_of(constants: Sequence[Any]) -> Values:
    values: Values = {~index: constant for index, constant in enumerate(constants)}
    values[None] = None
    return values


def chain_in_torch(chain: Chain, operands: Sequence[Any], masks: Masks, samples: range) -> Tensor:
    layout = Layout(has_examples=chain.layout.has_examples)

    def drop(x: Tensor, step: Step) -> Tensor:
        keep = masks.keep(step.site, step.value, samples, x.shape[-3:], layout)
        return Drop(step.value).apply(x, keep, 3)

    with torch.autocast(operands[0].device.type, enabled=False):
        return chain.run(operands[0], operands[1:], drop)


def _split_chains(graph: Graph) -> list[Node]:
    """The steps before a chain's first dropout become a node of their own."""
    nodes = []
    for node in graph.nodes:
        chain = node.operation
        if isinstance(chain, Chain) and chain.has_dropout and chain.prefix_length():
            once, rest, count = chain.split()
            middle = 1 + max(value for one in graph.nodes for value in one.results)
            nodes.append(Node(once, node.inputs[: 1 + count], (middle,)))
            node = Node(rest, (middle, *node.inputs[1 + count :]), node.results)
        nodes.append(node)
    return nodes


def _context(node: Node) -> contextlib.AbstractContextManager[Any]:
    if not node.detached:
        return autocast.as_in(node.autocast)
    stack = contextlib.ExitStack[Any]()
    stack.enter_context(torch.no_grad())
    stack.enter_context(autocast.as_in(node.autocast))
    return stack


def _compute(node: Node) -> batching.Compute:
    operation = node.operation
    if isinstance(operation, Write):
        return lambda *operands: [operation.call(*operands), operands[0]][1:]
    assert node.call is not None
    return lambda *operands: tensors_in(operation(*operands))  # type: ignore[operator]


def _plainly(node: Node, operands: list[Any]) -> list[Tensor]:
    """With every dropout as the identity."""
    operation = node.operation
    with _context(node):
        if isinstance(operation, Chain):
            return [operation.run(operands[0], operands[1:])]
        if isinstance(operation, Batched):
            return operation.run(operands, [False] * len(operands), _NO_CHUNK)
        if isinstance(operation, Drop | Noise | Write):
            operands = [operands[0].clone(), *operands[1:]]
        return operands if node.call is None else _compute(node)(*operands)


def after_plain_run(nodes: Sequence[Node], values: Values) -> Values:
    for node in nodes:
        values.update(zip(node.results, _plainly(node, [values[x] for x in node.inputs])))
    return values


class Replay:
    def __init__(
        self, graph: Graph, way_to_batch: Callable[..., batching.Way] = batching.way_to_batch
    ) -> None:
        self._way_to_batch = way_to_batch
        self.graph, self._sampled = graph, set[int]()
        self.once, self.nodes = list[Node](), list[Node]()
        for node in _split_chains(graph):
            if draws(node.operation) or not self._sampled.isdisjoint(node.inputs):
                self._sampled.update(node.results)
                self.nodes.append(node)
            else:
                self.once.append(node)
        last = {x: i for i, node in enumerate(self.nodes) for x in (*node.results, *node.inputs)}
        self._done_after = [list[int]() for _ in self.nodes]
        for value in self._sampled.difference(graph.outputs):
            self._done_after[last[value]].append(value)
        self._own = [[x in self._sampled for x in node.inputs] for node in self.nodes]
        """For each node, which of its operands are sampled."""
        self._unbatched: set[int] = set()
        """The nodes that vmap has refused."""

    def start(self, constants: Sequence[Any], earlier: Values | None = None) -> Values:
        """The values that all samples share. Those of the same constants come from `earlier`."""
        values = values_of(constants)
        for node in self.once:
            if earlier and all(values[x] is earlier[x] for x in node.inputs):
                values.update((x, earlier[x]) for x in node.results)
            else:
                after_plain_run([node], values)
        return values

    def plain(self, constants: Sequence[Any]) -> list[Tensor]:
        """The outputs without dropout, for their shapes."""
        values = after_plain_run(self.nodes, self.start(constants))
        return [values[output] for output in self.graph.outputs]

    def specs(self, constants: Sequence[Any]) -> dict[int, Spec]:
        """Of all the nodes' results, from a run without dropout."""
        values, specs = values_of(constants), dict[int, Spec]()
        last = {x: node for node in self.graph.nodes for x in node.inputs}
        for node in self.graph.nodes:
            operation, operands = node.operation, [values[x] for x in node.inputs]
            if isinstance(operation, Chain):  # which knows its shape without being run
                x, *tensors = [None if one is None else describe(one) for one in operands]
                width = operation.widths(x, tensors)[-1]  # type: ignore[arg-type]
                results = [
                    operands[0].new_zeros(operation.layout.with_units(operands[0].shape, width))
                ]
            else:
                results = _plainly(node, operands)
            values.update(zip(node.results, results))
            specs.update(zip(node.results, map(Spec.of, results)))
            for done in {x for x in node.inputs if x is not None and last[x] is node}:
                del values[done]
        return specs

    def draw(
        self,
        shared: Values,
        masks: Masks,
        samples: range,
        run_chain: ChainRunner = chain_in_torch,
    ) -> list[Tensor]:
        """Those samples of each output, as the module would return them."""
        values, alive, chunk = dict(shared), set[int](), Chunk(masks, samples)
        for index, node in enumerate(self.nodes):
            operation, operands = node.operation, [values[x] for x in node.inputs]
            with _context(node):
                if isinstance(operation, Batched):
                    results = operation.run(operands, self._own[index], chunk)
                elif isinstance(operation, Chain):
                    results = [
                        run_chain(operation, operands, masks.on(operands[0].device), samples)
                    ]
                elif isinstance(operation, Drop | Noise):
                    results = [self._drawn(operation, node, operands[0], masks, samples)]
                else:
                    if isinstance(operation, Write):
                        others = [values[x] for x in alive if x != node.inputs[0]]
                        operands[0] = self._writable(index, operands, others, shared, len(samples))
                    results = self._batched(index, operands, len(samples))
            values.update(zip(node.results, results))
            alive.update(node.results)
            for value in self._done_after[index]:
                del values[value]
                alive.remove(value)
        return [
            values[x] if x in self._sampled else values[x].expand(len(samples), *values[x].shape)
            for x in self.graph.outputs
        ]

    def _drawn(
        self, operation: Drop | Noise, node: Node, x: Tensor, masks: Masks, samples: range
    ) -> Tensor:
        site, layout = operation.site, operation.layout
        if isinstance(operation, Noise):
            return masks.noise(site, operation.normal, samples, x, layout)
        shape = x.shape[node.inputs[0] in self._sampled :]
        keep = masks.on(x.device).keep(
            site, operation.rate, samples, operation.mask_shape(shape), layout
        )
        return operation.apply(x, keep, len(shape))

    def _writable(
        self, index: int, operands: list[Any], others: list[Tensor], shared: Values, count: int
    ) -> Tensor:
        """The target of a write. It is copied unless nothing else could notice the change."""
        target: Tensor = operands[0]
        value, *rest = self.nodes[index].inputs
        if value not in self._sampled:
            return target.expand(count, *target.shape).clone()
        if value in self._done_after[index] and value not in rest and not torch.is_grad_enabled():
            storage = private.storage_of(target)
            tensors = (x for x in (*others, *shared.values()) if isinstance(x, Tensor))
            if 0 not in target.stride() and all(
                private.storage_of(x) is not storage for x in tensors
            ):
                return target
        return target.clone()

    def _batched(self, index: int, operands: list[Any], count: int) -> list[Tensor]:
        node = self.nodes[index]
        assert node.call is not None
        compute, sampled = _compute(node), list(self._own[index])
        sampled[0] |= isinstance(node.operation, Write)
        is_empty = any(isinstance(x, Tensor) and not x.numel() for x in operands)
        if count == 1 or is_empty or index in self._unbatched:
            return batching.one_by_one(compute, operands, sampled)
        way = self._way_to_batch(node.call, operands, sampled)
        if way is not batching.vmapped:
            return way(compute, operands, sampled)
        try:
            return way(compute, operands, sampled)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            results = batching.one_by_one(compute, operands, sampled)
            self._unbatched.add(index)
            warnings.warn(
                f"mcdrop: `{node.call.name}` runs once for each sample, because torch cannot batch "
                f"it ({str(error).splitlines()[0]})",
                stacklevel=2,
            )
            return results
