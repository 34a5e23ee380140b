"""The CPU kernel in builds that the installed module cannot run or check."""

import platform
import shutil

import corners
import pytest
import torch
from cases import DTYPES, assert_accurate, ragged_cases
from hypothesis import given, settings
from hypothesis import strategies as st
from programs import ADDRESS, FLAGS, SOURCES, TESTS, execute, run_job
from residuals import ragged_blocks

from mcdrop import _native

pytestmark = pytest.mark.host_build
AVX512 = ["-mfma", "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]


@pytest.fixture(scope="module", params=["sanitized", "64-byte vectors", "neon", "clang"])
def command(request, need, tmp_path_factory):
    program, runner = tmp_path_factory.mktemp("cpu") / "run_cpu", []
    compiler = {
        "sanitized": ["g++", "-O1", "-march=native", *ADDRESS],
        # The logic of the AVX-512 build, on any machine.
        "64-byte vectors": ["g++", "-O1", "-DMCDROP_VECTOR_BYTES=64", "-Wno-psabi"],
        "neon": ["aarch64-linux-gnu-g++", "-O2", "-static"],
        "clang": ["clang++", "-O2", "-march=native"],
    }[request.param]
    need(shutil.which(compiler[0]), compiler[0])
    if request.param == "neon" and platform.machine() != "aarch64":
        runner = [need(shutil.which("qemu-aarch64"), "qemu-user")]
    execute(
        *compiler, *FLAGS, "-fopenmp", f"-I{SOURCES}", TESTS / "native/run_cpu.cpp", "-o", program
    )
    return [*runner, program]


@settings(max_examples=60)
@given(
    case=ragged_cases(),
    dtype=st.sampled_from(DTYPES),
    threads=st.sampled_from([1, 3]),
    product=st.sampled_from(["", *_native.CPU_PRODUCTS]),
    draws=st.booleans(),
    misaligned=st.booleans(),
)
def test_ragged_shapes(command, case, dtype, threads, product, draws, misaligned):
    head, x = case.build(dtype)
    got, _ = run_job(
        command, head, x, threads, product, draws=draws, misaligned=misaligned, **case.call
    )
    assert_accurate(got, head, x, torch.float32, **case.call)


@settings(max_examples=10)
@given(blocks=ragged_blocks(most_samples=30), dtype=st.sampled_from(DTYPES), draws=st.booleans())
def test_ragged_residual_blocks(command, blocks, dtype, draws):
    blocks.check_program(command, [3, ""], dtype, torch.float32, draws, misaligned=True)


@pytest.mark.parametrize("corner", corners.CHECKS)
def test_numerical_corners(command, corner):
    def run(head, x, draws=False):
        return run_job(command, head, x, 3, "subtract", draws=draws, **corners.CALL)[0]

    corner(run, 300)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has several builds")
def test_an_instruction_set_shares_no_code_with_the_others(tmp_path):
    built = tmp_path / "kernel.o"
    source = SOURCES / "cpu/kernel.cpp"
    execute(
        "g++",
        *FLAGS,
        "-O1",
        "-fopenmp",
        *AVX512,
        "-DMCDROP_KERNEL=avx512_kernel",
        "-c",
        source,
        "-o",
        built,
    )
    symbols = execute("nm", "--demangle", "--extern-only", "--defined-only", built).splitlines()
    assert not [line for line in symbols if line.split()[1] in "TW"]
    assert any("avx512_kernel" in line for line in symbols)
