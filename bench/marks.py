"""The parameters that the benchmarks share."""

import pytest
import torch
from measure import CudaClock

ON_CUDA = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
    pytest.mark.benchmark(timer=CudaClock()),
]
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_CUDA)])
each_turn = pytest.mark.parametrize("turn", range(3))


def each_work(works):
    return pytest.mark.parametrize("work", works, ids=str)
