"""The pictures of docs/performance-heads.md."""

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

BLUE, GREY, ORANGE = "#1f6fb2", "#666666", "#d9822b"


def _axes(height):
    axes = Figure(figsize=(7, height), dpi=110, layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def plot_ratios(named, random, path):
    axes = _axes(4)
    for name, ratio in named.items():
        axes.plot(ratio, name, "o", color=BLUE)
        axes.annotate(f"{ratio:.1f}×", (ratio, name), (7, -3), textcoords="offset points")
    ratios = list(random.values())
    axes.plot(ratios, ["random heads"] * len(ratios), "o", color=BLUE, alpha=0.35)
    axes.axvline(1, color=GREY, linewidth=1)
    axes.set(xscale="log", xlabel="times as fast as the best PyTorch, float32")
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100) if tick <= axes.get_xlim()[1]]
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(axis="y", alpha=0.25)
    axes.invert_yaxis()
    axes.figure.savefig(path)


def plot_against_samples(results, path):
    axes = _axes(3.6)
    samples = [result.info["samples"] for result in results.values()]
    for name, label, colour in [
        ("loop", "the whole network, T times", GREY),
        ("batched", "the trunk once, the head batched", ORANGE),
        ("mcdrop", "mcdrop", BLUE),
    ]:
        times = [result.time[name] for result in results.values()]
        label += f" ({times[-1]:,.0f} ms at T = {samples[-1]})"
        axes.plot(samples, times, "o-", color=colour, label=label)
    axes.set(yscale="log", xlabel="samples, T", ylabel="milliseconds", xticks=samples)
    axes.legend(frameon=False)
    axes.figure.savefig(path)
