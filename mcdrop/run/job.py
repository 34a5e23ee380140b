"""What both routes of a chain share: its sizes, and its tensors as the kernels want them."""

import abc
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.masks import Masks, check_rows
from ..core.meaning import Meaning
from ..core.moments import Request
from ..core.native import DTYPES
from ..graph.chain import Chain, Description, Tensors


def addresses_of(tensors: Tensors) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def row_indices_for(sizes: dict[str, Any], masks: Masks) -> int:
    """Their address, for a native job of those sizes. Only one with masks knows where rows are."""
    if masks.row_indices is None or sizes["shared_masks"]:
        return 0
    has_dropout = any(step[0] == "dropout" for step in sizes["steps"])
    return masks.indices_address(sizes["rows"]) if has_dropout else 0


def empty_results(x: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """On the device of `x`, with the shapes of `Request.result_shapes`."""
    # A size that is given by name takes torch half as long to parse.
    first = x.new_empty(size=shapes[0], dtype=torch.float32)
    if len(shapes) == 1:
        return [first]
    like = torch.empty_like
    results = [first, like(first), like(first), like(first)]
    if len(shapes) == 6:
        entropy = first.new_empty(size=shapes[4])
        results += [entropy, like(entropy)]
    return results


class Job(abc.ABC):
    """A chain at given sizes, ready to run on any tensors that have them."""

    def __init__(
        self,
        chain: Chain,
        output: str,
        request: Request,
        shared_masks: bool,
        x: Description,
        *tensors: Description | None,
        allow_tf32: bool = False,
    ) -> None:
        """A softmax is over the units. `allow_tf32` is torch's setting for its own products."""
        self.allow_tf32 = allow_tf32
        shape, dtype = chain.sample_shape(x[0]), x[1]
        self._widths, self._layout = chain.widths(x, tensors), chain.layout
        self._chain, self._input_shape = chain, shape
        for sampled in ((x, *tensors)[place] for place in chain.sampled):
            if sampled and sampled[0][0] != request.samples:
                raise ValueError(
                    f"{request.samples} samples are wanted, but an operand has {sampled[0][0]}"
                )
        self._rows, positions, _ = chain.layout.sizes(shape)
        self.shape = chain.layout.with_units(shape, self._widths[-1])
        """That of one sample."""
        Meaning(output, chain.layout.unit_axis).check_classes(self.shape)
        self._is_empty = not math.prod(shape)
        # The kernels read and write [rows, positions, units].
        self._is_in_order = chain.layout.is_in_order(shape)
        written = self.shape if self._is_in_order else [self._rows, positions, self._widths[-1]]
        self._result_shapes = request.result_shapes(written, Meaning(output))
        self._has_class_axis = output == "softmax"
        owners = list(enumerate(chain.owners(), 1))
        self._norms = [place for place, owner in owners if owner.endswith("norm")]
        adds = [place for place, owner in owners if owner == "add"]
        self._reordered = [] if self._is_in_order else [0, *adds]
        self.sizes: dict[str, Any] = {
            "dtype": DTYPES[dtype],
            "inputs": self._widths[0],
            "steps": [
                (name, {"linear": width, "add": int(place in chain.sampled)}.get(name, value), site)
                for (name, value, site), width, place in zip(
                    chain.steps, self._widths[1:], chain.places()
                )
            ],
            "rows": self._rows,
            "positions": positions,
            "output": output,
            # Or they would all be the same.
            "samples": request.samples if chain.is_sampled or request.draws else 1,
            "shared_masks": shared_masks or not chain.layout.has_examples,
            "z": request.z,
            "sampled_input": 0 in chain.sampled,
        }
        """The arguments of the native module's Job."""
        if not self._is_empty:
            self._prepare(chain, x, tensors)

    @abc.abstractmethod
    def _prepare(self, chain: Chain, x: Description, tensors: Sequence[Description | None]) -> None:
        """Does what all calls have in common. A job with no rows skips this and the next two."""

    @abc.abstractmethod
    def fill(
        self,
        results: list[Tensor],
        operands: list[Any],
        masks: Masks,
        first_sample: int,
        instruction_set: int,
    ) -> None:
        """Writes what `allocate` gave, from what `operands` gave."""

    @abc.abstractmethod
    def _description(self, results: list[Tensor], operands: list[Any], masks: Masks) -> str: ...

    def operands(self, x: Tensor, tensors: Tensors) -> list[Tensor | None]:
        """The input and the tensors, with their values in memory as the kernels read them."""
        operands: list[Any] = [x, *tensors]
        for place in self._reordered:
            operands[place] = self._chain.by_points(operands[place], place, len(self._input_shape))
        operands = [
            t
            if t is None or (t.is_contiguous() and not t.is_neg())
            else t.resolve_neg().contiguous()
            for t in operands
        ]
        for index in self._norms:
            norm = operands[index]
            operands[index] = None if norm is None else norm.float()
        return operands

    def allocate(self, x: Tensor) -> list[Tensor]:
        return empty_results(x, self._result_shapes)

    def run(
        self,
        x: Tensor,
        tensors: Tensors,
        masks: Masks,
        first_sample: int = 0,
        instruction_set: int = 0,
    ) -> list[Tensor]:
        """The fields of a prediction, or the draws alone."""
        results = self._by_points(x, tensors, masks, first_sample, instruction_set)
        return results if self._is_in_order else self._in_input_order(results, self._input_shape)

    def draws(self, x: Tensor, tensors: Tensors, masks: Masks, first_sample: int) -> Tensor:
        """Of a job that gives draws: in the input's dtype, with the units last in memory."""
        draws = self._by_points(x, tensors, masks, first_sample, 0)[0]
        draws = draws if x.dtype is torch.float32 else draws.to(x.dtype)
        return draws if self._is_in_order else self._layout.join(draws, self._input_shape)

    def _by_points(
        self, x: Tensor, tensors: Tensors, masks: Masks, first_sample: int, instruction_set: int
    ) -> list[Tensor]:
        check_rows(masks.row_offset, self._rows)
        results = self.allocate(x)
        if not self._is_empty:
            self.fill(results, self.operands(x, tensors), masks, first_sample, instruction_set)
        return results

    def _in_input_order(self, results: list[Tensor], shape: Sequence[int]) -> list[Tensor]:
        join, fields = self._layout.join, 4 if self._has_class_axis else 6
        entropies = [
            join(x[..., None], shape).squeeze(self._layout.unit_axis) for x in results[fields:]
        ]
        return [x.contiguous() for x in (*(join(x, shape) for x in results[:fields]), *entropies)]

    def describe(self, x: Tensor, tensors: Tensors, masks: Masks) -> str:
        """Which route, kernels and products it takes."""
        if self._is_empty:
            return "no kernel, since there are no rows"
        return self._description(self.allocate(x), self.operands(x, tensors), masks)
