"""The nine whole networks that are timed."""

import dataclasses
from functools import partial
from typing import ClassVar

import torch
from architectures import (
    Encoder,
    Forecaster,
    Rollout,
    Text,
    TwoHeads,
    UNet,
    convolutional,
    residual_mlp,
)


@dataclasses.dataclass(frozen=True)
class Network:
    name: str
    make: partial
    shape: tuple[int, ...]
    """Of the input, with the rows first."""
    samples: int
    output: str = "softmax"
    class_axis: int = -1
    tiny: partial | None = None
    """What takes the place of a large model in a run for errors alone."""
    has_heavy_tails: ClassVar[bool] = False
    """Whether rare samples make up most of σ, as in a confident, trained model."""

    def __str__(self):
        return self.name

    def facts(self):
        words = [*map(repr, self.make.args), *(f"{k}={v!r}" for k, v in self.make.keywords.items())]
        call = f"{self.make.func.__name__}({', '.join(words)})"
        return {"name": self.name, "network": call, "shape": self.shape, "samples": self.samples}

    def shrunk(self):
        rows, *rest = self.shape
        return dataclasses.replace(
            self, make=self.tiny or self.make, shape=(min(rows, 2), *rest), samples=10
        )

    def build(self):
        torch.manual_seed(0)
        return self.make().eval(), torch.randn(self.shape)


RESIDUAL = partial(residual_mlp, 54, 192, 4, 7, 0.3)
TINY_TEXT = partial(Text, dim=16, n_heads=2, n_layers=1, hidden_dim=16)
NETWORKS = [
    Network("residual", RESIDUAL, (128, 54), 50),
    Network("residual-one", RESIDUAL, (1, 54), 100),
    Network("two-heads", partial(TwoHeads, 9, 100, 0.1), (500, 9), 200, "identity"),
    Network("digits", partial(convolutional, (1, 32, 64), 28, 5, 0.5), (64, 1, 28, 28), 20),
    Network("unet", partial(UNet, 16, 4, 0.5), (1, 3, 96, 96), 30, class_axis=1),
    Network("lstm", partial(Forecaster, "LSTM", 8, 64, 2, 12, 0.2), (16, 48, 8), 100, "identity"),
    Network("rollout", partial(Rollout, "LSTM", 8, 64, 0.2), (1, 24, 8), 50, "identity"),
    Network("encoder", partial(Encoder, 96, 8, 3, 2, 0.1), (16, 20, 96), 30),
    Network("distilbert", partial(Text), (1, 24), 10, tiny=TINY_TEXT),
]
