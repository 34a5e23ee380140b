"""The two CUDA stage kernels on the host emulator, under sanitizers, with all their callers."""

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
from some_rows import assert_takes_some_rows
from steps_cases import IMAGE, SAMPLES, StepsCase, assert_steps_accurate, channels_last
from summary_cases import ARRANGEMENTS, OUTPUTS, Z, assert_summary_accurate

from mcdrop.core import moments
from mcdrop.core.masks import Masks
from mcdrop.core.meaning import Meaning
from mcdrop.run import kernel, stages, steps, summary
from mcdrop.run.job import row_indices_for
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
    indices = call.masks.row_indices if row_indices_for(stage.sizes, call.masks) else None
    tensors = [bias, indices, call.masks.seed, values]
    tensors += [*(call.operands[i] for i in stage.tensors), *results]
    files = {id(tensor): memory_of(tensor) for tensor in tensors if tensor is not None}
    words = [name, multiprocessors, backwards, *(stage.sizes[size] for size in SIZES)]
    words += [*(strides or stages.strides_in_route(stage, tile)), samples_first]
    words += [call.masks.row_offset, call.masks.first_sample + call.first_sample]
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


def test_some_rows_of_a_batch(emulate):
    emulate()
    case = Case((3, 2, 21), (0.3, 40, "relu", 0.1, 5), samples=6)
    assert_takes_some_rows(case, lambda job, x, masks: job.run(x[0], x[1:], masks))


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


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_steps_of_a_network(emulate, monkeypatch, dtype):
    emulate()
    monkeypatch.setattr(kernel, "steps_job", steps.steps_job.__wrapped__)
    masks = Masks(torch.tensor(5), 3)
    names = "batch_norm", "add", "relu", 0.3, "add*"
    for sampled, instances in ((False, 1000), (True, 1000), (True, 20), (False, 70)):
        monkeypatch.setattr(stages, "SHARED_VALUES", 64 * instances)
        chain, operands = StepsCase((2, 37, 3, 5), names, sampled, IMAGE).build(dtype)
        before, x = list(operands), operands[0]
        # In place where it is sampled and in one tile; or else some channels of a wider tensor.
        x = channels_last(x if instances == 1000 else torch.cat([x, x], -3))[..., -37:, :, :]
        got = kernel.steps_in_kernel(chain, [x, *operands[1:]], masks, SAMPLES, in_place=True)
        assert_steps_accurate(got, chain, before, masks)


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize(("shape", "axis"), [((2, 5, 3, 7), -3), ((30, 41), -1)], ids=str)
def test_the_chunks_of_a_network(emulate, monkeypatch, output, shape, axis):
    emulate(tile_values=1 << 12)
    monkeypatch.setattr(summary, "_kernel_for", lambda *_: summary._InStage)
    meaning = Meaning(output, axis)
    for dtype, draws in ((torch.float32, False), (torch.bfloat16, True)):
        values = torch.randn(8, *shape).to(dtype)
        arrangements = [ARRANGEMENTS[name] for name in ("channels last", "contiguous", "sliced")]
        chunks = [[arrange(x)] for arrange, x in zip(arrangements, values.split([5, 1, 2]))]
        got = summary.summarise(chunks, [meaning], moments.Request(8, Z, draws))[0]
        assert_summary_accurate(got, values, meaning)
    got = summary.summarise([[values[:1]]], [meaning], moments.Request(8, Z, False))[0]
    assert_summary_accurate(got, values[:1], meaning)
    assert not got[1].any()


def test_chunks_of_a_single_number(emulate, monkeypatch):
    emulate()
    monkeypatch.setattr(summary, "_kernel_for", lambda *_: summary._InStage)
    values, meaning = torch.randn(9), Meaning("sigmoid")
    got = summary.summarise(zip(values.split(5)), [meaning], moments.Request(9, Z, False))[0]
    assert_summary_accurate(got, values, meaning)
