"""torch's attention and recurrent layers, written out so that their dropout can be ours."""

import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Drop = Callable[[Tensor, float], Tensor]
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")

# torch's own function, but for its first step, which would hand the call back to a mode.
_original: Any = functional.multi_head_attention_forward
multi_head_attention = types.FunctionType(
    _original.__code__,
    vars(functional) | {"has_torch_function": lambda _: False},
    argdefs=_original.__defaults__,
)


def attention(
    drop: Drop,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Takes the arguments of `scaled_dot_product_attention`."""
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.mT
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is None:
        return drop(scores.softmax(-1), dropout_p) @ value
    if attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0, -math.inf).to(scores.dtype)
    # A query that may see no key gives zeros, as in torch.
    blind = attn_mask.isneginf().all(-1, keepdim=True)
    weights = (scores + attn_mask.masked_fill(blind, 0)).softmax(-1)
    return (drop(weights, dropout_p) @ value).masked_fill(blind, 0)


def recurrent(
    drop: Drop, function: Callable[..., Any], x: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    """One of RECURRENT, a layer at a time. A packed sequence has its batch sizes after `x`."""
    packed = isinstance(rest[2], list | tuple)
    state, weights, biased, layers, rate, training, bidirectional, *batch_first = rest[packed:]
    is_pair, each = not isinstance(state, Tensor), len(weights) // layers
    finals = []
    for layer, own in enumerate(zip(*(s.chunk(layers) for s in (state if is_pair else [state])))):
        if layer and training:
            row_axis = int(batch_first == [False])
            x = drop(x.transpose(0, row_axis), rate).transpose(0, row_axis)
        x, *final = function(
            *(x, *rest[:packed], own if is_pair else own[0], weights[layer * each :][:each]),
            *(biased, 1, 0.0, training, bidirectional, *batch_first),
        )
        finals.append(final)
    return x, *map(torch.cat, zip(*finals))
