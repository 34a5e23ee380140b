"""Early stopping, Gaussian outputs and active learning, for docs/performance-acting.md."""

import pytest
from arenas import TaskArena
from marks import each_device, each_turn, each_work
from stopping import CLASSIFIERS
from tasks import LARGE_POOL, REGRESSIONS, SMALL_POOLS

from mcdrop.acquisition import METHODS

ARENA = TaskArena


@each_device
@pytest.mark.parametrize("name", ["tolerance", "top", "one T"])
@each_work(CLASSIFIERS)
def test_stopping(race, work, name, device):
    race(work, name, device)


@each_turn
@each_device
@pytest.mark.parametrize("name", ["mcdrop", "loop", "batch", "vmap"])
@each_work(REGRESSIONS)
def test_gaussian(race, work, name, device, turn):
    race(work, name, device, turn=turn)


@each_device
@pytest.mark.parametrize("name", [*METHODS, "bald in PyTorch"])
@each_work([LARGE_POOL])
def test_pool(race, work, name, device):
    race(work, name, device)


@each_turn
@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("name", ["batch_bald", "baal"])
@each_work(SMALL_POOLS)
def test_batch_bald(race, work, name, device, turn):
    race(work, name, device, turn=turn)
