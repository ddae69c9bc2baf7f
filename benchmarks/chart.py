"""Draws a bar for each row that `faster` made, wins and losses alike."""

from collections.abc import Iterable

import matplotlib
from matplotlib.figure import Figure

from benchmarks.measure import Row


def draw(rows: Iterable[Row], path: str) -> None:
    bars = {f"{r.work}\n{r.peer}".replace("`", ""): r.speedup for r in rows if r.speedup}
    ratios = list(bars.values())
    figure = Figure(figsize=(12, 0.8 + 0.32 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a6f97" if ratio >= 1 else "#d1603d" for ratio in ratios]
    axes.barh(list(bars), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", ylim=(len(bars) - 0.4, -0.6))
    axes.set_xlabel("The peer's time over shmd's")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(labelsize=7)
    axes.grid(axis="x", alpha=0.3)
    # Text as text, and no date or random ids, so that a new chart differs only in its bars.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shmd"}):
        figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)
