"""Seeded random modules, each with its truth in plain PyTorch.

    python tests/random_modules.py 2000 [FIRST_SEED]

A module is a row of blocks on `[rows, positions, WIDTH]`. Each block has its `forward`, as someone
might write it, and a `truth`, in which every mask is explicit and nothing is changed in place.
"""

import collections
import math
import random
import sys
import traceback
import types
import warnings

import numpy
import torch
from torch import nn
from torch.nn import functional as F

import mcdrop
from mcdrop.core.layout import Layout
from mcdrop.core.masks import Masks, rounded

WIDTH, SAMPLES = 4, 3
GLOBAL = {"scale": 1.0}


class Rule:
    """The masks of one sample. A dry run shows which weight layer follows each site."""

    def __init__(self, masks, p, sample=0, log=None):
        self.masks, self.p, self.samples, self.known = masks, p, range(sample, sample + 1), log
        self.log, self.sites = [], 0

    def layer(self, layer, x):
        self.log.append((type(layer), x.dim()))
        return layer(x)

    def _layout(self, rank, **rows):
        self.log.append(None)
        self.sites += 1
        before, after = (self.known or [])[: len(self.log)], (self.known or [])[len(self.log) :]
        nearest = next(filter(None, after + before[::-1]), None)
        return Layout(unit_axis=-2 if nearest == (nn.Conv1d, rank) else -1, **rows)

    def drop(self, x, rate, channels=False, **rows):
        rate = rounded(rate if self.p is None or not rate else self.p)
        if not rate:
            return x
        layout, shape = self._layout(x.dim(), **rows), x.shape[: 2 if channels else None]
        if channels:
            layout = layout._replace(unit_axis=-1 - (layout.row_axis == 1))
        keep = self.masks.keep(self.sites - 1, rate, self.samples, shape, layout)[0]
        return x * (keep[..., None] if channels and x.dim() > 2 else keep) / (1 - rate)

    def noise(self, like, normal):
        layout = self._layout(like.dim())
        return self.masks.noise(self.sites - 1, normal, self.samples, like, layout)[0]


class Plain:
    """What a block's function gets in place of a `Rule`, in a real call."""

    @staticmethod
    def layer(layer, x):
        return layer(x)


# Spellings of dropout


def guarded_beside_other_code(m, x):
    training = m.training
    if training:
        x = F.dropout(x, m.p)
    return (x * 1.0 + (100 if training else 0)).clone()


def with_a_local_rate(m, x):
    rate = m.config.rate if m.training else 0.0
    return F.dropout(x, rate)


def counting_steps(m, x):
    if m.training:
        m.steps += 1
        x = F.dropout(x, m.p)
    return x * 1.0


WITHOUT_SOURCE = {"F": F}
exec("def f(m, x):\n if m.training: x = F.dropout(x, m.p)\n return x", WITHOUT_SOURCE)
SPELLINGS = {
    "layer": lambda m, x: m.layer(x),
    "in place": lambda m, x: F.dropout(x + 0, m.p, m.training, inplace=True),
    "function": lambda m, x: F.dropout(x, p=m.p, training=m.training),
    "builtin": lambda m, x: torch.dropout(x, m.p, m.training),
    "always": lambda m, x: F.dropout(x, m.p, True),
    "guarded": lambda m, x: m.layer(x) if m.training else x,
    "twice guarded": lambda m, x: F.dropout(x, m.p, m.training) if m.training else x,
    "through a list": lambda m, x: m.steps_list[0](x),
    "through a closure": lambda m, x: m.closure(x),
    "its forward": lambda m, x: m.layer.forward(x),
    "made on the spot": lambda m, x: nn.Dropout(m.p)(x),
    "in a hook": lambda m, x: m.hooked(x),
    "on ones": lambda m, x: x * m.layer(torch.ones_like(x)),
    "local rate": with_a_local_rate,
    "without source": WITHOUT_SOURCE["f"],
    "beside other code": guarded_beside_other_code,
    "beside a counter": counting_steps,
    "before other code": lambda m, x: (F.dropout(x, m.p) * 3 if m.training else x).clone(),
    "after other code": lambda m, x: (m.layer(x - 7) if m.training else x).clone(),
    "switched": lambda m, x: F.dropout(x, m.p, m.training and m.enabled),
}


class Dropout(nn.Module):
    def __init__(self, spelling, rate):
        super().__init__()
        self.spelling, self.layer, self.hooked = spelling, nn.Dropout(), nn.Identity()
        self.config, self.steps, self.enabled = types.SimpleNamespace(), 0, rate != 0.25
        self.steps_list, self.closure = [self.layer], lambda x: self.layer(x)
        self.hooked.register_forward_hook(lambda m, _, y: F.dropout(y, self.p, m.training))
        self.set_rate(rate)

    def set_rate(self, rate):
        self.p = self.layer.p = self.config.rate = rate

    def forward(self, x):
        return SPELLINGS[self.spelling](self, x)

    def truth(self, x, rule, **rows):
        is_off = self.spelling == "switched" and not self.enabled
        return x if is_off else rule.drop(x, self.p, **rows)


# Blocks. Each function takes the block, the input, a rule, and the dropout.


def in_place_residual(m, x, rule, drop):
    y = rule.layer(m.linear, x)
    y += drop(y.tanh())
    return y


def through_an_alias(m, x, rule, drop):
    y = drop(x) + 1
    alias = y.view(-1) if y.is_contiguous() else y.transpose(0, 1)
    alias.mul_(m.scale)
    return y


def into_a_slice(m, x, rule, drop):
    y = x * 2
    y[..., :2] += drop(x)[..., 2:]
    y[0, :, 3].fill_(0.5)
    return y


def through_a_view_of_the_prefix(m, x, rule, drop):
    total = torch.zeros(x.shape, dtype=x.dtype)
    left, right = total[..., :2], total[..., 2:]
    left.add_(drop(x)[..., :2])
    total[..., 2:].copy_(left * 0.5 + x[..., 2:] + right)
    return total


def with_a_constant_that_changes(m, x, rule, drop):
    offset = torch.ones(WIDTH, dtype=x.dtype)
    y = drop(x) + offset
    offset.mul_(3)
    return y - offset * 0.5


def partly_without_gradient(m, x, rule, drop):
    y = drop(x)
    with torch.no_grad():
        z = rule.layer(m.linear, y)
    return y + z


def step_by_step(m, x, rule, drop):
    state, states = None, []
    for step in drop(x).unbind(1):
        states.append(state := m.cell(step, state))
    return torch.stack(states, 1)


def branching_on_a_value(m, x, rule, drop):
    y = drop(x)
    return y if y.sum() > 0 else -y


def through_numpy(m, x, rule, drop):
    y = drop(x)
    return y + torch.from_numpy(numpy.tanh(y.detach().numpy()))


def selecting_by_value(m, x, rule, drop):
    y = drop(x)
    return y / (1 + len(y[y > 0.5]))


def _squash(x: torch.Tensor) -> torch.Tensor:
    return x / (1 + x.abs())


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    scripted_squash = torch.jit.script(_squash)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -0.5 * grad


def merged(m, x, rule, drop):
    return drop(x.reshape(-1, WIDTH), inner=x.shape[1]).view(x.shape)


def merged_sequence_first(m, x, rule, drop):
    y = drop(x.transpose(0, 1).flatten(0, 1), outer=x.shape[1])
    return y.unflatten(0, (x.shape[1], -1)).permute(1, 0, 2)


FUNCTIONS = {
    "dropout": lambda m, x, rule, drop: drop(x),
    "dropout and linear": lambda m, x, rule, drop: rule.layer(m.linear, drop(x)),
    "linear": lambda m, x, rule, drop: rule.layer(m.linear, x),
    "relu": lambda m, x, rule, drop: F.relu(x - 0.1, inplace=True),
    "gelu": lambda m, x, rule, drop: F.gelu(x),
    "layer norm": lambda m, x, rule, drop: m.layer_norm(x),
    "batch norm": lambda m, x, rule, drop: m.batch_norm(x.mT).mT,
    "convolution": lambda m, x, rule, drop: rule.layer(m.convolution, drop(x.mT)).mT,
    "residual": lambda m, x, rule, drop: x + drop(rule.layer(m.linear, x)),
    "two branches": lambda m, x, rule, drop: torch.cat([drop(x)[..., :2], x[..., :2]], -1),
    "gate": lambda m, x, rule, drop: torch.where((y := drop(x)) > 0.3, y, x.sigmoid()),
    "attribute": lambda m, x, rule, drop: x * m.scale * m.options["nested"]["scale"],
    "global": lambda m, x, rule, drop: x * GLOBAL["scale"],
    "sequence first": lambda m, x, rule, drop: drop(x.transpose(0, 1), row_axis=1).transpose(0, 1),
    "unused branch": lambda m, x, rule, drop: (rule.layer(m.linear, drop(x)), x)[1],
    "own gradient": lambda m, x, rule, drop: Reversal.apply(drop(x) * 1),
    "script": lambda m, x, rule, drop: scripted_squash(drop(x)),
    **{
        function.__name__.replace("_", " "): function
        for function in (
            *(in_place_residual, through_an_alias, into_a_slice, through_a_view_of_the_prefix),
            *(with_a_constant_that_changes, partly_without_gradient, step_by_step, merged),
            *(merged_sequence_first, branching_on_a_value, through_numpy, selecting_by_value),
        )
    },
}
NEED_THE_LOOP = {"script", "branching on a value", "through numpy", "selecting by value"}


class Block(nn.Module):
    def __init__(self, name, dropout):
        super().__init__()
        self.name, self.dropout = name, dropout
        self.scale, self.options = 0.8, {"nested": {"scale": 1.1}}
        self.linear, self.cell = nn.Linear(WIDTH, WIDTH), nn.GRUCell(WIDTH, WIDTH)
        self.layer_norm, self.batch_norm = nn.LayerNorm(WIDTH, 0.1), nn.BatchNorm1d(WIDTH)
        self.convolution = nn.Conv1d(WIDTH, WIDTH, size := random.choice([1, 3]), padding=size // 2)
        self.batch_norm.running_mean.normal_()

    def forward(self, x):
        return FUNCTIONS[self.name](self, x, Plain, lambda y, **_: self.dropout(y))

    def truth(self, x, rule):
        def drop(y, **rows):
            return self.dropout.truth(y, rule, **rows)

        return FUNCTIONS[self.name](self, x.clone(), rule, drop)


class Remembering(Block):
    """Keeps its last output, and a running level in a buffer."""

    def __init__(self, *args):
        super().__init__(*args)
        self.last, self.level = None, nn.Buffer(torch.zeros(WIDTH))
        self.history = collections.deque(maxlen=3)

    def _output(self, y, level):
        earlier = 0 if self.last is None else self.last.mean()
        return y - level + 0.5 * earlier + 0.1 * len(self.history)

    def forward(self, x):
        y = self.dropout(x)
        self.level.lerp_(y.detach().mean((0, 1)), 0.25)
        y = self._output(y, self.level)
        self.last = y.detach().clone()
        self.history.append(1)
        return y

    def truth(self, x, rule):
        y = self.dropout.truth(x, rule)
        return self._output(y, self.level.lerp(y.detach().mean((0, 1)), 0.25))


class SavingFeatures(Block):
    def __init__(self, *args):
        super().__init__(*args)
        self.saved = saved = {}
        self.layer_norm.register_forward_hook(lambda _, given, y: saved.update(features=given[0]))

    def forward(self, x):
        return self.layer_norm(self.dropout(x)) + self.saved["features"]

    def truth(self, x, rule):
        y, norm = self.dropout.truth(x, rule), self.layer_norm
        return F.layer_norm(y, [WIDTH], norm.weight, norm.bias, norm.eps) + y


class Attention(Block):
    def forward(self, x):
        rate = self.dropout.p if self.training else 0.0
        return F.scaled_dot_product_attention(x, x, x, dropout_p=rate)

    def truth(self, x, rule):
        return rule.drop((x @ x.mT / math.sqrt(WIDTH)).softmax(-1), self.dropout.p) @ x


class Recurrent(Block):
    def __init__(self, *args):
        super().__init__(*args)
        self.lstm = nn.LSTM(WIDTH, WIDTH, 2, dropout=0.3)

    def forward(self, x):
        return self.lstm(x.transpose(0, 1))[0].transpose(0, 1)

    def truth(self, x, rule):
        x, zeros = x.transpose(0, 1), x.new_zeros(1, len(x), WIDTH)
        for index, weights in enumerate(self.lstm.all_weights):
            x = rule.drop(x, 0.3, row_axis=1) if index else x
            x = torch.lstm(x, (zeros, zeros), weights, True, 1, 0.0, False, False, False)[0]
        return x.transpose(0, 1)


class DropConnect(Block):
    def forward(self, x):
        return F.linear(x, F.dropout(self.linear.weight, self.dropout.p, self.training))

    def truth(self, x, rule):
        weight = rule.drop(self.linear.weight, self.dropout.p, row_axis=None, has_examples=False)
        rule.log.append((nn.Linear, 3))
        return F.linear(x, weight)


class ChannelDropout(Block):
    def forward(self, x):
        return F.dropout1d(x.mT, self.dropout.p, self.training).mT

    def truth(self, x, rule):
        return rule.drop(x.mT, self.dropout.p, channels=True).mT


class Locked(Block):
    def forward(self, x):
        if not self.training:
            return x
        return x * x.new_empty(len(x), 1, WIDTH).bernoulli_(0.6).div_(0.6)

    def truth(self, x, rule):
        return x * (rule.noise(torch.empty(len(x), 1, WIDTH), False) < 0.6) / 0.6


class Noisy(Block):
    def forward(self, x):
        return x + 0.3 * torch.randn_like(x)

    def truth(self, x, rule):
        return x + 0.3 * rule.noise(x, True)


class StochasticDepth(Block):
    def forward(self, x):
        y = self.linear(x)
        return x + (y * (torch.rand(len(x), 1, 1) < 0.5) if self.training else y)

    def truth(self, x, rule):
        return x + rule.layer(self.linear, x)


class TrainingOnly(Block):
    def forward(self, x):
        if self.training:
            x = x * 3
        return F.dropout(x, self.dropout.p, self.training)

    def truth(self, x, rule):
        return rule.drop(x, self.dropout.p)


SPECIAL = [
    *(Remembering, SavingFeatures, Attention, Recurrent, DropConnect, ChannelDropout, Locked),
    *(Noisy, StochasticDepth, TrainingOnly),
]
# The output setting, the module's last lines, and the samples that they stand for.
ENDINGS = [
    ("identity", lambda y: y, lambda y: y),
    ("softmax", lambda y: y, lambda y: y.softmax(-1)),
    ("sigmoid", lambda y: y.flatten(1), lambda y: y.flatten(1).sigmoid()),
    ("softmax", lambda y: y.transpose(1, 2) / 2, lambda y: (y / 2).softmax(-1).mT),
    ("softmax", lambda y: y.softmax(-1).unsqueeze(0), lambda y: y.softmax(-1)[None]),
    (None, lambda y: F.log_softmax(y, -1).permute(2, 0, 1), lambda y: y.softmax(-1).movedim(2, 0)),
    (None, lambda y: y.sigmoid().mean(1), lambda y: y.sigmoid().mean(1)),
    ("softmax", lambda y: {"logits": y[:, 0], "other": y}, lambda y: y[:, 0].softmax(-1)),
    ("softmax", lambda y: (y.mean(1), None), lambda y: y.mean(1).softmax(-1)),
]


class Network(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed), random.seed(seed)

        def dropout():
            return Dropout(random.choice(list(SPELLINGS)), random.choice([0.1, 0.25, 0.5]))

        def block():
            if random.random() < 0.3:
                return random.choice(SPECIAL)("", dropout())
            names = list(FUNCTIONS)
            weights = [0.3 if name in NEED_THE_LOOP else 1 for name in names]
            name = random.choices(names, weights)[0]
            # A train-only branch that leads nowhere never runs, and so takes no site's number.
            return Block(name, Dropout("guarded", 0.5) if name == "unused branch" else dropout())

        self.blocks = nn.ModuleList(block() for _ in range(random.randint(0, 5)))
        self.blocks.insert(
            random.randint(0, len(self.blocks)), Block("dropout", Dropout("layer", 0.5))
        )
        if any(isinstance(block, Remembering) for block in self.blocks):
            # Its state is compared after a plain call, and no two of those have the same noise.
            self.blocks = nn.ModuleList(b for b in self.blocks if not isinstance(b, Noisy))
        self.last, self.ending = nn.Linear(WIDTH, 3), random.choice(ENDINGS)
        self.writes_input, self.after_last = random.random() < 0.15, lambda y: y

    def forward(self, x, shift=None):
        if self.writes_input:
            x[..., 0] -= 1
        x = x if shift is None else x + shift.offset
        for block in self.blocks:
            x = block(x)
        return self.ending[1](self.last(x))

    def truth(self, x, shift, rule):
        x = x - (torch.arange(WIDTH) == 0) * float(self.writes_input)
        x = x if shift is None else x + shift.offset
        for block in self.blocks:
            x = block.truth(x, rule)
        rule.log.append((nn.Linear, 3))
        return self.ending[2](self.after_last(F.linear(x, self.last.weight, self.last.bias)))

    def __str__(self):
        blocks = [f"{b.name or type(b).__name__} ({b.dropout.spelling})" for b in self.blocks]
        return ", ".join([*blocks, f"ending {ENDINGS.index(self.ending)}"])


def change(network, choice):
    """Something that a user might do after wrapping. `choice` is a seed."""
    generator = random.Random(choice)
    block, kind = generator.choice(network.blocks), generator.randrange(8)
    torch.manual_seed(choice)
    if kind == 0:
        block.dropout.set_rate(0.4)
    elif kind == 1:
        block.scale, block.options["nested"]["scale"] = 1.7, 0.3
    elif kind == 2:
        GLOBAL["scale"] = 1 + choice % 3
    elif kind == 3:
        network.last.weight.data.mul_(-2)
    elif kind == 4:
        network.last, network.after_last = nn.Linear(WIDTH, 5), lambda y: y
    elif kind == 5:
        block.dropout.enabled = not block.dropout.enabled
    elif not network.last._forward_hooks and "forward" not in vars(network.last):
        network.after_last, last = torch.sin, network.last
        if kind == 6:
            last.register_forward_hook(lambda _, given, y: y.sin())
        else:
            last.forward = lambda x: F.linear(x, last.weight, last.bias).sin()


def state_of(network):
    remembering = [block for block in network.blocks if isinstance(block, Remembering)]
    extras = [(block.last, len(block.history)) for block in remembering]
    return network.state_dict(), extras, [block.dropout.steps for block in network.blocks]


def check(seed):
    """Three calls, with changes between them. Returns the route of the last."""
    GLOBAL["scale"] = 1.0
    network, twin = Network(seed), Network(seed).eval()
    generator = random.Random(seed)
    network.train(generator.random() < 0.3)
    modes = [module.training for module in network.modules()]
    kind, p = (
        generator.choice([mcdrop.FusedMCHead, mcdrop.MCDropout]),
        generator.choice([None, None, 0.3]),
    )
    shared, offset = generator.random() < 0.3, generator.choice([0, 7])
    head = kind(network, output=twin.ending[0], samples=SAMPLES, p=p, shared_masks=shared)
    is_stateful = any(isinstance(block, Remembering) for block in twin.blocks)
    for turn in range(3):
        if turn:
            change(network, seed + turn), change(twin, seed + turn)
            modes = [module.training for module in network.modules()]
        x = torch.randn(generator.choice([1, 2, 3, WIDTH]), generator.choice([2, 3, WIDTH]), WIDTH)
        shift = types.SimpleNamespace(offset=torch.randn(WIDTH)) if seed % 4 == 0 else None
        wants_gradient = generator.random() < 0.4
        original, call = (
            x.requires_grad_(wants_gradient).clone(),
            {"seed": seed, "row_offset": offset},
        )
        masks = Masks(torch.tensor(seed), offset, shared, by_rule=True)
        twin.truth(x, shift, dry := Rule(masks, p))
        rules = [Rule(masks, p, sample, dry.log) for sample in range(SAMPLES)]
        expected = torch.stack([twin.truth(x, shift, rule) for rule in rules])

        context = (
            torch.enable_grad
            if wants_gradient
            else generator.choice([torch.no_grad] * 2 + [torch.inference_mode] * (not is_stateful))
        )
        with warnings.catch_warnings(record=True) as caught, context():
            warnings.simplefilter("always")
            if not is_stateful and seed % 2:  # so that the call below takes a known course
                for _ in range(3):
                    other = torch.randn_like(x).requires_grad_(wants_gradient)
                    head.predict(other, shift) if turn == 1 else head.sample(other, shift=shift)
            if turn == 1:
                result = head.predict(x, shift, **call)
                got = torch.stack([result.mean, result.std])
                expected = torch.stack([expected.mean(0), expected.std(0, correction=0)])
            else:
                got = head.sample(x, shift=shift, **call)
        torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)
        if wants_gradient:
            weights = torch.randn(got.shape[1:])
            ours, theirs = (
                torch.autograd.grad(
                    (y[0] * weights).sum(), [x, own.last.weight], materialize_grads=True
                )
                for y, own in ((got, network), (expected, twin))
            )
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)

        assert torch.equal(x, original)
        assert modes == [module.training for module in network.modules()]
        said = " ".join(str(one.message) for one in caught)
        may_loop = any(block.name in NEED_THE_LOOP for block in twin.blocks)
        assert may_loop or "each sample" not in said, said
        assert "augmentation" not in said, said
        if is_stateful:
            with torch.no_grad(), WithoutDropout():
                twin(x.detach().clone(), shift)
            torch.testing.assert_close(state_of(network), state_of(twin), rtol=1e-3, atol=1e-4)
    return "loop" if may_loop else "kernel" if head.fused else "replay"


@torch.no_grad()
def check_dropout_on(seed):
    """Calls in a row, of a module that keeps no state."""
    GLOBAL["scale"] = 1.0
    network, p = Network(seed), [None, 0.3][seed % 2]
    network.blocks = nn.ModuleList(b for b in network.blocks if not isinstance(b, Remembering))
    network.ending, x = ENDINGS[0], torch.randn(2, 3, WIDTH)
    with mcdrop.dropout_on(network, p=p, seed=seed):
        got = [network(x.clone()) for _ in range(SAMPLES)]
    masks = Masks(torch.tensor(seed), by_rule=True)
    network.eval().truth(x, None, dry := Rule(masks, p))
    expected = [network.truth(x, None, Rule(masks, p, one, dry.log)) for one in range(SAMPLES)]
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)


class WithoutDropout(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return args[0] if func is F.dropout else func(*args, **kwargs or {})


def main(count, first=0):
    routes = collections.Counter()
    for seed in range(first, first + count):
        try:
            routes[check(seed)] += 1
        except Exception:
            routes["WRONG"] += 1
            print(f"seed {seed}: {Network(seed)}\n{traceback.format_exc(-3)}")
    print(dict(routes))
    return routes["WRONG"] > 0


if __name__ == "__main__":
    torch.set_num_threads(1)
    sys.exit(main(*map(int, sys.argv[1:])))
