"""One pass through any network, in which every dropout of torch's draws from our masks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import unrolled
from .masks import Masks
from .moments import ENDINGS
from .settings import sampling_rate

WEIGHT_LAYERS = {"linear", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3))}
_BY_UNIT = {"dropout", "alpha_dropout", "native_dropout"}
_BY_CHANNEL = {"dropout1d", "dropout2d", "dropout3d", "feature_dropout", "feature_alpha_dropout"}
_SELU_FLOOR = -1.7580993408473766


class Sites(TorchFunctionMode):
    """Under vmap, `index` says which of `samples` this is. Otherwise there is only one.

    `added` is the number of the weight layer that gets a dropout of rate `p` before it.
    """

    def __init__(
        self,
        masks: Masks,
        p: float | None,
        added: int | None,
        samples: range,
        index: Tensor | None = None,
    ) -> None:
        super().__init__()
        self._masks, self._p, self._added = masks, p, added
        self._samples, self._index = samples, index
        self._heads = 0
        self.forced = True
        """Whether dropout acts even when told that it is not training."""
        self.count, self.layers = 0, 0
        """How many sites, and how many weight layers, have been passed."""

    def _keep(self, rate: float, shape: Sequence[int]) -> Tensor:
        keep = self._masks.keep(self.count, rate, self._samples, shape or [1])
        self.count += 1
        return (keep[0] if self._index is None else keep[self._index]).view(
            [] if not shape else keep.shape[1:]
        )

    def _drop(self, x: Tensor, rate: float) -> Tensor:
        return self._dropout("dropout", x, rate)  # type: ignore[no-any-return]

    def _dropout(
        self,
        name: str,
        input: Tensor,
        p: float = 0.5,
        train: Any = True,
        inplace: bool = False,
        training: Any = True,
    ) -> Any:
        rate = sampling_rate(p, self._p) if self.forced or (train and training) else 0
        result, keep = input, None
        if rate:
            shape = list(input.shape)
            if self._heads and len(shape) == 3:  # torch folds the heads into the rows
                keep = self._keep(rate, [shape[0] // self._heads, self._heads, *shape[1:]])
                keep = keep.expand(shape[0] // self._heads, *keep.shape[1:]).flatten(0, 1)
            elif name.rstrip("_") in _BY_CHANNEL:
                unbatched = (name, len(shape)) in (("dropout1d", 2), ("dropout3d", 4))
                channels = shape[: 1 if unbatched else 2]
                keep = self._keep(rate, channels)[(..., *[None] * (len(shape) - len(channels)))]
            else:
                keep = self._keep(rate, shape)
            if "alpha" in name:
                scale = 1 / math.sqrt((1 - rate) * (1 + rate * _SELU_FLOOR**2))
                result = ((input - _SELU_FLOOR) * keep + (1 - rate) * _SELU_FLOOR) * scale
            else:
                result = (input * keep).div_(1 - rate)
            if inplace or name.endswith("_"):
                result = input.copy_(result)
        if name == "native_dropout":
            return result, (input.new_ones(()).bool() if keep is None else keep).expand_as(input)
        return result

    def run(
        self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if name.rstrip("_") in _BY_UNIT or name.rstrip("_") in _BY_CHANNEL:
            return self._dropout(name, *args, **kwargs)
        if name in WEIGHT_LAYERS:
            self.layers += 1
            if self.layers - 1 == self._added and self._p:
                x = self._drop(args[0] if args else kwargs.pop("input"), self._p)
                args = [x, *args[1:]]
        elif name == "scaled_dot_product_attention":
            # vmap has no rule for the fused forms.
            if self._index is not None or (args[4] if len(args) > 4 else kwargs.get("dropout_p")):
                heads, self._heads = self._heads, 0
                result = unrolled.attention(self._drop, *args, **kwargs)
                self._heads = heads
                return result
        elif name == "multi_head_attention_forward":
            self._heads = args[4]
            with self:
                result = unrolled.multi_head_attention(*args, **kwargs)
            self._heads = 0
            return result
        elif name in unrolled.RECURRENT and any(type(arg) is float and arg for arg in args):
            return unrolled.recurrent(self._drop, function, *args)
        return function(*args, **kwargs)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.run(getattr(func, "__name__", "").partition(".")[0], func, args, kwargs or {})


class Survey(Sites):
    """The first pass, which also notes what the later ones need to know."""

    def __init__(self, masks: Masks, p: float | None, added: int | None) -> None:
        super().__init__(masks, p, added, range(1))
        self.largest = 0
        """The most elements in a tensor from the first site on."""
        self.can_batch = True
        self.usual_axis = -1
        self._ending: tuple[str, int | None, Tensor, int] | None = None

    def _keep(self, rate: float, shape: Sequence[int]) -> Tensor:
        self.largest = max(self.largest, math.prod(shape))
        return super()._keep(rate, shape)

    def run(
        self, name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        result = super().run(name, function, args, kwargs)
        if self.count and name in unrolled.RECURRENT:
            self.can_batch = False
        if not isinstance(result, Tensor):
            return result
        if self.count and result._base is None:
            self.largest = max(self.largest, result.numel())
        if name in WEIGHT_LAYERS:
            self.usual_axis = -1 if name == "linear" else int(result.dim() > int(name[-2]) + 1)
        elif (
            plain := name.rstrip("_").removeprefix("special_").replace("expit", "sigmoid")
        ) in ENDINGS:
            axis = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
            self._ending = plain, axis, result, result._version
        return result

    def ending_of(self, output: Tensor) -> tuple[str | None, int | None]:
        """The softmax, log_softmax or sigmoid that gave the output, and its axis."""
        if self._ending:
            name, axis, result, version = self._ending
            same = output is result or (name == "sigmoid" and output._base is result)
            if same and result._version == version:
                return name, axis
        return None, None
