"""A workload that is built once, and its contestants, each checked before it is timed."""

import dataclasses
import functools
from collections.abc import Callable

import contestants
import network_contestants
import pytest
import torch
from measure import assert_like_draws, assert_same_statistics, seconds_of, with_peak_bytes
from network_contestants import DRAWS, OPPONENTS, dropping, in_a_loop, one_sample
from torch import nn

TRUE_SAMPLES = 300
# No compiler makes up for more, and compiling is most of a run's time.
MOST_COMPILED_GAIN = 4
WRAPPED = ("mcdrop", "MCDropout", "head(x)", "mcdrop.predict", "predict_dataset")


@dataclasses.dataclass
class Entry:
    call: Callable
    seconds: float
    """A guess at one call's time, to choose the number of rounds."""
    facts: dict


class Arena:
    def __init__(self, work, dtype, device, tf32):
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
        # Freezing folds the weights into a graph, which must then never serve another module.
        torch.compiler.reset()
        module, x = work.build()
        self.work, self.module = work, module.to(device, dtype).eval()
        self.x = x.to(device, dtype if x.is_floating_point() else None)
        self.entries = {}
        self.left_out = {}
        """The opponents that take no part, each with the reason."""

    def entry(self, name):
        if name not in self.entries and name not in self.left_out:
            self.enter(name)
        if name in self.left_out:
            pytest.skip(f"{name} is left out: {self.left_out[name]}")
        return self.entries[name]

    def measured(self, call):
        """One call's seconds, peak bytes and result."""
        (seconds, result), peak = with_peak_bytes(
            lambda x: seconds_of(lambda: call(x), x.device), self.x
        )
        return seconds, peak, result


class HeadArena(Arena):
    def facts(self):
        return vars(self.work)

    @functools.cached_property
    def truth(self):
        return self.work.predictor(self.module)(self.x, samples=TRUE_SAMPLES, seed=0)

    def enter(self, name):
        call = contestants.CONTESTANTS[name](self.module, self.work)
        if name.split()[0] in ("compiled", "graphed", "autotuned"):
            for _ in range(3 if self.x.is_cuda else 1):
                call(self.x)
        seconds, peak, result = self.measured(call)
        if self.x.is_cuda:  # where a first call also loads its kernels
            seconds, result = seconds_of(lambda: call(self.x), self.x.device)
        if name in contestants.PREDICTORS:
            assert_same_statistics(result, self.truth, self.work.samples, TRUE_SAMPLES)
        elif name.endswith("sample"):
            assert not torch.equal(result[0], result[1])
        self.entries[name] = Entry(call, seconds, {"peak_bytes": peak})


class NetworkArena(Arena):
    def facts(self):
        return self.work.facts() | {"left_out": self.left_out}

    @functools.cached_property
    def truth(self):
        """Draws with torch's own dropout. A small output needs many, to pin its spread down."""
        sample = one_sample(dropping(self.module, fast=False), self.work)
        seconds, first = seconds_of(lambda: sample(self.x), self.x.device)
        count = min(TRUE_SAMPLES, int(0.3 / seconds)) if first.numel() < 1000 else 0
        return in_a_loop(sample, self.x, max(count, self.work.samples))

    def enter(self, name):
        if name not in OPPONENTS:
            self._enter(name)
        elif self._is_hopeless(name):
            self.left_out[name] = f"over {MOST_COMPILED_GAIN}× behind before compiling"
        else:
            try:
                self._enter(name)
            except AssertionError as error:
                self.left_out[name] = str(error).splitlines()[0]
            except RuntimeError as error:
                self.left_out[name] = f"it fails with `{str(error).splitlines()[0].split('. ')[0]}`"

    def _is_hopeless(self, name):
        eager = self.entries.get(name.removeprefix("compiled "))
        best = min((one.seconds for key, one in self.entries.items() if key in DRAWS), default=0)
        return eager is not None and eager.seconds > MOST_COMPILED_GAIN * best

    def _enter(self, name):
        if name == "vmap":
            self._check_inner_dropout(DRAWS[name])
        call = network_contestants.CONTESTANTS[name](self.module, self.work)
        first_seconds, first_peak, result = self.measured(call)
        seconds, peak = first_seconds, first_peak
        if name in WRAPPED:
            call(self.x)  # the second call still computes the plain pass
        if name in WRAPPED or name.startswith("compiled") or self.x.is_cuda:
            seconds, peak, result = self.measured(call)
        # A check that failed by chance would leave out the best opponent.
        if name != "head(x)" and not (name in DRAWS and self.work.has_heavy_tails):
            assert_like_draws(result, self.truth, self.work.samples)
        facts = {"first_seconds": first_seconds, "first_peak_bytes": first_peak, "peak_bytes": peak}
        self.entries[name] = Entry(call, seconds, facts)

    def _check_inner_dropout(self, draw):
        """That of attention and recurrent layers can be too small a part of σ to show in it."""
        model = dropping(self.module)
        for layer in model.modules():
            if isinstance(layer, nn.modules.dropout._DropoutNd):
                layer.eval()
        sample = one_sample(model, self.work)
        spreads = [one(sample, self.x[:2], 4).std(0).sum() for one in (draw, in_a_loop)]
        assert spreads[0] >= spreads[1] / 100, "its samples share the masks inside a layer"


class TaskArena(Arena):
    """For a task that brings its own contestants, and its own check."""

    def facts(self):
        return self.work.facts()

    def enter(self, name):
        call = self.work.contestant(name, self.module)
        seconds, peak, result = self.measured(call)
        facts = self.work.judge(result, self.module, self.x)
        self.entries[name] = Entry(call, seconds, {"peak_bytes": peak, **facts})
