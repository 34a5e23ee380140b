"""Runs a module on torch.fx proxies, down to torch's functions.

fx's own tracer patches nn.Module for the whole process while it runs. This works on a private copy
of the module tree instead, so it is safe beside other threads and can be repeated in a call.
"""

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.proxy import GraphAppendingTracer

from .guards import Switch, names_in
from .nodes import IN_PLACE_OPERATORS
from .twin import Twins, is_sealed, make_twin

_BATCH_NORMS = (nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward)


class Unfusable(Exception):
    """Says why a module is not a prefix and a chain."""


class _Proxy(fx.Proxy):
    """Keeps `x += y` in place, which fx's own proxy does not."""

    def _update(self, function: Callable[..., Any], other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self, other), {})


for _name in IN_PLACE_OPERATORS:
    setattr(
        _Proxy, f"__{_name}__", functools.partialmethod(_Proxy._update, getattr(operator, _name))
    )


def _forward(module: nn.Module, twin: Any, *args: Any, **kwargs: Any) -> Any:
    if is_sealed(module):
        raise TypeError("it is scripted or compiled, or its forward was replaced")
    if type(module).forward in _BATCH_NORMS and module.running_mean is not None:
        tensors = twin.running_mean, twin.running_var, twin.weight, twin.bias
        return nn.functional.batch_norm(args[0], *tensors, eps=twin.eps)
    names = names_in(module)
    if "is_tensor" in names or {"isinstance", "Tensor"} <= names:
        raise TypeError("it asks whether a value is a tensor")
    return twin.forward(*args, **kwargs)


@dataclasses.dataclass
class Visit:
    """One call of a submodule."""

    module: nn.Module
    nodes: range
    """The positions of the nodes that it made."""
    failure: Exception | None
    gave_tensor: bool


class Recording(GraphAppendingTracer):
    """The graph of `(module, x, constants) -> module(x)`.

    It fetches every weight from `module` as it runs, and calls the `opaque` submodules whole. If a
    submodule cannot be traced, its visit says so and the graph is good for inspection only.
    """

    def __init__(
        self,
        module: nn.Module,
        flags: Callable[[nn.Module], Any],
        opaque: Collection[nn.Module],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        """`flags` gives each module's `training`, and the last two follow `x` in the call."""
        super().__init__(fx.Graph())
        self.visits: list[Visit] = []
        self.constants: list[Tensor] = []
        self._opaque = opaque
        self._names = {child: name for name, child in module.named_modules()}
        self._current = module
        root, x, self._constants = (
            self.create_proxy("placeholder", name, (), {}) for name in ("root", "x", "constants")
        )
        twins = Twins()
        twin = make_twin(module, twins)
        for original, copied in twins.items():
            vars(copied)["training"] = flags(original)
        self._connect(module, root, twins)
        self.lookups = list(self.graph.nodes)[3:]
        self.input = x.node
        try:
            output = self.create_arg(_forward(module, twin, x, *args, **kwargs or {}))
        except Exception as error:  # a forward can answer a proxy with any exception
            raise Unfusable(
                f"the forward of {type(module).__name__} cannot be traced ({error})"
            ) from error
        self.create_node("output", "output", (output,), {})

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def describe(self, module: nn.Module) -> str:
        name = self._names[module]
        return type(module).__name__ + (f" '{name}'" if name else "")

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["owner"] = self._current
        return node

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Switch):
            raise TypeError("it hands on its `training` flag, which switches more than dropout")
        if isinstance(a, Tensor):
            self.constants.append(a)
            a = self._constants[len(self.constants) - 1]  # type: ignore[index]
        return super().create_arg(a)

    def _connect(self, module: nn.Module, live: Any, twins: Twins) -> None:
        """Points the twin's tensors and calls at `live`, the proxy for the module."""
        twin = twins.pop(module)
        state = vars(twin)
        for name, value in () if is_sealed(module) else state.items():
            if name in ("_parameters", "_buffers"):
                store = getattr(live, name)
                state[name] = {
                    key: None if held is None else store[key] for key, held in value.items()
                }
            elif isinstance(value, Tensor):
                state[name] = self.create_proxy("call_function", getattr, (live, name), {})
            elif type(value) in (list, dict):
                state[name] = copy.copy(value)
        # nn.Module.__call__ hands over to this, ahead of all hooks.
        state["_compiled_call_impl"] = self._interceptor(module, twin, live)
        children = live._modules
        for name, child in module._modules.items():
            if child is not None and child in twins:
                self._connect(child, children[name], twins)

    def _interceptor(self, module: nn.Module, twin: nn.Module, live: Any) -> Callable[..., Any]:
        def call_whole(*args: Any, **kwargs: Any) -> Any:
            return self.create_proxy("call_method", "__call__", (live, *args), kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            outer, self._current = self._current, module
            first, failure = len(self.graph.nodes), None
            try:
                if module in self._opaque:
                    result = call_whole(*args, **kwargs)
                else:
                    result = _forward(module, twin, *args, **kwargs)
            except Exception as error:  # a forward can answer a proxy with any exception
                result, failure = call_whole(*args, **kwargs), error
            finally:
                self._current = outer
            nodes = range(first, len(self.graph.nodes))
            self.visits.append(Visit(module, nodes, failure, isinstance(result, fx.Proxy)))
            return result

        return call
