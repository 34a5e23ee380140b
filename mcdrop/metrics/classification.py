"""How good class scores are, and how well their confidence tells right from wrong.

As in torch's losses, classes are on axis 1 unless `class_axis` says otherwise. Targets that equal
`ignore_index`, such as −100 or 255, are left out.
"""

from typing import Any, NamedTuple

import numpy
import torch
from sklearn.metrics import average_precision_score
from torch import Tensor

from ..core.checks import checked_integer
from ..core.meaning import dissent
from .inputs import binary, checked, class_indices, classes_last, counted, matched, without_ignored


def _labelled(
    scores: Any, targets: Any, axis: int, ignore_index: int | None
) -> tuple[Tensor, Tensor]:
    """The scores with their classes last, and the right classes."""
    scores = classes_last("scores", scores, axis)
    scores, targets = without_ignored(scores, targets, scores.shape[:-1], ignore_index)
    return scores, class_indices(targets, scores.shape[-1])


def _misses(scores: Tensor, classes: Tensor, k: int) -> Tensor:
    classes = classes[..., None]
    own, is_lower = scores.gather(-1, classes), torch.arange(scores.shape[-1]) < classes
    ahead: Tensor = (scores > own) | ((scores == own) & is_lower)
    return ahead.count_nonzero(-1) >= checked_integer("k", k, 1, scores.shape[-1])


def top_k_misses(
    scores: Any, targets: Any, k: int = 1, *, class_axis: int = 1, ignore_index: int | None = None
) -> Tensor:
    """Whether each example's class is not among the k highest. The lower class wins a tie.

    With an `ignore_index` the result is flat, and has only the examples that count.
    """
    return _misses(*_labelled(scores, targets, class_axis, ignore_index), k)


def top_k_error(
    scores: Any, targets: Any, k: int = 1, *, class_axis: int = 1, ignore_index: int | None = None
) -> float:
    return float(_misses(*_labelled(scores, targets, class_axis, ignore_index), k).double().mean())


def average_precisions(
    scores: Any, targets: Any, *, class_axis: int = 1, ignore_index: int | None = None
) -> Tensor:
    """One for each label that has a positive example, from targets of zeros and ones."""
    scores = checked("scores", scores)
    targets = matched("targets", targets, scores.shape)
    kept = counted(targets, ignore_index)
    tensors = [binary("targets", targets * kept, scores.shape), scores.double(), kept]
    if not tensors[0].any():
        raise ValueError("targets holds no positive example, so no precision is defined")
    if scores.dim() < 2:
        tensors = [t.reshape(-1, 1) for t in tensors]
    labels = zip(*(t.movedim(class_axis, 0).flatten(1) for t in tensors))
    precisions = [
        average_precision_score(own[rows], score[rows]) for own, score, rows in labels if own.any()
    ]
    return torch.tensor(precisions, dtype=torch.float64)


def mean_average_precision(
    scores: Any, targets: Any, *, class_axis: int = 1, ignore_index: int | None = None
) -> float:
    """Labels with no positive example are left out."""
    own = average_precisions(scores, targets, class_axis=class_axis, ignore_index=ignore_index)
    return float(own.mean())


class Reliability(NamedTuple):
    """One value for each bin that is not empty."""

    confidence: Tensor
    accuracy: Tensor
    share: Tensor

    @property
    def error(self) -> float:
        return float((self.confidence - self.accuracy).abs() @ self.share)


def reliability(
    probabilities: Any,
    targets: Any,
    bins: int = 15,
    *,
    class_axis: int = 1,
    ignore_index: int | None = None,
) -> Reliability:
    """How often the top class is right, in bins of its probability that hold their upper edge.

    If `targets` has a 0 or 1 for every probability, each is a prediction of its own.
    """
    bins = checked_integer("bins", bins, 1, 1 << 20)
    probabilities, targets = checked("probabilities", probabilities), checked("targets", targets)
    if probabilities.min() < 0 or probabilities.max() > 1 + 1e-5:
        raise ValueError(
            "probabilities holds values outside [0, 1]; pass the mean, not logits or bounds"
        )
    if targets.numel() == probabilities.numel():
        confidence, targets = without_ignored(
            probabilities, targets, probabilities.shape, ignore_index
        )
        right = binary("targets", targets, confidence.shape)
    else:
        scores, classes = _labelled(probabilities, targets, class_axis, ignore_index)
        confidence, right = scores.amax(-1), ~_misses(scores, classes, 1)
    confidence = confidence.double().flatten()
    places = torch.bucketize(confidence, torch.from_numpy(numpy.linspace(0, 1, bins + 1)[1:-1]))
    counts = places.bincount().double()
    means = [places.bincount(t) / counts for t in (confidence, right.double().flatten())]
    return Reliability(*(t[counts > 0] for t in (*means, counts / len(places))))


def calibration_error(
    probabilities: Any,
    targets: Any,
    bins: int = 15,
    *,
    class_axis: int = 1,
    ignore_index: int | None = None,
) -> float:
    """The expected gap between confidence and accuracy (ECE), over the bins of `reliability`."""
    return reliability(
        probabilities, targets, bins, class_axis=class_axis, ignore_index=ignore_index
    ).error


def variation_ratio(samples: Any, *, class_axis: int = 1) -> Tensor:
    """The share of `head.sample`'s draws that vote against the majority.

    `class_axis` is that of one sample.
    """
    return dissent(classes_last("samples", samples, class_axis, spare_axes=1))


class Curve(NamedTuple):
    coverage: Tensor
    accuracy: Tensor


def accuracy_coverage(confidence: Any, correct: Any) -> Curve:
    """The accuracy on the most confident 1, 2, ... examples. For an uncertainty, pass its negative.

    Examples of equal confidence count with their joint accuracy, so their order does not matter.
    """
    confidence = checked("confidence", confidence)
    correct = binary("correct", correct, confidence.shape).flatten().double()
    _, places, counts = (-confidence.flatten().double()).unique(
        return_inverse=True, return_counts=True
    )
    right = (places.bincount(correct) / counts).repeat_interleave(counts).cumsum(0)
    taken = torch.arange(1, len(right) + 1, dtype=torch.float64)
    return Curve(taken / len(right), right / taken)
