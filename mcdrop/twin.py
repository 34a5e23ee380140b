"""Shallow copies of a module tree: private mode flags over the live weights."""

import types
from typing import TypeVar

import torch
from torch import nn

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def make_twin(module: AnyModule, training: bool, twins: dict[nn.Module, nn.Module]) -> AnyModule:
    """`twins` collects the copy of each module, so that a shared child stays shared."""
    twin = object.__new__(type(module))
    twins[module] = twin
    state = vars(twin)
    state.update(vars(module), training=training, _compiled_call_impl=None)
    for name, value in state.items():
        if isinstance(value, types.MethodType) and value.__self__ is module:
            state[name] = types.MethodType(value.__func__, twin)
    state["_modules"] = {
        name: None
        if child is None
        else twins[child]
        if child in twins
        else make_twin(child, training, twins)
        for name, child in module._modules.items()
    }
    return twin


def is_sealed(module: nn.Module) -> bool:
    """Whether its forward runs somewhere that a copy's flags do not reach."""
    forward = vars(module).get("forward")
    own = forward is None or getattr(forward, "__self__", None) is module
    return isinstance(module, torch.jit.ScriptModule) or not own
