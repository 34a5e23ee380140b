"""Makes one linear layer of several that take the same value, such as a mean and a variance."""

import torch
from torch.nn import functional

from ...graph.batched import Along
from ...graph.draft import Draft, Value

# The weights are joined on every call, which pays if they are few or each is used this often.
FEW_WEIGHTS, MANY_INSTANCES = 1 << 16, 1024


def _join(draft: Draft, x: Value) -> None:
    layers = [one for one in x.users if one.name == "linear" and isinstance(one.operation, Along)]
    given = [layer.read("input", "weight", bias=None) for layer in layers]
    weights, biases = ([one[name] for one in given] for name in ("weight", "bias"))
    inputs, outputs = x.shape[-1], sum(weight.shape[0] for weight in weights)
    pays = inputs * outputs <= FEW_WEIGHTS or x.size // inputs * draft.samples >= MANY_INSTANCES
    if len(layers) < 2 or not pays:
        return
    weight, bias = draft.call(torch.cat, weights, shape=(outputs, inputs)), None
    if any(biases):
        zeros = [(one, one.shape[:1]) for one in weights]
        parts = [
            own or draft.call(torch.Tensor.new_zeros, *like, shape=like[1])
            for own, like in zip(biases, zeros)
        ]
        bias = draft.call(torch.cat, parts, shape=(outputs,))
    joined = draft.call(functional.linear, x, weight, bias, shape=(*x.shape[:-1], outputs))
    start = 0
    for layer, own in zip(layers, weights):
        draft.replace(layer.result, draft.narrow(joined, -1, start, own.shape[0]))
        start += own.shape[0]


def joined_siblings(draft: Draft) -> None:
    for node in draft.sampled_nodes():
        for result in node.results:
            if len(result.users) > 1 and result.shape and result.size:
                _join(draft, result)
