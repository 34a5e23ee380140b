"""The fused route: one kernel takes a chain from its masks to its moments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.masks import Masks
from ..core.native import _native, stream_of
from ..graph.chain import Chain, Description
from .job import Job, addresses_of, row_indices_for
from .stages import Call, Stages


class FusedJob(Job):
    def _prepare(self, chain: Chain, x: Description, tensors: Sequence[Description | None]) -> None:
        self._native = self._native_job()

    def _native_job(self, **changes: Any) -> "_native.Job":
        return _native.Job(**self.sizes | changes, allow_tf32=self.allow_tf32)

    def fill(
        self,
        results: list[Tensor],
        operands: list[Any],
        masks: Masks,
        first_sample: int,
        instruction_set: int,
    ) -> None:
        x = operands[0]
        addresses = addresses_of((masks.seed, *operands, *results))
        offset, first_sample = masks.row_offset, masks.first_sample + first_sample
        indices = row_indices_for(self.sizes, masks)
        if x.is_cpu:
            threads = torch.get_num_threads()
            self._native.run_cpu(
                addresses, offset, first_sample, threads, instruction_set, "", indices
            )
            return
        device = x.device
        launch = self._native.plan_cuda(addresses, offset, first_sample, device.index, indices)
        size = launch.workspace_bytes
        workspace = x.new_empty(size, dtype=torch.uint8) if size else None
        launch.run(0 if workspace is None else workspace.data_ptr(), stream_of(device))

    def _description(self, results: list[Tensor], operands: list[Any], masks: Masks) -> str:
        x = operands[0]
        if x.is_cpu:
            products = self._native.describe_cpu(torch.get_num_threads())
            kernel = f"the CPU kernel ({_native.INSTRUCTION_SETS[0]}), with the products {products}"
        else:
            addresses = addresses_of((masks.seed, *operands, *results))
            plan = self._native.plan_cuda(addresses, 0, 0, x.device.index)
            kernel = f"the CUDA kernel: {plan.description}"
        return f"the fused route, in {kernel}"


class FusedAfterPrefix(FusedJob):
    """Leaves the prefix to torch's products, as suits a GPU."""

    def _prepare(self, chain: Chain, x: Description, tensors: Sequence[Description | None]) -> None:
        once, _, self._prefix_tensors = chain.split()
        cut, steps = len(once.steps), self.sizes["steps"]
        self._prefix = Stages(self.sizes | {"steps": steps[:cut], "samples": 1}, self._widths, cut)
        self._native = self._native_job(inputs=self._widths[cut], steps=steps[cut:])

    def _after_prefix(self, operands: list[Any], masks: Masks, instruction_set: int) -> list[Any]:
        features = self._prefix.outputs(Call(operands, masks, 0, instruction_set))
        return [features, *operands[1 + self._prefix_tensors :]]

    def fill(
        self,
        results: list[Tensor],
        operands: list[Any],
        masks: Masks,
        first_sample: int,
        instruction_set: int,
    ) -> None:
        rest = self._after_prefix(operands, masks, instruction_set)
        super().fill(results, rest, masks, first_sample, instruction_set)

    def _description(self, results: list[Tensor], operands: list[Any], masks: Masks) -> str:
        return super()._description(results, self._after_prefix(operands, masks, 0), masks)
