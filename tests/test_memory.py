"""Memory does not grow with the number of samples."""

import subprocess
import sys

import pytest
import torch
from cases import Case
from programs import TESTS

# ru_maxrss would start from the parent's, so this reads the peak of the new address space.
PEAKS = """
import re, torch
from cases import Case
head, x = Case((8, 256), (0.5, 512, "relu", 0.5, 1000)).build()
for samples in (100, 10_000):
    head.predict(x, samples=samples)
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def test_peak_memory_on_the_cpu():
    few, many = map(int, subprocess.check_output([sys.executable, "-c", PEAKS], cwd=TESTS).split())
    # In KiB. Holding the outputs of 10,000 samples would take 312,500.
    assert many - few < 1024


@pytest.mark.cuda
@pytest.mark.parametrize("parts", [(0.5, 512, "relu", 0.5, 1000), (0.5, 10)])
def test_peak_memory_on_cuda(parts):
    head, x = Case((8, 256), parts).build(device="cuda")
    peaks = []
    for samples in (100, 10_000):
        torch.cuda.reset_peak_memory_stats()
        head.predict(x, samples=samples)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[0] == peaks[1]
