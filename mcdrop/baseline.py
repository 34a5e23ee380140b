"""MC dropout as it is best written in plain PyTorch. Timings compare mcdrop with this."""

import math
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from .prediction import Prediction
from .settings import z_of


class BatchedHead(nn.Module):
    """Runs a Sequential's prefix once, and then all samples as one batch.

    It gives E, σ and both bounds, but no entropies. Classes are on axis 1 of the output.
    """

    def __init__(
        self, module: nn.Sequential, output: str, samples: int, confidence: float = 0.99
    ) -> None:
        super().__init__()
        first = [isinstance(layer, nn.Dropout) for layer in module].index(True)
        self.prefix, self.sampled = nn.Sequential(*module[:first]), nn.ModuleList(module[first:])
        self.output, self.samples = output, samples
        self.margin = z_of(confidence) / math.sqrt(samples)

    def sample(self, x: Tensor) -> Tensor:
        x = self.prefix(x)
        x = x.expand(self.samples, *x.shape)
        for layer in self.sampled:
            if not isinstance(layer, nn.Dropout):
                x = layer(x.flatten(0, 1)).unflatten(0, x.shape[:2])
            elif x.is_cpu:  # twice as fast there as torch's own dropout
                x = x * (torch.rand(x.shape) >= layer.p) / (1 - layer.p)
            else:
                x = functional.dropout(x, layer.p)
        return self.activate(x)

    def activate(self, logits: Tensor) -> Tensor:
        if self.output == "softmax":
            return logits.softmax(2, dtype=torch.float32)
        return logits.float().sigmoid() if self.output == "sigmoid" else logits.float()

    def summarise(self, draws: Tensor) -> Prediction:
        mean = draws.mean(0)
        # Over axis 0, this is several times as fast as torch.std on a CPU.
        std = (draws - mean).square().mean(0).sqrt() if draws.is_cpu else draws.std(0, correction=0)
        return Prediction(mean, std, mean + self.margin * std, mean - self.margin * std)

    def forward(self, x: Tensor) -> Prediction:
        return self.summarise(self.sample(x))


def milliseconds(call: Callable[[Tensor], object], x: Tensor) -> float:
    """The median time of the calls that fit in half a second, after one to warm up."""
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < 0.5:
        start = time.perf_counter()
        call(x)
        if x.is_cuda:
            torch.cuda.synchronize(x.device)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e3
