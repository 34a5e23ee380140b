"""Runs a module's Python: once for real, or as a trial that is undone."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..core import private
from ..core.masks import Masks
from .draws import Draws
from .flags import Flags, Switch, answering
from .generators import Generator, generators_of, torch_generators
from .interceptor import InputWritten, Interceptor, written_by
from .outputs import Output, map_tensors, with_gaussians, with_own_containers
from .rates import Rates
from .state import State

Mode = TypeVar("Mode", bound=Interceptor)


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Pass(Generic[Mode]):
    def __init__(self, mode: Mode, returned: Any, output: Any, reads: dict[Switch, bool]) -> None:
        """`output` is what was returned, with its Gaussians split. An undo leaves it alone."""
        self.mode, self.returned, self.output, self.reads = mode, returned, output, reads


def never(_: Switch) -> bool:
    return False


def run_under(
    mode: TorchFunctionMode, flags: Flags, function: Callable[..., Any], arguments: Arguments
) -> Any:
    with private.uncompiled(), answering(flags), mode:
        return function(*arguments.args, **arguments.kwargs)


def run_module(
    mode: TorchFunctionMode,
    flags: Flags,
    module: Callable[..., Any],
    arguments: Arguments,
    output: Output,
) -> tuple[Any, Any]:
    """What it returns, and that with its Gaussians split, which is a part of the pass."""

    def run() -> tuple[Any, Any]:
        returned = module(*arguments.args, **arguments.kwargs)
        return returned, with_gaussians(returned, output)

    return run_under(mode, flags, run, Arguments((), {}))  # type: ignore[no-any-return]


class _Journal(TorchFunctionMode):
    """Tells the state of each write, and leaves random draws to torch."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self._state = state

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in written_by(func, args, kwargs or {}):
            if not nn.parameter.is_lazy(tensor):
                self._state.before_write(tensor)
        return func(*args, **kwargs or {})


class ModuleCall:
    """A module with its arguments, and the state from which every pass starts."""

    def __init__(
        self,
        module: nn.Module,
        arguments: Arguments,
        masks: Masks,
        replacements: dict[int, Tensor] | None = None,
    ) -> None:
        """`replacements` are tensors to use in place of those with these ids."""
        self.masks, self.device = masks, masks.seed.device
        self.plain_draws = Draws(masks, [], rate=0)
        self.module, self.arguments = private.compiled_module_of(module), arguments
        self.function: Callable[..., Any] = self.module
        """What a pass calls, which can also be a method of the module or of a part."""
        self.replacements = replacements or {}
        self.state = State(self.module, arguments, self.replacements.values())
        self.output: Output = None
        """The setting, which says where the Gaussians are."""
        self.frozen: Collection[int] = frozenset()
        """The ids of modules that stay in eval mode even while the whole is trained."""
        self.copies_inputs = False
        """Whether the module is known to write to them."""
        self.outer_mode: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        """Sees each call after the pass's own mode has."""

    def _inputs(self, mode: Interceptor) -> Arguments:
        given: dict[int, Tensor] = {}

        def prepared(tensor: Tensor) -> Tensor:
            if id(tensor) not in given:
                own = mode.replaced(tensor)
                given[id(tensor)] = own.clone() if self.copies_inputs else own
                mode.protected.add(id(private.storage_of(own)))
            return given[id(tensor)]

        args, kwargs = map_tensors(prepared, tuple(self.arguments))
        mode.begin([given.get(key, mode.replaced(x)) for key, x in self.state.arguments.items()])
        return Arguments(args, kwargs)

    def run(
        self,
        new_mode: Callable[[], Mode],
        is_on: Callable[[Switch], bool] = never,
        first_only: bool = False,
    ) -> Pass[Mode]:
        """`first_only` leaves all arguments but the first at their defaults."""
        mode, flags = new_mode(), Flags(self.state.modules, self.frozen, is_on)
        mode.replacements, mode.has_copies = self.replacements, self.copies_inputs
        args, kwargs = self._inputs(mode)
        if first_only:
            args, kwargs = args[:1], {}
        try:
            with self.outer_mode:
                returned, output = run_module(
                    mode, flags, self.function, Arguments(args, kwargs), self.output
                )
            output = with_own_containers(output, self.state.includes)
            return Pass(mode, returned, output, flags.reads)
        except InputWritten:
            if self.copies_inputs:
                raise RuntimeError(
                    "the module writes to its input through another reference to it, and sampling "
                    "never writes inputs; pass a clone"
                ) from None
        self.copies_inputs = True
        self.state.restore()
        return self.run(new_mode, is_on, first_only)

    def run_plainly(self) -> Any:
        return self.run(self._plain_mode).returned

    def _plain_mode(self) -> Interceptor:
        return Interceptor(self.state, Rates(0, self.module), self.plain_draws)

    def initialise(self) -> None:
        """Lets lazy layers make their weights, which would otherwise look like noise."""
        if self.state.lazy:
            flags = Flags(self.state.modules, (), never)
            arguments = Arguments(*map_tensors(Tensor.clone, tuple(self.arguments)))
            with torch.no_grad():
                run_under(_Journal(self.state), flags, self.function, arguments)
            self.state.restore()
            self.state = State(self.module, self.arguments, self.replacements.values())

    def generators(self) -> list[Generator]:
        """Python's, numpy's, the module's own and torch's."""
        return [*generators_of(self.state.generators), *torch_generators(self.device)]

    def overrides_train(self) -> bool:
        return any(type(one).train is not nn.Module.train for one in self.state.modules.values())

    def find_frozen(self) -> None:
        """A class can override `train`, to keep a part of itself in eval mode."""
        modules, self.frozen = self.state.modules, frozenset()
        has_scripts = any(isinstance(one, torch.jit.ScriptModule) for one in modules.values())
        if self.overrides_train() and not has_scripts:  # whose flags would change for real
            flags = Flags(modules, (), never)
            try:
                run_under(_Journal(self.state), flags, self.module.train, Arguments((), {}))
            except NotImplementedError:  # as that of an exported program does
                return
            finally:
                self.state.restore()
            self.frozen = frozenset(key for key in modules if not flags.assigned.get(key))
