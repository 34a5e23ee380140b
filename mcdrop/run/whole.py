"""A graph that is one chain, whose job then gives the results themselves and not its samples."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..core.masks import Masks
from ..core.meaning import Meaning
from ..core.moments import Request, Results
from ..graph.batched import Chunk, Narrow, View
from ..graph.chain import Chain
from ..graph.draft import Draft, Value
from ..graph.graph import Graph, Node
from ..graph.places import Place
from . import kernel
from .replay import after_plain_run, values_of


class _Tail(NamedTuple):
    """What makes one output of the chain's."""

    steps: Sequence[View | Narrow]
    meaning: Meaning
    shape: tuple[int, ...]

    def of(self, results: list[Tensor], request: Request, chunk: Chunk) -> list[Tensor]:
        if not self.steps:
            return results
        shapes = request.result_shapes(self.shape, self.meaning)
        if all(isinstance(step, View) and step.keeps_order for step in self.steps):
            return [result.view(shape) for result, shape in zip(results, shapes)]
        for step in self.steps:
            results = [step.run([result], [request.draws], chunk)[0] for result in results]
        return [result.contiguous() for result in results]


def _keeps_classes(tail: _Tail, logits: Value, axis: int) -> bool:
    """Whether the output's classes are the chain's units, which are on `axis`."""
    if not all(isinstance(step, View) and step.keeps_order for step in tail.steps):
        return False
    own = Place(tail.meaning.axis % len(tail.shape), tail.shape[tail.meaning.axis])
    units = Place(axis % len(logits.shape), logits.shape[axis])
    return View.reshape(tail.shape).sources(own, tail.shape, [logits.shape]) == [units]


class Whole:
    def __init__(self, graph: Graph, tails: Sequence[_Tail]) -> None:
        at = next(i for i, node in enumerate(graph.nodes) if isinstance(node.operation, Chain))
        self._once: Sequence[Node] = graph.nodes[:at]
        self._node, self._tails = graph.nodes[at], tails
        self._job: kernel.Job | None = None

    @staticmethod
    def of(draft: Draft) -> "Whole | None":
        """If only views lie between one chain and the outputs, and they have one function."""
        sources, tails = set[Value](), list[_Tail]()
        for output, meaning in zip(draft.end.inputs, draft.meanings):
            value, steps = output, list[View | Narrow]()
            while value.maker and isinstance(value.operation, View | Narrow):
                steps.insert(0, value.operation)
                value = value.maker.inputs[0]
            sources.add(value)
            tails.append(_Tail(steps, meaning, output.shape))
        logits, *others = sources
        chain, functions = logits.operation, {meaning.output for meaning in draft.meanings}
        if others or not isinstance(chain, Chain) or chain.sampled or len(functions) > 1:
            return None
        if any(meaning.ending for meaning in draft.meanings) or len(set(draft.end.inputs)) < len(
            tails
        ):
            return None
        axis = chain.layout.unit_axis
        if "softmax" in functions and not all(_keeps_classes(one, logits, axis) for one in tails):
            return None
        return Whole(draft.graph(), tails)

    def operands(self, constants: Sequence[Any]) -> list[Any]:
        """The chain's input, and then its tensors."""
        if not self._once:
            return [None if x is None else constants[~x] for x in self._node.inputs]
        values = after_plain_run(self._once, values_of(constants))
        return [values[x] for x in self._node.inputs]

    def job(self, operands: Sequence[Any], shared_masks: bool, request: Request) -> kernel.Job:
        """The arguments have the same sizes on every call."""
        if self._job is None:
            chain, output = self._node.operation, self._tails[0].meaning.output
            assert isinstance(chain, Chain)
            self._job = kernel.job_for(chain, output, request, shared_masks, operands)
        return self._job

    def run(self, constants: Sequence[Any], masks: Masks, request: Request) -> Results:
        x, *tensors = operands = self.operands(constants)
        results = self.job(operands, masks.shared, request).run(x, tensors, masks)
        return [tail.of(results, request, Chunk(masks, range(0))) for tail in self._tails]
