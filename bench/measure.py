"""Clocks, peak memory, and the check that a contestant computes the right thing."""

import ctypes
import functools
import math
import re
import time
from pathlib import Path

import torch


class CudaClock:
    """Seconds between CUDA events, as a timer for pytest-benchmark."""

    __name__ = "cuda_events"

    def __init__(self):
        self.last, self.total = None, 0.0

    def __call__(self):
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        event.synchronize()
        if self.last is not None:
            self.total += self.last.elapsed_time(event) / 1e3
        self.last = event
        return self.total


def seconds_of(call, device):
    """How long the call and the work that it queues take, and its result."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    result = call()
    synchronize()
    return time.perf_counter() - start, result


@functools.cache
def _larger_than_l2():
    return torch.empty(256 << 20, dtype=torch.uint8, device="cuda")


def flush_l2():
    _larger_than_l2().zero_()


def _resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def with_peak_bytes(call, x):
    """The call's result, and the most memory that it held above what was in use before."""
    if x.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return call(x), torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _resident("VmRSS")
    return call(x), _resident("VmHWM") - before


def assert_same_statistics(got, truth, samples, true_samples):
    """Two runs with different masks agree to within their Monte Carlo error.

    The bounds are wide enough for ten samples of one row. They catch a wrong rate or scale, and
    samples that share a mask.
    """
    assert got.mean.shape == truth.mean.shape
    variance = truth.std.double().square().sum()
    assert 0.1 < got.std.double().square().sum() / variance < 4, "the spread is wrong"
    noise = variance * (1 / samples + 1 / true_samples)
    assert (got.mean - truth.mean).double().square().sum() / noise < 8, "the mean is wrong"
    torch.testing.assert_close(got.optimistic + got.pessimistic, 2 * got.mean, rtol=1e-3, atol=1e-3)


def assert_like_draws(got, draws, samples):
    """E and σ agree with those of `draws`, within six standard errors."""
    assert got.mean.shape == draws.shape[1:], "its shape is wrong"
    draws, count = draws.double(), len(draws)
    squares = (draws - draws.mean(0)).square().flatten(1).sum(1) * count / (count - 1)
    variance, noise = float(squares.mean()), 1 / samples + 1 / count
    ratio = float(got.std.double().square().sum()) * samples / (samples - 1) / variance
    slack = math.exp(0.1 + 6 * float(squares.std()) / variance * math.sqrt(noise))
    assert 1 / slack < ratio < slack, f"its σ is {math.sqrt(ratio):.2f} of a plain loop's"
    error = float((got.mean.to(draws) - draws.mean(0)).square().sum()) / (variance * noise)
    assert error < 6**2, "its mean is wrong"
