"""The recurrence and attention kernels in builds that the installed module cannot run or check."""

import platform
import shutil

import pytest
from programs import ADDRESS, FLAGS, SOURCES, TESTS, execute

pytestmark = pytest.mark.host_build
COMPILERS = {
    # The logic of the AVX-512 build, on any machine.
    "sanitized": ["g++", "-O0", "-DMCDROP_VECTOR_BYTES=64", "-Wno-psabi", *ADDRESS],
    "neon": ["aarch64-linux-gnu-g++", "-O1", "-static"],
}


@pytest.mark.parametrize("build", COMPILERS)
def test_ragged_jobs(build, need, tmp_path):
    compiler, program, runner = COMPILERS[build], tmp_path / "run_sequences", []
    need(shutil.which(compiler[0]), compiler[0])
    if build == "neon" and platform.machine() != "aarch64":
        runner = [need(shutil.which("qemu-aarch64"), "qemu-user")]
    source = TESTS / "native/run_sequences.cpp"
    execute(*compiler, *FLAGS, "-fopenmp", f"-I{SOURCES}", source, "-o", program)
    errors = [float(line) for line in execute(*runner, program).splitlines()]
    assert len(errors) == 45
    assert all(error < 5e-6 for error in errors)


def test_clang_accepts_the_source(need):
    need(shutil.which("clang++"), "clang++")
    options = "-fsyntax-only", "-fopenmp", "-march=native", "-DMCDROP_SEQUENCES=baseline_sequences"
    execute("clang++", *FLAGS, *options, SOURCES / "cpu/sequences.cpp")
