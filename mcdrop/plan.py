"""How a chain runs on tensors of given shapes: worked out once, and kept for later calls."""

import functools
import math

import torch
from torch import Tensor

from . import chunks, kernel, moments
from .chain import RESHAPES, Chain, Tensors, parse, run_steps
from .masks import Masks, check_rows
from .moments import Sampling
from .shapes import Description, check


class Plan:
    def __init__(
        self,
        text: str,
        fused: bool,
        sampling: Sampling,
        x: Description,
        *tensors: Description | None,
    ) -> None:
        shape, dtype, device, _ = x
        self.chain = parse(text)
        self.shapes = check(self.chain, sampling, x, tensors)
        leading, widths, output, sampling = self.shapes
        self.rows = math.prod(leading[:1])
        self.result_shapes = sampling.result_shapes(output)
        self.result_dtype = moments.result_dtype(dtype)
        self.is_void = 0 in shape or device.type == "meta"
        self.in_kernel = fused and not kernel.obstacle(text, dtype, device, len(shape))
        self.job: kernel.Job | None = None
        whole = self.in_kernel and not self.is_void and self._kernel_can_summarise()
        # On a GPU, cuBLAS is the faster for what runs once.
        self.once, self.sampled, self.once_tensors = (
            (Chain(()), self.chain, 0) if whole and device.type == "cpu" else self.chain.split()
        )
        if whole:
            if not sampling.draws and all(step.name != "dropout" for step in self.chain.steps):
                sampling = sampling._replace(samples=1)  # they would all be the same
            self.job = kernel.Job(self.sampled, dtype, leading, widths, sampling)

    def _kernel_can_summarise(self) -> bool:
        """Whether the tail only reshapes, and any softmax runs over the units."""
        leading, widths, output, sampling = self.shapes
        if any(call.name not in RESHAPES for call in self.chain.tail):
            return False
        inner = math.prod(leading[len(leading) + 1 + self.chain.unit_axis :])
        return sampling.output != "softmax" or (
            output[sampling.axis] == widths[-1] and math.prod(output[sampling.axis :][1:]) == inner
        )

    def _allocate(self, x: Tensor) -> list[Tensor]:
        first = x.new_empty(self.result_shapes[0], dtype=self.result_dtype)
        if len(self.result_shapes) == 1:
            return [first]
        like = torch.empty_like  # takes half the time of anything that reads a shape
        results = [first, like(first), like(first), like(first)]
        if len(self.result_shapes) == 6:
            entropy = first.new_empty(self.result_shapes[4])
            results += [entropy, like(entropy)]
        return results

    def run(
        self, x: Tensor, tensors: Tensors, masks: Masks, instruction_set: int = 0
    ) -> list[Tensor]:
        """The fields of a prediction, or the draws alone."""
        check_rows(masks.row_offset, self.rows)
        if self.is_void:
            return self._allocate(x)
        axis = self.chain.unit_axis
        if axis != -1:
            x = x.movedim(axis, -1)
        if self.once.steps:
            # Autocast has already had its say on the dtype.
            with torch.autocast(x.device.type, enabled=False):
                x = run_steps(x, self.once, tensors)
            tensors = tensors[self.once_tensors :]
        if self.job is None:
            source = chunks.from_kernel if self.in_kernel else chunks.from_torch
            return moments.summarise(
                source(x, self.sampled, tensors, masks, self.shapes), self.shapes.sampling
            )
        results = self._allocate(x)
        self.job.run(x, tensors, masks, results, 0, instruction_set)
        if axis == -1:
            return results
        # The kernel wrote units last. A softmax's entropies have no such axis.
        leading, widths, _, sampling = self.shapes
        for index, result in enumerate(results[: 4 if sampling.output == "softmax" else None]):
            moved = result.view(-1, *leading, widths[-1]).movedim(-1, axis)
            results[index] = moved.contiguous().view(result.shape)
        return results


plan_for = functools.lru_cache(maxsize=256)(Plan)
