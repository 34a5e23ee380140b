"""The tables of docs/performance-networks.md."""

from tables import figure, summary, table, times

PAGE = "performance-networks.md"
UNCOMPILED = ("loop", "batch", "vmap")
RIVALS = (*UNCOMPILED, "compiled loop", "compiled batch")
CALLS = ("head(x)", "mcdrop.predict", "predict_dataset")


def sizes(result):
    return " × ".join(map(str, result.info["shape"])), result.info["samples"]


def first_call(result, name):
    return figure(result.facts[name]["first_seconds"] * 1e3)


def ratios(result):
    return f"**{times(result.ratio(RIVALS))}**", times(result.ratio(UNCOMPILED))


def summaries(results):
    return (
        f"- Against the best. {summary(results, RIVALS)}\n"
        f"- Against the best uncompiled. {summary(results, UNCOMPILED)}"
    )


def left_out(results):
    names = {}
    for name, result in results.items():
        for cause in result.info["left_out"].items():
            names.setdefault(cause, []).append(name)
    lines = [f"- {who}, on {', '.join(own)}: {why}" for (who, why), own in sorted(names.items())]
    return "\n\nLeft out:\n\n" + "\n".join(lines) if lines else ""


def nine(results):
    timed = ("mcdrop", "MCDropout", *RIVALS)
    rows = [
        [name, *sizes(result), *(figure(result.time.get(who)) for who in timed), *ratios(result)]
        for name, result in results.items()
    ]
    headings = ["network", "input", "T", *timed, "ratio", "uncompiled"]
    return f"{summaries(results)}\n\n{table(headings, rows)}{left_out(results)}"


def first_calls_and_memory(results):
    rows = [
        [
            name,
            first_call(result, "mcdrop"),
            f"{result.facts['mcdrop']['first_peak_bytes'] / 2**20:,.1f}",
            *(
                f"{result.peak[who]:,.1f}" if who in result.peak else ""
                for who in ("mcdrop", "mcdrop at 10 T", "streaming loop", "batch")
            ),
        ]
        for name, result in results.items()
    ]
    peaks = ["MiB, first call", "later calls", "first call at 10 T", "streaming loop", "batch"]
    return table(["network", "first call", *peaks], rows)


def random(results, seed):
    rows = [
        [
            f"{name} `{result.info['network']}`",
            *sizes(result),
            first_call(result, "mcdrop"),
            *map(figure, (result.time["mcdrop"], result.best(RIVALS), result.best(UNCOMPILED))),
            *ratios(result),
        ]
        for name, result in sorted(results.items(), key=lambda item: item[1].ratio(RIVALS))
    ]
    timed = ["first call", "mcdrop", "best", "best uncompiled"]
    headings = ["network", "input", "T", *timed, "ratio", "uncompiled"]
    return f"Seed {seed}.\n\n{summaries(results)}\n\n{table(headings, rows)}{left_out(results)}"


def pretrained(results):
    rows = [
        [
            name,
            *sizes(result),
            first_call(result, CALLS[0]),
            *(figure(result.time.get(who)) for who in (*CALLS, "loop", "batch")),
            f"**{times(result.ratio(UNCOMPILED, 'mcdrop.predict'))}**",
        ]
        for name, result in results.items()
    ]
    calls = [f"`{call}`" for call in CALLS]
    headings = ["model", "input", "T", "first `head(x)`", *calls, "loop", "batch", "ratio"]
    return table(headings, rows) + left_out(results)


def sections(run, machine, page, device):
    """A title and the text for each part of the run."""
    if results := run["nine", "float32"]:
        yield "The nine networks", nine(results)
        yield "The first call, and memory", first_calls_and_memory(results)
    if results := run["random", "float32"]:
        yield "Random networks", random(results, machine["seed"])
    if results := run["pretrained", "float32"]:
        yield "Models from other libraries", pretrained(results)
