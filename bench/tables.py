"""One workload's timings, and how figures are written."""

import statistics
from collections import defaultdict


class Result:
    """One workload's contestants. A time is the median over turns of each turn's median."""

    def __init__(self, entries):
        self.info = entries[-1]["extra_info"]
        turns, self.facts = defaultdict(list), {}
        for entry in entries:
            info = entry["extra_info"]
            name = info.get("threads") or info["contestant"]
            turns[name].append(entry["stats"]["median"] * 1e3)
            self.facts[name] = info
        self.time = {name: statistics.median(times) for name, times in turns.items()}

    @property
    def peak(self):
        return {name: facts["peak_bytes"] / 2**20 for name, facts in self.facts.items()}

    def best(self, rivals):
        return min(self.time[name] for name in rivals if name in self.time)

    def ratio(self, rivals, ours="mcdrop"):
        return self.best(rivals) / self.time[ours]


def figure(value):
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def times(ratio):
    return f"{ratio:.{1 + (ratio < 1)}f}×" if ratio < 100 else f"{ratio:,.0f}×"


def table(headings, rows):
    rule = ["---", *["--:"] * (len(headings) - 1)]
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [headings, rule, *rows])


def summary(results, rivals):
    ratios = [result.ratio(rivals) for result in results.values()]
    return (
        f"Geometric mean **{times(statistics.geometric_mean(ratios))}**, "
        f"lowest {times(min(ratios))}, highest {times(max(ratios))}."
    )
