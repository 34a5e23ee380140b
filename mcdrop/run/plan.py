"""A graph, with a program for each size of input that it meets."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import moments, private
from ..core.cache import remember
from ..core.masks import Masks
from ..core.meaning import result_dtype
from ..core.moments import Request, Results
from ..graph import functions
from ..graph.call import Call
from ..graph.chain import Chain, describe
from ..graph.draft import Draft
from ..graph.graph import Graph, Spec
from . import kernel, rewrites
from .program import Program, sample_elements
from .replay import Replay, values_of


def _described(constants: Sequence[Any]) -> tuple[Any, ...]:
    try:
        return tuple(map(describe, constants))
    except AttributeError:  # one is a size, which is too rare for every call to look for
        return tuple(
            describe(x) if isinstance(x, Tensor) else x if type(x) is int else type(x)
            for x in constants
        )


def _first_tensor(constants: Sequence[Any]) -> Tensor:
    return next(x for x in constants if isinstance(x, Tensor))


def _moves(call: Call | None, device: torch.device) -> bool:
    """Whether it may take a tensor to another device than that."""
    if call is None or call.name not in ("to", "type", "cpu", "cuda"):
        return False
    given = [*call.args, *(value for _, value in call.kwargs)]
    places = [x for x in given if type(x) in (str, int) or isinstance(x, torch.device)]
    return call.name in ("cpu", "cuda") or any(place != device for place in places)


def _is_sized_by_values(draft: Draft) -> bool:
    return any(
        functions.may_be_sized_by(node.name, x.dtype, len(x.shape))
        for node in draft.nodes()
        for x in (node.inputs if isinstance(node.operation, Call) else ())
    )


class Plan:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._chains = [node for node in graph.nodes if isinstance(node.operation, Chain)]
        self._programs: dict[Any, Program] = {}
        self._chunk_sizes: dict[Any, int] = {}
        self._drafts_for_rows: dict[Any, Draft] = {}

    @functools.cached_property
    def replay(self) -> Replay:
        """Of the graph as it is, which autograd can follow."""
        return Replay(self.graph)

    def kernel_obstacle(self, constants: Sequence[Any]) -> str:
        """Why the kernels cannot take these tensors, or a chain that the graph came with."""
        x = _first_tensor(constants)
        lengths = [kernel.length_obstacle(node.operation) for node in self._chains]
        dtype = x.dtype if x.is_floating_point() else torch.float32
        return next(filter(None, lengths), "") or kernel.tensor_obstacle(dtype, x.device)

    def obstacle(self, constants: Sequence[Any], shared_masks: bool, request: Request) -> str:
        """Why some weight layer does not run in the kernels."""
        if not self.graph.nodes or 0 in Spec.of(_first_tensor(constants)).shape:
            return ""
        return (
            self.kernel_obstacle(constants)
            or self.program(constants, shared_masks, request).outsider
        )

    def _specs(self, constants: Sequence[Any]) -> Mapping[int, Spec]:
        known = self.graph.specs
        is_known = all(x in known for node in self.graph.nodes for x in node.results)
        if is_known and all(Spec.of(x).is_ordinary for x in constants):
            return known
        with torch.no_grad():
            return self.replay.specs(constants)

    def _draft(self, constants: Sequence[Any], samples: int, has_kernels: bool) -> Draft:
        self.check(constants)
        device, specs = _first_tensor(constants).device, list(map(Spec.of, constants))
        draft = Draft(specs, self.graph.meanings, device, samples, has_kernels)
        draft.read(self.graph, self._specs(constants))
        return draft

    def _is_on_one_device(self, constants: Sequence[Any]) -> bool:
        device = _first_tensor(constants).device
        return all(
            one.device == device for one in constants if isinstance(one, Tensor) and one.dim()
        ) and not any(_moves(node.call, device) for node in self.graph.nodes)

    def draft_for_rows(self, constants: Sequence[Any], samples: int) -> Draft | None:
        """One in which `tiles.Rows` can follow the rows, if any. It is only to be read."""
        has_kernels = not self.kernel_obstacle(constants)
        key = has_kernels, _described(constants)
        if known := self._drafts_for_rows.get(key):
            return known
        if not self._is_on_one_device(constants):
            return None
        draft = self._draft(constants, samples, has_kernels)
        for rewrite in rewrites.BEFORE_TILES:
            rewrite(draft)
        return remember(self._drafts_for_rows, key, draft)

    def program(self, constants: Sequence[Any], shared_masks: bool, request: Request) -> Program:
        x = _first_tensor(constants)
        # An obstacle is not remembered, since that of a graph's capture ends with the capture.
        has_kernels = not self.kernel_obstacle(constants)
        key = request, shared_masks, has_kernels, kernel.preferences(x), _described(constants)
        is_real = not private.is_faking()  # a symbolic size has no hash
        if is_real and (known := self._programs.get(key)):
            return known
        is_on_one_device = self._is_on_one_device(constants)
        draft = self._draft(constants, request.samples, has_kernels and is_on_one_device)
        # A recording is for one set of shapes, but a stored graph meets any values.
        lasts = is_real and (bool(self.graph.specs) or not _is_sized_by_values(draft))
        program = Program(draft, request, is_on_one_device)
        return remember(self._programs, key, program) if lasts else program

    def check(self, constants: Sequence[Any]) -> None:
        """Raises if the tensors do not fit a chain that takes them as they are."""
        for node in self._chains:
            if all(x is None or x < 0 for x in node.inputs):
                x, *tensors = map(values_of(constants).get, node.inputs)
                descriptions = [None if tensor is None else describe(tensor) for tensor in tensors]
                node.operation.widths(describe(x), descriptions)  # type: ignore[union-attr]

    def run(self, constants: Sequence[Any], masks: Masks, request: Request) -> Results:
        x = _first_tensor(constants)
        if x.is_meta:
            return self.empty_results(constants, request)
        program = self.program(constants, masks.shared, request)
        return program.run(constants, masks.on(x.device), request)

    def empty_results(self, constants: Sequence[Any], request: Request) -> Results:
        self.check(constants)
        results = []
        for output, meaning in zip(self.replay.plain(constants), self.graph.meanings):
            meaning.check_classes(output.shape)
            shapes, dtype = request.result_shapes(output.shape, meaning), result_dtype(output.dtype)
            results.append([output.new_empty(shape, dtype=dtype) for shape in shapes])
        return results

    def replay_chunk_size(self, constants: Sequence[Any]) -> int:
        """How many samples `replay` can take at a time."""
        key = _described(constants)
        if key not in self._chunk_sizes:
            draft = self._draft(constants, 1, False)
            size = moments.chunk_size(sample_elements(draft, True), draft.device)
            return remember(self._chunk_sizes, key, size)
        return self._chunk_sizes[key]


plan_for = functools.lru_cache(maxsize=256)(Plan)
