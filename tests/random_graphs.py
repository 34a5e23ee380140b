"""Random graphs of the operations that rewrites know, against the graph as it was recorded.

python tests/random_graphs.py COUNT [FIRST_SEED]
"""

import math
import random
import sys
import traceback
import warnings
from unittest import mock

import torch
from rewriting import recorded
from torch import nn
from torch.nn import functional

import mcdrop
from mcdrop.core import moments
from mcdrop.core.masks import Masks
from mcdrop.run.replay import Replay

MOST_ELEMENTS = 20_000


def last_of(state):
    """An LSTM's cell state, or else the hidden state."""
    return state[-1] if isinstance(state, tuple) else state


class Builder:
    """Each method takes a value, and gives a function of it and of the earlier values, or None."""

    def __init__(self, seed):
        self.dice, self.layers = random.Random(seed), nn.ModuleList()

    def layer(self, layer):
        self.layers.append(layer)
        return lambda x, _: layer(x)

    def axis(self, x):
        return self.dice.randrange(x.dim())

    def like(self, x, earlier, but=None):
        def others(y):
            return [size for axis, size in enumerate(y.shape) if axis != but]

        return self.dice.choice(
            [i for i, y in enumerate(earlier) if y.dim() == x.dim() and others(y) == others(x)]
        )

    def dropout(self, x, _):
        kinds = [nn.Dropout, *{3: [nn.Dropout1d], 4: [nn.Dropout2d] * 2}.get(x.dim(), [])]
        return self.layer(self.dice.choice(kinds)(self.dice.choice([0.1, 0.5])))

    def linear(self, x, _):
        outputs = self.dice.choice([x.shape[-1], 4, 6])
        return self.layer(nn.Linear(x.shape[-1], outputs, bias=self.dice.random() < 0.8))

    def convolution(self, x, _):
        if x.dim() in (3, 4):
            size, name = (
                self.dice.choice([1, 3, 3]),
                self.dice.choice(["Conv", "Conv", "ConvTranspose"]),
            )
            outputs, stride = self.dice.choice([x.shape[1], 6, 17]), self.dice.choice([1, 1, 1, 2])
            return self.layer(
                getattr(nn, f"{name}{x.dim() - 2}d")(x.shape[1], outputs, size, stride, size // 2)
            )
        return None

    def resample(self, x, _):
        if x.dim() in (3, 4):
            pools = [getattr(nn, f"{kind}Pool{x.dim() - 2}d") for kind in ("Max", "Avg")]
            shrinking = [pool(2, ceil_mode=self.dice.random() < 0.3) for pool in pools]
            fits = min(x.shape[2:]) > 1
            return self.layer(self.dice.choice([nn.Upsample(scale_factor=2), *shrinking * fits]))
        return None

    def norm(self, x, _):
        norms = [nn.LayerNorm(x.shape[-1], eps=0.1)]
        if x.dim() in (2, 3, 4):
            norms += [getattr(nn, f"BatchNorm{max(1, x.dim() - 2)}d")(x.shape[1])]
        if x.dim() > 2 and math.prod(x.shape[2:]) > 1:
            norms += [nn.GroupNorm(math.gcd(2, x.shape[1]), x.shape[1], eps=0.1)]
        return self.layer(self.dice.choice(norms))

    def activation(self, x, _):
        return self.layer(
            self.dice.choice([nn.ReLU(), nn.GELU(), nn.Tanh(), nn.Mish(), nn.Softmax(self.axis(x))])
        )

    def add(self, x, earlier):
        other, function = self.like(x, earlier), self.dice.choice([torch.add] * 3 + [torch.mul])
        return lambda x, earlier: function(earlier[other], x)

    def join(self, x, earlier):
        axis = self.dice.choice([self.axis(x), min(1, x.dim() - 1)])
        other = self.like(x, earlier, axis)
        return lambda x, earlier: torch.cat([x, earlier[other]], axis)

    def permute(self, x, _):
        order = self.dice.sample(range(x.dim()), x.dim())
        return lambda x, _: x.permute(order)

    def reshape(self, x, _):
        axis = self.axis(x)
        if x.shape[axis] % 2 == 0 and x.dim() < 5 and self.dice.random() < 0.5:
            sizes = self.dice.choice([(2, -1), (-1, 2)])
            return lambda x, _: x.unflatten(axis, sizes)
        return lambda x, _: x.flatten(axis, min(axis + 1, x.dim() - 1))

    def part(self, x, _):
        axis = self.axis(x)
        start = self.dice.randrange(x.shape[axis])
        index = self.dice.choice([slice(start, start + 2), *[start] * (x.dim() > 2)])
        return lambda x, _: x[(*[slice(None)] * axis, index)]

    def reduce(self, x, _):
        axis, function = self.axis(x), self.dice.choice([torch.mean, torch.amax])
        return lambda x, _: function(x, axis, keepdim=x.dim() < 3)

    def repeat(self, x, _):
        axis = self.axis(x)
        return lambda x, _: (
            x.unsqueeze(axis).expand(*x.shape[:axis], 2, *x.shape[axis:]).flatten(axis, axis + 1)
        )

    def attend(self, x, _):
        if x.dim() > 2 and x.shape[-2] < 20:
            return lambda x, _: functional.dropout((x @ x.mT / 4).softmax(-1), 0.2) @ x
        return None

    def recur(self, x, _):
        if x.dim() != 3:
            return None
        layers, choice = self.dice.randint(1, 2), self.dice.randrange(4)
        options = {"batch_first": True, "dropout": 0.3 * (layers - 1)}
        kind = self.dice.choice([nn.LSTM, nn.GRU, nn.RNN])
        layer = self.layer(
            kind(x.shape[-1], 5, layers, bidirectional=self.dice.random() < 0.4, **options)
        )

        def step(x, _):
            output, state = layer(x, _)
            return [output, output[:, -1], output[:, 0], last_of(state)[-1]][choice]

        return step

    def loop(self, x, _):
        if x.dim() != 3:
            return None
        cell, choice = (
            self.dice.choice([nn.LSTMCell, nn.GRUCell])(x.shape[-1], 5),
            self.dice.randrange(3),
        )
        self.layers.append(cell)

        def step(x, _):
            states = [None]
            for one in x.unbind(1):
                states.append(cell(functional.dropout(one, 0.2), states[-1]))
            hidden = [state[0] if isinstance(state, tuple) else state for state in states[1:]]
            return [last_of(states[-1]), hidden[len(hidden) // 2], torch.stack(hidden, 1)][choice]

        return step

    def branch(self, _, earlier):
        other = self.dice.randrange(len(earlier))
        return lambda _, earlier: earlier[other]


KINDS = ["dropout", "linear", "convolution", "add"] * 3
KINDS += ["activation", "resample", "join", "reshape", "part"] * 2
KINDS += ["norm", "permute", "reduce", "repeat", "attend", "recur", "loop", "branch"]


class Network(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        builder, self.steps, self.kinds = Builder(seed), [], []
        dice, self.layers = builder.dice, builder.layers
        self.shape = dice.choice([1, 2, 4, 5]), *dice.choice([(8,), (4, 6), (4, 4, 4), (2, 6, 5)])
        values = [torch.randn(self.shape)]
        for kind in ["dropout", *dice.choices(KINDS, k=dice.randint(2, 14))]:
            step = getattr(builder, kind)(values[-1], values)
            self.eval()
            if step and (value := step(values[-1], values)).numel() <= MOST_ELEMENTS:
                values.append(value)
                self.steps.append(step)
                self.kinds.append(kind)
        self.outputs = [len(values) - 1, dice.randrange(1, len(values))][: dice.choice([1, 1, 2])]

    def forward(self, x):
        values = [x]
        for step in self.steps:
            values.append(step(values[-1], values))
        return tuple(values[index] for index in self.outputs)


@torch.no_grad()
def check(seed, device="cpu"):
    """Returns what `explain` says of the route."""
    network = Network(seed).to(device)
    x, output = torch.randn(network.shape).to(device), ("identity",) * len(network.outputs)
    samples, shared = [3, 7, 30][seed % 3], seed % 5 == 0
    head = mcdrop.MCDropout(network, output=output, samples=samples, shared_masks=shared)
    try:
        graph, constants = recorded(network, x, output)
    except ValueError as error:
        if "no active dropout" in str(error):  # a branch has gone back to the input
            return ""
        raise
    replay, masks = Replay(graph), Masks(torch.tensor(seed, device=device), 2, shared, by_rule=True)
    expected = replay.draw(replay.start([one.double() for one in constants]), masks, range(samples))
    call = {"seed": seed, "row_offset": 2}
    chunks = mock.patch.object(
        moments, "CPU_CHUNK_ELEMENTS", [300, 5000, 1 << 20, 1 << 20][seed % 4]
    )
    with chunks, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*the examples cannot be followed")
        draws, predictions = [head.sample(x, **call) for _ in range(3)][-1], head.predict(x, **call)
        route = head.explain(x).splitlines()[-1]
    for own, prediction, truth in zip(draws, predictions, expected, strict=True):
        got = torch.cat([own, prediction.mean[None], prediction.std[None]])
        truth = torch.cat([truth, truth.mean(0)[None], truth.std(0, correction=0)[None]])
        assert (got - truth).abs().max() <= 2e-5 * max(1, truth.abs().max())
    return route


def main(count, first=0):
    wrong = 0
    for seed in range(first, first + count):
        try:
            check(seed)
        except Exception:
            wrong += 1
            print(f"seed {seed}: {Network(seed).kinds}\n{traceback.format_exc(-3)}")
    print(f"{wrong} of {count} wrong")
    return wrong > 0


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(main(*map(int, sys.argv[1:])))
