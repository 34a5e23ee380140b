"""The commands that the README tells users to run."""

import os
import subprocess
import sys

from programs import TESTS

from mcdrop import _native


def run(*arguments):
    return subprocess.check_output([sys.executable, *arguments], text=True, cwd=TESTS)


def test_the_self_check():
    report = run("-m", "mcdrop")
    for name in _native.INSTRUCTION_SETS:
        assert f"{name:9} ok" in report
    assert "batched PyTorch" in report


def test_requiring_cuda_without_nvcc_is_a_build_error(tmp_path):
    done = subprocess.run(
        [sys.executable, "setup.py", "build_ext", f"--build-temp={tmp_path}"],
        cwd=TESTS.parent,
        env=os.environ | {"MCDROP_CUDA": "1", "CUDA_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    assert "nvcc was not found" in done.stderr
