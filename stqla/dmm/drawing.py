"""A picture of a machine's wiring. Matplotlib loads only when one is asked for."""

import os
from collections import defaultdict
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, Patch

from stqla.dmm.links import Link
from stqla.dmm.neurons import OUT, Builtin, Neuron
from stqla.graphs import components

COLUMN, ROW = 2.0, 0.9  # the spacing of neurons, in inches
LONGEST_SIDE = 60  # of a picture, in inches
MOST_LABELS = 60  # beyond this many links, labels would hide the wiring
POSITIVE, NEGATIVE = "#2b5d8a", "#c0392b"

Point = tuple[float, float]


def draw(
    neurons: dict[str, Neuron], weights: dict[Link, float], path: str | os.PathLike[str] | None
) -> Figure:
    places = _layout(list(neurons), list(weights))
    width = COLUMN + max((x for x, _ in places.values()), default=0)
    height = 2.5 * ROW + 2 * max((y for _, y in places.values()), default=0)
    scale = min(1, LONGEST_SIDE / max(width, height))
    figure = Figure(figsize=(width * scale, height * scale))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(xlim=(-COLUMN / 2, width - COLUMN / 2), ylim=(-height / 2, height / 2))
    axes.set_axis_off()

    boxes = {name: _box(axes, name, kind, places[name], scale) for name, kind in neurons.items()}
    joining: dict[tuple[str, str], list[Link]] = defaultdict(list)
    for link in weights:
        joining[link.source, link.target].append(link)
    for (source, target), links in joining.items():
        lines = [_label(link, weights[link], neurons[target]) for link in links]
        label = "\n".join(lines).strip() if len(weights) <= MOST_LABELS else ""
        strongest = max((weights[link] for link in links), key=abs)
        arrow = _arrow(axes, places[source], places[target], strongest, label)
        arrow.set(patchA=boxes[source], patchB=boxes[target])
    if path is not None:
        figure.savefig(path)
    return figure


def _layout(names: list[str], links: list[Link]) -> dict[str, Point]:
    """Puts each neuron to the right of its sources, except for the links that close loops."""
    sources: dict[str, list[str]] = {name: [] for name in names}
    for link in links:
        sources[link.target].append(link.source)
    depths: dict[str, int] = {}
    for loop in components(names, sources.__getitem__):
        # A loop is laid out breadth first, from where it is entered.
        while rest := [name for name in loop if name not in depths]:
            level = [n for n in rest if any(s in depths for s in sources[n])] or rest[:1]
            deepest = {n: max((depths.get(s, -1) for s in sources[n]), default=-1) for n in level}
            depths |= {name: depth + 1 for name, depth in deepest.items()}
    for name in names:
        if not sources[name]:  # A constant or an input stands next to its first reader.
            depths[name] = min(depths[link.target] for link in links if link.source == name) - 1

    places: dict[str, Point] = {}
    for x, depth in enumerate(sorted(set(depths.values()))):
        column = [name for name in names if depths[name] == depth]
        column.sort(key=lambda n: -fmean([places[s][1] for s in sources[n] if s in places] or [0]))
        for y, name in enumerate(column):
            places[name] = (x * COLUMN, ((len(column) - 1) / 2 - y) * ROW)
    return places


def _box(axes: Axes, name: str, kind: Neuron, place: Point, scale: float) -> Patch | None:
    word = getattr(kind, "name", type(kind).__name__) if isinstance(kind, Builtin) else ""
    label = name if word in ("", name.partition(":")[0]) else f"{name}\n({word})"
    colour = "#f6ead1" if not word else "#e3edf7" if getattr(kind, "ports", ()) else "#e6f2e2"
    style = {"boxstyle": "round,pad=0.4", "facecolor": colour, "edgecolor": "#555555"}
    text = axes.text(*place, label, size=9 * scale, ha="center", va="center", bbox=style)
    text.set_parse_math(False)
    return text.get_bbox_patch()


def _label(link: Link, weight: float, target: Neuron) -> str:
    """The weight and the ports, where they are not the obvious ones."""
    words = ["" if weight == 1 else f"{weight:.3g}", "" if link.output == OUT else link.output]
    if link.input != "x" or len(getattr(target, "ports", ())) > 1:
        words.append(f"→ {link.input}")
    return " ".join(word for word in words if word)


def _arrow(axes: Axes, start: Point, end: Point, weight: float, label: str) -> FancyArrowPatch:
    (x, y), (dx, dy) = start, (end[0] - start[0], end[1] - start[1])
    if start == end:
        start, end, bend = (x - 0.14, y + 0.18), (x + 0.14, y + 0.18), -1.8
        middle = (x, y + 0.54)
    else:
        # A link that skips a column, or goes back, curves round whatever lies between.
        bend = 0 if dx == COLUMN else 0.3 * min(1, 2 * COLUMN / (abs(dx) + abs(dy)))
        middle = (x + dx / 2 + bend * dy / 2, y + dy / 2 - bend * dx / 2)
    colour = POSITIVE if weight > 0 else NEGATIVE
    arrow = FancyArrowPatch(start, end, arrowstyle="-|>")
    arrow.set(connectionstyle=f"arc3,rad={bend}", color=colour, mutation_scale=11, zorder=4)
    arrow.set_linewidth(0.3 + min(1, abs(weight)))
    axes.add_artist(arrow)
    if label:
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        text = axes.text(*middle, label, size=8, ha="center", va="center", bbox=backing)
        text.set(color=colour, parse_math=False, zorder=5)
    return arrow
