"""A graph as it runs at given sizes: rewritten, in tiles of rows and chunks of samples."""

from collections.abc import Sequence
from typing import Any

import torch

from ..core import moments
from ..core.masks import Masks, check_rows
from ..core.meaning import Meaning
from ..core.moments import Request, Results
from ..graph.chain import Chain
from ..graph.draft import Draft
from . import kernel, labels, rewrites, tiles
from .replay import Replay, Values, chain_in_torch
from .summary import summarise
from .whole import Whole

# On a CPU, a chunk may be half as large as the weights that it reads, up to this many elements.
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


class _Chunks:
    """Draws a graph's samples a chunk at a time."""

    def __init__(self, draft: Draft, request: Request) -> None:
        for rewrite in rewrites.FOR_CHUNKS:
            rewrite(draft)
        self.replay = Replay(draft.graph())
        self._run_chain = kernel.chain_in_kernel if draft.has_kernels else chain_in_torch
        self._samples = request.samples if self.replay.nodes else 1
        self._work = labels.work_of(draft)
        elements = sample_elements(draft, not draft.has_kernels)
        nodes = draft.sampled_nodes()
        weights = max((x.size for one in nodes for x in one.inputs if x and not x.maker), default=0)
        room = moments.chunk_elements(draft.device)
        self.room = max(room, min(weights // 2, MOST_CPU_CHUNK_ELEMENTS)) / elements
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
        return f"chunks of {self.size} samples, through {self._work}"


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
        self.outsider = labels.outsider_of(whole_draft)
        self.whole = Whole.of(whole_draft) if draft.has_kernels else None
        self.runner: Whole | _Chunks | _Tiles = self.whole or _Chunks(whole_draft, request)
        if isinstance(self.runner, _Chunks) and may_rewrite:
            share = self.runner.room / min(request.samples, moments.CHUNK_SAMPLES)
            if share < 1 and (rows := tiles.Rows.of(draft)):
                self.runner = _Tiles(draft, rows, max(1, int(share * rows.count)), request)

    def run(self, constants: Sequence[Any], masks: Masks, request: Request) -> Results:
        with torch.no_grad():
            return self.runner.run(constants, masks, request)
