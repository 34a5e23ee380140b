"""Chains with residuals and sampled operands, and their samples in plain PyTorch."""

import dataclasses

import torch
from hypothesis import strategies as st
from programs import run_program
from torch.nn import functional

from mcdrop.core.layout import Layout
from mcdrop.core.masks import Masks, rounded
from mcdrop.core.moments import Request
from mcdrop.graph.chain import Chain, Step
from mcdrop.run.kernel import job_for

SEED = 11


@dataclasses.dataclass(frozen=True)
class Blocks:
    """An int is a Linear and a float a dropout. "add*" adds a sampled tensor."""

    shape: tuple
    parts: tuple
    samples: int = 10
    sampled_input: bool = False

    def build(self, dtype=torch.float32, device="cpu"):
        """The chain and its operands."""
        generator = torch.Generator().manual_seed(0)

        def draw(*shape, scale=1):
            return (scale * torch.randn(shape, generator=generator)).to(device, dtype)

        *points, width = self.shape
        operands = [draw(*[self.samples] * self.sampled_input, *self.shape)]
        steps, sampled = [], [0] * self.sampled_input
        for site, part in enumerate(self.parts):
            if isinstance(part, int):
                operands += [draw(part, width, scale=width**-0.5), draw(part)]
                step, width = Step("linear"), part
            elif isinstance(part, float):
                step = Step("dropout", rounded(part), site)
            elif part in ("add", "add*"):
                sampled += [len(operands)] * (part == "add*")
                operands.append(draw(*[self.samples] * (part == "add*"), *points, width))
                step = Step("add")
            elif part == "layer_norm":
                operands += [draw(width), draw(width), None, None]
                step = Step(part, 1e-5)
            else:
                step = Step(part)
            steps.append(step)
        return Chain(tuple(steps), Layout(), tuple(sampled)), operands

    def draws(self, operands, dtype, first_sample=0):
        masks = Masks(torch.tensor(SEED), by_rule=True)
        samples = range(first_sample, first_sample + self.samples)
        x, *rest = [None if tensor is None else tensor.to("cpu", dtype) for tensor in operands]
        x, rest, remembered = x.expand(self.samples, *self.shape), iter(rest), None
        for site, part in enumerate(self.parts):
            if isinstance(part, int):
                x = functional.linear(x, next(rest), next(rest))
            elif isinstance(part, float):
                rate = rounded(part)
                x = x * masks.keep(site, rate, samples, x.shape[1:], Layout()) / (1 - rate)
            elif part in ("add", "add*"):
                x = x + next(rest)
            elif part == "layer_norm":
                x = functional.layer_norm(x, x.shape[-1:], *[next(rest) for _ in range(4)][:2])
            elif part == "fork":
                remembered = x
            else:
                x = x + remembered if part == "join" else getattr(functional, part)(x)
        return x

    def job(self, chain, operands, draws):
        return job_for(chain, "identity", Request(self.samples, 2.0, draws), False, operands)

    def check_program(self, command, arguments, dtype, working, draws, misaligned=False):
        """Of one of tests/programs.py. Returns what it printed."""
        chain, operands = self.build(dtype)
        job, masks = self.job(chain, operands, draws), Masks(torch.tensor(SEED))
        got, printed = run_program(command, job, operands, masks, arguments, misaligned)
        self.assert_accurate(got, operands, working)
        return printed

    def assert_accurate(self, got, operands, working, first_sample=0):
        """`got` is the draws alone, or the statistics. The standard is that of cases.py."""
        true = self.draws(operands, torch.float64, first_sample)
        theirs = self.draws(operands, working, first_sample).double()
        least = (2 if working == torch.float32 else 0.5) * torch.finfo(working).eps
        statistics = [lambda x: x.mean(0), lambda x: x.std(0, correction=0)]
        for ours, of in zip(got, statistics if len(got) > 1 else [lambda x: x]):
            assert ours.shape == of(true).shape
            allowed = 4 * max((of(theirs) - of(true)).abs().max(), least * true.abs().max())
            assert (ours.cpu() - of(true)).abs().max() <= allowed


@st.composite
def ragged_blocks(draw, widest=150, most_samples=150):
    # A LayerNorm over a few units magnifies rounding by luck, in any implementation.
    widths = st.integers(17, widest) | st.sampled_from([31, 32, 33, 64, 65])
    names = st.sampled_from([0.5, 0.1, "relu", "gelu", "layer_norm", "add", "add*"])
    between = st.lists(names, max_size=2)
    first = width = draw(widths)
    parts = draw(between)
    for _ in range(draw(st.integers(0, 2))):
        if draw(st.booleans()):
            width = draw(widths)
            parts.append(width)
        inner = draw(st.sampled_from([[], [width], [draw(widths), "relu", 0.2, width]]))
        parts += ["fork", *inner, *draw(between), "join", *draw(st.lists(names, max_size=1))]
    parts += draw(st.sampled_from([[], [1], [5, "add*"], [0.3]]))
    points = draw(st.sampled_from([(1,), (3,), (19,), (2, 5)]))
    samples = draw(st.integers(1, 12) | st.integers(1, most_samples))
    return Blocks((*points, first), tuple(parts), samples, draw(st.booleans()))
