"""Installing where the kernels cannot be built."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from programs import TESTS
from torch import nn
from truth import SAMPLES, SEED, true_samples

USE = """
import sys, warnings, torch, mcdrop
assert mcdrop.__file__.startswith(sys.argv[1])
results = []
for kind, module, x in torch.load("cases.pt", weights_only=False):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        head = getattr(mcdrop, kind)(module.eval(), output="identity", samples=int(sys.argv[2]))
        calls = [call(x, seed=int(sys.argv[3])) for call in [head.sample] + [head.predict] * 2]
        head.predict(x, tolerance=0.1), head.explain(x), mcdrop.predict_dataset(head, x)
    results.append((calls[0], calls[2].mean, head.fused, [str(one.message) for one in caught]))
torch.save(results, "results.pt")
"""


@pytest.fixture
def source(tmp_path):
    folder, ignored = tmp_path / "source", shutil.ignore_patterns("*.so", "__pycache__")
    for name in ("mcdrop", "csrc"):
        shutil.copytree(TESTS.parent / name, folder / name, ignore=ignored)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(TESTS.parent / name, folder)
    return folder


def install(source, **variables):
    options = (
        "--no-deps",
        "--no-build-isolation",
        "--no-compile",
        "--target",
        source.parent / "site",
    )
    own = {key: value for key, value in os.environ.items() if not key.startswith("MCDROP")}
    command = [sys.executable, "-m", "pip", "install", *options, source]
    return subprocess.run(command, env=own | variables, capture_output=True, text=True)


def test_without_a_compiler_the_package_works_and_warns_once(source, tmp_path):
    assert install(source, CXX="no-such-compiler").returncode == 0
    dense = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 3))
    windows = nn.Sequential(nn.Dropout(), nn.Conv1d(2, 3, 3), nn.MaxPool1d(2))
    cases = [
        ("MCDropout", windows, torch.randn(4, 2, 9)),
        ("FusedMCHead", dense, torch.randn(4, 8)),
    ]
    torch.save(cases, tmp_path / "cases.pt")
    site = str(tmp_path / "site")
    # Without `site`, no editable install can lend its kernels.
    paths = {"PYTHONPATH": os.pathsep.join([site, *sys.path[1:]])}
    command = [sys.executable, "-S", "-c", USE, site, str(SAMPLES), str(SEED)]
    subprocess.run(command, cwd=tmp_path, env=os.environ | paths, check=True)
    for (_, module, x), result, axis in zip(cases, torch.load(tmp_path / "results.pt"), (-2, -1)):
        expected, (draws, mean, fused, [warning]) = true_samples(module, x, axis), result
        torch.testing.assert_close((draws, mean), (expected, expected.mean(0)))
        assert not fused
        assert "kernels are not built" in warning


def test_a_fault_in_the_kernels_fails_the_build(source):
    for file in (source / "csrc").rglob("*.cpp"):
        file.write_text("#error planted")
    done = install(source, MCDROP_CUDA="0")
    assert done.returncode != 0
    assert "planted" in done.stderr


def test_a_strict_build_needs_the_tools(source):
    done = install(source, CXX="false", MCDROP_STRICT="1")
    assert done.returncode != 0
    assert "cannot be built, because false fails" in done.stderr
