"""Chooses between a chain's two routes, from its sizes and the device's properties.

Costs come from counts and from the makers' peak rates, and only have to rank the routes. They have
not been tuned on a GPU, or on a processor with instructions for bfloat16.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..graph.chain import Chain
from .library import tiling_of
from .stages import padded


class Work(NamedTuple):
    """The sizes of a chain that has no prefix."""

    points: int
    samples: int
    inputs: int
    layers: tuple[tuple[int, int], ...]
    """The inputs and outputs of each weight layer."""
    outputs: int
    itemsize: int

    @property
    def instances(self) -> int:
        return self.points * self.samples

    @property
    def weights(self) -> int:
        return sum(inputs * outputs for inputs, outputs in self.layers)

    @property
    def layer_inputs(self) -> int:
        """The values that go into a weight layer, in all instances."""
        return self.instances * sum(inputs for inputs, _ in self.layers)

    @property
    def layer_values(self) -> int:
        """Those, and the ones that come out."""
        return self.instances * sum(map(sum, self.layers))

    @property
    def end_bytes(self) -> int:
        """Of the input, and of the four results that have its outputs' shape."""
        return self.points * (self.inputs * self.itemsize + 4 * 4 * self.outputs)

    def tiles(self, is_cpu: bool) -> int:
        """On the library route."""
        widest = max(self.inputs, self.outputs, *map(max, self.layers))
        tiling = tiling_of(self.points, self.samples, widest, is_cpu)
        return tiling.tiles(self.points, self.samples)


def work_of(
    chain: Chain, widths: Sequence[int], points: int, samples: int, itemsize: int
) -> tuple[Work, Work]:
    """Of the prefix, and of the rest. If nothing is sampled, all steps are the rest."""

    def part(first: int, last: int, samples: int) -> Work:
        linears = [i for i in range(first, last) if chain.steps[i].name == "linear"]
        layers = tuple((widths[i], widths[i + 1]) for i in linears)
        return Work(points, samples, widths[first], layers, widths[last], itemsize)

    cut = chain.prefix_length() if chain.is_sampled else 0
    return part(0, cut, 1), part(cut, len(chain.steps), samples if chain.is_sampled else 1)


# GPUs


class Gpu(NamedTuple):
    capability: tuple[int, int]
    multiprocessors: int
    hertz: float
    bytes_per_second: float
    shared_bytes: int
    """Of a multiprocessor."""


class Rates(NamedTuple):
    """Multiply-adds in a cycle of one multiprocessor. TF32 has half the rate of 16 bits."""

    float32: int
    sixteen_bits: int
    reach: float
    """The share of the tensor cores' rate that the fused kernel's `mma.sync` can have."""


DATA_CENTRE_RATES = {
    (8, 0): Rates(64, 1024, 1.0),
    (9, 0): Rates(128, 2048, 0.6),
    (10, 0): Rates(128, 4096, 0.25),
    (10, 3): Rates(128, 4096, 0.25),
}
# A GeForce's. They are the lowest for the fused kernel, so any other card is taken for one too.
OTHER_RATES = Rates(128, 256, 1.0)
# The shares of a peak rate that a product reaches.
FUSED_EFFICIENCY, LIBRARY_EFFICIENCY = 0.7, 0.8
LAUNCH_SECONDS = 5e-6
# Our product is taken only where the library's route would cost this many times as much.
CLEARLY_AHEAD = 1.2
# Of the fused kernel, as in csrc/cuda/layout.h.
BLOCK_ROWS, WIDE_COLUMNS = 128, 64
# The shared memory that each narrow kernel needs beside the weights, by its most outputs.
NARROW_BYTES = {64: 40 << 10, 128: 72 << 10}


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    found = torch.cuda.get_device_properties(device)
    # Clocks are in kHz, the bus is in bits, and memory transfers twice in a cycle.
    return Gpu(
        (found.major, found.minor),
        found.multi_processor_count,
        found.clock_rate * 1e3,
        found.memory_clock_rate * 1e3 * 2 * found.memory_bus_width / 8,
        found.shared_memory_per_multiprocessor,
    )


class Counts(NamedTuple):
    launches: int
    bytes: int
    """Read from and written to global memory, with each tensor once in each pass over it."""
    multiply_adds: int
    """Those that the products issue, on whichever cores."""


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _padded_weights(work: Work, columns: int) -> int:
    return sum(padded(inputs) * _round_up(outputs, columns) for inputs, outputs in work.layers)


def _is_narrow(work: Work, gpu: Gpu) -> bool:
    """Whether the fused kernel keeps all weights and activations on the chip."""
    spare = gpu.shared_bytes - _padded_weights(work, 8) * work.itemsize
    widest = max((outputs for _, outputs in work.layers), default=0)
    return any(widest <= most and needed <= spare for most, needed in NARROW_BYTES.items())


def _logit_bytes(work: Work) -> int:
    """They are written in float32, and read for the softmax and again for the moments."""
    return 3 * 4 * work.instances * work.outputs


def fused_counts(work: Work, gpu: Gpu, tf32: bool) -> Counts:
    """As if no input were zero. The wide kernel skips the first layer's where that pays."""
    is_narrow = _is_narrow(work, gpu)
    moved = work.end_bytes + work.weights * work.itemsize
    if not is_narrow:  # each layer's input is written and read
        moved += 2 * work.layer_inputs * work.itemsize + _logit_bytes(work)
    weights = _padded_weights(work, 8 if is_narrow else WIDE_COLUMNS)
    products = 3 if work.itemsize == 4 and not tf32 else 1
    return Counts(1, moved, products * _round_up(work.instances, BLOCK_ROWS) * weights)


def _library_product_bytes(work: Work) -> int:
    return (work.tiles(False) * work.weights + work.layer_values) * work.itemsize


def library_counts(work: Work) -> Counts:
    # Each layer's input is written by a stage, and its output is read by the next.
    stages = work.layer_values * work.itemsize + _logit_bytes(work)
    return Counts(
        work.tiles(False) * (2 * len(work.layers) + 1),
        work.end_bytes + stages + _library_product_bytes(work),
        work.instances * work.weights,
    )


def route_on_gpu(work: Work, gpu: Gpu, tf32: bool) -> str:
    """`tf32` says whether torch may round a float32 product's factors to that."""
    rates = DATA_CENTRE_RATES.get(gpu.capability, OTHER_RATES)
    cycles_per_second = gpu.multiprocessors * gpu.hertz
    tensor_rate = rates.sixteen_bits * 2 / work.itemsize
    library_rate = rates.float32 if work.itemsize == 4 and not tf32 else tensor_rate

    def seconds(counts: Counts, rate: float, overlapped_bytes: int) -> float:
        """A product's own traffic overlaps its arithmetic, and the rest does not."""
        arithmetic = counts.multiply_adds / (rate * cycles_per_second)
        return (
            counts.launches * LAUNCH_SECONDS
            + max(arithmetic, overlapped_bytes / gpu.bytes_per_second)
            + (counts.bytes - overlapped_bytes) / gpu.bytes_per_second
        )

    read = work.weights + (0 if _is_narrow(work, gpu) else work.layer_inputs)
    fused_rate = tensor_rate * rates.reach * FUSED_EFFICIENCY
    fused = seconds(fused_counts(work, gpu, tf32), fused_rate, read * work.itemsize)
    library = seconds(
        library_counts(work), library_rate * LIBRARY_EFFICIENCY, _library_product_bytes(work)
    )
    return "fused" if CLEARLY_AHEAD * fused <= library else "library"


# CPUs. Costs are in cycles of one core.

# Multiply-adds in a cycle that oneDNN reaches in bfloat16, by torch's name for the feature.
BFLOAT16_RATES = {"amx_bf16": 200, "avx512_bf16": 40}
# Those of the fused kernel, in float32 with AVX-512. After a dropout it skips zeros.
FUSED_PREFIX_RATE, FUSED_SAMPLED_RATE = 25, 60
WEIGHT_BYTES_PER_CYCLE, STAGE_CYCLES_PER_VALUE, CALL_CYCLES = 4, 1.0, 100_000


def bfloat16_rate() -> int:
    """Of torch's product on this processor, or 0 if it has no instructions for bfloat16."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return 0
    features = torch.cpu.get_capabilities()
    return max((rate for name, rate in BFLOAT16_RATES.items() if features.get(name)), default=0)


def route_on_cpu(prefix: Work, work: Work, library_rate: int) -> str:
    """`library_rate` is 0 where torch's product has only the fused kernel's instructions."""
    if not library_rate:
        return "fused"

    def products(part: Work, rate: int, passes: int) -> float:
        reading = passes * part.itemsize / WEIGHT_BYTES_PER_CYCLE
        return part.weights * max(part.instances / rate, reading)

    def library(part: Work, tiles: int) -> float:
        stages = part.layer_values * STAGE_CYCLES_PER_VALUE
        calls = tiles * (2 * len(part.layers) + 1) * CALL_CYCLES
        return products(part, library_rate, tiles) + stages + calls

    fused = products(prefix, FUSED_PREFIX_RATE, 1) + products(work, FUSED_SAMPLED_RATE, 1)
    return "library" if library(prefix, 1) + library(work, work.tiles(True)) < fused else "fused"


# Cycles on AVX2. The fused kernel transposes its ends, and its products trail torch's a little.
END_CYCLES_PER_VALUE, FUSED_LAG_PER_MULTIPLY_ADD = 1.2, 0.004
# Beside torch's products, the steps between two of them take a call and a pass over memory.
PASS_CYCLES_PER_VALUE, OPERATION_CYCLES = 1.0, 30_000
# The share of a product that the kernel skips after a ReLU, net of the cost of skipping.
RELU_SAVING_PER_MULTIPLY_ADD = 0.02


def prefers_kernel(
    chain: Chain, widths: Sequence[int], instances: int, dtype: torch.dtype, device: torch.device
) -> bool:
    """Whether a run of steps inside a graph is faster as a chain than around torch's own products.

    `widths` are those of `Chain.widths`, and `instances` those of one call of the chain.
    """
    names = [step.name for step in chain.steps]
    steps = [(name, width) for name, width in zip(names, widths) if name != "fork"]
    if device.type != "cpu":  # there a chain may leave its products to torch, and merges the passes
        return sum(name != "linear" for name, _ in steps) > 1
    runs = itertools.groupby(steps, lambda step: step[0] == "linear")
    passes = [next(run)[1] for is_linear, run in runs if not is_linear]
    if dtype is not torch.float32 and not (dtype is torch.bfloat16 and bfloat16_rate()):
        return True  # torch's products have no instructions for it
    saved = PASS_CYCLES_PER_VALUE * sum(passes) - END_CYCLES_PER_VALUE * (widths[0] + widths[-1])
    has_zeros = False
    for name, inputs, outputs in zip(names, widths, widths[1:]):
        if name == "linear":
            gain = RELU_SAVING_PER_MULTIPLY_ADD if has_zeros else -FUSED_LAG_PER_MULTIPLY_ADD
            saved += gain * inputs * outputs
        has_zeros = name == "relu" or (has_zeros and name in ("dropout", "fork"))
    calls = len(passes) + names.count("linear")
    return instances * saved + (calls - 1) * OPERATION_CYCLES > 0
