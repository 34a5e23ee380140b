"""A graph as it runs at given sizes: rewritten, in tiles of rows and chunks of samples."""

import collections
from collections.abc import Sequence
from typing import Any

import torch

from ..core import moments
from ..core.masks import Masks, check_rows
from ..core.meaning import Meaning
from ..core.moments import Request, Results
from ..graph import functions
from ..graph.batched import Along, Batched, Narrow, Product, View
from ..graph.chain import Chain
from ..graph.draft import Draft, DraftNode
from ..graph.graph import Drop
from . import kernel, rewrites, tiles
from .replay import Replay, Values, chain_in_torch
from .summary import summarise
from .whole import Whole

# On a CPU, a chunk may be as large as the weights that it has to read, up to this many elements.
MOST_CPU_CHUNK_ELEMENTS = 1 << 22


def sample_elements(draft: Draft, chains_in_torch: bool) -> int:
    """Of the largest sampled tensor. Only in PyTorch are a chain's inner layers tensors."""
    sizes = [1]
    for node in draft.sampled_nodes():
        sizes += [result.size for result in node.results]
        if chains_in_torch and isinstance(node.operation, Chain):
            x, *tensors = filter(None, node.inputs)
            points = x.size // max(1, x.shape[node.operation.layout.unit_axis])
            sizes += [x.size, *(points * one.shape[0] for one in tensors)]
    return max(sizes)


def _is_weight_layer(node: DraftNode) -> bool:
    if isinstance(node.operation, Chain):
        return any(step.name == "linear" for step in node.operation.steps)
    if isinstance(node.operation, Batched) and node.operation.has_weights:
        return True
    name = "matmul" if isinstance(node.operation, Product) else node.name
    has_weight = not all(x.is_sampled for x in node.inputs if x)
    is_product = name in functions.MATRIX_PRODUCTS | {"addmm", "einsum"} and has_weight
    is_layer = name in functions.WEIGHT_LAYERS | functions.RECURRENT | functions.CELLS
    return is_layer or is_product or name.startswith("linear_")


def _label(node: DraftNode, has_kernels: bool) -> str:
    """For users."""
    operation = node.operation
    if isinstance(operation, Chain):
        return "a chain in the kernel" if has_kernels else "a chain in PyTorch"
    return node.name or (
        operation.label
        if isinstance(operation, Batched)
        else "dropout"
        if isinstance(operation, Drop)
        else "noise"
    )


def _outsider(draft: Draft) -> str:
    """The first node that keeps a weight layer out of the kernels, or splits their work."""
    nodes = list(draft.sampled_nodes())
    needed = set(filter(_is_weight_layer, nodes))
    for node in reversed(nodes):
        if node in needed:
            needed.update(x.maker for x in node.inputs if x and x.maker)
    for node in nodes:
        # A linear layer stays with torch only where that is faster.
        is_welcome = isinstance(node.operation, Along) and node.name in ("to", "linear")
        is_welcome |= isinstance(node.operation, Chain | View | Narrow)
        if node in needed and not is_welcome:
            return f"`{_label(node, True)}`{f' in {node.owner}' * bool(node.owner)} is in the way"
    return ""


class _Chunks:
    """Draws a graph's samples a chunk at a time."""

    def __init__(self, draft: Draft, request: Request) -> None:
        for rewrite in rewrites.FOR_CHUNKS:
            rewrite(draft)
        self.replay = Replay(draft.graph())
        self._run_chain = kernel.chain_in_kernel if draft.has_kernels else chain_in_torch
        self._samples = request.samples if self.replay.nodes else 1
        self._labels = [
            _label(node, draft.has_kernels)
            for node in draft.sampled_nodes()
            if not isinstance(node.operation, View | Narrow)
        ]
        elements = sample_elements(draft, not draft.has_kernels)
        nodes = draft.sampled_nodes()
        weights = max((x.size for one in nodes for x in one.inputs if x and not x.maker), default=0)
        room = moments.chunk_elements(draft.device)
        self.room = max(room, min(weights, MOST_CPU_CHUNK_ELEMENTS)) / elements
        """For how many samples."""
        most = max(1, min(int(self.room), moments.CHUNK_SAMPLES))
        self.size = -(-self._samples // -(-self._samples // most))

    def results(self, shared: Values, masks: Masks, request: Request) -> Results:
        chunks = (
            self.replay.draw(shared, masks, samples, self._run_chain)
            for samples in moments.cut(range(self._samples), self.size)
        )
        return summarise(chunks, self.replay.graph.meanings, request)

    def run(self, constants: Sequence[Any], masks: Masks, request: Request) -> Results:
        return self.results(self.replay.start(constants), masks, request)

    def describe(self) -> str:
        counts = collections.Counter(self._labels)
        listed = ", ".join(name + f" ×{count}" * (count > 1) for name, count in counts.items())
        return f"chunks of {self.size} samples, through {listed}"


def _rewritten(draft: Draft) -> Draft:
    for rewrite in rewrites.WITHIN_A_TILE:
        rewrite(draft)
    return draft


class _Tiles:
    """Takes a few rows at a time through all their samples, which then fit a cache together."""

    def __init__(self, draft: Draft, rows: tiles.Rows, most: int, request: Request) -> None:
        self._count, self.size = rows.count, -(-rows.count // -(-rows.count // most))
        self._outputs = list(zip(draft.end.inputs, draft.meanings, rows.output_axes(draft)))
        self._by_size: dict[int, tuple[_Chunks, Any]] = {}
        for size in {self.size, rows.count % self.size} - {0}:
            tile, parts = rows.tile(draft, size)
            self._by_size[size] = _Chunks(_rewritten(tile), request), parts

    def run(self, constants: Sequence[Any], masks: Masks, request: Request) -> Results:
        check_rows(masks.row_offset, self._count)
        results: Results = []
        shared: Values = {}
        for rows in moments.cut(range(self._count), self.size):
            chunks, parts = self._by_size[len(rows)]
            own_masks = masks.of_rows(rows)
            earlier = shared if len(rows) == self.size else None
            shared = chunks.replay.start(tiles.constants_of(constants, parts, rows), earlier)
            own = chunks.results(shared, own_masks, request)
            results = results or [
                [fields[0].new_empty(shape) for shape in request.result_shapes(x.shape, meaning)]
                for fields, (x, meaning, _) in zip(own, self._outputs)
            ]
            for targets, fields, (x, meaning, axis) in zip(results, own, self._outputs):
                for target, field in zip(targets, fields):
                    at = row_axis(axis, field.dim(), len(x.shape), meaning)
                    target.narrow(at, rows.start, len(rows)).copy_(field)
        return results

    def describe(self) -> str:
        return f"tiles of {self.size} rows, in {self._by_size[self.size][0].describe()}"


def row_axis(axis: int, rank: int, output_rank: int, meaning: Meaning) -> int:
    """In a result, which may have gained an axis of samples or lost that of the classes."""
    if rank < output_rank:
        return axis - (meaning.axis % output_rank < axis)
    return axis + rank - output_rank


class Program:
    def __init__(self, draft: Draft, request: Request, may_rewrite: bool) -> None:
        for output, meaning in zip(draft.end.inputs, draft.meanings):
            meaning.check_classes(output.shape)
        for rewrite in rewrites.BEFORE_TILES if may_rewrite else ():
            rewrite(draft)
        whole_draft = _rewritten(draft.copy()) if may_rewrite else draft
        self.outsider = _outsider(whole_draft)
        self.whole = Whole.of(whole_draft) if draft.has_kernels else None
        self.runner: Whole | _Chunks | _Tiles = self.whole or _Chunks(whole_draft, request)
        if isinstance(self.runner, _Chunks) and may_rewrite:
            share = self.runner.room / min(request.samples, moments.CHUNK_SAMPLES)
            if share < 1 and (rows := tiles.Rows.of(draft)):
                self.runner = _Tiles(draft, rows, max(1, int(share * rows.count)), request)

    def run(self, constants: Sequence[Any], masks: Masks, request: Request) -> Results:
        with torch.no_grad():
            return self.runner.run(constants, masks, request)
