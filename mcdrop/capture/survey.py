"""What follows from a trace alone: how its sites are numbered, and what its outputs mean."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import private
from ..core.layout import Layout
from ..core.meaning import Meaning
from ..graph import functions
from ..graph.graph import Drop, Graph, Noise, Spec, pruned
from .interceptor import Address, Insertion
from .meanings import Lineage
from .outputs import Choice
from .recorder import Recorder
from .trace import Trace


def added_dropouts(
    trace: Trace, lineage: Lineage, values: Sequence[int], rate: float, noise_counts: bool
) -> tuple[Insertion, ...]:
    """One before the last weight layer of each output that none of the module's own reaches."""
    sites = [
        i for i, site in trace.sites() if not site.added and (noise_counts or not site.is_noise)
    ]
    reached = trace.descendants(trace.events[index].results[0] for index in sites)
    layers = {
        one for value in values if value not in reached for one in lineage.layers.get(value, ())
    }
    # Layers that take the same tensor get the same mask, as they would from one dropout.
    sources = {
        event.results[0]: event.inputs[0] for event in (trace.events[i] for i, _ in trace.sites())
    }
    uses: dict[int, list[tuple[Address, int]]] = {}
    for index, operand in sorted(layers):
        event = trace.events[index]
        source = event.inputs[operand]
        uses.setdefault(sources.get(source, source), []).append((event.address, operand))
    return tuple(Insertion(tuple(own), rate) for own in uses.values())


def may_be_reached(trace: Trace, values: Sequence[int]) -> bool:
    """Whether the module's own dropout could reach all outputs, if need be by unseen steps."""
    own = {trace.events[index].results[0] for index, site in trace.sites() if site.is_own_dropout}
    return all(not own.isdisjoint(trace.possible_ancestors([value])) for value in values)


def unreached(trace: Trace, values: Sequence[int]) -> list[int]:
    """The positions of the outputs that no draw is seen to reach."""
    reached = trace.descendants(trace.events[index].results[0] for index, _ in trace.sites())
    return [position for position, value in enumerate(values) if value not in reached]


def meaning_of(
    lineage: Lineage, value: int, tensor: Tensor, choice: Choice, class_axis: int | None
) -> Meaning:
    def sums_to_one(axis: int) -> bool:
        if private.is_faking() or tensor.is_meta:
            raise ValueError(
                f"{choice} may already be a softmax, and without numbers mcdrop cannot tell; pass "
                'output="identity" if it is one, or wrap the part of the module before it'
            )
        slack = torch.finfo(tensor.dtype).eps ** 0.5
        is_one = (tensor.sum(axis) - 1).abs() <= slack
        return bool(
            tensor.numel() and (is_one & (tensor >= 0).all(axis) | tensor.isnan().any(axis)).all()
        )

    meaning = lineage.meaning(value, choice, class_axis, sums_to_one)
    meaning.check_classes(tensor.shape)
    return meaning


class Recording(NamedTuple):
    graph: Graph
    kept: list[int]
    """The recorder's constants that the graph takes."""

    def constants(self, recorder: Recorder) -> list[Any]:
        return [_without_subclass(recorder.constants[index]) for index in self.kept]


def _without_subclass(constant: Any) -> Any:
    """A class that carries notes along, such as an image's spacing, knows no axis of samples."""
    if type(constant) in private.ORDINARY_TENSORS or not isinstance(constant, Tensor):
        return constant
    return constant if private.has_own_dispatch(constant) else constant.as_subclass(Tensor)


def recording_of(
    recorder: Recorder,
    outputs: Sequence[int],
    layouts: Sequence[Layout],
    meanings: Sequence[Meaning],
) -> Recording:
    nodes = [
        node._replace(operation=one._replace(layout=layouts[one.site]))
        if isinstance(one := node.operation, Drop | Noise)
        else node
        for node in recorder.nodes
    ]
    return Recording(*pruned(Graph(tuple(nodes), tuple(outputs), tuple(meanings))))


def described(
    recording: Recording, recorder: Recorder, trace: Trace, owners: Sequence[str]
) -> Recording:
    """With what the trace knows of the graph's values."""
    specs, labels = dict[int, Spec](), dict[int, str]()
    for node, event in zip(recorder.nodes, recorder.events):
        for result, value in zip(
            node.results, () if event is None else trace.events[event].results
        ):
            specs[result] = Spec(trace.shape(value), trace.values[value].dtype)
            labels[result] = owners[event] if event is not None and event < len(owners) else ""
    graph = dataclasses.replace(recording.graph, specs=specs, owners=labels)
    return recording._replace(graph=graph)


def has_weight_layer(trace: Trace) -> bool:
    return any(event.name in functions.LAYERS_WITH_WEIGHTS for event in trace.events)
