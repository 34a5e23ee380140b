"""The check before the kernels' first use on a GPU, with the CPU standing in for one."""

import pytest
import torch
from cases import Case, assert_accurate
from torch._subclasses.fake_tensor import FakeTensorMode

from mcdrop import MCDropout, _native
from mcdrop.core import native
from mcdrop.run import first_use
from mcdrop.run.plan import plan_for

CPU = torch.device("cpu")
CASE = Case((3, 8), (9, "relu", 0.3, 5))


@pytest.fixture
def head_and_input(monkeypatch):
    """A head on a device whose kernels are still to be checked."""
    built = CASE.build()
    monkeypatch.setattr(first_use, "CHECKED_DEVICES", {"cpu"})
    for module, name in ((first_use, "_verdicts"), (first_use, "_unreported"), (native, "_faults")):
        monkeypatch.setattr(module, name, {})
    plan_for.cache_clear()
    yield built
    native.device_obstacle.cache_clear()


def test_sound_kernels_pass(device):
    assert first_use.obstacle(torch.empty(0, device=device).device) == ""
    assert first_use.fault_of(torch.empty(0, device=device).device) == ""


def test_the_check_runs_once_and_leaves_the_random_state(head_and_input, monkeypatch):
    head, x = head_and_input
    checked, check = [], first_use.fault_of
    monkeypatch.setattr(first_use, "fault_of", lambda on: checked.append(on) or check(on))
    before = torch.get_rng_state()
    head.predict(x, seed=1), head.sample(x, seed=1)
    assert head.fused
    assert checked == [CPU]
    assert torch.equal(torch.get_rng_state(), before)


def test_the_callers_modes_do_not_reach_the_check(head_and_input):
    with torch.autocast("cpu"), FakeTensorMode(), torch.device("meta"):
        assert first_use.obstacle(CPU) == ""


def fail_to_launch(*_):
    raise RuntimeError("mcdrop could not launch its kernel: planted\nand more")


RUN_CPU = _native.Job.run_cpu
FAULTS = {
    "narrow kernel gave the error .*planted'": (_native.Job, "run_cpu", fail_to_launch),
    # These are the masks of other rows.
    "narrow kernel gave a difference of .* in float32": (
        _native.Job,
        "run_cpu",
        lambda job, addresses, _, *rest: RUN_CPU(job, addresses, 7, *rest),
    ),
    "steps and moments kernels gave a difference": (_native.Stage, "steps_cpu", lambda *_: None),
    "steps and moments kernels gave the error": (_native.Stage, "moments_cpu", fail_to_launch),
    "mask kernel gave other masks": (_native.MaskJob, "run_cpu", lambda *_: None),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_takes_the_pytorch_route_with_one_warning(head_and_input, monkeypatch, message):
    head, x = head_and_input
    # A kernel that writes nothing then leaves NaN, and not the results of an earlier test.
    monkeypatch.setattr(torch.Tensor, "new_empty", spoilt_empty)
    monkeypatch.setattr(*FAULTS[message])
    with pytest.warns(UserWarning, match=f"{message}.*report .*`python -m mcdrop`") as warned:
        got = head.predict(x, **CASE.call)
    assert len(warned) == 1
    assert not head.fused
    assert_accurate(got, head, x, **CASE.call)
    # A second warning would be an error here.
    assert_accurate(head.sample(x, **CASE.call), head, x, **CASE.call)


def spoilt_empty(tensor, *shape, new_empty=torch.Tensor.new_empty, **options):
    made = new_empty(tensor, *shape, **options)
    return made.fill_(torch.nan if made.is_floating_point() else 0)


def test_a_head_that_only_draws_masks_is_checked_too(head_and_input, monkeypatch):
    fused, x = head_and_input
    monkeypatch.setattr(_native.MaskJob, "run_cpu", fail_to_launch)
    head = MCDropout(fused._module, output="softmax", samples=10)
    with pytest.warns(UserWarning, match="are left to PyTorch.*planted") as warned:
        got = head.predict(x, **CASE.call)
    assert len(warned) == 1
    assert_accurate(got, head, x, **CASE.call)
    head.predict(x)


def test_a_capture_puts_the_check_off(monkeypatch):
    gpu, checked = torch.device("cuda", 7), []
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(native, "device_obstacle", lambda _: "")
    monkeypatch.setattr(first_use, "fault_of", lambda on: checked.append(on) or "")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert "call the head once before" in first_use.obstacle(gpu)
    assert not checked
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    assert first_use.obstacle(gpu) == ""
    assert checked == [gpu]
