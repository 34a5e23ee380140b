"""Gives the kernels each run of linear layers, norms, activations, dropouts and residual adds."""

import math

from ...core import moments
from ...core.layout import Layout
from ...core.native import DTYPES, MAX_WIDTH
from ...graph.batched import Along, Batched, ByExample, Product
from ...graph.chain import LAYERS, Chain, Step
from ...graph.draft import Draft, DraftNode, Value
from .. import costs, kernel
from .links import Link, link_of

# From here on, a lone step is faster in the kernel, which writes over its input, than in torch.
LEAST_VALUES = 1 << 16


def _last_in_memory(x: Value) -> int | None:
    """That axis, counted from the end, where it is known."""
    while x.maker and isinstance(x.operation, Along) and not x.operation.mixed:
        x = max(x.maker.inputs, key=lambda operand: (operand.size, operand.is_sampled))
    operation, rank = x.operation, len(x.shape)
    if isinstance(operation, Chain):
        return operation.layout.unit_axis
    if isinstance(operation, ByExample):
        return 1 - rank if rank > 3 and operation.call.name != "group_norm" else -1
    if isinstance(operation, Batched) and operation.channels_last:
        return 1 - rank
    return -1 if isinstance(operation, Along | Product) else None


class _Run:
    """Links that follow each other, from the value `start`."""

    def __init__(self, draft: Draft, start: Value, first: DraftNode, with_layers: bool) -> None:
        self.start, self.links = start, list[Link]()
        self._draft, self._with_layers = draft, with_layers
        self._grow(first)

    def _fits(self, link: Link) -> bool:
        """With the links so far."""
        axes = {one.unit_axis for one in (*self.links, link)} - {None}
        layouts = {one.layout for one in (*self.links, link)} - {None}
        if (
            len(axes) > 1
            or len(layouts) > 1
            or (link.step.name in LAYERS and not self._with_layers)
        ):
            return False
        widths = [x.shape[axis] for x in (self.start, link.result) for axis in axes]  # type: ignore[index]
        chain = Chain(tuple(one.step for one in (*self.links, link)), Layout())
        return max(widths, default=0) <= MAX_WIDTH and not kernel.length_obstacle(chain)

    def _grow(self, first: DraftNode) -> None:
        x, node, forked, fork_index = self.start, first, None, 0
        while (link := link_of(node, x)) is not None:
            if forked is not None and link.step.name == "add" and link.tensors[0] is forked:
                link = Link(Step("join"), link.result)
            if not self._fits(link):
                break
            self.links.append(link)
            x, forked = link.result, None if link.step.name == "join" else forked
            others = [user for user in x.users if user.name != "add"]
            if x.only_user:
                node = x.only_user
            elif self._with_layers and forked is None and len(x.users) == 2 and len(others) == 1:
                node, forked, fork_index = others[0], x, len(self.links)
                self.links.append(Link(Step("fork"), x))
            else:
                break
        if forked is not None:  # its other user is no join of this run
            del self.links[fork_index:]

    @property
    def operands(self) -> list[Value | None]:
        return [self.start, *(tensor for link in self.links for tensor in link.tensors)]

    def chain(self) -> Chain:
        wanted = (link.unit_axis for link in self.links if link.unit_axis)
        axis = next(wanted, None) or _last_in_memory(self.start) or -1
        layout = next((link.layout for link in self.links if link.layout), Layout(unit_axis=axis))
        sampled = tuple(place for place, x in enumerate(self.operands) if x and x.is_sampled)
        return Chain(tuple(link.step for link in self.links), layout, sampled)

    def pays(self) -> bool:
        names, chain, draft = [link.step.name for link in self.links], self.chain(), self._draft
        if "dropout" in names and (not self.start.is_sampled or "linear" not in names):
            return True
        axis = chain.layout.unit_axis
        widths = [x.shape[axis] for x in (self.start, *(link.result for link in self.links))]
        instances = (
            math.prod(self.start.shape) // widths[0] * min(draft.samples, moments.CHUNK_SAMPLES)
        )
        if "linear" not in names and draft.device.type == "cpu":
            is_in_order = _last_in_memory(self.start) == axis
            return len(names) > 1 or (is_in_order and instances * widths[0] >= LEAST_VALUES)
        assert self.start.dtype is not None
        return costs.prefers_kernel(chain, widths, instances, self.start.dtype, draft.device)


def chains(draft: Draft) -> None:
    for node in draft.sampled_nodes() if draft.has_kernels else ():
        x = next((x for x in node.inputs if x and x.is_sampled), node.inputs[0])
        for with_layers in (True, False) if x.dtype in DTYPES else ():
            run = _Run(draft, x, node, with_layers)
            if run.links and run.pays():
                last = run.links[-1].result
                draft.replace(last, draft.add(run.chain(), run.operands, last.shape))
                break
