"""Turns a saved run of the benchmarks into the tables and plots of the docs.

python bench/report.py RUN.json [FOLDER]

Each file of benchmarks has its own page. Only the pages and devices in the run are replaced.
"""

import importlib
import json
import re
import sys
from collections import defaultdict
from pathlib import Path

from tables import Result


def hardware(machine, device):
    if device == "cuda":
        return machine["gpu"]
    cpu = machine["cpu"]
    return (
        f"{cpu['brand_raw']} (family {cpu.get('family')}, model {cpu.get('model')}), "
        f"{machine['threads']} threads, {machine['instruction_set']}"
    )


def main(saved, folder=Path(__file__).parents[1] / "docs"):
    data = json.loads(Path(saved).read_text())
    machine, entries = data["machine_info"], defaultdict(list)
    for entry in data["benchmarks"]:
        keys = "page", "device", "section", "dtype", "name"
        entries[tuple(entry["extra_info"][key] for key in keys)].append(entry)
    runs = defaultdict(lambda: defaultdict(dict))
    for (page, device, section, dtype, name), own in entries.items():
        runs[page, device][section, dtype][name] = Result(own)

    for (name, device), run in runs.items():
        writer = importlib.import_module(f"page_{name}")
        page = Path(folder, writer.PAGE)
        parts = [
            f"{hardware(machine, device)}; torch {machine['torch']}. Times are in milliseconds."
        ]
        for title, body in writer.sections(run, machine, page, device):
            parts.append(f"### {title}\n\n{body}")
        text = page.read_text()
        start, end = re.search(rf"<!-- {device} -->(.*)<!-- /{device} -->", text, re.DOTALL).span(1)
        page.write_text(text[:start] + "\n" + "\n\n".join(parts) + "\n" + text[end:])


if __name__ == "__main__":
    main(*sys.argv[1:])
