"""The ways to sample a whole network. Each turns a module in eval mode into a function of x."""

import copy
import math
from collections.abc import Mapping

import torch
from torch import nn
from torch.utils.data import DataLoader

import mcdrop
from mcdrop.baseline import BatchedHead, fast_dropout
from mcdrop.settings import z_of


class FastDropout(nn.Dropout):
    def forward(self, x):
        return fast_dropout(x, self.p) if self.training else x


def dropping(module, fast=True):
    """A copy on the same weights, in train mode but for its BatchNorms."""
    weights = {id(tensor): tensor for tensor in module.parameters()}
    model = copy.deepcopy(module, weights).train()
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            layer.eval()
        elif fast and type(layer) is nn.Dropout:
            layer.__class__ = FastDropout
    return model


def one_sample(model, work):
    def sample(x):
        scores = model(x)
        if isinstance(scores, Mapping):
            scores = scores["logits" if "logits" in scores else "out"]
        return scores.softmax(work.class_axis) if work.output == "softmax" else scores

    return sample


# From the function for one sample to all T of them.


def in_a_loop(sample, x, samples):
    return torch.stack([sample(x) for _ in range(samples)])


def in_a_batch(sample, x, samples):
    return sample(x.expand(samples, *x.shape).flatten(0, 1)).unflatten(0, (samples, -1))


def in_vmap(sample, x, samples):
    each = torch.vmap(lambda _: sample(x), randomness="different")
    return each(torch.empty(samples, device=x.device))


DRAWS = {"loop": in_a_loop, "batch": in_a_batch, "vmap": in_vmap}


def opponent(draw, prepare=lambda sample: sample):
    def enter(module, work):
        sample = prepare(one_sample(dropping(module), work))
        summarise = BatchedHead(nn.Sequential(nn.Dropout()), work.output, work.samples).summarise
        return lambda x: summarise(draw(sample, x, work.samples))

    return enter


def compiled(function):
    return torch.compile(function, dynamic=False)


def streaming_loop(module, work):
    """Holds no more than one sample, by Welford's updates."""
    sample = one_sample(dropping(module), work)

    def predict(x):
        mean = sample(x)
        squares = torch.zeros_like(mean)
        for count in range(2, work.samples + 1):
            deviation = sample(x).sub_(mean)
            mean.add_(deviation, alpha=1 / count)
            squares.addcmul_(deviation, deviation, value=1 - 1 / count)
        std = (squares / work.samples).sqrt()
        margin = z_of(0.99) / math.sqrt(work.samples) * std
        return mcdrop.Prediction(mean, std, mean + margin, mean - margin)

    return predict


def head(module, work, kind=mcdrop.FusedMCHead, times=1):
    return kind(module, output=work.output, samples=times * work.samples)


def through_predict(module, work):
    model = nn.Sequential(head(module, work)).eval()
    return lambda x: mcdrop.predict(model, x)


def through_predict_dataset(module, work):
    model = head(module, work)
    return lambda x: mcdrop.predict_dataset(model, DataLoader(x, len(x)), progress=False)


OPPONENTS = {name: opponent(draw) for name, draw in DRAWS.items()} | {
    "compiled loop": opponent(in_a_loop, compiled),
    "compiled batch": lambda module, work: compiled(opponent(in_a_batch)(module, work)),
}
CONTESTANTS = OPPONENTS | {
    "mcdrop": lambda module, work: head(module, work).predict,
    "MCDropout": lambda module, work: head(module, work, mcdrop.MCDropout).predict,
    "mcdrop at 10 T": lambda module, work: head(module, work, times=10).predict,
    "streaming loop": streaming_loop,
    "head(x)": head,
    "mcdrop.predict": through_predict,
    "predict_dataset": through_predict_dataset,
}
