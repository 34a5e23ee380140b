"""Hands tensors to the float32 CPU kernels as they lie in memory."""

import torch
from torch import Tensor

Address = tuple[int, tuple[int, ...]]
"""That of the first element, and the strides of all axes but the last."""


def check(x: Tensor, dtype: torch.dtype = torch.float32) -> None:
    if x.dtype != dtype or not x.is_cpu:
        raise TypeError(f"the kernel takes {dtype} on the CPU, but got {x.dtype} on {x.device}")


class Addresses:
    """It keeps alive the copies that it makes, so hold it until the kernel has run."""

    def __init__(self) -> None:
        self._held: list[Tensor] = []

    def packed(self, x: Tensor | None, *shape: int) -> int:
        """The address of a contiguous tensor, or zero."""
        if x is None:
            return 0
        check(x)
        if x.shape != shape:
            raise ValueError(f"expected a tensor of shape {list(shape)}, but got {list(x.shape)}")
        self._held.append(x := x.resolve_neg().contiguous())
        return x.data_ptr()

    def read(
        self, x: Tensor | None, *shape: int, dtype: torch.dtype = torch.float32
    ) -> Address | None:
        """`x` broadcasts to `shape`."""
        if x is None:
            return None
        check(x, dtype)
        x = x.resolve_neg()
        if x.shape[-1:] != shape[-1:] or x.stride(-1) != 1:
            x = x.expand(*x.shape[:-1], shape[-1]).contiguous()
        self._held.append(x)
        return x.data_ptr(), (x if x.shape == shape else x.expand(shape)).stride()[:-1]

    @staticmethod
    def written(x: Tensor | None, *shape: int) -> Address | None:
        if x is None:
            return None
        check(x)
        if x.shape != shape or (shape[-1] > 1 and x.stride(-1) != 1):
            raise ValueError(
                f"expected room for {list(shape)} with its last axis contiguous, but got "
                f"{list(x.shape)} with strides {list(x.stride())}"
            )
        return x.data_ptr(), x.stride()[:-1]
