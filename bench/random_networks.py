"""Random networks of the same families as the nine."""

import functools
import math
import random
from functools import partial

import torch
from architectures import Encoder, Forecaster, Rollout, TwoHeads, UNet, convolutional, residual_mlp
from networks import Network
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from workloads import ACTIVATIONS

MOST_SECONDS, MOST_BYTES = 0.5, 1 << 30
# PyTorch on two cores, roughly. A count, unlike a clock, gives a seed the same networks everywhere.
SECONDS_PER_FLOP, SECONDS_PER_ELEMENT, SECONDS_PER_CALL = 1e-11, 1e-9, 4e-6
CELLS = ["LSTM", "GRU", "RNN"]


class Dice(random.Random):
    def size(self, low, high):
        """Log-uniform."""
        return round(math.exp(self.uniform(math.log(low), math.log(high))))

    def rate(self):
        return round(self.uniform(0.05, 0.5), 2)

    def activation(self):
        return self.choice(ACTIVATIONS).__name__

    def coin(self):
        return self.random() < 0.5


# Each gives the network, the shape of one row, and the output with its class axis.


def residual(dice):
    inputs, norm = dice.size(8, 256), dice.choice(["BatchNorm1d", "LayerNorm", "Identity"])
    sizes = inputs, dice.size(32, 512), dice.randint(1, 6), dice.size(2, 100)
    return partial(residual_mlp, *sizes, dice.rate(), norm, dice.activation()), (inputs,), "softmax"


def two_heads(dice):
    inputs, depth = dice.size(4, 128), dice.randint(1, 4)
    rest = dice.size(32, 512), dice.rate(), depth, dice.size(1, 8), dice.activation()
    return partial(TwoHeads, inputs, *rest), (inputs,), "identity"


def classifier(dice, by_channel):
    axes, kernel, first = dice.choice([1, 2, 2]), dice.choice([3, 5, 7]), dice.size(8, 48)
    side = dice.size(64, 512) if axes == 1 else dice.size(24, 48)
    channels = dice.choice([1, 3]), first, dice.size(first, 96)
    rest = side, kernel, dice.rate(), axes, by_channel, dice.activation()
    return partial(convolutional, channels, *rest), (channels[0], *[side] * axes), "softmax"


def segmenter(dice, axes):
    side = 4 * (dice.size(8, 32) if axes == 2 else dice.size(4, 10))
    sizes = 2 * dice.size(2, 16), dice.size(2, 12), dice.rate(), axes, dice.choice([3, 3, 5])
    rest = dice.coin(), dice.choice(["Batch", "Instance", "Group"]), dice.activation()
    return partial(UNet, *sizes, *rest), (3, *[side] * axes), "softmax", 1


def forecaster(dice):
    inputs = dice.size(1, 32)
    rest = dice.size(16, 256), dice.randint(2, 3), dice.size(1, 24), dice.rate()
    make = partial(Forecaster, dice.choice(CELLS), inputs, *rest)
    return make, (dice.size(12, 96), inputs), "identity"


def rollout(dice):
    inputs = dice.size(4, 32)
    make = partial(Rollout, dice.choice(CELLS), inputs, dice.size(16, 256), dice.rate())
    return make, (dice.size(8, 32), inputs), "identity"


def encoder(dice):
    heads = dice.choice([2, 4, 8])
    width = heads * dice.size(8, 48)
    rest = dice.size(2, 20), dice.rate(), dice.choice(["relu", "gelu"]), dice.coin()
    make = partial(Encoder, width, heads, dice.randint(1, 4), *rest)
    return make, (dice.size(8, 128), width), "softmax"


FAMILIES = [
    *(residual, two_heads, partial(classifier, by_channel=True), partial(segmenter, axes=2)),
    *(forecaster, rollout, encoder),
    *(residual, two_heads, partial(classifier, by_channel=False), partial(segmenter, axes=3)),
    *(forecaster, rollout, encoder),
]


class Sizes(TorchDispatchMode):
    """Notes the elements that each operator writes."""

    def __init__(self):
        super().__init__()
        self.written = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.written.append(result.numel())
        return result


def is_affordable(network):
    """For a loop, and for a batch that holds four of its largest tensor at a time."""
    rows, *row = network.shape
    with torch.device("meta"):
        module, x = network.make().eval(), torch.empty(1, *row)
    with torch.no_grad(), FlopCounterMode(display=False) as counter, Sizes() as sizes:
        module(x)
    each_row = (
        counter.get_total_flops() * SECONDS_PER_FLOP + sum(sizes.written) * SECONDS_PER_ELEMENT
    )
    seconds = network.samples * (rows * each_row + len(sizes.written) * SECONDS_PER_CALL)
    batch_bytes = 4 * x.itemsize * max(sizes.written) * network.samples * rows
    return seconds <= MOST_SECONDS and batch_bytes <= MOST_BYTES


@functools.cache
def random_network(seed, index):
    """Of the family at this index. It is drawn again until the opponents can afford it."""
    dice = Dice(f"{seed} {index}")
    while True:
        make, row, *output = FAMILIES[index](dice)
        shape, samples = (dice.size(1, 500), *row), dice.size(10, 200)
        network = Network(f"random-{index:02}", make, shape, samples, *output)
        if is_affordable(network):
            return network
