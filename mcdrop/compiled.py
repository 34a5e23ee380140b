"""A head's call as torch.compile and strict export see it.

A module that needs no pass becomes the `mcdrop::sample` operator. Any other becomes `mcdrop::call`,
which runs the module's Python on every call, so that nothing goes stale. Export needs a program
that stands alone, so there the recording is made once, and becomes `mcdrop::sample`.
"""

import uuid
from typing import Any

import torch
from torch import Tensor

from . import call_operator
from .capture import layers
from .capture.bound import Form
from .capture.passes import Arguments
from .capture.state import State
from .core import private
from .core.masks import Masks
from .core.meaning import Meaning
from .core.moments import Request, Results
from .engine import BARE, Engine
from .graph.text import to_text
from .run import kernel, ops
from .settings import Settings
from .wrapper import Wrapper

_LITERALS = (bool, int, float, str, type(None), torch.dtype, torch.device)


class Compilable(Wrapper):
    """Dynamo traces the methods of this class, but runs those marked `at_trace_time` as they are.

    The `guards` of those are only there to make the program specific to their values.
    """

    _settings: Settings
    _engine: Engine

    @private.at_trace_time
    def _chain_for_program(
        self, rank: int, dtype: torch.dtype, device: torch.device, *guards: str
    ) -> Any:
        found = self._engine.direct(self._module, self._settings, rank)
        if found is None:
            return None
        direct, entries, _ = found
        self._engine.warn_unfused(kernel.obstacle(direct.chain, dtype, device))
        return to_text(direct.graph), tuple(direct.meaning), tuple(entries)

    def _run_chain(self, x: Tensor, masks: Masks, request: Request) -> tuple[Results, Form] | None:
        settings = self._settings
        found = layers.read(self._module) if settings.is_simple else None
        if found is None:
            return None
        entries, tensors = found[0], [table[name] for table, name in found[1]]
        constants = layers.constants_of(x, entries, tensors)
        known = self._chain_for_program(x.dim(), constants[0].dtype, x.device, settings.label)
        if known is None:
            return None
        text, meaning, expected = known
        for entry, other in zip(entries, expected):  # comparing them makes dynamo guard on each
            assert entry[1] is None or entry[1] == other[1]
        arguments = ops.arguments_of(text, constants, masks, request)
        form = Form(BARE, (Meaning(*meaning),), (constants[0].dtype,))
        return [torch.ops.mcdrop.sample(*arguments)], form

    @private.at_trace_time
    def _has_pending_changes(self) -> bool:
        return State(self._module, ()).includes_any(private.pending_changes())

    @private.at_trace_time
    def _new_call(self, skeleton: Any, autocast: Any, *guards: str) -> str:
        engine, key = self._engine, uuid.uuid4().hex
        wishes = engine.wishes(self._settings)
        call = call_operator.CompiledCall(engine, self._module, wishes, skeleton, autocast)
        call_operator.calls[key] = call
        engine.compiled.append(call)
        torch.compiler.allow_in_graph(call_operator.inlined)
        return key

    def _run_compiled(
        self, arguments: Arguments, masks: Masks, request: Request, needs_output: bool
    ) -> tuple[Results, Form, Any]:
        """What `Engine.run` returns."""
        args, kwargs = arguments
        module, settings = self._module, self._settings
        if len(args) == 1 and not kwargs and type(args[0]) in private.ORDINARY_TENSORS:
            found = self._run_chain(args[0], masks, request)
            if found is not None:
                return found[0], found[1], None

        leaves = private.tree_leaves((args, kwargs))
        more_rows, offset = ops.split_offset(masks.row_offset)
        if not all(isinstance(leaf, (Tensor, *_LITERALS)) for leaf in leaves):
            private.break_graph("mcdrop: an operator takes only tensors, numbers and containers")
            masks = Masks(masks.seed, offset if more_rows is None else int(more_rows), masks.shared)
            eager = torch.compiler.disable(self._engine.run)
            return eager(module, settings, arguments, masks, request, needs_output)  # type: ignore[no-any-return]
        if self._has_pending_changes():
            private.break_graph("mcdrop: the compiled code changes something that the head reads")
        skeleton = private.tree_map_only(Tensor, lambda _: ..., (args, kwargs))
        device = masks.seed.device
        dtype = layers.autocast_dtype(device)
        autocast = None if dtype is None else (device.type, dtype)
        key = self._new_call(skeleton, autocast, self._engine.key, settings.label)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        tensors += call_operator.weights_of(module)
        function = call_operator.inlined if private.is_exporting() else torch.ops.mcdrop.call
        flat = function(tensors, masks.seed, more_rows, key, offset, *request)

        paths, fields, dtypes, is_needed = _outcome(key, needs_output)
        meanings = [Meaning(*one) for one in fields]
        # The operator leaves the module untouched. Its effects and other outputs are dynamo's own.
        plain = module(*args, **kwargs) if is_needed else None
        return request.grouped(flat, meanings), Form(paths, meanings, dtypes), plain


@private.at_trace_time
def _outcome(key: str, needs_output: bool) -> Any:
    """What the operator's fake run has found, as plain tuples, which dynamo takes for constants.

    The last entry says whether the plain pass has to be part of the program.
    """
    call = call_operator.calls[key]
    paths, meanings, dtypes = call.form or Form()
    is_needed = call.has_effects or (needs_output and tuple(paths) != BARE)
    return tuple(paths), tuple(map(tuple, meanings)), tuple(dtypes), is_needed
