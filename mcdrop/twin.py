"""Shallow copies of a module tree: private mode flags over the live weights."""

import types
from typing import TypeVar

import torch
from torch import nn

AnyModule = TypeVar("AnyModule", bound=nn.Module)
Twins = dict[nn.Module, nn.Module]


def make_twin(module: AnyModule, twins: Twins) -> AnyModule:
    """A copy in eval mode. `twins` collects each module's, so that a shared child stays shared."""
    twin = object.__new__(type(module))
    twins[module] = twin
    state = vars(twin)
    state.update(vars(module), training=False, _compiled_call_impl=None)
    for name, value in state.items():
        if type(value) is types.MethodType and value.__self__ is module:
            state[name] = types.MethodType(value.__func__, twin)
    for name in ("_forward_hooks", "_forward_pre_hooks"):  # which a forward may add to
        state[name] = state[name].copy()
    state["_modules"] = {
        name: child
        if child is None
        else twins[child]
        if child in twins
        else make_twin(child, twins)
        for name, child in module._modules.items()
    }
    return twin


def is_sealed(module: nn.Module) -> bool:
    """Whether its forward runs somewhere that a copy's flags do not reach."""
    forward = vars(module).get("forward")
    own = forward is None or getattr(forward, "__self__", None) is module
    return isinstance(module, torch.jit.ScriptModule) or not own


def check_sealed(module: nn.Module) -> None:
    if is_sealed(module) and any(child.training for child in module.modules()):
        raise RuntimeError(
            f"{type(module).__name__} is scripted, compiled or patched, and in train mode; call "
            ".eval() first"
        )
