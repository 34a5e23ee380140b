"""Random modules against their truth in plain PyTorch. `random_modules.py` runs thousands."""

import collections

import pytest
import random_modules


def test_random_modules():
    routes = collections.Counter(map(random_modules.check, range(150)))
    assert min(routes[route] for route in ("kernel", "replay", "loop")) >= 5


@pytest.mark.filterwarnings("ignore:.*draws its own masks")
@pytest.mark.parametrize("seed", range(60))
def test_dropout_on(seed):
    random_modules.check_dropout_on(seed)
