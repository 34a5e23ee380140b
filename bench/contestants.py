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
    return BatchedHead(module, work.output, work.samples).eval()


def compiled(function, mode=None):
    run = torch.compile(function, dynamic=False, mode=mode)

    def call(x):
        torch.compiler.cudagraph_mark_step_begin()
        return run(x)

    return call if mode else run


def looped(module, work):
    summary, sampling = batched(module, work), copy.deepcopy(module).train()
    return lambda x: summary.summarise(
        summary.activate(torch.stack([sampling(x) for _ in range(work.samples)]))
    )


def baal(module, work):
    dropout = pytest.importorskip("baal.bayesian.dropout")
    caching = pytest.importorskip("baal.bayesian.caching_utils")
    summary = batched(module, work)
    model = caching.MCCachingModule(dropout.MCDropoutModule(copy.deepcopy(module))).eval()

    def predict(x):
        model(x[:1] + 1)  # or its cache would hold the prefix from the last timed call
        draws = torch.stack([model(x) for _ in range(work.samples)])
        return summary.summarise(summary.activate(draws))

    return predict


def torch_uncertainty(module, work):
    methods = pytest.importorskip("torch_uncertainty.methods")
    summary = batched(module, work)
    model = methods.mc_dropout(copy.deepcopy(module), num_estimators=work.samples).eval()
    return lambda x: summary.summarise(summary.activate(model(x).unflatten(0, (work.samples, -1))))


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
    "mcdrop": lambda module, work: fused(module, work).predict,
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
