"""The native module, and which devices it serves."""

import functools
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from . import private

IS_BUILT = importlib.util.find_spec(".._native", __package__) is not None
NOT_BUILT = (
    f"mcdrop's kernels are not built in {Path(__file__).parents[1]}. They need Linux, Python's "
    "headers and a C++17 compiler with OpenMP; with those, install mcdrop again, with "
    "--no-cache-dir. In a checkout, run `pip install -e .`, or leave the folder"
)
if TYPE_CHECKING or IS_BUILT:
    from .. import _native as _native

    MAX_WIDTH, route_variable = _native.MAX_WIDTH, _native.route_variable
else:  # every device then has an obstacle, so nothing reaches for a kernel
    _native, MAX_WIDTH, route_variable = None, sys.maxsize, lambda: None

DTYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}

_faults: dict[torch.device, str] = {}


@functools.cache
def device_obstacle(device: torch.device) -> str:
    """Why the kernels cannot run there, or nothing if they can."""
    if not IS_BUILT:
        return NOT_BUILT
    if device in _faults:
        return _faults[device]
    if device.type == "cpu":
        return ""
    if device.type != "cuda" or torch.version.hip:
        return f"there is no kernel for {'ROCm' if device.type == 'cuda' else device.type} tensors"
    if _native.CUDA_BUILD is None:
        return (
            "mcdrop was built without its CUDA kernel; to get it, run `MCDROP_CUDA=1 pip install "
            "--force-reinstall --no-deps --no-cache-dir .` in mcdrop's folder. That needs "
            "nvcc, or a driver for CUDA 13"
        )
    return _native.cuda_obstacle(device.index)


def give_up(device: torch.device, reason: str) -> None:
    """From now on, no kernel runs there."""
    _faults[device] = reason
    device_obstacle.cache_clear()


def stream_of(device: torch.device) -> int:
    return private.current_cuda_stream(device.index)
