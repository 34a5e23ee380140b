"""Memory does not grow with the number of samples."""

import os
import subprocess
import sys

import pytest
import torch
from cases import Case
from programs import TESTS

# ru_maxrss would start from the parent's, so this reads the peak of the new address space.
PEAKS = """
import re, sys, torch, mcdrop
from torch import nn
from truth import Untraceable
kind, call, *counts = sys.argv[1:]
module = nn.Sequential(nn.Dropout(), nn.Linear(64, 64), nn.Dropout(), nn.Linear(64, 1000))
if kind == "network":
    head = mcdrop.MCDropout(Untraceable(module).eval(), output="softmax")
else:
    head = getattr(mcdrop, kind)(module.eval(), output="softmax")
torch.set_grad_enabled(call == "backward")
for samples in counts:
    result = head.predict(torch.randn(8, 64), samples=int(samples))
    if call == "backward":
        result.optimistic.square().sum().backward()
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def growth(*arguments):
    """In KiB. Holding the outputs of 10,000 samples would take 312,500."""
    # With a fixed threshold, glibc gives large blocks back, and the peak is that of live tensors.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    command = [sys.executable, "-c", PEAKS, *map(str, arguments)]
    few, many = map(int, subprocess.check_output(command, cwd=TESTS, env=environment).split())
    return many - few


def test_peak_memory_of_the_cpu_kernel():
    assert growth("FusedMCHead", "forward", 100, 10_000) < 1024


@pytest.mark.parametrize("call", ["forward", "backward"])
@pytest.mark.parametrize("kind", ["MCDropout", "network"])
def test_peak_memory_in_pytorch(kind, call, monkeypatch):
    monkeypatch.setenv("MCDROP_ROUTE", "pytorch")
    # From three chunks on, since one chunk is still held while the next is drawn.
    assert growth(kind, call, 400, 10_000) < 4096


@pytest.mark.cuda
@pytest.mark.parametrize("samples", [100, 10_000, 1_000_000])
@pytest.mark.parametrize("parts", [(0.5, 512, "relu", 0.5, 1000), (0.5, 10)])
def test_peak_memory_on_cuda(monkeypatch, parts, samples):
    """The workspace grows only to 128 MiB of activations, and 128 KiB for each multiprocessor."""
    monkeypatch.setenv("MCDROP_ROUTE", "fused")
    head, x = Case((8, 256), parts).build(device="cuda")
    head.predict(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    head.predict(x, samples=samples)
    partial_sums = torch.cuda.get_device_properties().multi_processor_count << 17
    assert torch.cuda.max_memory_allocated() - before <= (128 + 2 << 20) + partial_sums
