from collections.abc import Sequence

INSTRUCTION_SETS: list[str]
MAX_LAYERS: int
MAX_STEPS: int
CUDA_BUILD: str | None

def cuda_obstacle(device: int, /) -> str: ...

class CudaLaunch:
    workspace_bytes: int
    def run(self, workspace: int, stream: int, /) -> None: ...

class Job:
    def __init__(
        self,
        dtype: int,
        inputs: int,
        steps: Sequence[tuple[str, float]],
        rows: int,
        positions: int,
        output: int,
        samples: int,
        shared_masks: bool,
        z: float,
        /,
    ) -> None: ...
    def run_cpu(
        self,
        addresses: Sequence[int],
        row_offset: int,
        sample_offset: int,
        threads: int,
        instruction_set: int,
        method: int,
        /,
    ) -> None: ...
    def plan_cuda(
        self, addresses: Sequence[int], row_offset: int, sample_offset: int, device: int, /
    ) -> CudaLaunch: ...

class MaskJob:
    def __init__(
        self,
        site: int,
        rate: float,
        first_sample: int,
        samples: int,
        first_row: int,
        rows: int,
        row_words: int,
        seed: int,
        words: int,
        /,
    ) -> None: ...
    def run_cpu(self, threads: int, /) -> None: ...
    def run_cuda(self, device: int, stream: int, /) -> None: ...
