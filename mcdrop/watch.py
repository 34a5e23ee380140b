"""Notices changes to whatever a trace took for granted. Tensors are not among those things."""

import copy
import operator
import types
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_BOOKKEEPING = vars(nn.Module()).keys() | {"_compiled_call_impl"}


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in HOOKS)


class Watch:
    """Follows the children of every module, and the hooks and attributes of the `traced` ones."""

    def __init__(self, root: nn.Module, traced: Collection[nn.Module]) -> None:
        self._entries: list[tuple[Callable[[Any], Any], dict[str, Any], Any]] = []
        self._held: list[tuple[dict[str, Any], dict[str, Any]]] = []
        for module in root.modules():
            state = vars(module)
            if module not in traced:
                self._follow(state, ["_modules"])
                continue
            own = [name for name in state if name not in _BOOKKEEPING]
            self._follow(state, ["_modules", *HOOKS, *own])
            for store in (module._parameters, module._buffers):
                self._follow(store, [name for name, tensor in store.items() if tensor is None])
            for value in map(state.get, own):  # such as a configuration object
                if (
                    hasattr(value, "__dict__")
                    and not callable(value)
                    and not isinstance(value, Tensor | types.ModuleType)
                ):
                    self._follow(vars(value), list(vars(value)))

    def _follow(self, state: dict[str, Any], names: list[str]) -> None:
        names = [name for name in names if not isinstance(state[name], Tensor)]
        if names:
            read = operator.itemgetter(*names)
            held = {name: state[name] for name in names}
            held |= {name: copy.copy(v) for name, v in held.items() if isinstance(v, list | dict)}
            self._entries.append((read, state, read(held)))
            self._held.append((state, held))

    def guard(self) -> None:
        """Makes the comparisons in a form that torch.compile can follow, and so guards on."""
        for state, held in self._held:
            for name, expected in held.items():
                now = state[name]
                if isinstance(expected, dict):
                    assert len(now) == len(expected)
                    assert name != "_modules" or all(now[key] is expected[key] for key in expected)
                elif expected is None or isinstance(expected, int | float | str | tuple):
                    assert now is None if expected is None else now == expected

    def has_changed(self) -> bool:
        try:
            for read, state, expected in self._entries:
                if read(state) != expected:
                    return True
        except (KeyError, RuntimeError, ValueError):  # deleted, or now an array with no truth value
            return True
        return False
