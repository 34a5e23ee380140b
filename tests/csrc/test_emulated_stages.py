"""The library route's Python, with its two CUDA kernels on the host emulator, under sanitizers."""

import functools
import tempfile
from pathlib import Path

import corners
import pytest
import torch
from cases import DTYPES, Case, assert_accurate, ragged_cases
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import ADDRESS, TESTS, build_emulated, execute

from mcdrop.core import moments
from mcdrop.run import kernel, stages
from mcdrop.run.plan import plan_for

pytestmark = pytest.mark.host_build
SIZES = "dtype", "inputs", "rows", "positions", "output", "samples", "shared_masks", "z"


def memory_of(tensor):
    """From its first element to its last."""
    size = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.as_strided([size], [1])


def launch_on(options, name, stage, values, results, call, tile, strides=None, samples_first=False):
    """Takes the place of `stages.launch`, once the options are given."""
    program, multiprocessors, backwards = options
    bias = None if stage.bias is None else call.operands[stage.bias]
    tensors = [bias, call.masks.seed, values, *(call.operands[i] for i in stage.tensors), *results]
    files = {id(tensor): memory_of(tensor) for tensor in tensors if tensor is not None}
    words = [name, multiprocessors, backwards, *(stage.sizes[size] for size in SIZES)]
    words += [*(strides or stages.strides_in_route(stage, tile)), samples_first]
    words += [call.masks.row_offset, call.first_sample]
    words += [number for part in tile[:2] for number in (part.start, len(part))]
    words += [len(stage.sizes["steps"]), *(word for step in stage.sizes["steps"] for word in step)]
    words += ["none" if tensor is None else id(tensor) for tensor in tensors]
    with tempfile.TemporaryDirectory() as folder:
        text = " ".join(str(int(word) if isinstance(word, bool) else word) for word in words)
        Path(folder, "stage.txt").write_text(text)
        for file, tensor in files.items():
            tensor.view(torch.uint8).numpy().tofile(f"{folder}/{file}")
        # ThreadSanitizer cannot start under the address randomisation of recent kernels.
        execute("setarch", "-R", program, folder)
        for file, tensor in files.items():
            tensor.copy_(torch.from_file(f"{folder}/{file}", size=len(tensor), dtype=tensor.dtype))


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    @functools.cache
    def build(*sanitizer):
        return build_emulated(
            tmp_path_factory.mktemp("stage"),
            "run_stage",
            *sanitizer,
            f"-I{TESTS / 'emulator/runtime'}",
        )

    return build


@pytest.fixture
def emulate(programs, monkeypatch):
    """After a call to it, heads run their stages on the emulator."""

    def forget_jobs():
        plan_for.cache_clear()
        kernel._job.cache_clear()

    def emulate(sanitizer=ADDRESS, multiprocessors=1, backwards=False, tile_values=1 << 20):
        launch = functools.partial(launch_on, (programs(*sanitizer), multiprocessors, backwards))
        monkeypatch.setenv("MCDROP_ROUTE", "library")
        monkeypatch.setattr(stages, "launch", launch)
        monkeypatch.setattr(moments, "GPU_CHUNK_ELEMENTS", tile_values)
        monkeypatch.setattr(moments, "CHUNK_SAMPLES", 256)
        forget_jobs()

    yield emulate
    forget_jobs()


def check(case, dtype, draws=False):
    head, x = case.build(dtype)
    got = (head.sample if draws else head.predict)(x, **case.call)
    assert_accurate(got, head, x, dtype, **case.call)


# Several blocks of points, several rounds, and reductions that span warps.
PATHS = [
    Case((3, 21), (44, "relu", 0.3, 70, "batch_norm", "gelu", 0.1, 5), samples=40),
    Case((1, 13), (0.05, 0.5, 2), "sigmoid", 150),
    Case((1, 8), (0.3, 1500), samples=2),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", PATHS, ids=str)
def test_every_path(emulate, case, dtype):
    emulate(tile_values=1 << 12)
    check(case, dtype)


@settings(max_examples=20)
@given(
    case=ragged_cases(widest=70, most_samples=20),
    dtype=st.sampled_from(DTYPES),
    draws=st.booleans(),
    backwards=st.booleans(),
)
def test_ragged_shapes(emulate, case, dtype, draws, backwards):
    emulate(backwards=backwards)
    check(case, dtype, draws)


@pytest.mark.parametrize("corner", corners.CHECKS)
def test_numerical_corners(emulate, corner):
    emulate()
    corner(lambda head, x, draws=False: (head.sample if draws else head.predict)(x, seed=1), 300)


@pytest.mark.parametrize("case", PATHS, ids=str)
def test_no_races(emulate, case):
    emulate(["-fsanitize=thread"])
    check(case, torch.bfloat16)
