"""A graph in standard operators, for ONNX. The runtime's own generator draws the masks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import moments, private
from ..core.layout import Layout
from ..core.meaning import result_dtype
from ..core.moments import Moments, Request, Results
from ..graph.graph import Graph
from . import batching
from .plan import plan_for
from .replay import Replay, Values


class _RuntimeMasks(NamedTuple):
    """Has the methods of `Masks` that a replay calls."""

    shared: bool
    device: torch.device

    def on(self, device: torch.device) -> "_RuntimeMasks":
        return self._replace(device=device)

    def _draws(
        self, draw: Callable[..., Tensor], samples: range, shape: Sequence[int], layout: Layout
    ) -> Tensor:
        options = {"dtype": torch.float32, "device": self.device}
        if not self.shared:
            return draw(len(samples), *shape, **options)
        rows, positions, units = layout.sizes(shape)
        for_all_rows = draw(len(samples), 1, positions, units, **options).expand(-1, rows, -1, -1)
        return layout.join(for_all_rows, shape).reshape(len(samples), *shape)

    def keep(
        self, site: int, rate: float, samples: range, shape: Sequence[int], layout: Layout
    ) -> Tensor:
        return self._draws(torch.rand, samples, shape, layout) >= rate

    def noise(
        self, site: int, normal: bool, samples: range, like: Tensor, layout: Layout
    ) -> Tensor:
        draw = torch.randn if normal else torch.rand
        return self.on(like.device)._draws(draw, samples, like.shape, layout).to(like.dtype)


def _chunk(replay: Replay, shared: Values, masks: Any, size: int) -> list[Tensor]:
    drawn = replay.draw(shared, masks, range(size))
    return [meaning.to_sample(x).contiguous() for x, meaning in zip(drawn, replay.graph.meanings)]


def _in_a_loop(
    replay: Replay, constants: Sequence[Any], masks: _RuntimeMasks, request: Request, size: int
) -> Results:
    """The loop's body can see only its arguments: the totals so far, and the shared values."""
    meanings, shared = replay.graph.meanings, replay.start(constants)
    used = {x for node in replay.nodes for x in node.inputs}.union(replay.graph.outputs)
    numbers = [number for number in shared if number is not None and number in used]

    def totals_of(firsts: Sequence[Tensor], sums: Sequence[Tensor]) -> list[Moments]:
        totals = [Moments(first, request, meaning) for first, meaning in zip(firsts, meanings)]
        for index, total in enumerate(totals):
            total.resume(sums[index :: len(totals)], request.samples)
        return totals

    def carried(count: Tensor, totals: list[Moments]) -> list[Tensor]:
        return [count, *(x for own in zip(*(total.state() for total in totals)) for x in own)]

    def step(state: Sequence[Tensor], values: Sequence[Any]) -> list[Tensor]:
        count, *rest = state
        chunk = _chunk(replay, {None: None, **dict(zip(numbers, values))}, masks, size)
        firsts = [x[0].where(count == 0, first) for x, first in zip(chunk, rest)]
        totals = totals_of(firsts, rest[len(firsts) :])
        for total, own in zip(totals, chunk):
            total.add(own)
        return carried(count + size, totals)

    zeros = [x.new_zeros(x.shape, dtype=result_dtype(x.dtype)) for x in replay.plain(constants)]
    empty = [Moments(first, request, meaning) for first, meaning in zip(zeros, meanings)]
    _, *state = private.traced_loop(
        lambda state: state[0] < request.samples,
        step,
        carried(zeros[0].new_zeros((), dtype=torch.int64), empty),
        # A loop's arguments may not share memory. In ONNX a clone costs nothing.
        private.tree_map_only(Tensor, Tensor.clone, [shared[number] for number in numbers]),
    )
    return [total.results() for total in totals_of(state[: len(zeros)], state[len(zeros) :])]


def _with_example_sizes(constant: Any) -> Any:
    if isinstance(constant, Tensor):
        return constant.new_empty(list(map(private.example_size, constant.shape)))
    return private.example_size(constant) if isinstance(constant, torch.SymInt) else constant


def _chunk_size(
    graph: Graph, constants: Sequence[Any], masks: _RuntimeMasks, request: Request
) -> int:
    """A divisor of T that suits the example. It is 1 if some call cannot take several samples."""
    plan, ways = plan_for(graph), set[batching.Way]()

    def noted(*call: Any) -> batching.Way:
        ways.add(batching.way_for_onnx(*call))
        return batching.one_by_one

    with private.untraced(), private.without_python_kernels():
        example, replay = list(map(_with_example_sizes, constants)), Replay(graph, noted)
        plan.empty_results(example, request)  # for its checks
        _chunk(replay, replay.start(example), masks, 2)
        most = 1 if batching.one_by_one in ways else plan.replay_chunk_size(example)
    return max(size for size in range(1, most + 1) if request.samples % size == 0)


def results(graph: Graph, constants: Sequence[Any], shared: bool, request: Request) -> Results:
    constants = [x.detach() if isinstance(x, Tensor) else x for x in constants]
    masks = _RuntimeMasks(shared, next(x.device for x in constants if isinstance(x, Tensor)))
    replay = Replay(graph, batching.way_for_onnx)
    size = _chunk_size(graph, constants, masks, request)
    if size < request.samples and not request.draws:
        return _in_a_loop(replay, constants, masks, request, size)
    chunk = _chunk(replay, replay.start(constants), masks, request.samples)
    if request.draws:
        return [[draws] for draws in chunk]
    return moments.summarise([chunk], graph.meanings, request)
