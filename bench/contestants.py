"""The ways to compute a workload. Each turns a module in eval mode into a function of x."""

import copy

import pytest
import torch
from torch import nn

import mcdrop
from mcdrop.baseline import BatchedHead


def fused(module, work):
    return mcdrop.FusedMCHead(module, output=work.output, samples=work.samples)


def batched(module, work):
    return work.batched(module)


def summary_for(work):
    """From samples of a module's output to a prediction."""
    head = BatchedHead(nn.Sequential(nn.Dropout()), work.output, work.samples)
    return lambda draws: head.summarise(head.activate(draws))


def compiled(function, mode=None):
    run = torch.compile(function, dynamic=False, mode=mode)

    def call(x):
        torch.compiler.cudagraph_mark_step_begin()
        return run(x)

    return call if mode else run


def looped(module, work):
    summarise, model = summary_for(work), copy.deepcopy(module)
    for layer in model.modules():
        layer.training = isinstance(layer, nn.Dropout)
    return lambda x: summarise(torch.stack([model(x) for _ in range(work.samples)]))


def baal(module, work):
    dropout = pytest.importorskip("baal.bayesian.dropout")
    caching = pytest.importorskip("baal.bayesian.caching_utils")
    summarise = summary_for(work)
    model = caching.MCCachingModule(dropout.MCDropoutModule(copy.deepcopy(module))).eval()
    caches = [layer for layer in model.modules() if isinstance(layer, caching.LRUCacheModule)]

    def predict(x):
        for cache in caches:  # or it would hold the prefix from the last timed call
            cache._memory_input = None
        return summarise(torch.stack([model(x) for _ in range(work.samples)]))

    return predict


def torch_uncertainty(module, work):
    methods, summarise = pytest.importorskip("torch_uncertainty.methods"), summary_for(work)
    model = methods.mc_dropout(copy.deepcopy(module), num_estimators=work.samples).eval()
    return lambda x: summarise(model(x).unflatten(0, (work.samples, -1)))


class Logits(nn.Module):
    """What `head(x)` returns, from batched PyTorch. Only the mean is computed."""

    def __init__(self, head):
        super().__init__()
        self.head = head

    def forward(self, x):
        mean = self.head.sample(x).mean(0)
        return {"softmax": torch.log, "sigmoid": torch.logit}.get(self.head.output, torch.clone)(
            mean
        )


def in_a_model(module, work):
    model = nn.Sequential(fused(module, work)).eval()
    return lambda x: mcdrop.predict(model, x)


# These return a prediction, but for the plain pass.
PREDICTORS = {
    "mcdrop": lambda module, work: work.predictor(module),
    "mcdrop.predict": in_a_model,
    "batched": batched,
    "compiled": lambda module, work: compiled(batched(module, work)),
    "graphed": lambda module, work: compiled(batched(module, work), "reduce-overhead"),
    "autotuned": lambda module, work: compiled(batched(module, work), "max-autotune"),
    "loop": looped,
    "baal": baal,
    "torch-uncertainty": torch_uncertainty,
}
CONTESTANTS = PREDICTORS | {
    "plain": lambda module, work: module,
    "mcdrop forward": fused,
    "batched forward": lambda module, work: Logits(batched(module, work)),
    "compiled forward": lambda module, work: compiled(Logits(batched(module, work))),
    "mcdrop sample": lambda module, work: fused(module, work).sample,
    "batched sample": lambda module, work: batched(module, work).sample,
    "compiled sample": lambda module, work: compiled(batched(module, work).sample),
}
