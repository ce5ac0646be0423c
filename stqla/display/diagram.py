"""Draws the dataflow diagram with Matplotlib. Lengths are in points, and y runs down the page."""

from collections import defaultdict
from colorsys import hls_to_rgb
from html import escape
from io import BytesIO
from itertools import pairwise
from math import inf, sqrt
from os import PathLike
from textwrap import wrap
from typing import IO

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle, FancyBboxPatch, PathPatch, Polygon
from matplotlib.path import Path

from stqla.analysis.findings import Findings
from stqla.display import verdict
from stqla.display.dataflow import Box, Dataflow, Style, dataflow
from stqla.display.layout import RowLayout, Spot
from stqla.ir.nodes import Typed

FONT = 9.0
LETTER = 0.62 * FONT  # the width of one in DejaVu Sans Mono, which comes with Matplotlib
LINE, PAD, ROW_GAP, BAND_GAP, MARGIN = 12.0, 7.0, 40.0, 22.0, 16.0
INK, RED = "#3b4252", "#d1242f"
NARROWEST_PAGE, LETTERS_PER_LINE = 520, 38
DPI, MOST_PIXELS, LONGEST_SIDE = 144, 40e6, 32_000  # The last two can lower the first.

Point = tuple[float, float]
Port = tuple[Spot, Spot, Style, bool]
"""An edge's end: its box, the next spot along it, its style, and whether it arrives there."""


def save(
    report: Findings, path: str | PathLike[str] | IO[bytes], format: str | None = None
) -> None:
    figure = _Drawing(report).figure
    width, height = figure.get_size_inches()
    dpi = min(DPI, sqrt(MOST_PIXELS / (width * height)), LONGEST_SIDE / max(width, height))
    figure.savefig(path, format=format, dpi=dpi)


def html(report: Findings) -> str:
    """The diagram and the proof, for a notebook."""
    save(report, stream := BytesIO(), "svg")
    svg = stream.getvalue().decode()
    picture = f'<div style="overflow:auto">{svg[svg.index("<svg") :]}</div>'
    return f"{picture}<pre>{escape(verdict.text(report))}</pre>"


def _lines(box: Box) -> list[str]:
    # No-break spaces keep a product on one line.
    text = box.text.replace(" @ ", "\xa0@\xa0").replace(" * ", " *\xa0").replace(" + ", " +\xa0")
    return wrap(text, LETTERS_PER_LINE, subsequent_indent="  ", break_on_hyphens=False)


def _colour(index: int | None) -> tuple[float, float, float]:
    # Steps of the golden ratio keep the hues of any few types apart.
    return (1, 1, 1) if index is None else hls_to_rgb((0.58 + 0.381966 * index) % 1, 0.86, 0.75)


class _Drawing:
    def __init__(self, report: Findings) -> None:
        self.flow = flow = dataflow(report)
        self.layout = RowLayout()
        self.spots = self._place(flow)
        routes = [
            (self.layout.route(self.spots[source], self.spots[target], style), style)
            for target, reads in flow.edges.items()
            for source, style in sorted(reads, key=lambda read: read[1].blamed)
        ]
        self.layout.settle()
        self.tops, self.heights = self._stack()
        everything = [spot for row in self.layout.rows for spot in row]
        left = min(spot.x - spot.width / 2 for spot in everything) - MARGIN
        right = max(spot.x + spot.width / 2 for spot in everything) + MARGIN
        spare = max(0, NARROWEST_PAGE - (right - left)) / 2
        self.left, self.right = left - spare, right + spare
        styles = {style for _, style in routes}
        self.figure, self.axes = self._page(verdict.headline(report), styles)
        self._bands()
        self._boxes()
        self._edges(routes)

    def _place(self, flow: Dataflow) -> dict[Typed, Spot]:
        """Each band starts a new row, and a box lies below those that it reads."""
        spots: dict[Typed, Spot] = {}
        for _, values in flow.bands:
            first = len(self.layout.rows)
            for n in values:
                box = flow.boxes[n]
                above = [spots[source].row + 1 for source, _ in flow.edges[n] if source in spots]
                letters = max(*map(len, _lines(box)), 0.85 * len(box.caption), 8)
                spots[n] = self.layout.box(letters * LETTER + 2 * PAD, max([first, *above]))
        return spots

    def _stack(self) -> tuple[list[float], list[float]]:
        """The top and the height of each row."""
        heights = [0.0] * len(self.layout.rows)
        for n, spot in self.spots.items():
            height = (len(_lines(self.flow.boxes[n])) + 1) * LINE + PAD
            heights[spot.row] = max(heights[spot.row], height)
        starts = {min(self.spots[n].row for n in values) for _, values in self.flow.bands}
        tops = [0.0]
        for row, height in enumerate(heights, 1):
            tops.append(tops[-1] + height + ROW_GAP + BAND_GAP * (row in starts))
        return tops, heights

    def _page(self, title: str, styles: set[Style]) -> tuple[Figure, Axes]:
        left, right, top, bottom = self.left - 8, self.right + 8, -42, self.tops[-1] + 16
        figure = Figure(figsize=((right - left) / 72, (bottom - top) / 72))
        axes = figure.add_axes((0, 0, 1, 1), xlim=(left, right), ylim=(bottom, top))
        axes.set_axis_off()
        axes.text(self.left, -22, title, size=12, weight="bold", color=INK)
        keys = [Line2D([], [], color=INK, lw=0.9, label="coordinatewise")]
        for field, key in {
            "matrix": Line2D([], [], color=INK, lw=2.2, label="through a matrix"),
            "delayed": Line2D([], [], color=INK, lw=0.9, dashes=(4, 3), label="delayed"),
            "gate": Line2D([], [], color=INK, lw=0, marker="o", mfc="white", label="as a gate"),
            "blamed": Line2D([], [], color=RED, lw=1.5, label="refutation"),
        }.items():
            if any(getattr(style, field) for style in styles):
                keys.append(key)
        axes.legend(handles=keys, loc="lower center", ncols=5, frameon=False, fontsize=8)
        return figure, axes

    def _rectangle(self, corner: Point, width: float, height: float, **look: object) -> None:
        shape = FancyBboxPatch(corner, width, height, boxstyle="round,pad=0,rounding_size=5")
        shape.set(**look)
        self.axes.add_artist(shape)

    def _bands(self) -> None:
        for title, values in self.flow.bands[1:]:
            rows = [self.spots[n].row for n in values]
            top = self.tops[min(rows)] - 26
            height = self.tops[max(rows)] + self.heights[max(rows)] + 20 - top
            fill = "#fbf6ec" if title.startswith("Firmware") else "#f2f5fa"
            width = self.right - self.left
            self._rectangle((self.left, top), width, height, fc=fill, ec="#c3c9d4", zorder=0)
            self.axes.text(self.left + 7, top + 13, title, size=9, weight="bold", color="#6b7385")

    def _boxes(self) -> None:
        colours: dict[int, int] = {}
        for n, spot in self.spots.items():
            box, top, height = self.flow.boxes[n], self.tops[spot.row], self.heights[spot.row]
            fill = _colour(None if box.kind is None else colours.setdefault(box.kind, len(colours)))
            left, width = spot.x - spot.width / 2, 1.8 if box.output else 0.7
            self._rectangle((left, top), spot.width, height, fc=fill, ec=INK, lw=width, zorder=3)
            text = "\n".join(_lines(box))
            self.axes.text(left + PAD, top + 5, text, size=FONT, family="DejaVu Sans Mono",
                           va="top", parse_math=False, zorder=4)  # fmt: skip
            self.axes.text(left + PAD, top + height - 5, box.caption, size=7.5, color=INK, zorder=4)

    def _ports(self, routes: list[tuple[list[Spot], Style]]) -> dict[Port, Point]:
        """Spreads the edges' ends along each box's top and bottom, ordered by where they lead."""
        sides: dict[tuple[Spot, bool], dict[Port, float]] = defaultdict(dict)
        for path, style in routes:
            for spot, near, arrives in ((path[0], path[1], False), (path[-1], path[-2], True)):
                toward = inf if near is spot else near.x
                sides[spot, near.row >= spot.row][spot, near, style, arrives] = toward
        points = {}
        for (spot, below), ports in sides.items():
            y = self.tops[spot.row] + self.heights[spot.row] * below
            for place, port in enumerate(sorted(ports, key=ports.__getitem__), 1):
                points[port] = spot.x + (place / (len(ports) + 1) - 0.5) * spot.width, y
        return points

    def _edges(self, routes: list[tuple[list[Spot], Style]]) -> None:
        ports = self._ports(routes)
        drawn: set[tuple[Point, Point]] = set()
        for path, style in routes:
            points = [ports[path[0], path[1], style, False]]
            for spot in path[1:-1]:
                span = self.tops[spot.row], self.tops[spot.row] + self.heights[spot.row]
                points += [(spot.x, y) for y in span[:: 1 if path[-1].row > path[0].row else -1]]
            # An edge stops short of its box, where the head takes over.
            x, y = ports[path[-1], path[-2], style, True]
            back = 6 if path[-2].row >= path[-1].row else -6
            legs = [leg for leg in pairwise([*points, (x, y + back)]) if leg not in drawn]
            drawn.update(legs)
            self._edge(legs, style, level=path[0].row == path[-1].row)
            self._head((x, y), back, style)

    def _edge(self, legs: list[tuple[Point, Point]], style: Style, level: bool) -> None:
        vertices: list[Point] = []
        for (x0, y0), (x1, y1) in legs:
            bend = y0 + 20 if level else (y0 + y1) / 2
            vertices += [(x0, y0), (x0, bend), (x1, bend), (x1, y1)]
        if vertices:
            curve = Path(vertices, [Path.MOVETO, *[Path.CURVE4] * 3] * len(legs))
            width = 2.2 if style.matrix else 0.9
            line = PathPatch(curve, fill=False, ec=RED if style.blamed else INK, lw=width)
            line.set(linestyle=(0, (4 / width, 3 / width)) if style.delayed else "-", zorder=2)
            self.axes.add_artist(line)

    def _head(self, tip: Point, back: float, style: Style) -> None:
        (x, y), colour = tip, RED if style.blamed else INK
        if style.gate:
            self.axes.add_artist(Circle((x, y + back / 2), 3, fc="white", ec=colour, zorder=5))
        else:
            corners = [tip, (x - 3, y + back), (x + 3, y + back)]
            self.axes.add_artist(Polygon(corners, color=colour, lw=0, zorder=5))
