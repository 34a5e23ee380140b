"""Pictures of predictions. Each draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from . import metrics
from .core.checks import checked_integer
from .metrics.inputs import checked, matched
from .prediction import Prediction
from .settings import z_of

__all__ = ["accuracy_coverage", "heat_map", "regression_band", "reliability", "top_classes"]
CURVE_POINTS = 2000
# A name with dollar signs or a backslash is still a name.
_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def _axes(ax: Axes | None) -> Axes:
    if ax is None:
        ax = pyplot.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def top_classes(
    prediction: Prediction,
    row: int = 0,
    names: Sequence[str] | Mapping[int, str] | None = None,
    *,
    k: int = 5,
    ax: Axes | None = None,
) -> Axes:
    """One row's k highest means, with E ± σ and the pessimistic to the optimistic score."""
    if prediction.mean.dim() != 2:
        raise ValueError(
            f"the prediction has shape {tuple(prediction.mean.shape)}; expected [rows, classes]"
        )
    rows, classes = prediction.mean.shape
    if names is not None and len(names) != classes:
        raise ValueError(f"names has {len(names)} entries, for {classes} classes")
    row, k = checked_integer("row", row, -rows, rows - 1), checked_integer("k", k, 1, 1000)
    fields = checked(
        "prediction", torch.stack([field[row] for field in prediction[:4] if field is not None])
    )
    top = fields[0].topk(min(k, classes)).indices
    mean, std, optimistic, pessimistic = fields[:, top].numpy()
    ax, places = _axes(ax), range(len(top))
    ax.barh(places, mean, 0.7, color="C0", alpha=0.35, label="E")
    ax.hlines(places, mean - std, mean + std, "C0", linewidth=1, label="E ± σ")
    ax.hlines(places, pessimistic, optimistic, "C0", linewidth=5, label="E ± zσ/√T")
    labels = [str(index if names is None else names[index]) for index in top.tolist()]
    ax.set_yticks(places, labels, **_PLAIN_TEXT)
    ax.set(ylim=(len(top) - 0.5, -0.5), xlabel="score")
    if prediction.entropy is not None:
        ax.set(xlim=(0, 1), xlabel="probability")
    ax.legend(loc="best", frameon=False)
    return ax


def heat_map(
    uncertainty: Any,
    image: Any = None,
    *,
    label: str = "uncertainty",
    limit: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One image's uncertainty, `[height, width]`, from 0 to `limit` or else to its maximum.

    `image` shows through in grey. It may have another size, and its channels first or last.
    """
    values = checked("uncertainty", uncertainty).float()
    values = values.squeeze() if values.dim() > 2 else values
    if values.dim() != 2:
        raise ValueError(
            f"uncertainty has shape {tuple(values.shape)}; expected [height, width], such as "
            "prediction.entropy[0]"
        )
    extent = (-0.5, values.shape[1] - 0.5, values.shape[0] - 0.5, -0.5)
    if image is not None:
        grey = checked("image", image).float().squeeze()
        if grey.dim() == 3:
            grey = (grey[:3] if len(grey) <= 4 else grey[..., :3].movedim(-1, 0)).mean(0)
        if grey.dim() != 2:
            raise ValueError(f"image has shape {tuple(grey.shape)}; expected one image")
    ax = _axes(ax)
    if image is not None:
        ax.imshow(grey.numpy(), "gray", extent=extent)
    alpha = 1 if image is None else 0.75
    top = limit or float(values.max()) or 1
    heat = ax.imshow(values.numpy(), "inferno", vmin=0, vmax=top, alpha=alpha, extent=extent)
    ax.figure.colorbar(heat, ax=ax, shrink=0.8).set_label(label, **_PLAIN_TEXT)
    ax.set_axis_off()
    return ax


def regression_band(
    x: Any,
    prediction: Prediction,
    precision: Any = None,
    targets: Any = None,
    *,
    confidence: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """E against one number for each row, inside its prediction interval and the part due to σ.

    `precision` is that of `metrics.prediction_interval`, or a band from `metrics.conformal`, which
    has its own confidence.
    """
    x = checked("x", x).double().squeeze()
    if x.dim() != 1:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected one number for each row")
    order = x.argsort()

    def along(name: str, values: Any) -> Any:
        return matched(name, values, x.shape)[order].double().numpy()

    if isinstance(precision, metrics.ConformalBand):
        bounds, confidence = precision(prediction), precision.confidence
    else:
        bounds = metrics.prediction_interval(prediction, precision, confidence)
    places, lower, upper = along("x", x), *(along("prediction", bound) for bound in bounds)
    mean, margin = (
        along("prediction", prediction.mean),
        along("prediction", prediction.std) * z_of(confidence),
    )
    points = None if targets is None else along("targets", targets)
    ax, share = _axes(ax), f"{100 * confidence:g}% of targets"
    ax.fill_between(places, lower, upper, facecolor="C0", alpha=0.15, label=share)
    ax.fill_between(places, mean - margin, mean + margin, facecolor="C0", alpha=0.3, label="E ± zσ")
    ax.plot(places, mean, color="C0", label="E")
    if points is not None:
        ax.plot(places, points, ".", color="0.25", markersize=3, label="targets")
    ax.legend(frameon=False)
    return ax


def accuracy_coverage(
    confidence: Any, correct: Any, *, label: Any = None, ax: Axes | None = None
) -> Axes:
    """Accuracy on the most confident examples. Call it again on the same axes to compare."""
    coverage, accuracy = metrics.accuracy_coverage(confidence, correct)
    shown = torch.linspace(0, len(coverage) - 1, CURVE_POINTS, dtype=torch.float64).long().unique()
    ax = _axes(ax)
    ax.plot(coverage[shown].numpy(), accuracy[shown].numpy(), label=label)
    ax.set(xlim=(0, 1), xlabel="share kept, most confident first", ylabel="accuracy")
    _finish_curves(ax)
    return ax


def reliability(
    probabilities: Any,
    targets: Any,
    bins: int = 15,
    *,
    class_axis: int = 1,
    ignore_index: int | None = None,
    label: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Accuracy against confidence, with a dot for each bin whose area grows with its share."""
    found = metrics.reliability(
        probabilities, targets, bins, class_axis=class_axis, ignore_index=ignore_index
    )
    confidence, accuracy, share = (field.numpy() for field in found)
    ax = _axes(ax)
    ax.plot([0, 1], [0, 1], ":", color="0.6", linewidth=1, zorder=1)
    name = "" if label in (None, "") else f"{label}, "
    (line,) = ax.plot(confidence, accuracy, label=f"{name}ECE {found.error:.1%}")
    ax.scatter(confidence, accuracy, 6 + 300 * share, color=line.get_color(), clip_on=False)
    ax.set(xlim=(0, 1), ylim=(0, 1), xlabel="confidence", ylabel="accuracy")
    _finish_curves(ax)
    return ax


def _finish_curves(ax: Axes) -> None:
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    # matplotlib names unlabelled lines "_child0" and so on. A user's "_raw" is still shown.
    named = [line for line in ax.lines if not str(line.get_label()).startswith("_child")]
    if named:
        for text, line in zip(
            ax.legend(named, [" "] * len(named), edgecolor="none").get_texts(), named
        ):
            text.set(text=line.get_label(), **_PLAIN_TEXT)
