from collections.abc import Sequence

INSTRUCTION_SETS: list[str]
MAX_LAYERS: int
MAX_STEPS: int
CUDA_BUILD: str | None

def cuda_obstacle(device: int, /) -> str: ...

class CudaPlan:
    workspace_bytes: int

class Job:
    def __init__(
        self,
        dtype: int,
        inputs: int,
        steps: Sequence[tuple[str, float]],
        layers: Sequence[tuple[int, int, int]],
        input: int,
        rows: int,
        positions: int,
        output: int,
        samples: int,
        seed: int,
        row_offset: int,
        shared_masks: bool,
        z: float,
        results: Sequence[int],
        /,
    ) -> None: ...
    def run_cpu(self, threads: int, instruction_set: int, method: int, /) -> None: ...
    def plan_cuda(self, device: int, /) -> CudaPlan: ...
    def run_cuda(self, plan: CudaPlan, workspace: int, device: int, stream: int, /) -> None: ...
