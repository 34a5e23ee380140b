"""Merges reshapes and permutations, and moves them from between a layer and its dropout."""

import itertools
import math
import operator

from ...graph.batched import Along, Concatenate, Narrow, Shape, View
from ...graph.draft import Draft, DraftNode, Value


def _bounds(shape: Shape) -> list[int]:
    return list(itertools.accumulate(shape, operator.mul, initial=1))


def _pieces(shape: Shape, bounds: list[int]) -> list[range]:
    """For each axis, the finer axes that it consists of, if those end at `bounds`."""
    return [range(*map(bounds.index, pair)) for pair in itertools.pairwise(_bounds(shape))]


def composed(first: View, second: View) -> View | None:
    """None if the second cuts across the axes that the first has permuted."""
    if first.keeps_order:
        return second
    bounds = sorted({*_bounds(first.permuted), *_bounds(second.split)})
    if any(after % before for before, after in itertools.pairwise(bounds)):
        return None
    sizes = [after // before for before, after in itertools.pairwise(bounds)]
    of_first, of_second = _pieces(first.permuted, bounds), _pieces(second.split, bounds)
    start = [one for axis in range(len(first.order)) for one in of_first[first.order.index(axis)]]
    order = tuple(start.index(one) for axis in second.order for one in of_second[axis])
    return View(tuple(sizes[one] for one in start), order, second.shape)


def viewed(draft: Draft, x: Value, view: View) -> Value:
    """`draft.view`, merged with the view that made `x` if there is one."""
    if x.maker and isinstance(x.operation, View) and (both := composed(x.operation, view)):
        return viewed(draft, x.maker.inputs[0], both)
    return draft.view(x, view)


def _with_units(view: View, before: Shape, units: int) -> View | None:
    """The same view of other units, if it leaves the last axis of `before` as it is."""
    if not before or view.shape[-1:] != before[-1:]:
        return None
    shape = (*view.shape[:-1], units)
    if view.keeps_order:
        return View.reshape(shape)
    kept = next((n for n, size in enumerate(_bounds(view.split[::-1])) if size == before[-1]), None)
    if kept is None:
        return None
    cut = len(view.split) - kept
    if view.order[cut:] != tuple(range(cut, len(view.split))):
        return None
    return View((*view.split[:cut], units), (*view.order[:cut], cut), shape)


def _is_linear(node: DraftNode | None) -> bool:
    return node is not None and node.name == "linear" and isinstance(node.operation, Along)


def _linear_of(draft: Draft, node: DraftNode, x: Value) -> Value:
    assert node.call is not None
    operation = Along(node.call, (-1,), 1, len(x.shape))
    return draft.add(operation, [x, *node.inputs[1:]], (*x.shape[:-1], node.result.shape[-1]))


def _view_after_linear(draft: Draft, node: DraftNode) -> None:
    """The layer then reads its input as that lies in memory."""
    x = node.inputs[0]
    if x.maker and isinstance(x.operation, View):
        source = x.maker.inputs[0]
        if view := _with_units(x.operation, source.shape, node.result.shape[-1]):
            draft.replace(node.result, draft.view(_linear_of(draft, node, source), view))


def _merge(draft: Draft, node: DraftNode, view: View) -> None:
    x = node.inputs[0]
    layer = x.maker if x.only_user and _is_linear(x.maker) else None
    source = layer.inputs[0] if layer else x
    # If the layer's input has to be rearranged anyway, that can be into the order wanted after it.
    if layer and isinstance(source.operation, View) and source.only_user:
        if before := _with_units(view, x.shape, source.shape[-1]):
            draft.replace(node.result, _linear_of(draft, layer, viewed(draft, source, before)))
    elif isinstance(x.operation, View) and composed(x.operation, view):
        draft.replace(node.result, viewed(draft, x, view))


def _rejoin(draft: Draft, node: DraftNode, axis: int) -> None:
    """Parts of one tensor that are put together in their old order."""
    source = node.inputs[0].maker.inputs[0] if node.inputs[0].maker else None
    start = 0
    for part in node.inputs:
        cut = part.operation
        if not isinstance(cut, Narrow) or part.maker.inputs[0] is not source:
            return
        if (cut.place.axis, cut.start) != (axis, start) or not cut.place.is_whole:
            return
        start += cut.length
    if source is not None and math.prod(source.shape) == node.result.size:
        draft.replace(node.result, source)


def fewer_views(draft: Draft) -> None:
    for _ in range(2):  # a view that has moved may meet another
        for node in draft.sampled_nodes():
            if isinstance(node.operation, View):
                _merge(draft, node, node.operation)
            elif isinstance(node.operation, Concatenate):
                _rejoin(draft, node, node.operation.axis)
            elif _is_linear(node):
                _view_after_linear(draft, node)
