"""Gives a chain with no weight layer to the kernel that takes its operands as they lie."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...graph.batched import Batched, Chunk
from ...graph.chain import Chain
from ...graph.draft import Draft, Value
from ..kernel import steps_in_kernel
from ..steps import has_only_steps


@dataclasses.dataclass(frozen=True)
class Steps(Batched):
    chain: Chain
    in_place: bool
    label, draws = "steps in one pass", True

    def run(self, operands: list[Any], sampled: Sequence[bool], chunk: Chunk) -> list[Tensor]:
        return [steps_in_kernel(self.chain, operands, *chunk, self.in_place)]


def _is_spent(x: Value) -> bool:
    """Whether nothing else will read its memory."""
    maker = x.operation
    is_fresh = isinstance(maker, Chain) or (isinstance(maker, Batched) and maker.is_fresh)
    return x.is_sampled and is_fresh and x.only_user is not None


def _with_last(x: Tensor, axis: int) -> Tensor:
    """With that axis last in memory."""
    return x.movedim(axis, -1).contiguous().movedim(-1, axis)


def steps_in_one_pass(draft: Draft) -> None:
    for node in draft.sampled_nodes() if draft.has_kernels else ():
        chain = node.operation
        if isinstance(chain, Chain) and has_only_steps(chain):
            axis, shape = chain.layout.unit_axis, node.result.shape
            for x in {x for x in node.inputs if x and not x.is_sampled and x.shape == shape}:
                if axis != -1:  # or the kernel would copy it for each chunk
                    draft.rewire(node, x, draft.call(_with_last, x, axis))
            node.operation = Steps(chain, _is_spent(node.inputs[0]))
