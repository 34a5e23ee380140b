"""What is learnt by trials when a module first takes a new course. Each trial is undone."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core import private
from ..core.layout import Layout
from ..core.masks import Masks
from ..core.meaning import result_dtype
from ..graph import functions
from ..graph.call import LITERALS
from ..graph.graph import Graph, with_rate
from ..run.replay import Replay
from .draws import Draws
from .flags import Switch
from .generators import generators_of, rewound, torch_generators
from .outputs import Choice, at
from .passes import ModuleCall, Pass
from .trace import Trace, Tracer

_SCRIPTED_DROPOUTS = [
    f"aten::{kind}dropout{end}" for kind in ("", "feature_", "alpha_") for end in ("", "_")
]
CHECK_RATE = 0.5
"""High enough that every dropout shows in one sample."""


class Finding(NamedTuple):
    obstacle: str = ""
    """Why the module has to run once for each sample, if it has to."""
    generators: tuple[int, ...] = ()
    owners: Sequence[str] = ()
    """For each event, the module that it belongs to."""
    is_conclusive: bool = True
    """False if there were no numbers to check, or the input was such that dropout had no effect."""


def name_of(module: nn.Module | None, root: nn.Module) -> str:
    return next((name for name, one in root.named_modules() if one is module), "")


def label_of(module: nn.Module | None, root: nn.Module) -> str:
    return _label(module, name_of(module, root))


def _label(module: nn.Module | None, name: str) -> str:
    return type(module).__name__ + (f" '{name}'" if name else "")


def check_scripts(call: ModuleCall, thoroughly: bool) -> None:
    for module in call.state.modules.values():
        if not isinstance(module, torch.jit.ScriptModule):
            continue
        if getattr(module, "training", False):
            raise RuntimeError(
                f"{module.original_name} is scripted, and in train mode; call .eval() first"
            )
        if not thoroughly or not hasattr(module, "forward"):
            continue
        graph: Any = module.inlined_graph  # torch's stub lacks findAllNodes
        if any(map(graph.findAllNodes, _SCRIPTED_DROPOUTS)):
            raise TypeError(
                f"{module.original_name} is scripted, so its dropout cannot be sampled; wrap the "
                "module as it was before torch.jit"
            )


def _weights_used(trace: Trace) -> list[int | None]:
    layers = [event for event in trace.events if event.name in functions.WEIGHT_LAYERS]
    return [trace.outside.get(event.inputs[1]) for event in layers]


def may_stop_early(call: ModuleCall) -> bool:
    args, kwargs = call.arguments
    options = [*args[1:], *kwargs.values()]
    return bool(args and options) and all(type(one) in LITERALS for one in options)


def stops_early(call: ModuleCall, trace: Trace, new_tracer: Callable[[], Tracer]) -> bool:
    """Whether the arguments ask for features, as timm's `pre_logits=True` does."""
    used = _weights_used(trace)
    weights = [x for x in call.state.held.values() if isinstance(x, nn.Parameter) and x.dim() > 1]
    if all(id(call.replacements.get(id(x), x)) in trace.outside.values() for x in weights):
        return False
    try:
        usual = _weights_used(call.run(new_tracer, first_only=True).mode.trace)
    except Exception:  # the other arguments are required, so this call is the usual one
        return False
    finally:
        call.state.restore()
    return len(used) < len(usual) and used == usual[: len(used)]


def replayed_sample(graph: Graph, constants: Sequence[Any]) -> list[Tensor]:
    replay = Replay(with_rate(graph, CHECK_RATE))
    with torch.no_grad():
        return replay.draw(replay.start(constants), _check_masks(), range(1))


def _check_masks() -> Masks:
    return Masks(torch.zeros((), dtype=torch.int64, device="cpu"))


def _is_same_sample(replayed: Tensor, real: Tensor, plain: Tensor) -> bool:
    """To half the digits of what dropout has changed, or to some roundings of a typical value.

    The largest value would be no measure: a masked logit can be -1e9.
    """
    if replayed.shape != real.shape or not real.numel():
        return replayed.shape == real.shape
    eps = torch.finfo(real.dtype).eps
    real, replayed = (x.to(result_dtype(x.dtype)) for x in (real, replayed))
    rounding = min(64 * eps, eps**0.5)
    effect, sizes = (x.nan_to_num(0, 0, 0).abs() for x in (real - plain, real))
    allowed = eps**0.5 * effect.max() + rounding * sizes.median()
    return torch.allclose(replayed, real, rtol=rounding, atol=float(allowed), equal_nan=True)


def check_without_values(tracer: Tracer) -> Finding:
    """Under a transform, or while torch compiles. A fake call has knowledge of its own."""
    causes = [
        tracer.recorder.obstacle if tracer.recorder else "",
        tracer.other_random and f"it draws with `{tracer.other_random}`",
        "a script or an extension may act on its samples" * tracer.has_hidden_step,
    ]
    return Finding(next(filter(None, causes), ""), is_conclusive=private.is_faking())


def check(
    call: ModuleCall,
    done: Pass[Tracer],
    new_tracer: Callable[[Draws], Tracer],
    is_on: Callable[[Switch], bool],
    layouts: Sequence[Layout],
    choices: Sequence[Choice],
    replayed: list[Tensor] | None,
) -> Finding:
    """Runs one sample for real, and compares it with the same sample of the recording, if any.

    That shows whatever the recorder cannot see: a script, an extension, or another generator.
    """
    draws = Draws(_check_masks(), layouts, None if replayed is None else CHECK_RATE)
    generators = generators_of(call.state.generators)
    try:
        with rewound(generators) as moved:
            trial = call.run(lambda: new_tracer(draws), is_on)
        sampled = [at(trial.output, choice.path) for choice in choices]
        for tensor in sampled:  # as in the real pass: it is an event if a view has written to it
            trial.mode.value_of(tensor)
        sampled = [tensor.detach().clone() for tensor in sampled]
    finally:
        call.state.restore()
    trace, recorder = trial.mode.trace, done.mode.recorder
    trace.reads = trial.reads
    labels = {one: _label(one, name) for name, one in call.module.named_modules()}
    owners = [labels.get(own[0], "") if own else "" for own in trace.owners]
    with_torch = *moved, *(len(generators) + i for i in range(len(torch_generators(call.device))))

    if name := done.mode.other_random or trial.mode.other_random:
        return Finding(f"it draws with `{name}`", with_torch)
    if moved:
        return Finding(
            "it draws from a generator of Python's, of numpy's or of its own", tuple(moved)
        )
    if recorder is None or replayed is None:
        return Finding(recorder.obstacle if recorder else "")
    plain = [at(done.output, choice.path).detach() for choice in choices]
    is_same = trace.outline() == done.mode.trace.outline() and all(
        map(_is_same_sample, [ours[0] for ours in replayed], sampled, plain)
    )
    if not is_same:
        cause = "a script, an extension or a generator that mcdrop cannot see acts on its samples"
        return Finding(cause, with_torch)
    shows = any(bool((a - b).nan_to_num(0).any()) for a, b in zip(sampled, plain))
    return Finding(owners=owners, is_conclusive=shows or not trace.sites())
