"""Random generators that a module can use without the mask rule: Python's, numpy's and torch's."""

import contextlib
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy
import torch

from ..core.masks import Masks

GENERATOR_TYPES = (random.Random, numpy.random.RandomState, numpy.random.Generator, torch.Generator)


class Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seed: Callable[[int], Any]


def _adapted(source: Any) -> Generator:
    if isinstance(source, torch.Generator):
        return Generator(source.get_state, source.set_state, source.manual_seed)
    if isinstance(source, numpy.random.Generator):
        bits: Any = source.bit_generator

        def assign(state: Any) -> None:
            bits.state = state

        return Generator(lambda: bits.state, assign, lambda seed: assign(type(bits)(seed).state))
    if hasattr(source, "getstate"):
        return Generator(source.getstate, source.setstate, source.seed)
    return Generator(source.get_state, source.set_state, lambda seed: source.seed(seed % 2**32))


def generators_of(held: Iterable[Any]) -> list[Generator]:
    """Python's and numpy's global ones, and those that a module holds."""
    own = [source for source in held if not isinstance(source, random.SystemRandom)]
    return [_adapted(source) for source in (random, numpy.random, *own)]


def torch_generators(device: torch.device) -> list[Generator]:
    defaults = [torch.default_generator]
    if device.type == "cuda":
        defaults.append(torch.cuda.default_generators[device.index])
    return [_adapted(source) for source in defaults]


def seed_all(generators: list[Generator], masks: Masks, sample: int) -> None:
    row = 0 if masks.shared else masks.row_offset
    for number, generator in enumerate(generators):
        generator.seed(masks.seed_for(-1 - number, masks.first_sample + sample, row))


def _fingerprint(state: Any) -> bytes:
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)


def fingerprints(generators: list[Generator]) -> list[bytes]:
    return [_fingerprint(generator.get_state()) for generator in generators]


@contextlib.contextmanager
def rewound(generators: list[Generator]) -> Iterator[list[int]]:
    """Afterwards each is as it was, and the list has the places of those that had moved."""
    states, moved = [generator.get_state() for generator in generators], list[int]()
    try:
        yield moved
    finally:
        for index, (generator, state) in enumerate(zip(generators, states)):
            if _fingerprint(generator.get_state()) != _fingerprint(state):
                generator.set_state(state)
                moved.append(index)
