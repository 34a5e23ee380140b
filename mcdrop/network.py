"""Samples any network in PyTorch: what precedes its first dropout once, the rest in chunks."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from . import moments
from .guards import Role, may_drop, role_of
from .masks import Masks
from .moments import Outcome, Sampling
from .replay import Replay
from .settings import NO_DROPOUT
from .sites import Sites, Survey
from .twin import Twins, check_sealed, make_twin
from .watch import has_hooks


def main_output(output: Any) -> Tensor:
    """The tensor to take statistics of."""
    if isinstance(output, Mapping):
        for key in ("logits", "out"):
            if isinstance(output.get(key), Tensor):
                output = output[key]
                break
    tensors = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
    if len(tensors) != 1 or not tensors[0].is_floating_point():
        raise TypeError(
            f"the module returns a {type(output).__name__} with {[t.dtype for t in tensors]}; "
            'expected one floating-point tensor, or a mapping with one under "logits" or "out"'
        )
    return tensors[0]


def weights_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


@dataclasses.dataclass
class Request:
    """A call, less its tensors: those of the arguments, and then `weights_of(module)`."""

    module: nn.Module
    safe_to_train: Collection[nn.Module]
    """Those whose flag is known to switch nothing but dropout."""
    p: float | None
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    """With an Ellipsis for each tensor."""
    autocast: torch.dtype | None


class Network:
    """A private copy of the module, set up for the passes of one call."""

    def __init__(
        self, request: Request, tensors: Sequence[Tensor], masks: Masks, replay: bool = True
    ) -> None:
        self._request, self._masks, self._tensors = request, masks, tensors
        self._replay = Replay() if replay else None
        self._added: int | None = None
        self.p = request.p
        """May change between draws."""
        module, twins = request.module, Twins()
        self._twin = make_twin(module, twins)
        own = weights_of(module)
        given = dict(zip(own, tensors[len(tensors) - len(own) :]))
        layers = [m for m in twins if isinstance(m, nn.Linear | nn.modules.conv._ConvNd)]
        self._open = _holders(module, set(layers[-1:] if request.p else ()).__contains__, {})
        self._holds = _holders(module, may_drop, {})
        for original, twin in twins.items():
            self._prepare(original, twin, twins, given)

    def _prepare(
        self, module: nn.Module, twin: nn.Module, twins: Twins, given: dict[Tensor, Tensor]
    ) -> None:
        state, role = vars(twin), Role(False, True)
        if "_orig_mod" in twin._modules:  # what torch.compile wraps
            state["_compiled_call_impl"] = twin._modules["_orig_mod"]
            return
        check_sealed(module)
        if isinstance(module, torch.jit.ScriptModule):
            if may_drop(module):
                raise TypeError(
                    f"{module.original_name} is scripted, so its dropout cannot be sampled; wrap "
                    "the module as it was before torch.jit"
                )
        else:
            role = Role(True, False) if module in self._request.safe_to_train else role_of(module)
            for store in ("_parameters", "_buffers"):
                state[store] = {name: given.get(held, held) for name, held in state[store].items()}
        state["training"] = role.training
        state["_compiled_call_impl"] = functools.partial(self._call, module, twin, role.forced)
        if (
            isinstance(module, nn.Sequential)
            and type(module).forward is nn.Sequential.forward
            and not self._is_whole(module)
        ):
            # A run of layers is remembered as one, without the values between them.
            runs = itertools.groupby(module._modules.values(), self._is_whole)
            parts = [
                (whole, tuple(twins[child] for child in run if child is not None))
                for whole, run in runs
            ]
            state.setdefault("forward", functools.partial(self._call_parts, parts))

    def _is_whole(self, module: Any) -> bool:
        return not (self._holds[module] or self._open[module])

    def _call(
        self, module: nn.Module, twin: nn.Module, forced: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        sites = self._sites
        outer, sites.forced = sites.forced, forced
        if self._replay is None or self._open[module]:
            result = twin._call_impl(*args, **kwargs)
        else:
            result = self._replay.call(
                sites, twin, self._is_whole(module), twin._call_impl, *args, **kwargs
            )
        sites.forced = outer
        if isinstance(sites, Survey) and sites.count and has_hooks(module):
            sites.can_batch = False  # a hook should see ordinary tensors
        return result

    def _call_parts(self, parts: list[tuple[bool, tuple[nn.Module, ...]]], input: Any) -> Any:
        for whole, layers in parts:
            run = functools.partial(functools.reduce, lambda x, layer: layer(x), layers)
            input = (
                self._replay.call(self._sites, layers, True, run, input)
                if whole and self._replay
                else run(input)
            )
        return input

    def _pass(self, sites: Sites) -> Any:
        self._sites, rest = sites, iter(self._tensors)
        # Copies, which the module may write to.
        args, kwargs = tree_map(
            lambda leaf: next(rest).clone() if leaf is ... else leaf, self._request.arguments
        )
        dtype = self._request.autocast
        with (
            torch.autocast(self._masks.seed.device.type, dtype)
            if dtype
            else contextlib.nullcontext(),
            sites,
        ):
            return self._twin(*args, **kwargs)

    def start(self, sampling: Sampling) -> Tensor:
        """Draws the first sample, and settles how the rest are drawn."""
        p = self.p
        survey = Survey(self._masks, p, None)
        output = self._pass(survey)
        self.ending, axis = survey.ending_of(main_output(output))
        usual_axis = survey.usual_axis
        if p and not survey.count and survey.layers:
            self._added = survey.layers - 1
            if self._replay:
                self._replay.forget(self._added)
                self._replay.rewind()
            survey = Survey(self._masks, p, self._added)
            output = self._pass(survey)
        if p != 0 and not survey.count:
            raise ValueError(NO_DROPOUT)
        first = main_output(output)
        self.sampling = sampling.settled(first.shape, usual_axis, self.ending, axis)
        kind = self.sampling.output or "identity"
        self.outcome = Outcome(kind, self.ending, first.dtype, first is output)
        self._survey, self._can_batch = survey, survey.can_batch
        return self._finish(first[None])

    def follow(self, other: "Network") -> None:
        """Takes over what another's first pass found, in place of making one."""
        self.ending, self.sampling = other.ending, other.sampling
        self._added, self._can_batch = other._added, other._can_batch

    @property
    def chunk_size(self) -> int:
        return (
            moments.chunk_size(self._survey.largest, self._masks.seed.device)
            if self._can_batch
            else 1
        )

    def _finish(self, outputs: Tensor) -> Tensor:
        if self.ending is None:
            return moments.activate(outputs, self.sampling)
        outputs = outputs.to(moments.result_dtype(outputs.dtype))
        return outputs.exp() if self.ending == "log_softmax" else outputs

    def _one(self, samples: range, index: Tensor | None = None) -> Tensor:
        if self._replay:
            self._replay.rewind()
        return main_output(self._pass(Sites(self._masks, self.p, self._added, samples, index)))

    def draw(self, samples: range) -> Tensor:
        """Takes a slower way where the network's code allows no faster one."""
        if self._can_batch and len(samples) > 1:
            indices = torch.arange(len(samples), device=self._masks.seed.device)
            try:
                return self._finish(
                    torch.vmap(functools.partial(self._one, samples), randomness="different")(
                        indices
                    )
                )
            except Exception:  # such as a branch on a value, or a write to a tensor of the prefix
                self._can_batch = False
        try:
            return self._finish(torch.stack([self._one(one) for one in moments.cut(samples, 1)]))
        except Exception:  # such as state that the skipped modules would have set
            if self._replay is None:
                raise
        self.close()
        return self.draw(samples)

    def summarise(self, first: Tensor, samples: int) -> list[Tensor]:
        """Draws the samples after the first."""
        rest = map(self.draw, moments.cut(range(1, samples), self.chunk_size))
        if self.p == 0:  # a batch could round otherwise than the first sample did
            rest = map(lambda _: first, range(1, samples))
        return moments.summarise(
            itertools.chain([first], rest), self.sampling._replace(samples=samples)
        )

    def close(self) -> None:
        """Frees the prefix now. The copy's cycles would keep it until the next collection."""
        if self._replay:
            self._replay.forget()
        self._replay = None


def _holders(
    module: nn.Module, test: Callable[[nn.Module], bool], found: dict[nn.Module, bool]
) -> dict[nn.Module, bool]:
    """For each module, whether it or one inside it passes the test."""
    found[module] = test(module)
    for child in module.children():
        found[module] |= (found if child in found else _holders(child, test, found))[child]
    return found


@contextlib.contextmanager
def opened(
    request: Request, tensors: Sequence[Tensor], masks: Masks, replay: bool = True
) -> Iterator[Network]:
    # Outside inference mode, tensors count the writes to them.
    with torch.inference_mode(False), torch.no_grad():
        network = Network(request, tensors, masks, replay)
        try:
            yield network
        finally:
            network.close()
            network._tensors = ()


def run(
    request: Request, tensors: Sequence[Tensor], masks: Masks, sampling: Sampling
) -> tuple[list[Tensor], Network]:
    """The fields of a prediction, or the draws alone."""
    with opened(request, tensors, masks) as network:
        return network.summarise(network.start(sampling), sampling.samples), network


def backward(
    request: Request,
    tensors: Sequence[Tensor],
    wanted: Sequence[int],
    masks: Masks,
    sampling: Sampling,
    results: Sequence[Tensor],
    grads: Sequence[Tensor],
) -> list[Tensor]:
    """The gradients of the tensors at the `wanted` places, recomputed from the seed."""

    def draw(samples: range, *varied: Tensor) -> Tensor:
        changed = dict(zip(wanted, varied))
        network = Network(request, [changed.get(i, t) for i, t in enumerate(tensors)], masks, False)
        network.follow(first)
        values = network.draw(samples)
        first._can_batch = network._can_batch
        return values

    with opened(request, tensors, masks, replay=False) as first:
        first.start(sampling)
        varied = [tensors[index] for index in wanted]
        return moments.gradients(draw, varied, first.chunk_size, first.sampling, results, grads)
