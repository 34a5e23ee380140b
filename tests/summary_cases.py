"""Chunks of outputs, and torch's statistics of them in float64."""

import math

import torch
from truth import entropy_of

EPS, INF, Z = torch.finfo().eps, math.inf, 2.5
ENDINGS = {
    None: lambda x, _: x,
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    "sigmoid": lambda x, _: x.sigmoid(),
    "log_sigmoid": lambda x, _: torch.nn.functional.logsigmoid(x),
}
OUTPUTS = ["identity", "softmax", "sigmoid"]
KINDS = [(output, None) for output in OUTPUTS]
KINDS += [(ending.removeprefix("log_"), ending) for ending in ENDINGS if ending]
# Each way to cut a chunk into blocks, with more than one block and with ragged ends.
SHAPES = [
    ((2, 4, 33, 35), -3),
    ((1, 21, 5, 7, 9), -4),
    ((3, 70, 3), -2),
    ((1, 7), -1),
    ((1100, 2), -1),
    ((3, 15, 9), -1),
    ((2, 3, 2051), -1),
]
ARRANGEMENTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.movedim(2, -1).contiguous().movedim(-1, 2),
    "sliced": lambda x: torch.stack([x, x.flip(0)], -1)[..., 0],
    "reversed axes": lambda x: reversed_axes(reversed_axes(x).contiguous()),
}


def reversed_axes(x):
    return x.permute(*reversed(range(x.dim())))


def exact_samples(values, meaning):
    values = values.double()
    if meaning.ending:
        return values.exp() if meaning.ending.startswith("log_") else values
    return ENDINGS.get(meaning.output, ENDINGS[None])(values, meaning.axis)


def exact_fields(samples, meaning):
    mean, std = samples.mean(0), samples.std(0, correction=0)
    margin = Z * std / math.sqrt(len(samples))
    fields = [mean, std, mean + margin, mean - margin]
    if meaning.output == "identity":
        return fields
    entropy, own = (entropy_of(x, meaning.output, meaning.axis) for x in (mean, samples))
    return [*fields, entropy, entropy - own.mean(0)]


def assert_summary_accurate(got, values, meaning):
    """The standard of the fused kernels: four times two roundings, but at each output's scale."""
    samples = exact_samples(values, meaning)
    allowed = 8 * EPS * samples.abs().amax(0)
    if meaning.output == "softmax" and not meaning.ending:
        # The difference of two logits is rounded, in torch too.
        single = values.float().softmax(meaning.axis)
        allowed = allowed.maximum(4 * (single - samples).abs().amax(0))
    expected = [samples] if len(got) == 1 else exact_fields(samples, meaning)
    for index, (ours, true) in enumerate(zip(got, expected, strict=True)):
        assert (ours.shape, ours.dtype, ours.is_contiguous()) == (true.shape, torch.float32, True)
        limit = allowed if index < 4 else 8 * EPS * expected[4].clamp_min(1)
        assert ((ours - true).abs() <= limit).all(), f"field {index}"
