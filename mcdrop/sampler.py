"""MCDropout: the calls that users make, and the choice of how each is computed."""

import dataclasses
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from . import grid, kernel, network, network_ops, ops
from .collector import Collector, active
from .compiling import at_trace_time
from .masks import ROW_LIMIT, Masks
from .moments import Outcome, Sampling
from .network import Request
from .prediction import Prediction
from .program import Program
from .settings import NAMES, Settings, checked_integer, checked_samples, checked_seed
from .trace import Structure, trace
from .wrapper import Wrapper

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# An exported program may outlive its head.
_exported: list[Request] = []


def _seed_on(device: torch.device, seed: int | None) -> Tensor:
    """A tensor, so that a compiled or captured call still draws a new one each time."""
    if seed is None:
        return torch.randint(-(1 << 63), (1 << 63) - 1, (), device=device)
    return torch.full((), checked_seed(seed), dtype=torch.int64, device=device)


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def _arguments(x: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    return (() if x is None and kwargs and not args else (x, *args)), kwargs


class MCDropout(Wrapper):
    """Samples any module's dropout in eval mode, in PyTorch.

    Whatever comes before the first dropout runs once. In train mode this is the module itself.
    Its `state_dict` is the module's own, and each keyword argument can be set later by name.

    Args:
        module: gives one tensor, or a mapping with one under "logits" or "out".
        output: "softmax", "sigmoid" or "identity", applied to each sample before the statistics.
            Required unless the module ends in a softmax, log-softmax or sigmoid.
        samples: T, at least 2.
        p: replaces every non-zero dropout rate while sampling. If there is none, it adds a dropout
            before the last weight layer.
        confidence: the level of z in E ± zσ/√T.
        behavior: the score that `forward` returns: "mean", "optimistic" or "pessimistic".
        shared_masks: gives every row the same T masks.
        class_axis: the softmax's axis: by default the last after a Linear, 1 after a convolution.
    """

    _uses_kernel: ClassVar[bool] = False
    _settings: Settings
    _structure: Structure | None
    _warned: set[str]
    _compiled: list[Request]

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
        super().__init__(module)
        vars(self).update(_warned=set(), _compiled=[])
        self._configure(
            Settings(output, samples, p, confidence, behavior, shared_masks, class_axis)
        )

    def _configure(self, settings: Settings) -> None:
        structure = trace(self._module, settings)
        self._share_tables()
        vars(self).update(_settings=settings, _structure=structure)
        self._warn(structure.obstacle)

    @at_trace_time
    def _warn(self, obstacle: str) -> None:
        if obstacle and self._uses_kernel and obstacle not in self._warned:
            self._warned.add(obstacle)
            warnings.warn(
                f"mcdrop: this head is not fused, because {obstacle}. It runs in PyTorch, with the "
                "same statistics. mcdrop.MCDropout does that without a warning.",
                stacklevel=4,
            )

    @at_trace_time
    def _refresh(self) -> None:
        if self._structure is None or self._structure.watch.has_changed():
            self._configure(self._settings)

    def _current(self) -> Structure:
        self._refresh()
        assert self._structure is not None
        if torch.compiler.is_dynamo_compiling() and self._structure.program:
            self._structure.watch.guard()
        return self._structure

    @property
    def fused(self) -> bool:
        """Whether every weight layer after the first dropout runs in the kernel."""
        program = self._current().program
        if program is None or not self._uses_kernel:
            return False
        weight = next(self.parameters(), torch.empty(0))
        return not kernel.obstacle(program.text, weight.dtype, weight.device, 2)

    def _sampling(self, samples: int | None, draws: bool) -> Sampling:
        own = self._settings
        samples = own.samples if samples is None else checked_samples(samples)
        return Sampling(own.output, samples, own.shared_masks, own.z, own.class_axis, draws)

    def _masks(self, device: torch.device, seed: int | None, row_offset: int) -> Masks:
        row_offset = checked_integer("row_offset", row_offset, 0, ROW_LIMIT - 1)
        return Masks(_seed_on(device, seed), row_offset, self._settings.shared_masks)

    def _operands(self, program: Program, x: Any) -> tuple[Tensor, list[Tensor | None]]:
        """Runs the prefix, and gives the chain's input and tensors."""
        if not isinstance(x, Tensor):
            raise TypeError(f"the head's input is a {type(x).__name__}; expected a tensor")
        x, tensors = program.run_prefix(self._module, x)
        dtype = _autocast_dtype(x.device)
        if dtype is None or not x.is_floating_point() or x.dtype is torch.float64:
            return x, tensors
        cast = [
            t.to(dtype) if t is not None and owner == "linear" else t
            for t, owner in zip(tensors, program.owners)
        ]
        return x.to(dtype), cast

    def _request(self, skeleton: Arguments, autocast: torch.dtype | None) -> Request:
        return Request(
            self._module, self._current().safe_to_train, self._settings.p, skeleton, autocast
        )

    @at_trace_time
    def _lasting_key(self, skeleton: Arguments, autocast: torch.dtype | None, _: str) -> str:
        """The last argument is there for a compiled call to be guarded on."""
        request = self._request(skeleton, autocast)
        (_exported if torch.compiler.is_exporting() else self._compiled).append(request)
        return network_ops.register(request)

    def _split(self, arguments: Arguments) -> tuple[Arguments, list[Tensor]]:
        """The arguments with gaps, and the tensors that a network takes."""
        inputs = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
        if not inputs:
            raise TypeError("the module's arguments hold no tensor")
        return tree_map_only(Tensor, lambda _: ..., arguments), inputs + network.weights_of(
            self._module
        )

    def _run(
        self,
        arguments: Arguments,
        draws: bool,
        samples: int | None,
        seed: int | None,
        row_offset: int,
        collector: Collector | None = None,
    ) -> tuple[list[Tensor], Outcome]:
        """A collector with a grid gets all of its cells, and the last one is returned."""
        structure, sampling = self._current(), self._sampling(samples, draws)
        program = structure.program
        if program is not None and structure.is_usual(*arguments):
            x, tensors = self._operands(program, arguments[0][0])
            masks = self._masks(x.device, seed, row_offset)
            fused = self._uses_kernel
            if collector and collector.grid:
                results = grid.of_chain(
                    x, tensors, program.own_text, fused, masks, sampling, collector
                )
            else:
                results = ops.run(x, tensors, program.text, fused, masks, sampling)
            if fused and (obstacle := kernel.obstacle(program.text, x.dtype, x.device, x.dim())):
                self._warn(obstacle)
            return results, Outcome(program.output, program.ending, x.dtype, True)

        if structure.stops_early(*arguments):
            raise ValueError(
                "with these arguments the module stops before its last layer, so it gives no "
                "prediction; call it as usual for its features"
            )
        if program is not None:
            self._warn("it is called with other arguments than one tensor and the defaults")
        skeleton, given = self._split(arguments)
        masks, autocast = (
            self._masks(given[0].device, seed, row_offset),
            _autocast_dtype(given[0].device),
        )
        if torch.compiler.is_compiling():
            key = self._lasting_key(skeleton, autocast, self._settings.label)
            return network_ops.run(key, given, masks, sampling)
        request = self._request(skeleton, autocast)
        if collector and collector.grid:
            return grid.of_network(request, given, masks, sampling, collector)
        return network_ops.run(network_ops.register(request), given, masks, sampling)

    def predict(
        self,
        x: Any = None,
        *args: Any,
        samples: int | None = None,
        seed: int | None = None,
        row_offset: int = 0,
        **kwargs: Any,
    ) -> Prediction:
        """The statistics of T samples, in either mode. Other arguments go to the module.

        Without a `seed`, torch's generator gives a new one. Row i gets the masks of row
        `row_offset + i`, so a data set's masks need not depend on how it is cut into batches.
        """
        return Prediction(
            *self._run(_arguments(x, args, kwargs), False, samples, seed, row_offset)[0]
        )

    def sample(
        self,
        x: Any = None,
        *args: Any,
        samples: int | None = None,
        seed: int | None = None,
        row_offset: int = 0,
        **kwargs: Any,
    ) -> Tensor:
        """The T outputs themselves, `[T, *shape]`, from the same masks as `predict`."""
        return self._run(_arguments(x, args, kwargs), True, samples, seed, row_offset)[0][0]

    def forward(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        """In eval mode, the chosen score with the dtype and meaning of the module's output."""
        arguments = _arguments(x, args, kwargs)
        if self.training or ((args or kwargs) and self._current().stops_early(*arguments)):
            return self._module(*arguments[0], **kwargs)
        collector = active.collector
        if collector is None:
            results, outcome = self._run(arguments, False, None, None, 0)
        else:
            call = collector.samples, collector.seed, collector.row_offset
            results, outcome = self._run(arguments, False, *call, collector)
            if not collector.grid:
                collector.predictions.append(Prediction(*results))
        score = outcome.restore(getattr(Prediction(*results), self._settings.behavior))
        if outcome.is_bare:
            return score
        # Whatever else the module returns comes from one plain pass.
        plain = self._module(*arguments[0], **kwargs)
        main = network.main_output(plain)
        return tree_map_only(Tensor, lambda tensor: score if tensor is main else tensor, plain)

    def extra_repr(self) -> str:
        inner = f"{type(self._module).__name__}({self._module.extra_repr()})".removesuffix("()")
        return ", ".join([inner, self._settings.label, f"fused={self.fused}"])

    def __getattr__(self, name: str) -> Any:
        if name in NAMES and name not in self._modules:
            return getattr(self._settings, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in NAMES and not isinstance(value, nn.Module):
            self._configure(dataclasses.replace(self._settings, **{name: value}))
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # The structure refers to this head's own modules, so a copy traces again.
        return {**vars(self), "_compiled_call_impl": None, "_structure": None, "_compiled": []}
