"""The `mcdrop::run` operator: checks, result buffers, the choice of kernel, and gradients."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import kernel, sampler
from .chain import Chain, Sampling, Step

ROW_LIMIT = 1 << 32
_warned: set[str] = set()


def _check(x: Tensor, chain: Chain, seed: Tensor) -> None:
    if x.dim() == 0 or not x.is_floating_point() or x.layout != torch.strided:
        raise TypeError(
            f"the head's input is a {x.dim()}-D {x.layout} tensor of {x.dtype}; expected a dense "
            "floating-point tensor with features on its last axis"
        )
    dtype, device, width = x.dtype, x.device, x.shape[-1]
    for tensor in chain.tensors():
        if tensor.dtype is not dtype:
            raise TypeError(f"the head's input is {dtype}, but its weights are {tensor.dtype}")
        if tensor.device != device:
            raise ValueError(f"the head's input is on {device}, but its weights on {tensor.device}")
    for index, (weight, bias) in enumerate(zip(chain.weights, chain.biases, strict=True)):
        shape = weight.shape
        if len(shape) != 2 or 0 in shape or (bias is not None and bias.shape != shape[:1]):
            raise ValueError(
                f"Linear layer {index} of the head has a weight of shape {tuple(shape)} and a bias "
                f"of shape {bias if bias is None else tuple(bias.shape)}; expected [outputs, "
                "inputs] and [outputs], neither empty"
            )
        if shape[1] != width:
            raise ValueError(
                f"Linear layer {index} of the head expects {shape[1]} features, but gets {width} "
                f"(the head's input has shape {tuple(x.shape)})"
            )
        width = shape[0]
    if seed.dtype is not torch.int64 or seed.dim() != 0 or seed.device != device:
        raise TypeError(f"seed is {seed!r}; expected one int64 on {device}")


def _allocate(x: Tensor, chain: Chain, sampling: Sampling, draws: bool) -> list[Tensor]:
    shape = [*x.shape[:-1], chain.weights[-1].shape[0]]
    dtype = torch.float64 if x.dtype is torch.float64 else torch.float32
    if sampling.output == "softmax" and shape[sampling.class_axis] == 1:
        raise ValueError(
            'a softmax over one class is always 1; use output="sigmoid" for a single logit, or '
            'output="identity" for regression'
        )
    if draws:
        return [x.new_empty([sampling.samples, *shape], dtype=dtype)]
    mean = x.new_empty(shape, dtype=dtype)
    results = [mean, torch.empty_like(mean), torch.empty_like(mean), torch.empty_like(mean)]
    if sampling.output != "identity":
        if sampling.output == "softmax":
            del shape[sampling.class_axis]
        entropy = mean.new_empty(shape)
        results += [entropy, torch.empty_like(entropy)]
    return results


def _execute(
    x: Tensor, chain: Chain, seed: Tensor, sampling: Sampling, draws: bool
) -> list[Tensor]:
    _check(x, chain, seed)
    rows = x.shape[0] if x.dim() > 1 else 1
    if sampling.row_offset + rows > ROW_LIMIT:
        raise ValueError(
            f"row_offset is {sampling.row_offset} with {rows} rows; the limit is 2**32 in all"
        )
    results = _allocate(x, chain, sampling, draws)
    if x.numel() == 0 or x.is_meta:
        return results
    if not draws and all(step.name != "dropout" for step in chain.steps):
        sampling = sampling._replace(samples=1)  # they would all be the same
    obstacle = kernel.obstacle(x, chain, sampling)
    if not obstacle:
        kernel.run(x, chain, seed, sampling, results)
        return results
    if obstacle not in _warned:
        _warned.add(obstacle)
        warnings.warn(
            f"mcdrop is sampling in plain PyTorch, which is slower: {obstacle}", stacklevel=5
        )
    if draws:
        sampler.sample(x, chain, seed, sampling, results[0])
    else:
        sampler.predict(x, chain, seed, sampling, results)
    return results


# The operators take a chain's tensors as one list: the weights, then the biases that exist.
_CALL = (
    "Tensor x, Tensor[] tensors, Tensor seed, str names, float[] values, bool[] biased, "
    "str output, int samples, SymInt row_offset, bool shared_masks, float z, int class_axis"
)
_library = torch.library.Library("mcdrop", "DEF")
_library.define(f"run({_CALL}, bool draws) -> Tensor[]")
_library.define(f"run_backward(Tensor[] moments, Tensor[] grads, {_CALL}) -> Tensor[]")


def _unpack(
    x: Tensor,
    tensors: Sequence[Tensor],
    seed: Tensor,
    names: str,
    values: Sequence[float],
    biased: Sequence[bool],
    *sampling: Any,
) -> tuple[Tensor, Chain, Tensor, Sampling]:
    steps = [Step(*step) for step in zip(names.split(), values, strict=True)]
    return x, Chain.from_tensors(steps, tensors, biased), seed, Sampling(*sampling)


def _run(*arguments: Any) -> list[Tensor]:
    return _execute(*_unpack(*arguments[:-1]), draws=arguments[-1])


def _run_fake(*arguments: Any) -> list[Tensor]:
    x, chain, seed, sampling = _unpack(*arguments[:-1])
    _check(x, chain, seed)
    return _allocate(x, chain, sampling, draws=arguments[-1])


def _run_backward(moments: list[Tensor], grads: list[Tensor], *arguments: Any) -> list[Tensor]:
    return sampler.backward(*_unpack(*arguments), moments, grads)


def _run_backward_fake(
    moments: list[Tensor], grads: list[Tensor], x: Tensor, tensors: list[Tensor], *_: Any
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (x, *tensors)]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    x, tensors, seed, *ctx.call, draws = inputs
    ctx.moments = 0 if draws else 2
    ctx.save_for_backward(x, seed, *output[: ctx.moments], *tensors)


def _differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    x, seed, *saved = ctx.saved_tensors
    moments, tensors = saved[: ctx.moments], saved[ctx.moments :]
    by_x, *by_tensors = torch.ops.mcdrop.run_backward(moments, grads, x, tensors, seed, *ctx.call)
    return by_x, by_tensors, None, *[None] * len(ctx.call), None


_library.impl("run", _run, "CompositeExplicitAutograd")
_library.impl("run_backward", _run_backward, "CompositeExplicitAutograd")
torch.library.register_fake("mcdrop::run", _run_fake, lib=_library)
torch.library.register_fake("mcdrop::run_backward", _run_backward_fake, lib=_library)
torch.library.register_autograd("mcdrop::run", _differentiate, setup_context=_save, lib=_library)

_PLAIN = (Tensor, torch.nn.Parameter)


def _is_observed(tensors: Sequence[Tensor]) -> bool:
    """Whether anything in torch has to see the call."""
    if (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
    ):
        return True
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if type(tensor) not in _PLAIN or (recording and tensor.requires_grad):
            return True
    return False


def run(x: Tensor, chain: Chain, seed: Tensor, sampling: Sampling, draws: bool) -> list[Tensor]:
    """The fields of a prediction, or with `draws` the samples alone."""
    tensors = chain.tensors()
    if not _is_observed([x, *tensors]):
        # The dispatcher would take longer than the kernel does on a small head.
        return _execute(x, chain, seed, sampling, draws)
    results: list[Tensor] = torch.ops.mcdrop.run(
        x,
        tensors,
        seed,
        " ".join([step.name for step in chain.steps]),
        [step.value for step in chain.steps],
        [bias is not None for bias in chain.biases],
        *sampling,
        draws,
    )
    return results
