"""Channel dropout multiplies each channel by one number, so it can change places with much."""

import torch

from ...graph import functions
from ...graph.batched import Along, ByExample
from ...graph.draft import Draft, DraftNode, Value
from ...graph.graph import Drop
from .canonical import is_plain

_ZERO_AT_ZERO = {"elu", "selu", "celu", "gelu", "silu", "mish", "tanh", "hardswish", "relu6"}


def channel_drop(value: Value) -> Drop | None:
    """The channel dropout on `[examples, channels, ...]` that made it, if one did."""
    drop = value.operation
    fits = isinstance(drop, Drop) and drop.mask_axes == 2 and not drop.alpha
    return drop if fits and len(value.shape) > 2 and is_plain(value.maker) else None  # type: ignore[return-value, arg-type]


def scales_of(draft: Draft, dropped: Value) -> Value:
    """What that dropout multiplies by, as `[examples, channels]`."""
    drop, shape = channel_drop(dropped), dropped.shape[:2]
    assert drop is not None
    return draft.add(drop._replace(mask_axes=None), [draft.ones(shape, dropped.dtype)], shape)


def _commutes(node: DraftNode) -> bool:
    """Whether it takes each channel by itself, and scaling one by c ≥ 0 scales its result by c."""
    operation, name = node.operation, node.name
    if len(node.inputs) > 1 or not isinstance(operation, Along | ByExample):
        return False
    if name == "pad":
        return not node.read("input", "pad", "mode", value=None)["value"]
    if name in ("mean", "sum", "amax", "amin") and isinstance(operation, Along):
        return min(operation.mixed) >= 2 - operation.rank
    return name in functions.POOLS | {"relu", "leaky_relu", "interpolate"}


def _keeps_zeros(node: DraftNode) -> bool:
    is_precise = node.result.dtype in (torch.float32, torch.float64)  # it is rounded twice more
    if not is_precise or not isinstance(node.operation, Along):
        return False
    if node.name == "hardtanh":
        given = node.read("input", min_val=-1, max_val=1)
        return bool(given["min_val"] <= 0 <= given["max_val"])
    return node.name in _ZERO_AT_ZERO


def late_channel_masks(draft: Draft) -> None:
    """What comes before the mask instead then runs once, or leaves the mask less to multiply."""
    for node in draft.sampled_nodes():
        dropped = node.inputs[0] if node.inputs else None
        if dropped is None or not (drop := channel_drop(dropped)):
            continue
        operation, x, shape = node.operation, dropped.maker.inputs[0], node.result.shape
        gains = not x.is_sampled or (dropped.only_user and node.result.size <= x.size)
        if operation and gains and _commutes(node):
            moved = draft.add(operation, [x], shape)
        elif operation and not x.is_sampled and _keeps_zeros(node):
            # The mask has two values, so the activation is needed of just one multiple of x.
            kept = draft.add(operation, [draft.call(torch.div, x, 1 - drop.rate)], shape)
            moved = draft.call(torch.mul, kept, 1 - drop.rate)
        else:
            continue
        draft.replace(node.result, draft.add(drop, [moved], shape))


def channel_masks_as_products(draft: Draft) -> None:
    """One pass, where a dropout takes two."""
    for node in draft.sampled_nodes():
        if channel_drop(node.result):
            x = node.inputs[0]
            scales = draft.reshape(
                scales_of(draft, node.result), *x.shape[:2], *[1] * (len(x.shape) - 2)
            )
            draft.replace(node.result, draft.call(torch.mul, x, scales))
