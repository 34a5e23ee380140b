"""Reads a chain straight from a module that is nothing but torch's own layers, with no pass."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..core import private
from ..core.layout import Layout
from ..core.meaning import Meaning, class_axis_of, output_of, softmax_axis
from ..graph.chain import ACTIVATIONS, GELUS, Chain, Step
from ..graph.graph import Graph, chain_graph
from ..run.casts import cast_weight
from .rates import NoDropoutError, sampling_rate

Entry = tuple[str, Any, int]
"""A step's name and value, and the axis of the units from the end. That is 0 if any will do."""
Source = tuple[Mapping[str, Tensor | None], str]
"""A layer's table of parameters or buffers, and a name in it."""
Reader = Callable[[Any, list[Entry], list[Source]], bool]
"""Appends a layer's entries and the sources of their tensors, or returns false."""

_NO_TENSOR = {"": None}, ""
_FORWARD = operator.attrgetter("forward")
_ENDINGS = ("softmax", "log_softmax", "sigmoid")


def _weight_and_bias(layer: nn.Module) -> list[Source]:
    return [(private.parameters_of(layer), "weight"), (private.parameters_of(layer), "bias")]


def read_linear(layer: Any, entries: list[Entry], sources: list[Source], axis: int = -1) -> bool:
    entries.append(("linear", 0.0, axis))
    sources += _weight_and_bias(layer)
    return True


def _read_convolution(layer: Any, entries: list[Entry], sources: list[Source]) -> bool:
    axes = len(layer.stride)
    return (
        layer.kernel_size == layer.stride == (1,) * axes
        and layer.groups == 1
        and layer.padding in ("same", "valid", (0,) * axes)
        and read_linear(layer, entries, sources, -1 - axes)
    )


def _read_batch_norm(layer: Any, entries: list[Entry], sources: list[Source]) -> bool:
    entries.append(("batch_norm", layer.eps, _BATCH_NORMS.get(type(layer), 0)))
    buffers = private.buffers_of(layer)
    sources += *_weight_and_bias(layer), (buffers, "running_mean"), (buffers, "running_var")
    return layer.running_mean is not None


def _read_layer_norm(layer: Any, entries: list[Entry], sources: list[Source]) -> bool:
    entries.append(("layer_norm", layer.eps, -1))
    sources += *_weight_and_bias(layer), _NO_TENSOR, _NO_TENSOR
    return len(layer.normalized_shape) == 1


def _read_gelu(layer: Any, entries: list[Entry], _: list[Source]) -> bool:
    entries.append((GELUS.get(layer.approximate, ""), 0.0, 0))
    return layer.approximate in GELUS


def _reader(name: str, attribute: str = "") -> Reader:
    def read(layer: Any, entries: list[Entry], _: list[Source]) -> bool:
        entries.append((name, getattr(layer, attribute) if attribute else 0.0, 0))
        return True

    return read


def _read_sequential(layer: Any, entries: list[Entry], sources: list[Source]) -> bool:
    return all([_read(child, entries, sources) for child in private.children_of(layer).values()])


_BATCH_NORMS = {nn.BatchNorm1d: 0, nn.BatchNorm2d: -3, nn.BatchNorm3d: -4}
_READERS: dict[type, tuple[Reader, Any]] = {}


def register(kind: type[nn.Module], reader: Reader) -> None:
    """The reader holds for as long as the class keeps this `forward`."""
    if kind.forward.__globals__["__name__"].partition(".")[0] in ("torch", "mcdrop"):
        _READERS[kind] = reader, kind.forward


def _register_torch_layers() -> None:
    readers: dict[Any, Reader] = {
        **{one.layer: _reader(name, one.parameter) for name, one in ACTIVATIONS.items()},
        **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), _read_convolution),
        **dict.fromkeys(_BATCH_NORMS, _read_batch_norm),
        nn.Sequential: _read_sequential,
        nn.Identity: lambda *_: True,
        nn.Linear: read_linear,
        nn.LayerNorm: _read_layer_norm,
        nn.GELU: _read_gelu,
        nn.Dropout: _reader("dropout", "p"),
        nn.Softmax: _reader("softmax", "dim"),
        nn.LogSoftmax: _reader("log_softmax", "dim"),
        nn.Sigmoid: _reader("sigmoid"),
    }
    for kind, reader in readers.items():
        register(kind, reader)


_register_torch_layers()


def _read(layer: Any, entries: list[Entry], sources: list[Source]) -> bool:
    kind = type(layer)
    known = _READERS.get(kind)
    return (
        known is not None
        and kind.forward is known[1]
        and "forward" not in layer.__dict__
        and not private.has_hooks(layer)
        and known[0](layer, entries, sources)
    )


def read(module: nn.Module) -> tuple[list[Entry], list[Source]] | None:
    """Its entries and their tensors, if nothing but torch's own code would run in a call."""
    entries: list[Entry] = []
    sources: list[Source] = []
    if any([len(hooks) > 0 for hooks in private.GLOBAL_HOOKS]) or not _read(
        module, entries, sources
    ):
        return None
    return (entries, sources) if all([name in table for table, name in sources]) else None


class Reading:
    """What `read` gives, with a test of whether it still holds that takes a fifth of the time."""

    def __init__(self, module: nn.Module, entries: list[Entry], sources: list[Source]) -> None:
        self.entries = tuple(entries)
        self._tables, self._names = [table for table, _ in sources], [name for _, name in sources]
        self._layers = list(module.modules())
        self._hooks = [
            *private.GLOBAL_HOOKS,
            *(x for one in self._layers for x in private.hooks_of(one)),
        ]
        self._kinds = list(map(type, self._layers))
        self._forwards = list(map(_FORWARD, self._kinds))
        self._live = [
            *map(vars, self._layers),
            *filter(None, map(private.children_of, self._layers)),
        ]
        self._seen = list(map(dict, self._live))

    def tensors(self) -> list[Any] | None:
        """The present ones, or None if the module has changed in any other way."""
        try:
            holds = (
                not any(self._hooks)
                and self._live == self._seen
                and list(map(type, self._layers)) == self._kinds
                and list(map(_FORWARD, self._kinds)) == self._forwards
            )
            return list(map(operator.getitem, self._tables, self._names)) if holds else None
        except (KeyError, RuntimeError, ValueError):  # deleted, or now an array with no truth value
            return None


class Direct(NamedTuple):
    graph: Graph
    chain: Chain
    meaning: Meaning
    """With the module's own ending, which the graph leaves to the kernel."""


def _steps(entries: tuple[Entry, ...], p: float | None) -> tuple[Step, ...]:
    named = [(name, value) for name, value, _ in entries]
    if p and not any(name == "dropout" and value for name, value in named):
        last = max(index for index, (name, _) in enumerate(named) if name == "linear")
        named.insert(last, ("dropout", p))
    steps, sites = list[Step](), 0
    for name, value in named:
        if name != "dropout":
            steps.append(Step(name, float(value)))
        elif rate := sampling_rate(value, p):
            steps.append(Step(name, rate, sites))
            sites += 1
    if p != 0 and not sites:
        raise NoDropoutError("its output")
    return tuple(steps)


@functools.lru_cache(maxsize=256)
def direct(
    entries: tuple[Entry, ...],
    present: tuple[bool, ...],
    rank: int | None,
    output: str | None,
    p: float | None,
    class_axis: int | None,
) -> Direct | None:
    """The graph for an input of that rank, or of any, if the entries form a chain."""
    ending, ending_axis = None, None
    if entries and entries[-1][0] in _ENDINGS:
        entries, (ending, ending_axis, _) = entries[:-1], entries[-1]
    names, axes = [name for name, _, _ in entries], {axis for _, _, axis in entries if axis}
    if "linear" not in names or len(axes) > 1 or any(name in _ENDINGS for name in names):
        return None
    (unit_axis,) = axes
    if "batch_norm" in names and rank not in (None, 1 - unit_axis):
        return None
    chain = Chain(_steps(entries, p), Layout(unit_axis=unit_axis))
    meaning = Meaning(output_of(output, ending), unit_axis, ending)
    if rank and rank >= -unit_axis and meaning.output == "softmax":
        own = softmax_axis(ending_axis, rank) if ending else None
        meaning = meaning._replace(axis=class_axis_of(class_axis, own, unit_axis, rank))
    return Direct(chain_graph(chain, present, meaning._replace(ending=None)), chain, meaning)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    if private.is_any_autocast_enabled() and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def constants_of(x: Tensor, entries: Sequence[Entry], tensors: list[Any]) -> list[Tensor]:
    """Those of the graph, in the dtypes that autocast gives the weight layers."""
    dtype = autocast_dtype(x.device) if private.is_any_autocast_enabled() else None
    if dtype is not None and x.is_floating_point() and x.dtype is not torch.float64:
        owners = Chain(tuple([Step(entry[0]) for entry in entries]), Layout()).owners()
        tensors = [
            cast_weight(tensor, dtype) if tensor is not None and owner == "linear" else tensor
            for tensor, owner in zip(tensors, owners)
        ]
        x = x.to(dtype)
    return [x, *[tensor for tensor in tensors if tensor is not None]]


def may_drop(module: nn.Module) -> bool:
    """Whether it is a layer of torch's with a dropout."""
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
        return bool(module.dropout)
    return isinstance(module, private.DROPOUT) and bool(module.p)


def looks_fusable(module: nn.Module) -> bool:
    """Judges by the layers from its first dropout to its last weight layer, in the order of their
    registration. Only a call can tell for certain.
    """
    layers = [one for one in module.modules() if may_drop(one) or not private.children_of(one)]
    weights = [i for i, one in enumerate(layers) if any(x.dim() > 1 for x in one.parameters(False))]
    if not weights:
        return False
    first = next((index for index, one in enumerate(layers) if may_drop(one)), weights[-1])
    entries = list[Entry]()
    for layer in [*layers[first : weights[-1] + 1], *filter(may_drop, layers)]:
        kind = next((base for base in type(layer).__mro__ if base in _READERS), None)
        if not isinstance(layer, nn.Flatten) and not (
            kind and _READERS[kind][0](layer, entries, [])
        ):
            return False
    axes = {axis for _, _, axis in entries if axis}
    return len(axes) <= 1 and not any(name in _ENDINGS for name, _, _ in entries)
