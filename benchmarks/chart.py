"""Draws a results file of `benchmarks.interfaces` or of the GPU check: speed and memory beside stock PyTorch.

python -m benchmarks.chart benchmarks/results/amd-epyc-interfaces.json docs/speed.svg
"""

import argparse
import hashlib
import json
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9, "font.family": "sans-serif"}
PANELS = {
    "speedup": ("Speed, over the faster of eager and compiled", 2),
    "memory": ("Peak memory, as a share of the smaller", 0.5),
}


def source_of(results: Path) -> str:
    """Stored in the chart, so that a test can tell when it is out of date."""
    return f"{results.name}, SHA-256 {hashlib.sha256(results.read_text().encode()).hexdigest()[:12]}"


def _memory(variants: dict[str, dict[str, float]]) -> float:
    """Low-memory forms are left out on both sides."""
    stock = [m["peak_mib"] for name, m in variants.items() if not name.startswith("fundusfast") and "low" not in name]
    return variants["fundusfast"]["peak_mib"] / min(stock)


def draw(results: Path, out: Path) -> None:
    content = json.loads(results.read_text())
    rows = pd.DataFrame({"size": ""} | row for row in content["benchmarks"])
    rows["memory"], names = rows["variants"].map(_memory), list(dict.fromkeys(rows["workload"]))
    figure = Figure((9, 1.3 + 0.27 * len(names)), layout="constrained")
    for axes, (column, (title, goal)) in zip(figure.subplots(1, 2, sharey=True), PANELS.items(), strict=True):
        axes.set(title=title, xscale="log", ylim=(len(names) - 0.5, -0.5))
        axes.axvline(1, color="0.3", linewidth=0.8, label="stock PyTorch")
        axes.axvline(goal, color="0.3", linewidth=0.8, linestyle=":", label="our goal")
        for i, (size, part) in enumerate(rows.groupby("size", sort=False)):
            places = part["workload"].map(names.index) + 0.16 * (i - (rows["size"].nunique() - 1) / 2)
            axes.plot(part[column], places, "os^"[i % 3], markersize=4.5, label=size)
        low, high = axes.get_xlim()
        ticks = [tick for tick in (0.01, 0.03, 0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 50, 100) if low <= tick <= high]
        axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_yticks(range(len(names)), names)
        axes.grid(axis="y", color="0.92")
    machine = content["machine"]
    facts = machine["device"], machine.get("precision") or rows["precision"][0], f"torch {machine['torch']}"
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(", ".join(facts), fontsize=10)
    figure.savefig(out, metadata={"Date": None, "Description": source_of(results)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("out", type=Path, help="an SVG or PNG file")
    with matplotlib.rc_context(STYLE):
        draw(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
