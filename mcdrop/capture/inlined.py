"""torch's functions that draw inside, written out so that their draws can be ours."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..core import private

Dropper = Callable[..., Tensor]
"""Takes a tensor and, if only the caller knows it, the axis of its examples."""
Source = Callable[[bool, Tensor], Tensor]
"""Gives standard normal draws if told True, and else uniform ones, that are like the tensor."""

multi_head_attention = private.without_dispatch_to_modes(functional.multi_head_attention_forward)
gumbel_softmax = private.without_dispatch_to_modes(functional.gumbel_softmax)


def attention(
    drop: Dropper,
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
        return drop(scores.softmax(-1)) @ value
    if attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -math.inf)
    attn_mask = attn_mask.to(scores.dtype)
    # A query that may see no key gives zeros, as in torch.
    blind = attn_mask.isneginf().all(-1, keepdim=True)
    weights = (scores + attn_mask.masked_fill(blind, 0)).softmax(-1)
    return (drop(weights) @ value).masked_fill(blind, 0)


def recurrent_rate_position(args: Any) -> int:
    """A packed sequence has its batch sizes after the input, which moves the rest along."""
    return 5 + isinstance(args[3], list | tuple)


def recurrent(
    drop: Dropper, function: Callable[..., Any], x: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    """An LSTM, GRU or plain RNN, a layer at a time."""
    packed = isinstance(rest[2], list | tuple)
    state, weights, biased, layers, _, training, bidirectional, *batch_first = rest[packed:]
    is_pair, each = not isinstance(state, Tensor), len(weights) // layers
    finals = []
    for layer, own in enumerate(zip(*(s.chunk(layers) for s in (state if is_pair else [state])))):
        if layer and packed:  # masks are drawn for the padded form, which has an axis of examples
            present = torch.arange(int(rest[0][0])) < rest[0][:, None]
            x = x * drop(x.new_ones(*present.shape, x.shape[-1]), 1)[present.to(x.device)]
        elif layer:
            x = drop(x)
        x, *final = function(
            *(x, *rest[:packed], own if is_pair else own[0], weights[layer * each :][:each]),
            *(biased, 1, 0.0, training, bidirectional, *batch_first),
        )
        finals.append(final)
    return x, *map(torch.cat, zip(*finals))


def _floats_like(x: Tensor) -> Tensor:
    """Draws are compared with a probability in float32, whatever the dtype of the result."""
    return x.new_empty((), dtype=torch.float32).expand(x.shape)


def _bernoulli(source: Source, input: Tensor, p: Any = None) -> Tensor:
    return (source(False, _floats_like(input)) < (input if p is None else p)).to(input.dtype)


def _normal(source: Source, mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Tensor:
    like = torch.empty(size, **options) if size is not None else mean + std
    return (source(True, like) * std + mean).detach()  # type: ignore[no-any-return]


def _uniform_(source: Source, x: Tensor, low: Any = 0.0, high: Any = 1.0, **named: Any) -> Tensor:
    low, high = named.get("from", low), named.get("to", high)
    return x.copy_(source(False, x) * (high - low) + low)


def _normal_(source: Source, x: Tensor, mean: Any = 0.0, std: Any = 1.0) -> Tensor:
    return x.copy_(source(True, x) * std + mean)


def _exponential_(source: Source, x: Tensor, lambd: Any = 1.0) -> Tensor:
    uniform = source(False, _floats_like(x)).clamp_min(2**-25)  # torch never gives zero
    return x.copy_(torch.log1p(-uniform) / -lambd)


def _fresh(normal: bool, empty: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda source, *args, **kwargs: source(normal, empty(*args, **kwargs))


# Each takes a `Source`, and then the arguments of torch's function.
NOISE: dict[str, Callable[..., Tensor]] = {
    "rand": _fresh(False, torch.empty),
    "rand_like": _fresh(False, torch.empty_like),
    "randn": _fresh(True, torch.empty),
    "randn_like": _fresh(True, torch.empty_like),
    "bernoulli": _bernoulli,
    "bernoulli_": lambda source, x, p=0.5: x.copy_(_bernoulli(source, x, p)),
    "normal": _normal,
    "normal_": _normal_,
    "uniform_": _uniform_,
    "exponential_": _exponential_,
}
