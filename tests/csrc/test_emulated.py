"""The CUDA kernels' own source on the host emulator, under sanitizers."""

import functools
import json
import re

import corners
import pytest
import torch
from cases import DTYPES, Case, assert_accurate, ragged_cases
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import (
    ADDRESS,
    SOURCES,
    Emulator,
    ProgramError,
    build_emulated,
    emulator_command,
    execute,
    run_program,
)
from residuals import Blocks, ragged_blocks
from some_rows import assert_takes_some_rows
from truth import assert_same, chain_samples

from mcdrop.core import masks
from mcdrop.core.layout import Layout

pytestmark = pytest.mark.host_build
THREAD = ["-fsanitize=thread"]

# Small grids, but several tiles a block, more slices than stages, and ragged edges.
PATHS = {
    "narrow": (
        Case((5, 70), (0.3, 50, "relu", 0.1, 3), samples=60),
        {"narrow": 1, "multiprocessors": 1},
    ),
    "narrow in rounds": (
        Case((1, 13), (0.05, 100, "gelu", 0.5, 0.2, 2), "sigmoid", 150),
        {"narrow": 1},
    ),
    "narrow in turns": (  # the last of which has nothing left in the second wave
        Case((1, 500), (0.2, 20, "relu", 0.5, 3), samples=520),
        {"narrow": 1, "multiprocessors": 3},
    ),
    "narrow split": (Case((2, 700), (0.2, 13), "sigmoid", 20), {"narrow": 1, "multiprocessors": 4}),
    "wide": (
        Case((3, 168), (0.5, 500, "relu", 0.2, 10), samples=47),
        {"wide": 1, "multiprocessors": 1},
    ),
    "wide split": (
        Case((1, 1003), (0.2, 40, "tanh", 0.1, 5), samples=20),
        {"wide": 1, "multiprocessors": 3},
    ),
    "wide in rounds": (Case((2, 20), (0.1, 300), samples=40), {"wide": 1, "budget": 1}),
    "large split": (Case((1, 2000), (0.5, 250), samples=5), {"wide": 1, "multiprocessors": 6}),
    "compacted": (Case((3, 301), (0.2, 270, "relu", 0.5, 3), samples=110), {"wide": 1}),
    "compacted in rounds": (
        Case((1, 288), (0.5, 130), "identity", 500),
        {"wide": 1, "budget": 600_000},
    ),
    "too few zeros": (Case((2, 256), (0.1, 130), samples=128, zeros=False), {"wide": 1}),
    "narrow mixing": (
        Case((3, 40), (0.2, "batch_norm", 60, "layer_norm", 0.1, 44, "maxout", 5), samples=20),
        {"narrow": 1},
    ),
    "wide mixing": (
        Case(
            (3, 40),
            (0.2, "layer_norm", 300, "maxout", "batch_norm", 0.1, 20, "layer_norm"),
            samples=20,
        ),
        {"wide": 1},
    ),
    "no layer": (Case((3, 8), (40, 0.3), "sigmoid", 14), {"wide": 1, "budget": 1}),
    "many classes": (Case((1, 8), (0.3, 1500), samples=2), {"wide": 1}),
    "many samples": (Case((1, 8), (0.3, 1), "identity", 700), {"wide": 1}),
}


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    @functools.cache
    def build(dtype, *sanitizer):
        return Emulator(tmp_path_factory.mktemp("emulator"), dtype, sanitizer)

    return build


def check(emulator, case, dtype, **options):
    head, x = case.build(dtype)
    got, report = emulator.run(head, x, case.call, **options)
    assert_accurate(got, head, x, dtype, **case.call)
    return got, report


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_path(emulator, dtype):
    seen = set()
    for case, options in PATHS.values():
        report = check(emulator(dtype, *ADDRESS), case, dtype, **options)[1]
        check(emulator(dtype, *ADDRESS), case, dtype, draws=True, reversed=True, **options)
        seen |= {report["kernel"], *report["products"]}
        seen |= {"compact"} if report["compact"] else set()
        counts = "blocks", "rounds", "turns", "warp_splits"
        seen |= {f"{report['kernel'][:4]} {key}" for key in counts if report[key] > 1}
    assert seen >= {"narrow_64", "narrow_128", "wide", "large", "small", "small split"}
    assert seen >= {"large split", "compact"}
    assert seen >= {"narr blocks", "narr rounds", "wide blocks", "wide rounds"}
    assert seen >= {"narr turns", "narr warp_splits"}


@pytest.mark.parametrize(
    "path",
    ["narrow", "narrow in rounds", "narrow in turns", "wide in rounds", "compacted in rounds"],
)
def test_a_job_cut_into_launches_gives_the_same_bits(emulator, path):
    case, options = PATHS[path]
    head, x = case.build(torch.bfloat16)
    run = functools.partial(emulator(torch.bfloat16, *ADDRESS).run, head, x, case.call)
    options = options | ({"multiprocessors": 1} if path == "narrow in rounds" else {})
    (whole, one), (cut, several) = run(**options), run(launch_cycles=1, **options)
    assert one["launches"] == 1 < several["launches"]
    assert_same(cut, whole)


def to_tf32(x):
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@pytest.mark.parametrize(
    ("shape", "outputs", "kernel"),
    [((2, 70), 50, "narrow"), ((2, 70), 50, "wide"), ((2, 301), 270, "wide")],
    ids=["narrow", "wide", "compacted"],
)
def test_allowing_tf32_takes_one_product_of_rounded_factors(emulator, shape, outputs, kernel):
    case = Case(shape, (0.5, outputs), "identity", 110 if outputs > 50 else 10)
    head, x = case.build()
    run = functools.partial(emulator(torch.float32, *ADDRESS).run, head, x, case.call, True)
    (got, one), (_, three) = run(tf32=1, **{kernel: 1}), run(**{kernel: 1})
    assert one["compact"] == (outputs > 50)
    assert 3 * one["tensor_operations"] == three["tensor_operations"]

    weight = head._module[1].weight
    weight.copy_(to_tf32(weight))
    exact = chain_samples(head, to_tf32(x), **case.call)  # a rescale by 2 rounds nothing
    # Each four products cost at most a float32 rounding, and TF32's own would be 8192 of them.
    allowed = shape[1] / 4 * torch.finfo().eps * exact.abs().max()
    assert (got - exact).abs().max() <= allowed

    x[0, 0] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)  # CUDA's own NaN
    assert run(tf32=1, **{kernel: 1})[0][:, 0].isnan().all()


@pytest.mark.parametrize("wide", [0, 1])
def test_a_rate_of_zero_leaves_no_steps(emulator, wide):
    case = Case((3, 8), (0.3, 5))
    head, x = case.build()
    head.p = 0
    got = emulator(torch.float32, *ADDRESS).run(head, x, case.call, wide=wide)[0]
    torch.testing.assert_close(got.mean, head._module(x).softmax(-1))
    assert not got.std.any()


@settings(max_examples=80)
@given(
    case=ragged_cases(widest=140, most_samples=40),
    dtype=st.sampled_from(DTYPES),
    options=st.fixed_dictionaries(
        {
            **dict.fromkeys(["wide", "reversed", "draws", "misaligned"], st.booleans()),
            "multiprocessors": st.sampled_from([1, 2, 5]),
            "budget": st.sampled_from([1, 1 << 20]),
            "launch_cycles": st.sampled_from([10**5, 10**8]),
        }
    ),
)
def test_ragged_shapes(emulator, case, dtype, options):
    check(emulator(dtype, *ADDRESS), case, dtype, **options)


def check_blocks(emulator, blocks, dtype, draws=False, misaligned=False, **options):
    command = emulator_command(emulator.program, options)
    return json.loads(blocks.check_program(*command, dtype, dtype, draws, misaligned))


@settings(max_examples=30)
@given(
    blocks=ragged_blocks(widest=140, most_samples=30),
    dtype=st.sampled_from(DTYPES),
    options=st.fixed_dictionaries(
        {
            **dict.fromkeys(["wide", "reversed", "draws", "misaligned"], st.booleans()),
            "multiprocessors": st.sampled_from([1, 3]),
            "budget": st.sampled_from([1, 1 << 20]),
        }
    ),
)
def test_ragged_residual_blocks(emulator, blocks, dtype, options):
    check_blocks(emulator(dtype, *ADDRESS), blocks, dtype, **options)


RESIDUAL = ("fork", 40, "relu", 0.2, 70, "add*", "join", "fork", "layer_norm", 70, "join", "add")
RESIDUAL_PATHS = {
    "narrow": (Blocks((3, 70), RESIDUAL, 50, True), {"narrow": 1, "multiprocessors": 1}),
    "narrow split": (
        Blocks((1, 128), (0.1, "fork", 8, 128, "add*", "join"), 10),
        {"narrow": 1, "multiprocessors": 4},
    ),
    "wide": (Blocks((2, 70), RESIDUAL, 20, True), {"wide": 1, "budget": 1}),
    "large": (
        Blocks((1, 250), ("fork", 250, "join"), 128, True),
        {"wide": 1, "multiprocessors": 1},
    ),
    "compacted": (Blocks((2, 256), (0.2, 260, "add", "relu"), 100), {"wide": 1}),
}


@pytest.mark.parametrize("path", RESIDUAL_PATHS)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_residuals_have_no_races(emulator, dtype, path):
    blocks, options = RESIDUAL_PATHS[path]
    report = check_blocks(emulator(dtype, *THREAD), blocks, dtype, **options)
    assert report["kernel"] == ("narrow_128" if "narrow" in path else "wide")
    assert (report["warp_splits"] > 1) == (path == "narrow split")
    # In 16 bits, a large product has no registers for them.
    if path in ("large", "compacted"):
        assert (report["compact"] or "large" in report["products"]) == (dtype == torch.float32)


def runner(emulator, **options):
    """The `run` of tests/corners.py."""
    return lambda head, x, draws=False: emulator.run(head, x, corners.CALL, draws, **options)[0]


@pytest.mark.parametrize("kernel", ["narrow", "wide"])
@pytest.mark.parametrize("samples", corners.SAMPLES)
@pytest.mark.parametrize("corner", corners.CHECKS)
def test_numerical_corners(emulator, corner, samples, kernel):
    run = runner(emulator(torch.float32, *ADDRESS), budget=1 << 16, **{kernel: 1})
    corner(run, samples)


@pytest.mark.parametrize("output", ["identity", "softmax", "sigmoid"])
def test_many_rounds_add_no_error(emulator, output):
    run = runner(emulator(torch.float32, *ADDRESS), wide=1, multiprocessors=1, budget=1)
    corners.many_rounds(run, output, 8000)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_no_races(emulator, dtype, path):
    case, options = PATHS[path]
    check(emulator(dtype, *THREAD), case, dtype, **options)


# The most that each may have: of tensor_share, of bytes asked of global memory over those of its
# weights and inputs (caches serve the repeats), and of bank conflicts over shared-memory passes.
WIDE, NARROW = {"wide": 1}, {"narrow": 1}
SCALED_DOWN = {
    "vgg-one": (Case((1, 1024), (0.5, 1024), samples=100), {"multiprocessors": 8}, 1.3, 3.2, 0.03),
    "vgg-batch": (Case((4, 512), (0.5, 512, "relu", 0.5, 64), samples=100), WIDE, 0.75, 7, 0.04),
    "last-layer": (Case((5, 512), (0.2, 250), samples=100, zeros=False), WIDE, 1.06, 16, 0.03),
    "text": (Case((4, 768), (0.2, 2), samples=100), NARROW, 4.5, 20, 0.01),
    "tabular": (Case((2, 13), (0.05, 50, "relu", 0.05, 1), "identity", 1000), NARROW, 3.4, 80, 0.1),
    "pixels": (Case((16, 256), (0.1, 21), samples=30), NARROW, 1.25, 7, 0.04),
}


def tensor_share(report, case, dtype):
    """Tensor-core operations, over those of dense products with no padding."""
    head = case.build()[0]
    weights = sum(weight.numel() for weight in head.parameters() if weight.dim() == 2)
    per_operation = 16 * 8 * 8 / 3 if dtype == torch.float32 else 16 * 8 * 16
    return report["tensor_operations"] * per_operation / (case.shape[0] * case.samples * weights)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("name", SCALED_DOWN)
def test_counts(emulator, dtype, name):
    case, options, tensor, reads, conflicts = SCALED_DOWN[name]
    report = check(emulator(dtype, *ADDRESS), case, dtype, budget=1 << 24, counting=1, **options)[1]
    head, x = case.build(dtype)
    least_bytes = x.nbytes + sum(weight.nbytes for weight in head.parameters())
    assert tensor_share(report, case, dtype) <= tensor
    assert report["global_read"] <= reads * least_bytes
    assert report["shared_conflicts"] <= conflicts * report["shared_passes"]
    if "narrow" in options:
        assert report["grid_barriers"] == 0
        assert report["global_written"] < 4 * case.shape[0] * case.samples * 6


SYNCHRONISATIONS = [
    f"{path.name}:{number}"
    for path in sorted((SOURCES / "cuda").glob("*.cuh"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if path.name != "primitives.cuh" and re.search(r"(sync_\w+|wait_copies<.*>)\(\);", line)
]


def test_the_mask_kernel(tmp_path):
    program, rate = build_emulated(tmp_path, "run_masks", *ADDRESS), masks.rounded(0.3)
    drawn = masks.Masks(torch.tensor(-77), 2**32 - 9, by_rule=True)
    expected = drawn.keep_stacked(range(8, 1, -3), rate, range(5, 9), (9, 2, 75), Layout())
    for unpacked in (0, 1):
        words = [-77, rate, 5, 8, 2**32 - 9, -3, *expected.shape, unpacked]
        printed = execute("setarch", "-R", program, *words)
        assert list(map(int, printed)) == expected.flatten().tolist()
    rows = [8, 0, 5]
    words = [-77, rate, 5, 8, 2**32 - 9, -3, *expected[:, :, rows].shape, 1, *rows]
    printed = execute("setarch", "-R", program, *words)
    assert list(map(int, printed)) == expected[:, :, rows].flatten().tolist()


@pytest.mark.parametrize("path", ["narrow", "wide", "compacted in rounds"])
def test_some_rows_of_a_batch(emulator, path):
    case, options = PATHS[path]
    command, arguments = emulator_command(emulator(torch.float32, *ADDRESS).program, options)
    assert_takes_some_rows(case, lambda *job: run_program(command, *job, arguments)[0], True)


def test_barriers_and_waits_are_found():
    assert len(SYNCHRONISATIONS) >= 15


@pytest.mark.parametrize("place", SYNCHRONISATIONS)
def test_a_removed_barrier_or_wait_is_caught(emulator, place):
    def caught(path):
        case, options = PATHS[path]
        try:
            check(emulator(torch.bfloat16, *THREAD), case, torch.bfloat16, removed=place, **options)
        except AssertionError:
            return True
        except ProgramError as error:
            return "data race" in str(error) or "emulator:" in str(error)
        return False

    narrow = place.startswith("narrow")
    assert any(map(caught, sorted(PATHS, key=lambda path: path.startswith("narrow") != narrow)))
