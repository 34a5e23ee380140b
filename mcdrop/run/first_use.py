"""Compares each kernel with PyTorch before its first use on a GPU.

The problems hold small multiples of powers of two, so their products are exact in every dtype and
in TF32, and one tight tolerance serves them all.
"""

import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import moments, native
from ..core.layout import Layout
from ..core.masks import Masks
from ..core.meaning import Meaning
from ..graph.chain import Chain, Step, describe
from .fused import FusedJob
from .job import Job
from .library import LibraryJob
from .replay import chain_in_torch
from .steps import StepsJob

CHECKED_DEVICES = {"cuda"}
PRECISIONS = {name: dtype for dtype, name in native.DTYPES.items()} | {"TF32": torch.float32}
TOLERANCE = 1e-4
ROWS, SEED = 3, 0x1E3779B97F4A7C15
REQUEST = moments.Request(40, 2.0, False)
FIRST, SECOND = Step("dropout", 0.5, 0), Step("dropout", 0.5, 1)
TWO_LAYERS = (FIRST, Step("linear"), Step("relu"), SECOND, Step("linear"))
RESIDUAL = (FIRST, Step("add"), Step("fork"), Step("linear"), Step("relu"), SECOND, Step("join"))
# A product would have to wait for cuBLAS to load, and is not ours to check.
NO_PRODUCT = (FIRST, Step("maxout", 2), Step("relu"), SECOND)


class Problem(NamedTuple):
    kernels: str
    """Those that it reaches."""
    job: type[Job]
    steps: tuple[Step, ...]
    widths: tuple[int, ...]
    """Of the input, and after each weight layer."""
    output: str
    sampled: tuple[int, ...] = ()
    """As in a chain. Such a problem gives its draws."""


PROBLEMS = [
    Problem("narrow kernel", FusedJob, TWO_LAYERS, (40, 24, 5), "softmax"),
    Problem("larger narrow kernel", FusedJob, TWO_LAYERS, (13, 100, 5), "sigmoid"),
    Problem("wide kernel", FusedJob, TWO_LAYERS, (200, 270, 5), "softmax"),
    Problem("steps and moments kernels", LibraryJob, NO_PRODUCT, (74,), "softmax"),
    Problem("narrow kernel with residuals", FusedJob, RESIDUAL, (40, 40), "identity", (0, 1)),
    Problem("wide kernel with residuals", FusedJob, RESIDUAL, (136, 136), "identity", (0, 1)),
    Problem("steps kernel with adds", StepsJob, RESIDUAL[:2], (74,), "identity", (0, 1)),
]

_verdicts: dict[torch.device, str] = {}
_unreported: dict[torch.device, str] = {}
_lock = threading.Lock()


def _masks(device: torch.device) -> Masks:
    return Masks(torch.tensor(SEED, device=device))


def _operands(problem: Problem) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)

    def draw(unit: float, *shape: int) -> Tensor:
        return unit * torch.randint(-1, 2, shape, generator=generator, dtype=torch.float64)

    width, *later = problem.widths
    shape = (*[REQUEST.samples] * bool(problem.sampled), ROWS, width)
    operands = [draw(1, *shape)]
    for step in problem.steps:
        if step.name == "add":
            operands.append(draw(1, *shape))
        elif step.name == "linear":
            operands += [draw(1 / 8, later[0], width), draw(1 / 4, later[0])]
            width, *later = later
    return operands


def _mismatches(problem: Problem, device: torch.device) -> Iterator[str]:
    chain, meaning = Chain(problem.steps, Layout(), problem.sampled), Meaning(problem.output)
    operands, request = _operands(problem), REQUEST._replace(draws=bool(problem.sampled))
    by_rule = _masks(torch.device("cpu"))._replace(by_rule=True)
    draws = meaning.to_sample(chain_in_torch(chain, operands, by_rule, range(request.samples)))
    expected = torch.cat([x.flatten() for x in moments.summarise([[draws]], [meaning], request)[0]])
    for name, dtype in PRECISIONS.items():
        own = [operand.to(device, dtype) for operand in operands]
        descriptions: list[Any] = [describe(operand) for operand in own]
        job = problem.job(
            chain, problem.output, request, False, *descriptions, allow_tf32=name == "TF32"
        )
        results = job.run(own[0], own[1:], _masks(device))
        error = (torch.cat([x.cpu().flatten() for x in results]) - expected).abs().max().item()
        if not error <= TOLERANCE:
            yield f"a difference of {error:.1e} from PyTorch in {name}"


def _mask_mismatches(device: torch.device) -> Iterator[str]:
    for layout in (Layout(), Layout(unit_axis=-2)):  # which are drawn as booleans, and as words
        sizes = 2, 5 / 16, range(3, 9), (ROWS, 70, 35), layout
        expected = _masks(torch.device("cpu"))._replace(by_rule=True).keep(*sizes)
        if not torch.equal(_masks(device).keep(*sizes).cpu(), expected):
            yield "other masks than PyTorch's"


def fault_of(device: torch.device) -> str:
    """What the first kernel to fail there did, or nothing if all of them pass."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    checks = {"mask kernel": _mask_mismatches(device)}
    checks |= {problem.kernels: _mismatches(problem, device) for problem in PROBLEMS}
    for kernels, mismatches in checks.items():
        try:
            found = next(mismatches, "")
        except torch.OutOfMemoryError:
            raise  # which says nothing of the kernel, so the next call checks again
        except RuntimeError as error:
            first_line = str(error).partition("\n")[0]
            found = f"the error {first_line!r}"
        if found:
            return f"the {kernels} gave {found}"
    return ""


def _checked(device: torch.device) -> str:
    # A new thread is free of the caller's autocast, modes, tracers and stream.
    with ThreadPoolExecutor(1) as pool:
        fault = pool.submit(fault_of, device).result()
    if not fault:
        return ""
    reason = (
        f"in a check before the kernels' first use on {device}, {fault}. Please report this "
        "message to mcdrop's maintainers, with the output of `python -m mcdrop`"
    )
    native.give_up(device, reason)
    _unreported[device] = reason
    return reason


def obstacle(device: torch.device) -> str:
    """Why the kernels cannot run there, or nothing if they can. The first call checks them."""
    verdict = _verdicts.get(device)
    if verdict is not None:
        return verdict
    verdict = native.device_obstacle(device)
    needs_check = not verdict and device.type in CHECKED_DEVICES
    if needs_check and device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return (
            f"the kernels are checked before their first use on {device}, which cannot be done "
            "while a graph is captured; call the head once before that"
        )
    with _lock:
        if device not in _verdicts:
            _verdicts[device] = _checked(device) if needs_check else verdict
            if not native.IS_BUILT:
                _unreported[device] = verdict
    return _verdicts[device]


def check_for_masks(device: torch.device) -> None:
    """For a call that has no chain for the kernels, and so no other warning of their fault."""
    if obstacle(device) and (reason := _unreported.pop(device, "")):
        warnings.warn(
            f"mcdrop: masks and layers are left to PyTorch, because {reason}", stacklevel=2
        )
