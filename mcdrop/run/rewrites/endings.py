"""Leaves a module's own final softmax or sigmoid to the kernel that takes the moments."""

from ...core.meaning import result_dtype
from ...graph.batched import Along, View
from ...graph.draft import Draft
from ...graph.places import Place


def without_endings(draft: Draft) -> None:
    for index, meaning in enumerate(draft.meanings):
        value = draft.end.inputs[index]
        if not meaning.ending or not value.shape:
            continue
        place: Place | None = Place(meaning.axis % len(value.shape), value.shape[meaning.axis])
        while value.only_user and isinstance(value.operation, View):
            (source,) = value.maker.inputs
            found = place and value.operation.sources(place, value.shape, [source.shape])
            place, value = found[0] if found else None, source
        node, operation = value.maker, value.operation
        if not (value.only_user and isinstance(operation, Along) and node.name == meaning.ending):
            continue
        classes = (place.axis - operation.rank,) if place and place.is_whole else None
        logits = node.inputs[0]
        if operation.mixed in ((), classes) and result_dtype(logits.dtype) is result_dtype(
            value.dtype
        ):
            draft.replace(value, logits)
            draft.meanings[index] = meaning._replace(ending=None)
