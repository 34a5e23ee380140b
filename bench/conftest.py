"""Times one contestant on one workload, and records what the report needs."""

import functools
import random
import time

import pytest
import torch
import torch._inductor.config
from contestants import CONTESTANTS, PREDICTORS
from measure import assert_same_statistics, flush_l2, with_peak_bytes
from workloads import random_heads

import mcdrop

TURN_SECONDS, SLOW_SECONDS, TRUE_SAMPLES = 0.3, 2.0, 300


def pytest_addoption(parser):
    parser.addoption("--small", action="store_true", help="tiny sizes, to look for errors only")
    parser.addoption(
        "--seed", type=int, default=random.randrange(10**6), help="of the random heads"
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
        work = given.get("work") or given.get("random_head")
        key = (item.originalname, given["device"], given.get("dtype"), work)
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


class Arena:
    """A workload, built once for all of its contestants."""

    def __init__(self, work, dtype, device):
        # Freezing folds the weights into a graph, which must then never serve another module.
        torch.compiler.reset()
        module, x = work.build()
        self.work, self.module, self.x = work, module.to(device, dtype).eval(), x.to(device, dtype)
        self.entered = {}

    @functools.cached_property
    def truth(self):
        return self.work.predictor(self.module)(self.x, samples=TRUE_SAMPLES, seed=0)

    def enter(self, name):
        """The contestant's function, warmed up and checked, with its time and peak memory."""
        call = CONTESTANTS[name](self.module, self.work)
        if name.split()[0] in ("compiled", "graphed", "autotuned"):
            for _ in range(3 if self.x.is_cuda else 1):
                call(self.x)
        start = time.perf_counter()
        result, peak = with_peak_bytes(call, self.x)
        seconds = time.perf_counter() - start
        if name in PREDICTORS:
            assert_same_statistics(result, self.truth, self.work.samples, TRUE_SAMPLES)
        elif name.endswith("sample"):
            assert not torch.equal(result[0], result[1])
        self.entered[name] = call, seconds, peak


arena_for = functools.lru_cache(maxsize=1)(Arena)


@pytest.fixture
def race(benchmark, request):
    small = request.config.option.small

    def race(work, name, device, dtype=torch.float32, turn=0, threads=None):
        if small and (turn or (name.startswith("compiled") and work.name != "text")):
            pytest.skip("once is enough to find errors")
        arena = arena_for(work.shrunk() if small else work, dtype, device)
        if name not in arena.entered:
            arena.enter(name)
        call, seconds, peak = arena.entered[name]
        if turn and seconds > SLOW_SECONDS:
            pytest.skip("one turn is enough for so slow a contestant")
        benchmark.group = f"{work} {device} {dtype}"
        benchmark.extra_info.update(
            vars(work),
            section=request.node.originalname.removeprefix("test_"),
            contestant=name,
            device=device,
            dtype=str(dtype).removeprefix("torch."),
            threads=threads,
            peak_bytes=peak,
        )
        torch.set_num_threads(threads or usual_threads)
        benchmark.pedantic(
            lambda: call(arena.x),
            setup=flush_l2 if device == "cuda" else None,
            warmup_rounds=0 if small else min(20, int(TURN_SECONDS / seconds)),
            rounds=1 if small or seconds > SLOW_SECONDS else max(3, int(TURN_SECONDS / seconds)),
        )

    usual_threads = torch.get_num_threads()
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        yield race
    torch.set_num_threads(usual_threads)
