"""Repeats a head's last job, since on a tiny head planning takes longer than the kernel."""

from typing import Any, NamedTuple

import torch

from .capture.bound import Form
from .capture.layers import Reading
from .capture.passes import Arguments
from .core import private
from .core.masks import Masks
from .core.moments import Request, Results
from .graph.chain import describe
from .run import kernel
from .run.route import GraphRoute, is_watched
from .settings import Settings


def _description(operands: list[Any]) -> list[Any]:
    described = [x if x is None else (type(x), describe(x)) for x in operands]
    return [kernel.preferences(operands[0]), *described]


class Shortcut(NamedTuple):
    reading: Reading
    settings: Settings
    request: Request
    description: list[Any]
    job: kernel.Job
    form: Form

    @staticmethod
    def of(
        reading: Reading | None, settings: Settings, route: GraphRoute, form: Form, request: Request
    ) -> "Shortcut | None":
        """If the call was one job on the module's own tensors."""
        if reading is None or private.is_any_autocast_enabled() or is_watched(route.tensors):
            return None
        whole = route.program(settings.shared_masks, request).whole
        if whole is None:
            return None
        operands = whole.operands(route.tensors)
        job = whole.job(operands, settings.shared_masks, request)
        return Shortcut(reading, settings, request, _description(operands), job, form)

    def run(
        self, settings: Settings, arguments: Arguments, masks: Masks, request: Request
    ) -> tuple[Results, Form, None] | None:
        """What `Engine.run` returns, if nothing has changed but the numbers."""
        args, kwargs = arguments
        if settings is not self.settings or request != self.request or len(args) != 1 or kwargs:
            return None
        x, tensors = args[0], self.reading.tensors()
        if tensors is None or not isinstance(x, torch.Tensor) or private.is_any_autocast_enabled():
            return None
        operands = [x, *tensors]
        if is_watched(operands) or _description(operands) != self.description:
            return None
        return [self.job.run(x, tensors, masks)], self.form, None
