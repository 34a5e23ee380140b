"""The `mcdrop::call` operator, which runs a module's Python from inside a compiled program.

A module cannot be an operator's argument, so the operator takes the key of a `CompiledCall`.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .capture.bind import Knowledge, Wishes, bind
from .capture.bound import Bound, Form
from .capture.passes import Arguments, ModuleCall
from .capture.switches import have_same_numbers
from .core import private
from .core.autocast import Autocast
from .core.masks import Masks
from .core.meaning import result_dtype
from .core.moments import Request
from .engine import Engine
from .run import ops
from .run.route import results_of


@dataclasses.dataclass
class CompiledCall:
    """One call of a head in one compiled program."""

    engine: Engine
    module: nn.Module
    wishes: Wishes
    skeleton: Any
    """The arguments, with an Ellipsis for each tensor."""
    autocast: Autocast
    form: Form | None = None
    has_effects: bool = False
    """Whether a plain call changes the module."""

    @contextlib.contextmanager
    def call(self, tensors: Sequence[Tensor], masks: Masks) -> Iterator[ModuleCall]:
        """`tensors` are the arguments', and then the module's."""
        rest = iter(tensors)
        arguments = private.tree_map_only(type(...), lambda _: next(rest), self.skeleton)
        given = {id(own): x for own, x in zip(weights_of(self.module), rest) if x is not own}
        with contextlib.ExitStack() as stack:
            stack.enter_context(private.uncompiled())
            stack.enter_context(
                private.faking_any_tensor()
                if private.is_faking()
                else private.as_outside_operators()
            )
            if self.autocast:
                stack.enter_context(torch.autocast(*self.autocast))
            call = ModuleCall(self.module, Arguments(*arguments), masks, given)
            try:
                yield call
            finally:
                self.has_effects |= bool(call.state.restore())

    def note(self, bound: Bound) -> None:
        self.has_effects |= bound.is_undone
        if self.form not in (None, bound.form):
            raise RuntimeError(
                "what the module returns has changed its form since it was compiled; call "
                "torch.compiler.reset()"
            )
        self.form = bound.form

    def results(self, call: ModuleCall, masks: Masks, request: Request) -> list[Tensor]:
        bound = self.engine.bind(call, self.wishes, request)
        self.note(bound)
        results = [] if bound.route is None else results_of(bound.route, masks, request)
        return [tensor for result in results for tensor in result]


calls = weakref.WeakValueDictionary[str, CompiledCall]()


def weights_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _unpack(
    seed: Tensor, more_rows: Tensor | None, key: str, row_offset: int, *request: Any
) -> tuple[CompiledCall, Masks, Request]:
    compiled = calls[key]
    row_offset += 0 if more_rows is None or private.is_faking() else int(more_rows)
    return compiled, Masks(seed, row_offset, compiled.wishes.shared_masks), Request(*request)


def _call(tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    compiled, masks, request = _unpack(*rest)
    with torch.no_grad(), compiled.call(tensors, masks) as call:
        return compiled.results(call, masks, request)


def _call_fake(tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    compiled, masks, request = _unpack(*rest)
    with torch.no_grad(), compiled.call(tensors, masks) as call:
        bound = bind(call, compiled.wishes, Knowledge(), recording=False)
        compiled.note(bound)
        return [
            output.new_empty(shape, dtype=result_dtype(output.dtype))
            for output, meaning in zip(bound.plain_outputs(), bound.form.meanings)
            for shape in request.result_shapes(output.shape, meaning)
        ]


def _call_backward(
    results: list[Tensor], grads: list[Tensor], wanted: list[int], tensors: list[Tensor], *rest: Any
) -> list[Tensor]:
    compiled, masks, request = _unpack(*rest)
    weights = weights_of(compiled.module)
    # The module's own weights serve where they can, since a script would not take others.
    own = [None] * (len(tensors) - len(weights)) + weights
    with private.as_outside_operators(), torch.enable_grad():
        tensors = [
            x if x is weight and x.is_leaf else x.detach().requires_grad_(index in wanted)
            for index, (x, weight) in enumerate(zip(tensors, own))
        ]
        with compiled.call(tensors, masks) as call:
            again = compiled.results(call, masks, request)
            if not all(map(have_same_numbers, again, results)):
                raise RuntimeError(
                    "the module has changed since its compiled call, so that call's gradient "
                    "cannot be found; leave a module with state out of torch.compile"
                )
            pairs = [pair for pair in zip(again, grads) if pair[0].requires_grad]
            inputs = [tensors[index] for index in wanted]
            if not pairs:
                return [x.new_zeros(x.shape) for x in inputs]
            outputs, by_outputs = zip(*pairs)
            found = torch.autograd.grad(outputs, inputs, by_outputs, materialize_grads=True)
    return [grad.detach().clone(memory_format=torch.contiguous_format) for grad in found]


_CALL = (
    "Tensor[] tensors, Tensor seed, Tensor? more_rows, str key, SymInt row_offset, int samples, "
    "float z, bool draws"
)
_library = torch.library.Library("mcdrop", "FRAGMENT")
_library.define(f"call({_CALL}) -> Tensor[]")
_library.define(
    f"call_backward(Tensor[] results, Tensor[] grads, int[] wanted, {_CALL}) -> Tensor[]"
)
ops.register(_library, "call", _call, _call_fake, _call_backward)


def inlined(tensors: list[Tensor], *rest: Any) -> list[Tensor]:
    """Takes the operator's arguments. Export traces through it, and so makes the recording."""
    compiled, masks, request = _unpack(*rest)
    with compiled.call(tensors, masks) as call:
        return compiled.results(call, masks, request)
