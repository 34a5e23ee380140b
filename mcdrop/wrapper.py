"""A module that stands in for another: the same weights, keys, attributes and items."""

from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex, TypeVar

from torch import nn

from .core import private
from .introspection import shown_class

AnyWrapper = TypeVar("AnyWrapper", bound="Wrapper")


class Wrapper(private.StandIn):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"module is a {type(module).__name__}; expected an nn.Module")
        for child in module.modules():
            if isinstance(child, Wrapper | nn.DataParallel | nn.parallel.DistributedDataParallel):
                raise TypeError(f"module holds a {type(child).__name__}; wrap what is inside that")
        vars(self).update(_module=module, training=module.training)
        self._share_tables()

    @property
    def __class__(self) -> type[Any]:
        module = vars(self).get("_module")
        return type(self) if module is None else shown_class(type(self), type(module))  # type: ignore[arg-type]

    @__class__.setter
    def __class__(self, kind: type[Any]) -> None:
        vars(object)["__class__"].__set__(self, kind)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if self.__class__ is type(self):
            return super().__reduce_ex__(protocol)
        return object.__new__, (type(self),), self.__getstate__()  # pickle's own way compares them

    def train(self: AnyWrapper, mode: bool = True) -> AnyWrapper:
        self._module.train(mode)
        self.training = mode
        return self

    def apply(self: AnyWrapper, fn: Callable[[nn.Module], None]) -> AnyWrapper:
        self._module.apply(fn)
        fn(self)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._module.state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_"):
                raise
        return getattr(self._module, name)

    def _is_own(self, name: str) -> bool:
        return name.startswith("_") or name == "training" or hasattr(type(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_own(name):
            super().__setattr__(name, value)
        else:
            setattr(self._module, name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_own(name):
            super().__delattr__(name)
        else:
            delattr(self._module, name)

    def __getitem__(self, index: Any) -> Any:
        return self._module[index]

    def __setitem__(self, index: Any, value: nn.Module) -> None:
        self._module[index] = value

    def __delitem__(self, index: Any) -> None:
        del self._module[index]
        self._follow_tables()

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = iter(self._module)
        return items

    def __len__(self) -> int:
        return len(self._module)

    def __bool__(self) -> bool:
        return True
