"""Draws the ratios of one run as bars that start from the best peer, so that a loss points the other way."""

from collections.abc import Mapping
from pathlib import Path

from benchmarks.comparison import Outcome
from monotensor.codegen.target import host_target

COLOURS, LOSS = ("#1f5fa8", "#8fb8e0"), "#c0392b"


def draw_chart(runs: Mapping[int, list[Outcome]], path: Path) -> None:
    """`runs` has the same rows for each number of threads."""
    import matplotlib
    from matplotlib.figure import Figure

    titles, height = [outcome.title for outcome in next(iter(runs.values()))], 0.8 / len(runs)
    figure = Figure((8.5, 1.1 + 0.18 * len(titles) * len(runs)), layout="constrained")
    axes = figure.subplots()
    for number, (threads, outcomes) in enumerate(runs.items()):
        ratios, places = (
            [x.ratio for x in outcomes],
            [row + height * (number + 0.5) - 0.4 for row in range(len(titles))],
        )
        colours = [COLOURS[number % len(COLOURS)] if ratio >= 1 else LOSS for ratio in ratios]
        label = f"{threads} thread{'s' * (threads > 1)}"
        bars = axes.barh(places, [ratio - 1 for ratio in ratios], height, left=1, color=colours, label=label)
        axes.bar_label(bars, [f"{ratio:.2f}×" for ratio in ratios], padding=3, fontsize=8)
    most = max(outcome.ratio for outcomes in runs.values() for outcome in outcomes)
    least = min(outcome.ratio for outcomes in runs.values() for outcome in outcomes)
    ticks = [2.0**power for power in range(-3, 8)]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.minorticks_off()
    axes.set(xlim=(min(least / 1.25, 0.9), max(most, 2) * 1.25), ylim=(len(titles) - 0.4, -0.6))
    axes.set_yticks(range(len(titles)), titles, fontsize=9)
    axes.set_xlabel(f"The best peer's time over ours, in float32 on {host_target().cpu}. The goal is 2×")
    axes.axvline(1, color="black", linewidth=1)
    axes.axvline(2, color="grey", linewidth=1, linestyle=":", zorder=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.legend(loc="center right", frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "monotensor"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
