"""The tables and plots of docs/performance-heads.md."""

from plots import plot_against_samples, plot_ratios
from tables import figure, summary, table, times

PAGE = "performance-heads.md"
RIVALS = ("batched", "compiled", "graphed", "autotuned")


def race_table(results):
    rivals = [name for name in RIVALS if any(name in result.time for result in results.values())]
    return table(
        [
            "workload",
            "mcdrop",
            *rivals,
            "ratio",
            "plain pass",
            "price",
            "MiB, mcdrop",
            "MiB, batched",
        ],
        [
            [
                name,
                *(figure(result.time.get(who)) for who in ("mcdrop", *rivals)),
                f"**{times(result.ratio(RIVALS))}**",
                figure(result.time["plain"]),
                times(result.time["mcdrop"] / result.time["plain"]),
                *(f"{result.peak[who]:,.1f}" for who in ("mcdrop", "batched")),
            ]
            for name, result in results.items()
        ],
    )


def plain_table(results, field):
    names = list(dict.fromkeys(name for result in results.values() for name in result.time))
    rows = [
        [name, *(figure(getattr(result, field).get(who)) for who in names)]
        for name, result in results.items()
    ]
    return table(["workload", *names], rows)


def sections(run, machine, page, device):
    """A title and the text for each part of the run."""
    for dtype in ("float32", "bfloat16"):
        if results := run["main", dtype]:
            yield (
                f"The nine workloads, {dtype}",
                f"{summary(results, RIVALS)}\n\n{race_table(results)}",
            )

    def results_of(section):
        return run[section, "float32"]

    if results := results_of("tf32"):
        yield (
            "The nine workloads, with TF32 allowed",
            f"{summary(results, RIVALS)}\n\n{race_table(results)}",
        )
    if results := results_of("special"):
        yield "A tiny head, and a trained one", race_table(results)
    if results := results_of("random"):
        rows = [
            [
                f"`{result.info['head']}` {result.info['output']}",
                *(result.info[key] for key in ("rows", "samples", "p")),
                figure(result.time["mcdrop"]),
                figure(result.best(RIVALS)),
                times(result.ratio(RIVALS)),
            ]
            for result in sorted(results.values(), key=lambda result: result.ratio(RIVALS))
        ]
        headings = ["head", "rows", "T", "p", "mcdrop", "PyTorch", "ratio"]
        yield (
            "Random heads",
            f"Seed {machine['seed']}. {summary(results, RIVALS)}\n\n{table(headings, rows)}",
        )
    if results_of("main"):
        picture = page.with_name(f"ratios-{device}.png")
        named, random = results_of("main") | results_of("special"), results_of("random")
        ratios = [{key: one.ratio(RIVALS) for key, one in own.items()} for own in (named, random)]
        plot_ratios(*ratios, picture)
        yield "Ratios at a glance", f"![The speed-up on each head]({picture.name})"
    if results := results_of("layers"):
        yield "Norms, convolutions and dropout on the output", race_table(results)
    if results := results_of("paper"):
        rows = [
            [name, figure(r.time["mcdrop"]), figure(r.best(RIVALS)), times(r.ratio(RIVALS))]
            for name, r in results.items()
        ]
        yield "The paper's networks", table(["network", "mcdrop", "batched", "ratio"], rows)
    if results := results_of("others"):
        yield "The loop and other libraries", plain_table(results, "time")
    if results := results_of("segmenters"):
        peaks = plain_table(results, "peak")
        yield "MCDropout", f"{plain_table(results, 'time')}\n\nPeak memory in MiB:\n\n{peaks}"
    if results := results_of("interfaces"):
        calls = [
            ("mcdrop.predict", ""),
            ("mcdrop forward", " forward"),
            ("mcdrop sample", " sample"),
        ]
        rows = [
            [
                name,
                *(
                    times(result.ratio([who + call for who in RIVALS], ours))
                    for ours, call in calls
                ),
            ]
            for name, result in results.items()
        ]
        headings = ["workload", "`mcdrop.predict`", "`head(x)`", "`head.sample`"]
        yield "Other calls, against the best PyTorch for each", table(headings, rows)
    if results := results_of("threads"):
        rows = [
            [name, figure(r.time[1]), figure(r.time[2]), f"{r.time[1] / r.time[2]:.2f}×"]
            for name, r in results.items()
        ]
        yield "Threads", table(["workload", "one", "two", "gain"], rows)
    if results := results_of("growth"):
        rows = []
        for name in dict.fromkeys(name.split()[0] for name in results):
            base, *grown = (results[f"{name} {label}"] for label in ("base", "rows", "samples"))
            factors = [times(result.time["mcdrop"] / base.time["mcdrop"]) for result in grown]
            rows.append([name, *factors, *(f"{r.peak['mcdrop']:.1f}" for r in (base, grown[1]))])
        headings = ["workload", "time, 10× rows", "time, 10× T", "MiB at T", "MiB at 10× T"]
        yield "Growth", table(headings, rows)
    if results := results_of("network"):
        picture = page.with_name(f"samples-{device}.png")
        plot_against_samples(results, picture)
        yield "A whole VGG16 on one image", f"![Time against T]({picture.name})"
