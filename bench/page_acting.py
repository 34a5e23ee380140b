"""The tables of docs/performance-acting.md."""

from tables import figure, table, times

PAGE = "performance-acting.md"
RIVALS = ("loop", "batch", "vmap")


def nats(result, name):
    return f"{result.facts[name]['information']:.2f}" if name in result.facts else ""


def stopping_row(name, result, who):
    facts = result.facts[who]
    fewer = result.facts["one T"]["mean_samples"] / facts["mean_samples"]
    return [
        f"{name}, {who}",
        *(figure(facts["mean_samples"]), times(fewer)),
        *(figure(result.time[who]), times(result.ratio(["one T"], who))),
        *(f"{facts[share]:.1%}" if share in facts else "" for share in ("missed", "capped")),
    ]


def sections(run, machine, page, device):
    """A title and the text for each part of the run."""
    if results := run["stopping", "float32"]:
        rows = [stopping_row(name, r, who) for name, r in results.items() for who in r.time]
        headings = ["classifier", "mean T", "fewer", "time", "faster", "missed", "at the cap"]
        yield "Stopping early", table(headings, rows)
    if results := run["gaussian", "float32"]:
        rows = [
            [name, *(figure(r.time[who]) for who in ("mcdrop", *RIVALS)), times(r.ratio(RIVALS))]
            for name, r in results.items()
        ]
        yield "Gaussian outputs", table(["the network returns", "mcdrop", *RIVALS, "ratio"], rows)
    for name, result in run["pool", "float32"].items():
        rows = [
            [method, figure(time), f"{result.peak[method]:,.0f}", nats(result, method)]
            for method, time in result.time.items()
        ]
        yield f"A pool of {name}", table(["method", "time", "MiB", "information"], rows)
    if results := run["batch_bald", "float32"]:
        both = ("batch_bald", "baal")
        rows = [
            [
                name,
                *(figure(result.time.get(who)) for who in both),
                times(result.ratio(["baal"], both[0])) if "baal" in result.time else "",
                *(nats(result, who) for who in both),
            ]
            for name, result in results.items()
        ]
        headings = ["pool", "mcdrop", "baal", "ratio", "information, mcdrop", "information, baal"]
        yield "BatchBALD against baal", table(headings, rows)
