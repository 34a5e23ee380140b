"""The pictures show the numbers that they are given."""

import pytest
import torch
from matplotlib.figure import Figure

from mcdrop import Prediction, metrics, plot

AWKWARD = r"_$\nothing{$ <b>"


@pytest.fixture
def ax():
    axes = Figure().subplots()
    yield axes
    axes.figure.draw_without_rendering()  # which fails on any text that is read as mathematics


def prediction_of(mean, std):
    mean, std = torch.tensor(mean, requires_grad=True), torch.tensor(std)
    return Prediction(mean, std, mean + std / 2, mean - std / 2)


def test_top_classes(ax):
    prediction = prediction_of([[0.0] * 3, [0.25, 0.125, 0.5]], [[0.0] * 3, [0.0, 0.0, 0.25]])
    plot.top_classes(prediction, 1, ["a", "b", AWKWARD], k=2, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == [AWKWARD, "a"]
    assert [bar.get_width() for bar in ax.patches] == [0.5, 0.25]
    spans = [lines.get_segments()[0][:, 0].tolist() for lines in ax.collections]
    assert spans == [[0.25, 0.75], [0.375, 0.625]]


@pytest.mark.parametrize("image", [(3, 12, 20), (12, 20, 4), (1, 12, 20), (12, 20)])
def test_heat_map(ax, image):
    values = torch.rand(1, 6, 10, dtype=torch.bfloat16)
    plot.heat_map(values, torch.rand(image), label=AWKWARD, ax=ax)
    under, over = ax.images
    assert under.get_array().shape == (12, 20)
    assert over.get_array().tolist() == values[0].tolist()
    assert under.get_extent() == over.get_extent()


def test_regression_band(ax):
    prediction = prediction_of([[5.0], [1.0]], [[0.0], [3.0]])
    plot.regression_band([2, 1], prediction, 1 / 16, [6, 0], confidence=0.6826895, ax=ax)
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[1, 1], [2, 5]], [[1, 0], [2, 6]]]
    corners = {(x, round(y, 3)) for x, y in ax.collections[0].get_paths()[0].vertices}
    assert corners == {(1, -4), (1, 6), (2, 1), (2, 9)}


def test_the_bands_of_a_gaussian(ax):
    prediction = prediction_of([5.0, 1.0], [0.0, 3.0]).extended(
        aleatoric_std=torch.tensor([2.0, 4.0])
    )
    plot.regression_band([2, 1], prediction, confidence=0.6826895, ax=ax)
    plot.regression_band(
        [2, 1], prediction, metrics.conformal(prediction, [9, 1], confidence=0.6), ax=ax
    )
    own, conformal = (
        {(x, round(y, 3)) for x, y in band.get_paths()[0].vertices} for band in ax.collections[::2]
    )
    assert own == {(1, -4), (1, 6), (2, 3), (2, 7)}
    assert conformal == {(1, -9), (1, 11), (2, 1), (2, 9)}
    assert ax.collections[2].get_label() == "60% of targets"


def test_accuracy_coverage(ax):
    plot.accuracy_coverage([1, 2], [0, 1], label=AWKWARD, ax=ax)
    plot.accuracy_coverage(torch.rand(100_000), torch.ones(100_000), label="many", ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[0.5, 1], [1, 0.5]]
    assert len(ax.lines[1].get_xdata()) == plot.CURVE_POINTS
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [AWKWARD, "many"]


def test_reliability(ax):
    plot.reliability([[0.75, 0.25]] * 2, [0, 1], label=AWKWARD, ax=ax)
    assert ax.lines[1].get_xydata().tolist() == [[0.75, 0.5]]
    assert ax.get_legend().get_texts()[0].get_text() == f"{AWKWARD}, ECE 25.0%"


def test_a_number_as_a_label(ax):
    plot.reliability([0.25, 0.75], [0, 1], label=0, ax=ax)
    assert ax.get_legend().get_texts()[0].get_text() == "0, ECE 25.0%"


def test_bad_input(ax):
    with pytest.raises(ValueError, match="names has 1 entries"):
        plot.top_classes(prediction_of([[0.5, 0.5]], [[0.0, 0.0]]), names=["a"], ax=ax)
    with pytest.raises(ValueError, match=r"expected \[height, width\]"):
        plot.heat_map(torch.rand(2, 5, 5), ax=ax)
