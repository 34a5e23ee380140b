"""The commands that the README tells users to run."""

import os
import subprocess
import sys

import pytest
from programs import TESTS

from mcdrop import _native


def run(*arguments):
    return subprocess.check_output([sys.executable, *arguments], text=True, cwd=TESTS)


def test_the_self_check():
    report = run("-m", "mcdrop")
    for name in _native.INSTRUCTION_SETS:
        assert f"{name:9} ok" in report
    assert "batched PyTorch" in report


def driver(folder, version):
    """The environment of a machine whose CUDA driver has this version."""
    source = f'extern "C" int cuDriverGetVersion(int* to) {{ *to = {version}; return 0; }}'
    command = ["c++", "-shared", "-xc++", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.mark.parametrize(
    ("version", "wanted", "fetched"), [(13000, "", True), (13000, "0", False), (12080, "", False)]
)
def test_a_driver_without_a_toolkit_asks_for_nvcc(tmp_path, version, wanted, fetched):
    script = "from setuptools import build_meta; print(build_meta.get_requires_for_build_wheel())"
    machine = {"MCDROP_CUDA": wanted, "CUDA_HOME": str(tmp_path)} | driver(tmp_path, version)
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=TESTS.parent, env=os.environ | machine, text=True
    )
    assert ("nvidia-cuda-nvcc" in printed) == fetched


def test_the_core_needs_no_extra():
    script = """
import sys
sys.modules.update(dict.fromkeys(["torchvision", "sklearn", "scipy", "matplotlib"]))
import mcdrop
try:
    mcdrop.plot
except ImportError as error:
    print(error)
"""
    assert "its [plot] extra" in run("-c", script)


def test_requiring_cuda_without_nvcc_is_a_build_error(tmp_path):
    done = subprocess.run(
        [sys.executable, "setup.py", "build_ext", f"--build-temp={tmp_path}"],
        cwd=TESTS.parent,
        env=os.environ | {"MCDROP_CUDA": "1", "CUDA_HOME": str(tmp_path)} | driver(tmp_path, 12080),
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    assert "nvcc was not found" in done.stderr
