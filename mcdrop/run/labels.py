"""What users are told of a rewritten graph: what runs in it, and why it is not one chain."""

import collections

from ..graph import functions
from ..graph.batched import Along, Batched, Narrow, Product, View
from ..graph.chain import Chain
from ..graph.draft import Draft, DraftNode
from ..graph.graph import Drop


def _is_weight_layer(node: DraftNode) -> bool:
    if isinstance(node.operation, Chain):
        return any(step.name == "linear" for step in node.operation.steps)
    if isinstance(node.operation, Batched) and node.operation.has_weights:
        return True
    name = "matmul" if isinstance(node.operation, Product) else node.name
    has_weight = not all(x.is_sampled for x in node.inputs if x)
    is_product = name in functions.MATRIX_PRODUCTS | {"addmm", "einsum"} and has_weight
    is_layer = name in functions.LAYERS_WITH_WEIGHTS
    return is_layer or is_product or name.startswith("linear_")


def _label(draft: Draft, node: DraftNode) -> str:
    operation = node.operation
    if isinstance(operation, Chain):
        return "a chain in the kernel" if draft.has_kernels else "a chain in PyTorch"
    if node.name:
        return node.name
    if isinstance(operation, Batched):
        return operation.label
    return "dropout" if isinstance(operation, Drop) else "noise"


def work_of(draft: Draft) -> str:
    """What each sample goes through."""
    nodes = [x for x in draft.sampled_nodes() if not isinstance(x.operation, View | Narrow)]
    counts = collections.Counter(_label(draft, node) for node in nodes)
    return ", ".join(name + f" ×{count}" * (count > 1) for name, count in counts.items())


def outsider_of(draft: Draft) -> str:
    """The first node that keeps a weight layer out of the fused kernel, or splits its work."""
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
            what, where = _label(draft, node).removesuffix(" kernel"), f" in {node.owner}"
            return f"`{what}`{where if node.owner else ''} is in the way"
    return ""
