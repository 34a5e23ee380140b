"""`random_graphs.py` runs thousands."""

import random_graphs
import torch


def test_random_graphs(device):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        routes = [random_graphs.check(seed, device) for seed in range(100)]
    expected = {"cpu": ["tiles of", "convolution kernel"], "cuda": []}[device]
    for part in ("route", "a chain in the kernel", "steps in one pass", *expected):
        assert sum(part in route for route in routes) >= 3
