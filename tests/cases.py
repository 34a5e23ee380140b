"""Heads to test on, and the standard of accuracy that every kernel is held to."""

import dataclasses

import torch
from hypothesis import strategies as st
from torch import nn
from truth import chain_logits, chain_prediction, chain_samples

from mcdrop import FusedMCHead
from mcdrop.capture.passes import Arguments
from mcdrop.models import Maxout
from mcdrop.run.kernel import job_for
from mcdrop.run.replay import Replay, values_of

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ACTIVATIONS = {
    "relu": nn.ReLU,
    "leaky_relu": lambda: nn.LeakyReLU(0.2),
    "elu": lambda: nn.ELU(0.7),
    "gelu": nn.GELU,
    "gelu_tanh": lambda: nn.GELU("tanh"),
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "hardswish": nn.Hardswish,
}


def unsettled(norm):
    """The norm with weights and statistics that do something."""
    for name, tensor in norm.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(*(0.5, 1.5) if name in ("weight", "running_var") else (-0.5, 0.5))
    return norm


def sequential(width, *parts, bias=True):
    """An int is a Linear with so many outputs, a float a Dropout, and a string another layer.

    A maxout follows a Linear.
    """
    layers = []
    for part in parts:
        if isinstance(part, int):
            layers.append(nn.Linear(width, part, bias=bias))
            nn.init.normal_(layers[-1].weight, std=width**-0.5)
            width = part
        elif part == "batch_norm":
            layers.append(unsettled(nn.BatchNorm1d(width, affine=bias)))
        elif part == "layer_norm":
            layers.append(unsettled(nn.LayerNorm(width, elementwise_affine=bias)))
        elif part == "maxout":
            maxout = Maxout(layers[-1].in_features, width // 2)
            maxout.weight, maxout.bias = layers[-1].weight, layers[-1].bias
            layers[-1], width = maxout, width // 2
        else:
            layers.append(nn.Dropout(part) if isinstance(part, float) else ACTIVATIONS[part]())
    return nn.Sequential(*layers)


def kernel_job(head, x, draws=False, as_cuda=False):
    """The job that a plain chain runs, and its operands."""
    route, _ = head._engine.direct_route(head._module, head._settings, Arguments((x,), {}))
    replay = Replay(route.graph)
    # On a GPU the layers before the first dropout are left to PyTorch.
    node = replay.nodes[0] if as_cuda and replay.nodes else route.graph.nodes[0]
    values = replay.start(route.tensors) if as_cuda else values_of(route.tensors)
    operands, request = [values[x] for x in node.inputs], head._request(None, draws)
    return job_for(node.operation, head.output, request, head.shared_masks, operands), operands


@dataclasses.dataclass(frozen=True)
class Case:
    shape: tuple
    parts: tuple
    output: str = "softmax"
    samples: int = 10
    zeros: bool = True
    bias: bool = True
    shared_masks: bool = False
    row_offset: int = 0
    seed: int = 0x9E3779B97F4A7C15

    def __str__(self):
        return "-".join(map(str, ["x".join(map(str, self.shape)), *self.parts, self.samples]))

    @property
    def call(self):
        return {"seed": self.seed, "row_offset": self.row_offset}

    def build(self, dtype=torch.float32, device="cpu"):
        torch.manual_seed(0)
        module = sequential(self.shape[-1], *self.parts, bias=self.bias).to(device, dtype)
        head = FusedMCHead(
            module.requires_grad_(False).eval(),
            output=self.output,
            samples=self.samples,
            shared_masks=self.shared_masks,
        )
        x = torch.randn(self.shape)
        return head, (x.relu() if self.zeros else x).to(device, dtype)


@st.composite
def ragged_cases(draw, widest=200, most_samples=300):
    widths = st.integers(1, 9) | st.integers(1, widest) | st.sampled_from([31, 32, 33, 64, 65, 129])
    rates = st.sampled_from([0.5, 0.25, 0.1, 0.02, 0.7, 0.9])
    leading = draw(st.sampled_from([(), (1,), (2,), (7,), (19,), (3, 5), (2, 1, 3)]))
    names = sorted(ACTIVATIONS) + ["batch_norm"] * 2 * (len(leading) == 1)
    between = st.lists(rates | st.sampled_from(names), max_size=2)
    output = draw(st.sampled_from(["softmax", "sigmoid", "identity"]))
    parts = draw(between)
    for width in draw(st.lists(widths, max_size=3)):
        # A LayerNorm over a few units magnifies rounding by luck, in any implementation.
        mixed = [[width + 16, "layer_norm"], [2 * width, "maxout"]]
        parts += [*draw(st.sampled_from([[width], [width], *mixed])), *draw(between)]
    parts += [draw(rates), draw(widths) + (output == "softmax")]
    return Case(
        shape=(*leading, draw(widths)),
        parts=tuple(parts + draw(st.just([]) | between)),
        output=output,
        samples=draw(st.integers(2, 20) | st.integers(2, most_samples)),
        zeros=draw(st.booleans()),
        bias=draw(st.booleans()),
        shared_masks=draw(st.booleans()),
        row_offset=draw(st.sampled_from([0, 5, 2**32 - 20])),
        seed=draw(st.integers(0, 2**64 - 1)),
    )


def assert_accurate(got, head, x, working=torch.float32, **call):
    """Against float64 on the same masks: within 4 times the error of PyTorch in `working`.

    PyTorch's error on a small case can be zero by luck, so it counts as at least two float32
    roundings, or half a 16-bit one, of the largest sample or, at a probability's steepest slope of
    1/4, of the largest logit.
    """
    draws, logits = chain_samples(head, x, **call), chain_logits(head, x, **call)
    least = (2 if working == torch.float32 else 0.5) * torch.finfo(working).eps
    if isinstance(got, torch.Tensor):
        fields = [("draws", got, draws, chain_samples(head, x, dtype=working, **call))]
    else:
        exact = chain_prediction(head, x, **call)
        fields = zip(exact._fields, got, exact, chain_prediction(head, x, dtype=working, **call))
    for name, ours, true, theirs in fields:
        if true is None:
            assert ours is None
            continue
        assert ours.shape == true.shape, name
        assert ours.dtype == torch.float32, name
        is_entropy = name in ("entropy", "mutual_information")
        scale = exact.entropy.max().clamp_min(1) if is_entropy else draws.abs().max()
        scale = max(scale, logits.abs().max() / 4)
        error, allowed = (
            (ours - true).abs().max(),
            4 * max((theirs - true).abs().max(), least * scale),
        )
        assert error <= allowed, f"{name} is off by {error:.3g}, and may be by {allowed:.3g}"


def assert_captures(head, x, assert_agree):
    """A CUDA graph of the call sees new inputs, and draws new masks unless it has a seed."""
    head.predict(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        seeded, unseeded = head.predict(x, seed=1), head.predict(x)
    x.mul_(2)
    graph.replay()
    first = unseeded.mean.clone()
    graph.replay()
    assert_agree(seeded, head.predict(x, seed=1))
    assert not torch.equal(first, unseeded.mean)
