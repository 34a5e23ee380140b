"""The `mcdrop::run` operator, which programs of format 1 call. It makes a graph of their chain."""

import functools
import json
from typing import Any

import torch
from torch import Tensor

from ..core.layout import Layout
from ..core.masks import Masks
from ..core.meaning import Meaning, class_axis_of, output_of, softmax_axis
from ..core.moments import Request
from ..graph.call import Call
from ..graph.chain import Chain, Step
from ..graph.graph import Graph, Node, chain_graph
from ..graph.text import function_named
from . import ops
from .replay import Replay

_library = torch.library.Library("mcdrop", "FRAGMENT")
_library.define(
    "run(Tensor x, Tensor[] tensors, Tensor seed, bool[] present, str chain, bool fused, "
    "SymInt row_offset, str? output, int samples, bool shared_masks, float z, int? class_axis, "
    "bool draws) -> Tensor[]"
)


def _tail_call(space: str, name: str, args: list[Any], kwargs: dict[str, Any]) -> Call:
    space, name = ("Tensor", f"__{name}__") if space == "operator" else (space, name)
    function = function_named("Tensor" if space == "method" else space, name)
    if function is None:
        raise ValueError(f"this is not a call that can follow one of mcdrop's chains: {name}")
    return Call.of(function, [torch.empty(0), *args], kwargs)[0]


@functools.lru_cache(maxsize=256)
def _graph(text: str, present: tuple[bool, ...], meaning: Meaning) -> Graph:
    written, unit_axis, tail, _, _ = json.loads(text)
    steps = list[Step]()
    for name, value in written:
        earlier = sum(step.name == "dropout" for step in steps)
        steps.append(Step(name, value, earlier if name == "dropout" else 0))
    nodes = chain_graph(Chain(tuple(steps), Layout(unit_axis=unit_axis)), present, meaning).nodes
    nodes += tuple(Node(_tail_call(*call), (i,), (i + 1,)) for i, call in enumerate(tail))
    return Graph(nodes, nodes[-1].results, (meaning,))


def _run(
    x: Tensor,
    tensors: list[Tensor],
    seed: Tensor,
    present: list[bool],
    text: str,
    _fused: bool,
    row_offset: int,
    given: str | None,
    samples: int,
    shared_masks: bool,
    z: float,
    class_axis: int | None,
    draws: bool,
) -> list[Tensor]:
    _, usual, tail, ending, ending_axis = json.loads(text)
    constants, rank = [x, *tensors], x.dim()
    if tail:
        replay = Replay(_graph(text, tuple(present), Meaning("identity")))
        rank = replay.plain([constant.to("meta") for constant in constants])[0].dim()
        usual = 1 if usual != -1 and x.dim() + usual == 1 and rank > 1 else max(usual, -rank)
    meaning = Meaning(output_of(given, ending))
    if meaning.output == "softmax":
        own = softmax_axis(ending_axis, rank) if ending else None
        meaning = meaning._replace(axis=class_axis_of(class_axis, own, usual, rank))
    graph, masks = _graph(text, tuple(present), meaning), Masks(seed, row_offset, shared_masks)
    return ops.sample(graph, constants, masks, Request(samples, z, draws))[0]


_library.impl("run", _run, "CompositeImplicitAutograd")
