"""A rehearsal of tests/gpu.sh, so that no time on a GPU is lost to a fault in the script."""

import json
import os
import subprocess
import sys

import pytest
from programs import TESTS

# `timeout` takes SIGALRM as its deadline, so this runs out of time at the same place anywhere.
MISHAPS = """
import itertools, os, signal, time

calls = itertools.count()

def pytest_runtest_call(item):
    call = next(calls)
    assert call != 1, "a planted failure"
    if call == 3:
        open(os.environ["SO_FAR"], "w").write(open(item.config.option.results).read())
        os.kill(os.getppid(), signal.SIGALRM)
        time.sleep(60)
"""
STAGES = (
    "build check benchmark kernels memcheck float32 bfloat16 networks tests "
    "racecheck synccheck tf32"
)


def rehearse(folder, *arguments, **environment):
    """The exit status, and each stage's verdict."""
    command = [TESTS / "gpu.sh", "--cpu", "--out", folder, *arguments]
    own = {"PYTHON": sys.executable, "PYTEST_ADDOPTS": "", "CUDA_VISIBLE_DEVICES": ""}
    own["PYTEST_XDIST_WORKER"] = ""  # pytest-benchmark times nothing under xdist
    status = subprocess.run(command, env=os.environ | own | environment).returncode
    lines = (folder / "summary.txt").read_text().splitlines()
    return status, dict(line.split(" after ")[0].split(": ") for line in lines)


def with_stand_ins(folder, script):
    """An environment in which Python and compute-sanitizer are this shell script."""
    for name in ("python", "compute-sanitizer"):
        (folder / name).write_text(f'#!/bin/bash\necho "$PWD $*"\n{script}\n')
        (folder / name).chmod(0o755)
    return {"PYTHON": str(folder / "python"), "PATH": f"{folder}:{os.environ['PATH']}"}


def test_every_stage_runs_in_order_despite_a_failure(tmp_path):
    environment = with_stand_ins(tmp_path, '[[ "$*" != *memcheck* ]]')
    status, verdicts = rehearse(tmp_path, **environment)
    assert status == 1
    assert list(verdicts) == STAGES.split()
    assert verdicts.pop("memcheck") == "failed with status 1"
    assert set(verdicts.values()) == {"passed"}
    assert (tmp_path / "benchmark.log").read_text() == f"{tmp_path} -m mcdrop --benchmark\n"


@pytest.mark.parametrize(
    ("script", "expected", "verdict"),
    [("false", 1, "failed with status 1"), ("exec sleep 60", 124, "ran out of time")],
)
def test_nothing_follows_a_failed_build_or_the_deadline(tmp_path, script, expected, verdict):
    environment = with_stand_ins(tmp_path, script)
    status, verdicts = rehearse(tmp_path, "--seconds", "2", "build", "check", **environment)
    assert (status, verdicts) == (expected, {"build": verdict, "check": "not started"})


def test_an_unknown_stage_is_refused():
    done = subprocess.run([TESTS / "gpu.sh", "bench"], capture_output=True, text=True)
    assert done.returncode == 2
    assert STAGES in done.stderr


def test_a_stage_that_runs_out_of_time_leaves_its_timings_and_tracebacks(tmp_path):
    pytest.importorskip("pytest_benchmark")
    (tmp_path / "mishaps.py").write_text(MISHAPS)
    status, verdicts = rehearse(
        tmp_path,
        "float32",
        PYTHONPATH=str(tmp_path),
        PYTEST_PLUGINS="mishaps",
        SO_FAR=str(tmp_path / "so_far.json"),
    )
    assert (status, verdicts) == (124, {"float32": "ran out of time"})
    during, summary = (tmp_path / "float32.log").read_text().split("= FAILURES =")
    assert "a planted failure" in during
    assert "1 failed, 2 passed" in summary
    timings = json.loads((tmp_path / "so_far.json").read_text())["benchmarks"]
    assert timings[0]["extra_info"]["contestant"] == "mcdrop"
    assert all(timing["stats"]["median"] > 0 for timing in timings)
