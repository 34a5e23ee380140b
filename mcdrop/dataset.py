"""Predictions and draws for a whole data set."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .core.private import tree_map_only
from .data.batches import Inputs
from .data.joining import joined
from .data.passes import Batch, DatasetPass
from .inference import predict, sample


def _for_all(
    call: Callable[..., Any], dataset: DatasetPass, samples: int | None, progress: bool
) -> Any:
    def work(batch: Batch) -> Any:
        settings = {"samples": samples, "seed": batch.seed, "row_offset": batch.row_offset}
        result = call(dataset.model, *batch.args, **settings, **batch.kwargs)
        return tree_map_only(Tensor, Tensor.cpu, result)

    return joined(dataset.run(work, progress))


def predict_dataset(
    model: nn.Module,
    loader: Any,
    *,
    inputs: Inputs = None,
    seed: int | None = None,
    samples: int | None = None,
    tolerance: float | str | None = None,
    progress: bool = True,
) -> Any:
    """`mcdrop.predict` for every example, on the CPU, in the data set's order.

    The result's `indices` give each row's place in the data set. If the batches' results differ in
    shape, they come as a list. Under torchrun every rank must make this call: they share the
    batches, and each gets the whole result.

    Args:
        loader: a DataLoader or any iterable of batches, or else a Dataset or a tensor.
        inputs: what picks the model's arguments from a batch: a key, a position, several of those,
            or a function that returns one argument, a tuple of them, or a mapping by name. By
            default the parameters of the model's forward decide.
    """
    call = functools.partial(predict, tolerance=tolerance)
    return _for_all(call, DatasetPass(model, loader, inputs, seed), samples, progress)


def sample_dataset(
    model: nn.Module,
    loader: Any,
    *,
    inputs: Inputs = None,
    seed: int | None = None,
    samples: int | None = None,
    progress: bool = True,
) -> Any:
    """`mcdrop.sample` for every example, `[T, rows, ...]`, as `predict_dataset` takes them."""
    return _for_all(sample, DatasetPass(model, loader, inputs, seed), samples, progress)
