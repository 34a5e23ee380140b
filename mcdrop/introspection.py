"""What other libraries find when they inspect a wrapper: the signature and class of its module."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_SELF = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)


def _copy_with(function: Any, signature: inspect.Signature) -> Callable[..., Any]:
    copy = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    vars(copy)["__signature__"] = signature
    return copy


@functools.lru_cache(maxsize=256)
def _like_method(function: Any, method: Any) -> Callable[..., Any]:
    return _copy_with(function, inspect.signature(method))


class LikeModule:
    """Decorates a wrapper's `forward`, which then has the signature of the wrapped module's."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, wrapper: Any, owner: Any = None) -> Callable[..., Any]:
        if wrapper is None:
            return self._function
        if torch.compiler.is_dynamo_compiling():
            return functools.partial(self._function, wrapper)
        if isinstance(wrapper._module, torch.jit.ScriptModule):
            return types.MethodType(self._function, wrapper)
        forward = wrapper._module.forward
        if type(forward) is types.MethodType:
            return types.MethodType(_like_method(self._function, forward.__func__), wrapper)
        own = inspect.signature(forward)
        signature = own.replace(parameters=[_SELF, *own.parameters.values()])
        return types.MethodType(_copy_with(self._function, signature), wrapper)


@functools.lru_cache(maxsize=256)
def shown_class(wrapper: type[nn.Module], module: type[nn.Module]) -> type[nn.Module]:
    """The `__class__` of a wrapper: its own, unless Hugging Face's `Trainer` needs the module's.

    That finds the labels in the signature of the class's `forward`, and calls `save_pretrained`
    only on an instance of its own model classes.
    """
    if issubclass(wrapper, module) or issubclass(module, torch.jit.ScriptModule):
        return wrapper
    takes_labels = any("label" in name for name in inspect.signature(module.forward).parameters)
    is_pretrained = hasattr(module, "save_pretrained")
    if not takes_labels and not is_pretrained:
        return wrapper
    # The wrapper comes first, so that a library which derives a class from this one still samples.
    bases = (wrapper, module) if is_pretrained else (wrapper,)
    return type(module.__name__, bases, {"forward": _like_method(wrapper.forward, module.forward)})
