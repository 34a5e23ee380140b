"""The paired permutation test."""

from typing import Any

import numpy
import torch
from torch import Tensor, nn

from ..core.checks import checked_integer, checked_seed
from ..head import FusedMCHead
from .inputs import checked, matched

FEW_SIZES, MOST_PAIRS, MOST_PERMUTATIONS = 64, 1 << 22, 10**8
OUTLIER_FACTOR = 100


def _sums_by_size(differences: Tensor, permutations: int, seed: int) -> Tensor:
    """Among equal differences, only the number of plus signs matters, and it is binomial."""
    sizes, counts = differences.unique(return_counts=True)
    generator, sums = numpy.random.default_rng(seed % 2**64), numpy.zeros(permutations)
    for size, count in zip(sizes.tolist(), counts.tolist()):
        sums += size * (2 * generator.binomial(count, 0.5, permutations) - count)
    return torch.from_numpy(sums)


@torch.no_grad()
def _sums_by_kernel(differences: Tensor, permutations: int, seed: int) -> Tensor:
    """Dropout at one half multiplies by 0 or 2, which is a random sign plus one."""
    if len(differences) > MOST_PAIRS:
        raise ValueError(
            f"{len(differences)} pairs differ, by more than {FEW_SIZES} distinct amounts; the "
            f"limit is {MOST_PAIRS}"
        )
    # Alternate signs change nothing, and keep the running sums and their rounding small.
    scale = differences.max()
    signed = differences.sort().values / scale
    signed[::2] *= -1
    total = nn.Linear(len(signed), 1, bias=False, device="meta")
    total.weight = nn.Parameter(signed[None].float())
    head = FusedMCHead(nn.Sequential(nn.Dropout(0.5), total), output="identity")
    with torch.autocast("cpu", enabled=False):
        draws: Tensor = head.sample(torch.ones_like(total.weight), samples=permutations, seed=seed)
    return (draws.flatten().double() - signed.sum()) * scale


def _rounding(first: Tensor, second: Tensor) -> Tensor:
    """How far their dtypes may have moved each difference."""
    own = [
        x.double().abs() * torch.finfo(x.dtype).eps
        for x in (first, second)
        if x.is_floating_point()
    ]
    return sum(own, torch.zeros(first.shape, dtype=torch.float64))


def _least_exact(sizes: Tensor) -> float:
    """Few sizes are all summed in float64. Of many, only those in which the rest would vanish."""
    distinct = sizes.unique()
    return 0 if len(distinct) <= FEW_SIZES else OUTLIER_FACTOR * float(distinct[-1 - FEW_SIZES])


def permutation_test(
    first: Any, second: Any, permutations: int = 250_000, *, seed: int = 0
) -> float:
    """The two-sided p-value for equal means of two results on the same examples.

    Each permutation swaps every pair with probability one half. 250,000 of them give the p-value a
    standard deviation of at most 0.001.
    """
    permutations = checked_integer("permutations", permutations, 2, MOST_PERMUTATIONS)
    first, seed = checked("first", first), checked_seed(seed)
    second = matched("second", second, first.shape)
    differences = first.double() - second.double()
    differences, rounding = (x[differences != 0] for x in (differences, _rounding(first, second)))
    if len(differences) == 0:
        return 1.0
    scale = differences.abs().max()
    differences, sizes = differences / scale, differences.abs() / scale
    is_exact = sizes >= _least_exact(sizes)
    sums = _sums_by_size(sizes[is_exact], permutations, seed)
    if not is_exact.all():
        sums += _sums_by_kernel(sizes[~is_exact], permutations, seed)
    # A sum that ties with the observed one counts, however it was rounded: by the caller, in the
    # kernel's float32, or here. The median keeps an outlier from making ties of all the others.
    slack = min((rounding / scale).norm(), 1e-5 * sizes.median() * len(sizes) ** 0.5)
    slack = slack + 1e-5 * sizes[~is_exact].norm() + 1e-14 * sizes.sum()
    return (int((sums.abs() >= differences.sum().abs() - slack).sum()) + 1) / (permutations + 1)
