"""The one-pass kernels in builds that the installed module cannot run or check."""

import shutil

import pytest
from programs import ADDRESS, FLAGS, SOURCES, TESTS, execute

pytestmark = pytest.mark.host_build


def test_ragged_jobs_under_sanitizers(need, tmp_path):
    need(shutil.which("g++"), "g++")
    # The logic of the AVX-512 build, on any machine.
    options = "-O0", "-fopenmp", "-DMCDROP_VECTOR_BYTES=64", "-Wno-psabi", *ADDRESS, f"-I{SOURCES}"
    execute("g++", *FLAGS, *options, TESTS / "native/run_passes.cpp", "-o", tmp_path / "run_passes")
    errors = [float(line) for line in execute(tmp_path / "run_passes").splitlines()]
    assert len(errors) == 24
    assert all(error < 3e-6 for error in errors)


@pytest.mark.parametrize("compiler", ["clang++", "aarch64-linux-gnu-g++"])
def test_other_compilers_accept_the_source(need, compiler):
    need(shutil.which(compiler), compiler)
    options = "-fsyntax-only", "-fopenmp", "-DMCDROP_PASSES=baseline_passes"
    execute(compiler, *FLAGS, *options, SOURCES / "cpu/passes.cpp")
