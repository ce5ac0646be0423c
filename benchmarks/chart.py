"""The README's chart: each cell's speed-up over its fastest peer."""

from statistics import geometric_mean

import matplotlib
from matplotlib.figure import Figure

# Middle tones on no background, to be legible on both light and dark pages.
INK, COLOURS = "#7d8590", {"dense": "#2da44e", "strong": "#2f81f7", "matrix": "#d9822b"}
LEGEND = {"dense": "dense", "strong": "strong", "matrix": "matrix state"}
STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor"], INK),
    **dict.fromkeys(["xtick.color", "ytick.color"], INK),
    "font.size": 10,
    "svg.hashsalt": "stqla",  # the same figures give the same file
}


def bars(results):
    """The suite, the cell and the speed-ups of each bar."""
    for suite in COLOURS:
        by_cell = {}
        for row in results[suite].rows if suite in results else []:
            if "speed-up" in row:
                by_cell.setdefault(row["cell"], []).append(row)
        found = [(suite, cell, [row["speed-up"] for row in rows]) for cell, rows in by_cell.items()]
        yield from sorted(found, key=lambda bar: -geometric_mean(bar[2]))


@matplotlib.rc_context(STYLE)
def draw(results, machine, path):
    found = list(bars(results))
    if not found:
        raise ValueError(f"a chart needs a peer's time from one of: {', '.join(COLOURS)}")
    figure = Figure(figsize=(8, 1.7 + 0.24 * len(found)), layout="constrained")
    axes, handles = figure.subplots(), {}
    for row, (suite, _, ratios) in enumerate(found):
        mean = geometric_mean(ratios)
        bar = axes.barh(row, mean - 1, 0.7, left=1, color=COLOURS[suite], alpha=0.5)
        axes.scatter(ratios, [row] * len(ratios), 12, COLOURS[suite], zorder=3)
        where = axes.get_yaxis_transform()
        axes.text(1.01, row, f"{mean:.1f}×", transform=where, va="center", weight="bold")
        handles[LEGEND[suite]] = bar
    every = [ratio for _, _, ratios in found for ratio in ratios]
    low, high = min(1, *every) / 1.1, max(2, *every) * 1.1
    ticks = [tick for tick in (0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50, 100) if low < tick < high]
    axes.set(xscale="log", xlim=(low, high), ylim=(len(found) - 0.4, -0.6))
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_yticks(range(len(found)), [label for _, label, _ in found])
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.grid(axis="x", color=INK, alpha=0.25)
    axes.axvline(1, color=INK)
    axes.spines[:].set_visible(False)
    axes.set_xlabel(f"Each dot is a shape, and each bar their geometric mean.\n{machine}", size=9)
    figure.suptitle("Speed-up over the fastest peer, forward + backward", weight="bold")
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, transparent=True, metadata={"Date": None})
