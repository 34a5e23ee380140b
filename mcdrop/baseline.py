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


def fast_dropout(x: Tensor, p: float) -> Tensor:
    """On a CPU this is twice as fast as torch's own."""
    return x * (torch.rand(x.shape) >= p) / (1 - p) if x.is_cpu else functional.dropout(x, p)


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
            if isinstance(layer, nn.Dropout):
                x = fast_dropout(x, layer.p)
            else:
                x = layer(x.flatten(0, 1)).unflatten(0, x.shape[:2])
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


def _seconds(call: Callable[[Tensor], object], x: Tensor, before: Callable[[], object]) -> float:
    """From an idle device to an idle device, so the host's work counts too."""
    before()
    if x.is_cuda:
        torch.cuda.synchronize(x.device)
    start = time.perf_counter()
    call(x)
    if x.is_cuda:
        torch.cuda.synchronize(x.device)
    return time.perf_counter() - start


def timings(
    call: Callable[[Tensor], object],
    x: Tensor,
    seconds: float,
    before: Callable[[], object] = lambda: None,
) -> list[float]:
    """The milliseconds of the calls that fit in `seconds`, after one to warm up.

    On a CPU a first call that takes all that time is the only one. `before` is not timed.
    """
    first = _seconds(call, x, before)
    if x.is_cpu and first > seconds > 0:
        return [first * 1e3]
    times, end = list[float](), time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        times.append(_seconds(call, x, before) * 1e3)
    return times


def milliseconds(call: Callable[[Tensor], object], x: Tensor) -> float:
    """The median time of the calls that fit in half a second."""
    return statistics.median(timings(call, x, 0.5))
