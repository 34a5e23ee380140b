"""The heads, and what they are timed against. A run gives docs/performance-heads.md."""

from dataclasses import replace

import pytest
import torch
from arenas import HeadArena
from marks import ON_CUDA, each_device, each_turn, each_work
from paper import AGAINST_SAMPLES, PAPER, SEGMENTERS
from workloads import LAYERS, MAIN, TINY, TRAINED

ARENA = HeadArena
NAMED = {work.name: work for work in MAIN}
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"]
)
each_rival = pytest.mark.parametrize(
    ("device", "name"),
    [("cpu", name) for name in ("mcdrop", "batched", "compiled", "plain")]
    + [
        pytest.param("cuda", name, marks=ON_CUDA)
        for name in ("mcdrop", "batched", "compiled", "graphed", "autotuned", "plain")
    ],
)


@each_turn
@each_rival
@each_work(MAIN)
@each_dtype
def test_main(race, work, name, device, dtype, turn):
    if turn and (device, dtype) == ("cpu", torch.bfloat16) and name != "mcdrop":
        pytest.skip("most processors take so long over this that one turn is enough")
    race(work, name, device, dtype, turn)


@each_turn
@pytest.mark.parametrize("name", ["mcdrop", "batched", "graphed", "plain"])
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_CUDA)])
@each_work(MAIN)
def test_tf32(race, work, name, device, turn):
    """Every contestant may take one TF32 product, as many users of float32 allow."""
    race(work, name, device, turn=turn, tf32=True)


@each_device
@pytest.mark.parametrize("name", ["loop", "baal", "torch-uncertainty"])
@each_work(MAIN)
def test_others(race, work, name, device):
    race(work, name, device)


@each_turn
@each_rival
@each_work([TINY, TRAINED])
def test_special(race, work, name, device, turn):
    race(work, name, device, turn=turn)


@each_turn
@each_rival
def test_random(race, random_head, name, device, turn):
    if name == "plain":
        pytest.skip("the report shows no plain pass of a random head")
    race(random_head, name, device, turn=turn)


@each_turn
@each_device
@pytest.mark.parametrize(
    "name",
    ["mcdrop.predict", "batched", "compiled"]
    + [
        f"{who} {call}"
        for call in ("forward", "sample")
        for who in ("mcdrop", "batched", "compiled")
    ],
)
@each_work([TINY, NAMED["text"], NAMED["last-layer"], NAMED["vgg-few"], NAMED["tabular"]])
def test_interfaces(race, work, name, device, turn):
    race(work, name, device, turn=turn)


ONE_ROW = [
    replace(NAMED[name], name=f"{name}, one row", rows=1, samples=1000)
    for name in ("attributes", "last-layer", "text", "tabular")
]


@each_turn
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("device", ["cpu"])
@each_work(MAIN + ONE_ROW)
def test_threads(race, work, device, threads, turn):
    race(work, "mcdrop", device, turn=turn, threads=threads)


@each_device
@each_work(
    [
        replace(work, name=f"{work} {label}", rows=work.rows * rows, samples=work.samples * samples)
        for work in MAIN
        for label, rows, samples in [("base", 1, 1), ("rows", 10, 1), ("samples", 1, 10)]
    ]
)
def test_growth(race, work, device):
    race(work, "mcdrop", device)


@each_device
@pytest.mark.parametrize("name", ["loop", "batched", "mcdrop"])
@each_work(AGAINST_SAMPLES)
def test_network(race, work, name, device):
    race(work, name, device)


@each_turn
@each_rival
@each_work(LAYERS)
def test_layers(race, work, name, device, turn):
    race(work, name, device, turn=turn)


@each_turn
@each_device
@pytest.mark.parametrize("name", ["mcdrop", "batched"])
@each_work(PAPER)
def test_paper(race, work, name, device, turn):
    race(work, name, device, turn=turn)


@each_device
@pytest.mark.parametrize("name", ["mcdrop", "loop", "baal", "torch-uncertainty"])
@each_work(SEGMENTERS)
def test_segmenters(race, work, name, device):
    race(work, name, device)
