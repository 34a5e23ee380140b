"""`random_graphs.py` runs thousands."""

import random_graphs


def test_random_graphs():
    routes = list(map(random_graphs.check, range(100)))
    for part in ("tiles of", "the fused route", "convolution kernel", "steps in one pass"):
        assert sum(part in route for route in routes) >= 3
