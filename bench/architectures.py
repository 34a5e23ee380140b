"""Families of networks with dropout throughout. Their weights are random."""

import itertools

import torch
from torch import nn
from torch.nn import functional


def spatial(layer, axes):
    """As `spatial("Conv", 3)` is `nn.Conv3d`."""
    return getattr(nn, f"{layer}{axes}d")


def dropout_after_convolution(axes, by_channel, p):
    return spatial("Dropout", axes)(p) if by_channel else nn.Dropout(p)


class Residual(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.body = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.body(x)


def residual_mlp(inputs, width, blocks, outputs, p, norm="BatchNorm1d", activation="ReLU"):
    norm, activation = getattr(nn, norm), getattr(nn, activation)

    def block():
        return Residual(
            *(norm(width), nn.Linear(width, 2 * width), activation(), nn.Dropout(p)),
            *(nn.Linear(2 * width, width), nn.Dropout(p / 2)),
        )

    return nn.Sequential(
        nn.Linear(inputs, width),
        *(block() for _ in range(blocks)),
        *(norm(width), activation(), nn.Linear(width, outputs)),
    )


class TwoHeads(nn.Module):
    """A mean and a log-variance from one body, joined so that it returns one tensor."""

    def __init__(self, inputs, width, p, layers=2, outputs=1, activation="ReLU"):
        super().__init__()
        self.body = nn.Sequential()
        for size in [inputs] + [width] * (layers - 1):
            self.body.extend([nn.Linear(size, width), getattr(nn, activation)(), nn.Dropout(p)])
        self.mean, self.log_variance = nn.Linear(width, outputs), nn.Linear(width, outputs)

    def forward(self, x):
        x = self.body(x)
        return torch.cat([self.mean(x), self.log_variance(x)], -1)


def convolutional(channels, side, kernel, p, axes=2, by_channel=True, activation="ReLU"):
    """`channels` starts with the input's."""
    layers, activation = nn.Sequential(), getattr(nn, activation)
    for inputs, outputs in itertools.pairwise(channels):
        layers.append(spatial("Conv", axes)(inputs, outputs, kernel))
        layers.append(dropout_after_convolution(axes, by_channel, p))
        layers.extend([spatial("MaxPool", axes)(2), activation()])
        side = (side - kernel + 1) // 2
    layers.extend([nn.Flatten(), nn.Linear(channels[-1] * side**axes, 128), activation()])
    return layers.extend([nn.Dropout(p), nn.Linear(128, 10)])


class UNet(nn.Module):
    """With dropout at the bottom, and after the first step up."""

    def __init__(
        self, base, classes, p, axes=2, kernel=3, by_channel=True, norm="Batch", activation="ReLU"
    ):
        super().__init__()

        def block(inputs, outputs):
            return nn.Sequential(
                spatial("Conv", axes)(inputs, outputs, kernel, padding=kernel // 2),
                nn.GroupNorm(2, outputs)
                if norm == "Group"
                else spatial(f"{norm}Norm", axes)(outputs),
                getattr(nn, activation)(),
            )

        self.down = nn.ModuleList(map(block, (3, base, 2 * base), (base, 2 * base, 4 * base)))
        self.up = nn.ModuleList(map(block, (6 * base, 3 * base), (2 * base, base)))
        self.pool = spatial("MaxPool", axes)(2)
        self.drop = dropout_after_convolution(axes, by_channel, p)
        self.out = spatial("Conv", axes)(base, classes, 1)

    def forward(self, x):
        top = self.down[0](x)
        middle = self.down[1](self.pool(top))
        x = self.down[2](self.pool(middle))
        for block, skip in zip(self.up, (middle, top)):
            x = block(torch.cat([functional.interpolate(self.drop(x), scale_factor=2.0), skip], 1))
        return self.out(x)


class Forecaster(nn.Module):
    def __init__(self, cell, inputs, width, layers, horizon, p):
        super().__init__()
        self.rnn = getattr(nn, cell)(inputs, width, layers, dropout=p, batch_first=True)
        self.drop, self.out = nn.Dropout(p), nn.Linear(width, horizon)

    def forward(self, x):
        return self.out(self.drop(self.rnn(x)[0][:, -1]))


class Rollout(nn.Module):
    def __init__(self, cell, inputs, width, p):
        super().__init__()
        self.drop, self.cell = nn.Dropout(p), getattr(nn, f"{cell}Cell")(inputs, width)
        self.out = nn.Linear(width, 1)

    def forward(self, x):
        state = None
        for step in x.unbind(1):
            state = self.cell(self.drop(step), state)
        return self.out(self.drop(state[0] if isinstance(state, tuple) else state))


class Encoder(nn.Module):
    def __init__(self, width, heads, layers, classes, p, activation="relu", norm_first=False):
        super().__init__()
        self.layers = nn.Sequential()
        for _ in range(layers):
            self.layers.append(
                nn.TransformerEncoderLayer(
                    width, heads, 2 * width, p, activation, batch_first=True, norm_first=norm_first
                )
            )
        self.out = nn.Linear(width, classes)

    def forward(self, x):
        return self.out(self.layers(x)[:, 0])


class Text(nn.Module):
    """DistilBERT. Its token ids come from the input's magnitudes."""

    def __init__(self, **sizes):
        super().__init__()
        import transformers

        config = transformers.DistilBertConfig(**sizes)
        self.net = transformers.DistilBertForSequenceClassification(config)

    def forward(self, x):
        return self.net((x.abs() * 1000).long()).logits
