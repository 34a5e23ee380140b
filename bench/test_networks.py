"""Whole networks with dropout throughout. A run of this file gives docs/performance-networks.md."""

import pytest
from arenas import NetworkArena
from marks import each_device, each_turn, each_work
from network_contestants import OPPONENTS
from networks import NETWORKS
from pretrained import AT_MANY_ROWS, AT_ONE_ROW
from random_networks import FAMILIES, random_network

ARENA = NetworkArena
FOR_MEMORY = ["mcdrop at 10 T", "streaming loop"]
pytestmark = pytest.mark.filterwarnings("ignore:mcdrop. this head is not fused")


def each_name(*names):
    return pytest.mark.parametrize("name", names)


@each_turn
@each_device
@each_name("mcdrop", "MCDropout", *OPPONENTS, *FOR_MEMORY)
@each_work(NETWORKS)
def test_nine(race, work, name, device, turn):
    if turn and name in FOR_MEMORY:
        pytest.skip("only its memory is reported")
    race(work, name, device, turn=turn)


@pytest.mark.parametrize("turn", range(2))
@each_device
@each_name("mcdrop", *OPPONENTS)
@each_work(range(len(FAMILIES)))
def test_random(race, work, name, device, turn, pytestconfig):
    if pytestconfig.option.small and work < len(FAMILIES) // 2:
        pytest.skip("once is enough to find errors")
    race(random_network(pytestconfig.option.seed, work), name, device, turn=turn)


@each_device
@each_name("head(x)", "mcdrop.predict", "predict_dataset", "loop", "batch")
@each_work(AT_ONE_ROW + AT_MANY_ROWS)
def test_pretrained(race, work, name, device, pytestconfig):
    if pytestconfig.option.small and work in AT_MANY_ROWS[1:]:
        pytest.skip("once is enough to find errors")
    race(work, name, device)
