"""FusedMCHead: the module that users wrap around their own."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from . import kernel, ops
from .chain import Chain, Sampling
from .collector import active
from .prediction import Prediction
from .settings import NAMES, Settings, checked_integer, checked_samples
from .trace import Program, trace

_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


def _output_of(program: Program, settings: Settings) -> str:
    own = program.ending and program.ending.removeprefix("log_")
    if own and settings.output not in (None, own):
        raise ValueError(
            f"output is {settings.output!r}, but the module ends in {program.ending}; leave it out"
        )
    output = own or settings.output
    if output is None:
        raise ValueError(
            'output is required: "softmax" for one class out of several, "sigmoid" for independent '
            'labels, or "identity" for regression'
        )
    return output


def _class_axis(program: Program, settings: Settings, dimensions: int) -> int:
    axes = [] if settings.class_axis is None else [settings.class_axis]
    if program.ending in ("softmax", "log_softmax"):
        implicit = 0 if dimensions in (1, 3) else 1  # torch's rule for a softmax with no dim
        axes.append(implicit if program.ending_axis is None else program.ending_axis)
    for axis in axes:
        if not -dimensions <= axis < dimensions:
            raise ValueError(f"the class axis is {axis}, but the output has {dimensions} axes")
        if (axis - axes[-1]) % dimensions:
            raise ValueError(f"class_axis is {axis}, but the module's softmax is over {axes[-1]}")
    return axes[0] % dimensions - dimensions if axes else -1


def _seed_on(device: torch.device, seed: int | None) -> Tensor:
    """A tensor, so that a compiled or captured call still draws a new one each time."""
    if seed is None:
        return torch.randint(-(1 << 63), (1 << 63) - 1, (), device=device)
    seed = checked_integer("seed", seed, -(1 << 63), (1 << 64) - 1)
    return torch.full((), seed - (seed >= 1 << 63) * (1 << 64), dtype=torch.int64, device=device)


class FusedMCHead(nn.Module):
    """Samples a module's dropout in eval mode, in one fused kernel.

    Whatever comes before the first dropout runs once. In train mode the head is the module itself.
    Its `state_dict` is the module's own, and each keyword argument can be set later by name.

    Args:
        module: from one tensor to one tensor.
        output: "softmax", "sigmoid" or "identity", applied to each sample before the statistics.
            Required unless the module ends in a softmax, log-softmax or sigmoid.
        samples: T, at least 2.
        p: replaces every non-zero dropout rate while sampling. If there is none, it adds a dropout
            before the last Linear layer.
        confidence: the level of z in E ± zσ/√T.
        behavior: the score that `forward` returns: "mean", "optimistic" or "pessimistic".
        shared_masks: gives every row the same T masks.
        class_axis: the axis of the softmax, if not the last.
    """

    _module: nn.Module
    _settings: Settings
    _program: Program | None

    def __init__(
        self,
        module: nn.Module,
        *,
        output: str | None = None,
        samples: int = 100,
        p: float | None = None,
        confidence: float = 0.99,
        behavior: str = "mean",
        shared_masks: bool = False,
        class_axis: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"module is a {type(module).__name__}; expected an nn.Module")
        for child in module.modules():
            if isinstance(child, FusedMCHead | nn.DataParallel):
                raise TypeError(f"module holds a {type(child).__name__}; wrap what is inside that")
        # Sharing the module's own tables keeps its keys, and its weights live.
        vars(self).update({name: vars(module)[name] for name in _SHARED})
        vars(self).update(_module=module, training=module.training)
        self._configure(
            Settings(output, samples, p, confidence, behavior, shared_masks, class_axis)
        )

    def _configure(self, settings: Settings) -> None:
        program = trace(self._module, settings.p)
        _output_of(program, settings)
        vars(self).update(_settings=settings, _program=program)

    def _current_program(self) -> Program:
        program = self._program
        if program is None or program.watch.has_changed():
            program = vars(self)["_program"] = trace(self._module, self._settings.p)
        return program

    @property
    def fused(self) -> bool:
        """Whether every weight layer after the first dropout runs in the kernel."""
        names = [step.name for step in self._current_program().steps]
        return not kernel.chain_obstacle(len(names), names.count("linear"))

    def _prepare(
        self, x: Tensor, samples: int | None, seed: int | None, row_offset: int
    ) -> tuple[Tensor, Chain, Tensor, Sampling]:
        """Checks the arguments and runs the prefix."""
        if not isinstance(x, Tensor):
            raise TypeError(f"the head's input is a {type(x).__name__}; expected a tensor")
        settings, program = self._settings, self._current_program()
        samples = settings.samples if samples is None else checked_samples(samples)
        row_offset = checked_integer("row_offset", row_offset, 0, ops.ROW_LIMIT - 1)
        x, chain = program.run_prefix(self._module, x)
        device = x.device
        if (
            torch._C._is_any_autocast_enabled()
            and torch.is_autocast_enabled(device.type)
            and x.is_floating_point()
            and x.dtype is not torch.float64
        ):
            dtype = torch.get_autocast_dtype(device.type)
            x, chain = x.to(dtype), chain.to(dtype)
        sampling = Sampling(
            _output_of(program, settings),
            samples,
            row_offset,
            settings.shared_masks,
            settings.z,
            _class_axis(program, settings, x.dim()),
        )
        return x, chain, _seed_on(device, seed), sampling

    def predict(
        self, x: Tensor, *, samples: int | None = None, seed: int | None = None, row_offset: int = 0
    ) -> Prediction:
        """The statistics of T samples, in either mode.

        Without a `seed`, torch's generator gives a new one. Row i gets the masks of row
        `row_offset + i`, so a data set's masks need not depend on how it is cut into batches.
        """
        return Prediction(*ops.run(*self._prepare(x, samples, seed, row_offset), False))

    def sample(
        self, x: Tensor, *, samples: int | None = None, seed: int | None = None, row_offset: int = 0
    ) -> Tensor:
        """The T outputs themselves, `[T, *shape]`, from the same masks as `predict`."""
        return ops.run(*self._prepare(x, samples, seed, row_offset), True)[0]

    def forward(self, x: Tensor) -> Tensor:
        """In eval mode, the chosen score with the dtype and meaning of the module's output."""
        if self.training:
            own: Tensor = self._module(x)
            return own
        collector = active.collector
        call = (
            (collector.samples, collector.seed, collector.row_offset)
            if collector
            else (None, None, 0)
        )
        x, chain, seed, sampling = self._prepare(x, *call)
        prediction = Prediction(*ops.run(x, chain, seed, sampling, False))
        score: Tensor = getattr(prediction, self._settings.behavior)
        if collector:
            collector.predictions.append(prediction)
        if sampling.output == "identity":
            # A copy, since the caller may go on in place.
            return score.to(x.dtype, copy=True)
        limits = torch.finfo(score.dtype)
        score = score.clamp(limits.tiny, 1 - limits.eps / 2)
        if self._program and self._program.ending not in ("softmax", "sigmoid"):
            score = score.log() if sampling.output == "softmax" else score.logit()
        return score.to(x.dtype)

    def train(self, mode: bool = True) -> "FusedMCHead":
        self._module.train(mode)
        self.training = mode
        return self

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self._settings, name)!r}" for name in NAMES)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
        return getattr(self._settings if name in NAMES else self._module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in NAMES and not isinstance(value, nn.Module):
            self._configure(dataclasses.replace(self._settings, **{name: value}))
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # The program refers to this head's own modules, so a copy traces again.
        return {**vars(self), "_compiled_call_impl": None, "_program": None}
