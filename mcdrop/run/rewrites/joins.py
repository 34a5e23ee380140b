"""A layer on joined tensors is the sum of a layer on each. The share of a prefix then runs once."""

import functools
from collections.abc import Callable

import torch
from torch.nn import functional

from ...graph.batched import Along, Concatenate
from ...graph.draft import Draft, DraftNode, Value
from .channels import channel_drop
from .convolution import Convolution
from .shares import shares_pay
from .skipping import kernel_pays
from .upsampling import upsampled

# Each part costs a pass over the layer's result, which is worth about this many multiply-adds.
PASS_COST = 16


def _sum_of_parts(
    draft: Draft,
    node: DraftNode,
    axis: int,
    layer: Callable[[Value, Value, Value | None], Value],
    is_cheaper_alone: Callable[[Value], bool],
) -> None:
    given = node.read("input", "weight", bias=None)
    x, weight, bias = given["input"], given["weight"], given["bias"]
    if x.operation != Concatenate(axis) or any(one.dtype is not x.dtype for one in x.maker.inputs):
        return
    parts = x.maker.inputs
    cheaper = sum(part.shape[axis] for part in parts if is_cheaper_alone(part))
    if cheaper * weight.size < PASS_COST * (len(parts) - 1) * weight.shape[0] * weight.shape[1]:
        return
    terms, start = list[Value](), 0
    takes_bias = min(range(len(parts)), key=lambda index: parts[index].is_sampled)
    for index, part in enumerate(parts):
        own = draft.narrow(weight, 1, start, part.shape[axis])
        own = draft.call(torch.Tensor.contiguous, own)
        terms.append(layer(part, own, bias if index == takes_bias else None))
        start += part.shape[axis]
    terms.sort(key=lambda term: term.is_sampled)
    draft.replace(node.result, functools.reduce(functools.partial(draft.call, torch.add), terms))


def _split_convolution(draft: Draft, node: DraftNode, whole: Convolution) -> None:
    def layer(x: Value, weight: Value, bias: Value | None) -> Value:
        return whole._replace(input=x, weight=weight, bias=bias).add_to(draft)

    def is_cheaper_alone(x: Value) -> bool:
        own = whole._replace(input=x)
        skips = channel_drop(x) and kernel_pays(draft, own)
        return bool(not x.is_sampled or skips or shares_pay(draft, own) or upsampled(own))

    _sum_of_parts(draft, node, 1, layer, is_cheaper_alone)


def _split_linear(draft: Draft, node: DraftNode) -> None:
    def layer(x: Value, weight: Value, bias: Value | None) -> Value:
        return draft.call(functional.linear, x, weight, bias, shape=node.result.shape)

    _sum_of_parts(draft, node, len(node.result.shape) - 1, layer, lambda x: not x.is_sampled)


def split_at_joins(draft: Draft) -> None:
    for node in draft.sampled_nodes():
        if node.result.dtype not in (torch.float32, torch.float64):
            continue  # each part would be rounded to 16 bits, where the whole is rounded once
        if whole := Convolution.of(node):
            _split_convolution(draft, node, whole)
        elif node.name == "linear" and isinstance(node.operation, Along):
            _split_linear(draft, node)
