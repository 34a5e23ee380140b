from collections.abc import Sequence

INSTRUCTION_SETS: list[str]
CPU_PRODUCTS: list[str]
MAX_LAYERS: int
MAX_STEPS: int
MAX_ADDENDS: int
MAX_WIDTH: int
MAX_STAGE_SAMPLES: int
CONVOLUTION_PANEL_OUTPUTS: int
CUDA_BUILD: str | None

def route_variable() -> str | None: ...
def normalise_groups_cpu(
    images: int,
    positions: int,
    channels: int,
    groups: int,
    epsilon: float,
    input: int,
    weight: int,
    bias: int,
    output: int,
    threads: int,
    instruction_set: int,
) -> None: ...
def cuda_obstacle(device: int) -> str: ...
def moment_workspace_bytes(instances: int, width: int) -> int: ...

class CudaLaunch:
    @property
    def workspace_bytes(self) -> int: ...
    @property
    def description(self) -> str: ...
    def run(self, workspace: int, stream: int) -> None: ...

class Job:
    def __init__(
        self,
        dtype: str,
        inputs: int,
        steps: Sequence[tuple[str, float, int]],
        rows: int,
        positions: int,
        output: str,
        samples: int,
        shared_masks: bool,
        z: float,
        allow_tf32: bool = False,
        sampled_input: bool = False,
    ) -> None: ...
    def run_cpu(
        self,
        addresses: Sequence[int],
        row_offset: int,
        first_sample: int,
        threads: int,
        instruction_set: int = 0,
        product: str = "",
        row_indices: int = 0,
    ) -> None: ...
    def describe_cpu(self, threads: int) -> str: ...
    def plan_cuda(
        self,
        addresses: Sequence[int],
        row_offset: int,
        first_sample: int,
        device: int,
        row_indices: int = 0,
    ) -> CudaLaunch: ...

class Stage:
    def __init__(
        self,
        job: Job,
        addresses: Sequence[int],
        bias: int,
        strides: Sequence[int],
        tile: Sequence[int],
        row_offset: int,
        first_sample: int,
        samples_first: bool,
        row_indices: int = 0,
    ) -> None: ...
    def steps_cpu(self, threads: int, instruction_set: int) -> None: ...
    def moments_cpu(self, threads: int, instruction_set: int) -> None: ...
    def steps_cuda(self, device: int, stream: int) -> None: ...
    def moments_cuda(self, device: int, stream: int, workspace: int) -> None: ...

class Chunk:
    def __init__(
        self,
        values: int,
        dtype: str,
        output: str,
        form: str,
        sizes: Sequence[int],
        strides: Sequence[int],
        first_sample: int,
        samples: int,
        margin: float,
        results: Sequence[int],
    ) -> None: ...
    def summarise_cpu(self, threads: int, instruction_set: int) -> None: ...

class Pooling:
    def __init__(
        self,
        axes: Sequence[Sequence[int]],
        examples: int,
        channels: int,
        relu: bool,
        input: int,
        output: int,
    ) -> None: ...
    def run_cpu(self, threads: int, instruction_set: int) -> None: ...

class MaskJob:
    def __init__(
        self,
        rate: float,
        starts: Sequence[int],
        site_stride: int,
        shape: Sequence[int],
        unpacked: bool,
        seed: int,
        masks: int,
        row_indices: int = 0,
    ) -> None: ...
    def run_cpu(self, threads: int) -> None: ...
    def run_cuda(self, device: int, stream: int) -> None: ...

_Strided = tuple[int, Sequence[int]] | None

class Dropout:
    def __init__(
        self,
        site: int,
        rate: float,
        seed: int,
        first_sample: int,
        row_offset: int,
        shared_masks: bool,
    ) -> None: ...

class Recurrence:
    def __init__(
        self,
        cell: str,
        reverse: bool,
        samples: int,
        rows: int,
        steps: int,
        inputs: int,
        width: int,
        input: _Strided,
        weights: Sequence[int],
        initial: Sequence[_Strided],
        final: Sequence[_Strided],
        output: _Strided,
        places: _Strided,
        dropout: Dropout | None,
    ) -> None: ...
    def run_cpu(self, threads: int, instruction_set: int) -> None: ...

class Attention:
    def __init__(
        self,
        batch: Sequence[int],
        queries: int,
        keys: int,
        key_width: int,
        value_width: int,
        scale: float,
        query: _Strided,
        key: _Strided,
        bias: _Strided,
        value: _Strided,
        output: _Strided,
        places: _Strided,
        dropout: Dropout,
    ) -> None: ...
    def run_cpu(self, threads: int, instruction_set: int) -> None: ...

class Convolution:
    def __init__(
        self,
        rows: int,
        channels: int,
        outputs: int,
        taps: int,
        lines: int,
        line_length: int,
        tap_offsets: int,
        line_starts: int,
        strides: Sequence[tuple[int, int]],
    ) -> None: ...
    def run_cpu(
        self,
        samples: int,
        shared: bool,
        addresses: Sequence[int],
        scale: float,
        threads: int,
        instruction_set: int,
    ) -> None: ...
