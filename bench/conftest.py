"""Times one contestant on one workload, and records what the report needs."""

import functools
import json
import math
import random
from pathlib import Path

import pytest
import torch
import torch._inductor.config
from measure import flush_l2
from workloads import random_heads

import mcdrop

TURN_SECONDS, SLOW_SECONDS = 0.3, 2.0
COMPILED_IF_SMALL = ("text", "two-heads")
# Each round on a GPU also flushes L2 and waits for events, which can take longer than the call.
MOST_CUDA_ROUNDS = 200


def pytest_addoption(parser):
    parser.addoption("--small", action="store_true", help="tiny sizes, to look for errors only")
    parser.addoption(
        "--results", type=Path, help="like --benchmark-json, but written again after each timing"
    )
    parser.addoption(
        "--seed", type=int, default=random.randrange(10**6), help="of the random workloads"
    )


def pytest_generate_tests(metafunc):
    if "random_head" in metafunc.fixturenames:
        heads = random_heads(metafunc.config.option.seed)
        metafunc.parametrize("random_head", heads, ids=str, scope="function")


def pytest_collection_modifyitems(config, items):
    """Runs each workload's contestants together, turn by turn, so that they share the noise."""
    first_seen = {}

    def place(item):
        given = item.callspec.params
        work = given.get("work", given.get("random_head"))
        key = (item.path, item.originalname, given["device"], given.get("dtype"), work)
        return first_seen.setdefault(key, len(first_seen)), given.get("turn", 0)

    items.sort(key=place)


def pytest_benchmark_update_machine_info(config, machine_info):
    del machine_info["node"]
    machine_info.update(
        torch=torch.__version__,
        threads=torch.get_num_threads(),
        instruction_set=mcdrop._native.INSTRUCTION_SETS[0],
        gpu=torch.cuda.is_available() and torch.cuda.get_device_name(),
        seed=config.option.seed,
    )


@pytest.fixture(scope="session")
def save_results(pytestconfig):
    """Replaces the file in one step, so that it is whole however the run ends."""
    path, session = pytestconfig.option.results, pytestconfig._benchmarksession
    if path is None:
        return lambda: None
    machine, draft = session.get_machine_info(), path.with_suffix(".draft")

    def save():
        timings = [own.as_dict(include_data=False) for own in session.benchmarks if own]
        draft.write_text(json.dumps({"machine_info": machine, "benchmarks": timings}, default=str))
        draft.replace(path)

    return save


@functools.lru_cache(maxsize=1)
def arena_for(kind, *settings):
    return kind(*settings)


@pytest.fixture
def race(benchmark, request, save_results):
    small = request.config.option.small

    def race(work, name, device, dtype=torch.float32, turn=0, threads=None, tf32=False):
        if small and (turn or (name.startswith("compiled") and work.name not in COMPILED_IF_SMALL)):
            pytest.skip("once is enough to find errors")
        arena = arena_for(
            request.module.ARENA, work.shrunk() if small else work, dtype, device, tf32
        )
        entry = arena.entry(name)
        if turn and entry.seconds > SLOW_SECONDS:
            pytest.skip("one turn is enough for so slow a contestant")
        benchmark.group = f"{work} {device} {'tf32' if tf32 else dtype}"
        benchmark.extra_info.update(
            arena.facts() | entry.facts,
            page=request.module.__name__.removeprefix("test_"),
            section=request.node.originalname.removeprefix("test_"),
            contestant=name,
            device=device,
            dtype=str(dtype).removeprefix("torch."),
            threads=threads,
        )
        torch.set_num_threads(threads or usual_threads)
        rounds = 1 if small else math.ceil(TURN_SECONDS / entry.seconds)
        benchmark.pedantic(
            lambda: entry.call(arena.x),
            setup=flush_l2 if device == "cuda" else None,
            warmup_rounds=min(20, rounds // 3),
            rounds=min(rounds, MOST_CUDA_ROUNDS) if device == "cuda" else rounds,
        )
        if benchmark.stats:  # which it has not under --benchmark-disable
            entry.seconds = benchmark.stats["median"]
        save_results()

    usual_threads = torch.get_num_threads()
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        yield race
    torch.set_num_threads(usual_threads)
