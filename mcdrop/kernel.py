"""Hands checked tensors to the native kernels."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from .chain import OUTPUTS, Chain, Sampling, run_steps

try:
    from . import _native
except ImportError as error:
    raise ImportError(
        f"mcdrop's kernels are not built in {Path(__file__).parent}. In a checkout, either run "
        "`pip install -e .`, or leave the folder so that Python finds the installed package"
    ) from error

# In the order of the enumerations in csrc/chain.h and csrc/cpu/kernel.h.
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
METHODS = ("cheapest", "expand", "add", "subtract", "subsets")


@functools.cache
def device_obstacle(device: torch.device) -> str:
    if device.type != "cuda" or torch.version.hip:
        return f"there is no kernel for {'ROCm' if device.type == 'cuda' else device.type} tensors"
    if _native.CUDA_BUILD is None:
        return (
            "mcdrop was built without its CUDA kernel; to get it, put nvcc on PATH and run "
            "`MCDROP_CUDA=1 pip install --force-reinstall --no-deps .` in mcdrop's folder"
        )
    return _native.cuda_obstacle(device.index)


def chain_obstacle(steps: int, layers: int) -> str:
    if layers <= _native.MAX_LAYERS and steps - layers <= _native.MAX_STEPS:
        return ""
    return (
        f"the kernel takes {_native.MAX_LAYERS} layers and {_native.MAX_STEPS} dropouts and "
        f"activations, and the head has {layers} and {steps - layers}"
    )


def obstacle(x: Tensor, chain: Chain, sampling: Sampling) -> str:
    """Why the kernel cannot take this call, or nothing if it can."""
    if x.dtype not in DTYPES:
        return f"there is no kernel for {x.dtype}"
    if sampling.class_axis != -1 and sampling.output == "softmax":
        return "the kernel's softmax runs over the last axis only"
    too_long = chain_obstacle(len(chain.steps), len(chain.weights))
    return too_long if too_long or x.is_cpu else device_obstacle(x.device)


def _plain(tensor: Tensor) -> Tensor:
    """The tensor, with its values in memory just as they read."""
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()


def run(
    x: Tensor,
    chain: Chain,
    seed: Tensor,
    sampling: Sampling,
    results: Sequence[Tensor],
    instruction_set: int = 0,
    method: int = 0,
) -> None:
    """Fills `results`. The last two arguments override the CPU kernel's own choices."""
    if not x.is_cpu:
        # cuBLAS is the faster for what runs once. Autocast has already had its say on the dtype.
        once, chain = chain.split()
        with torch.autocast("cuda", enabled=False):
            x = run_steps(x, once)
    # These names keep any copies alive until the kernel has been queued.
    x = _plain(x)
    weights = [_plain(weight) for weight in chain.weights]
    biases = [None if bias is None else _plain(bias) for bias in chain.biases]
    *leading, width = x.shape
    job = _native.Job(
        DTYPES[x.dtype],
        width,
        chain.steps,
        [
            (weight.data_ptr(), 0 if bias is None else bias.data_ptr(), weight.shape[0])
            for weight, bias in zip(weights, biases)
        ],
        x.data_ptr(),
        leading[0] if leading else 1,
        math.prod(leading[1:]),
        OUTPUTS.index(sampling.output),
        sampling.samples,
        seed.data_ptr(),
        sampling.row_offset,
        sampling.shared_masks,
        sampling.z,
        [result.data_ptr() for result in results],
    )
    if x.is_cpu:
        job.run_cpu(torch.get_num_threads(), instruction_set, method)
        return
    device = x.device.index
    plan = job.plan_cuda(device)
    workspace = x.new_empty(plan.workspace_bytes, dtype=torch.uint8)
    job.run_cuda(plan, workspace.data_ptr(), device, torch.cuda.current_stream(device).cuda_stream)
