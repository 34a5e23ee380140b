"""Gives the attention kernel a dropout, the product after it, and any softmax before it."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...graph.batched import Along, Batched, Chunk, Product, Shape, View
from ...graph.draft import Draft, DraftNode, Value
from ..attention import Scores, attend
from .eligible import InnerDrop, fits_cpu_kernels
from .views import composed

# The kernel's lanes are queries. With few of them it wins only while a head is so small that torch
# spends more on starting each product than on computing it.
FEW_QUERIES, SMALL_HEAD = 4, 1 << 12


@dataclasses.dataclass(frozen=True)
class Attention(Batched):
    """Takes the value and the weights, or else the value, the query, the key and any bias."""

    drop: InnerDrop
    scale: float
    shape: Shape
    """Of the product."""
    order: tuple[int, ...]
    """The result is the product with its axes in this order, and is contiguous."""
    label, draws = "attention", True

    def _with_heads(self, x: Tensor, is_sampled: bool) -> Tensor:
        """So that it broadcasts to `[samples, rows, heads, :, :]`."""
        rank = max(4, len(self.shape))
        x = x[(*[slice(None)] * is_sampled, *[None] * (rank + 1 - x.dim()))]
        return x if rank == 4 else x.expand(-1, *self.shape[:-2], -1, -1).flatten(1, -4)

    def run(self, operands: list[Any], sampled: Sequence[bool], chunk: Chunk) -> list[Tensor]:
        value, first, *rest = map(self._with_heads, operands, sampled)
        result = value.new_empty(len(chunk.samples), *(self.shape[axis] for axis in self.order))
        output = result.movedim([*range(1, result.dim())], [axis + 1 for axis in self.order])
        dropout = self.drop.in_chunk(chunk)
        dropout = dropout._replace(places=self._with_heads(dropout.places, False))
        weights = Scores(first, rest[0], self.scale, *rest[1:]) if rest else first
        attend(weights, value, dropout, self._with_heads(output, True))
        return [result]


def _own_maker(draft: Draft, x: Value) -> DraftNode | None:
    """The node that made it, if the kernel may take that node's place."""
    node = x.maker
    return node if node and x.is_sampled and x.only_user and fits_cpu_kernels(draft, node) else None


def _unscaled(draft: Draft, x: Value) -> tuple[Value, float]:
    """`x` as another value times a number."""
    node = _own_maker(draft, x)
    if node and isinstance(node.operation, Along) and node.name in ("mul", "div", "true_divide"):
        given = node.read("input", "other")
        number = given["other"]
        # A factor above 1 could overflow in the query where it does not in the scores.
        if len(given) == 2 and type(number) in (int, float) and number:
            factor = number if node.name == "mul" else 1 / number
            if 1e-6 < abs(factor) <= 1:
                return node.inputs[0], factor
    return x, 1.0


class _Scores(NamedTuple):
    query: Value
    transposed_key: Value
    scale: float
    bias: Value | None


def _product(draft: Draft, x: Value, bias: Value | None) -> _Scores | None:
    x, scale = _unscaled(draft, x)
    node = _own_maker(draft, x)
    if node is None or not isinstance(node.operation, Product):
        return None
    return _Scores(node.inputs[0], node.inputs[1], scale, bias)


def _scores(draft: Draft, weights: Value) -> _Scores | None:
    """Those of which the weights are the softmax."""
    softmax = _own_maker(draft, weights)
    if not softmax or softmax.name != "softmax" or getattr(softmax.operation, "mixed", 0) != (-1,):
        return None
    x = softmax.inputs[0]
    node = _own_maker(draft, x)
    if node and node.name == "baddbmm" and len(node.read("input", "batch1", "batch2")) == 3:
        given = node.read("input", "batch1", "batch2")
        return _Scores(given["batch1"], given["batch2"], 1.0, given["input"])
    if node and node.name == "add" and len(node.inputs) == len(node.read("input", "other")) == 2:
        for product, bias in itertools.permutations(node.inputs):
            if product.shape == x.shape and (scores := _product(draft, product, bias)):
                return scores
    return _product(draft, x, None)


def _order_for_reader(result: Value) -> tuple[int, ...]:
    """The order of its axes that spares the next view a copy, as where heads are merged."""
    rank, view = len(result.shape), result.only_user and result.only_user.operation
    for batch in itertools.permutations(range(rank - 1)) if rank <= 4 else ():
        order = *batch, rank - 1
        both = isinstance(view, View) and composed(_back(result.shape, order), view)
        if both and both.keeps_order:
            return order
    return tuple(range(rank))


def _back(shape: Shape, order: Sequence[int]) -> View:
    """Undoes that permutation of `shape`."""
    return View.permute([shape[axis] for axis in order], [*map(order.index, range(len(shape)))])


def _replace(draft: Draft, node: DraftNode, drop: InnerDrop) -> None:
    (dropped, value), shape = node.inputs, node.result.shape
    weights = dropped.maker.inputs[0]
    scores = _scores(draft, weights)
    # A product of plain matrices is a linear layer, whose kernels are better at it.
    if not scores and len(value.shape) < 3:
        return
    units = value.shape[-1] + (scores.query.shape[-1] if scores else 0)
    if shape[-2] < FEW_QUERIES and value.shape[-2] * units > SMALL_HEAD:
        return
    inputs, scale = [value, weights], 1.0
    if scores:
        query, factor = _unscaled(draft, scores.query)
        key, last = scores.transposed_key, len(scores.transposed_key.shape) - 1
        key = draft.permute(key, *range(last - 1), last, last - 1)
        inputs, scale = [value, query, key, *filter(None, [scores.bias])], scores.scale * factor
    order = _order_for_reader(node.result)
    back = _back(shape, order)
    result = draft.add(Attention(drop, scale, shape, order), inputs, back.split, value.dtype)
    draft.replace(node.result, draft.view(result, back))


def attention(draft: Draft) -> None:
    for node in draft.sampled_nodes():
        if isinstance(node.operation, Product) and fits_cpu_kernels(draft, node):
            drop = InnerDrop.of(draft, node.inputs[0])
            if drop and node.inputs[0].only_user:
                _replace(draft, node, drop)
