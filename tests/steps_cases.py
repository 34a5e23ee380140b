"""Chains with no weight layer, and what plain PyTorch makes of them on the same masks."""

from typing import NamedTuple

import torch
from torch.nn import functional

from mcdrop.core.layout import Layout
from mcdrop.core.masks import Masks, rounded
from mcdrop.graph.chain import Chain, Step

SAMPLES = range(3, 8)
IMAGE = Layout(unit_axis=-3)


def channels_last(x):
    return x.movedim(-3, -1).contiguous().movedim(-1, -3)


class StepsCase(NamedTuple):
    shape: tuple[int, ...]
    steps: tuple[str | float, ...]
    """Names, or dropouts' rates. "add*" adds a sampled tensor."""
    sampled: bool = True
    layout: Layout = Layout()

    def build(self, dtype=torch.float32, device="cpu", samples=SAMPLES):
        def values(sampled):
            return torch.randn(*[len(samples)] * sampled, *self.shape).to(device, dtype)

        width = self.layout.sizes(self.shape)[2]
        steps, operands, places = [], [values(self.sampled)], [0] * self.sampled
        for site, name in enumerate(self.steps):
            if isinstance(name, float):
                steps.append(Step("dropout", rounded(name), site))
                continue
            steps.append(Step(name.rstrip("*"), 0.25 if name == "leaky_relu" else 1e-3))
            if name.startswith("add"):
                places += [len(operands)] * (name == "add*")
                operands.append(values(name == "add*"))
            elif name.endswith("norm"):
                tensors = list((torch.rand(4, width) + 0.5).to(device, dtype))
                operands += tensors if name == "batch_norm" else [*tensors[:2], None, None]
        return Chain(tuple(steps), self.layout, tuple(places)), operands


def in_torch(chain, operands, masks, samples, dtype):
    """With the units last, between a move of their axis and its undoing."""
    shape, layout = chain.sample_shape(operands[0].shape), chain.layout
    masks = Masks(masks.seed.cpu(), masks.row_offset, masks.shared, by_rule=True)

    def units_last(x):
        return x.flatten(-layout.unit_span).movedim(layout.unit_axis, -1)

    x, *rest = (None if t is None else t.to("cpu", dtype) for t in operands)
    x = remembered = units_last(x.expand(len(samples), *shape))
    for name, value, site in chain.steps:
        if name == "dropout":
            x = x * units_last(masks.keep(site, value, samples, shape, layout)) / (1 - value)
        elif name.endswith("norm"):
            weight, bias, mean, variance, *rest = rest
            rows = x.reshape(-1, x.shape[-1])
            x = (
                functional.batch_norm(rows, mean, variance, weight, bias, eps=value)
                if name == "batch_norm"
                else functional.layer_norm(rows, rows.shape[1:], weight, bias, value)
            ).view(x.shape)
        elif name == "fork":
            remembered = x
        elif name in ("add", "join"):
            x = x + (remembered if name == "join" else units_last(rest.pop(0)))
        else:
            x = getattr(functional, name)(x, *[value] * (name in ("leaky_relu", "elu")))
    return x.movedim(-1, layout.unit_axis)


def assert_steps_accurate(got, chain, operands, masks, samples=SAMPLES):
    """Within four times PyTorch's error, which counts as at least the result's own roundings."""
    dtype = operands[0].dtype
    exact, theirs = (in_torch(chain, operands, masks, samples, d) for d in (torch.float64, dtype))
    assert (got.shape, got.dtype) == (exact.shape, dtype)
    least = (2 if dtype is torch.float32 else 0.5) * torch.finfo(dtype).eps * exact.abs().max()
    assert (got.cpu() - exact).abs().max() <= 4 * max((theirs - exact).abs().max(), least)
    if chain.steps and chain.steps[-1].name == "dropout":
        assert not got.cpu()[exact == 0].any()
