"""Places boxes in rows, top to bottom, and routes the edges through the gaps between them."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

GAP = 16.0  # in points, between neighbours in a row
WIDEST_ROW = 1000.0
SWEEPS = 7  # over the rows, down and up in turn


@dataclass(eq=False)
class Spot:
    """A box, or with no width a place where edges cross a row."""

    row: int
    width: float = 0
    x: float = 0
    neighbours: list["Spot"] = field(default_factory=list)


class RowLayout:
    def __init__(self) -> None:
        self.rows: list[list[Spot]] = []
        self._crossings: dict[Hashable, Spot] = {}
        self._filled: dict[int, float] = defaultdict(float)

    def box(self, width: float, earliest: int) -> Spot:
        """A box in the first row from `earliest` on that has room for it."""
        row = earliest
        while self._filled[row] and self._filled[row] + width > WIDEST_ROW:
            row += 1
        self._filled[row] += width + GAP
        return self._add(Spot(row, width))

    def _add(self, spot: Spot) -> Spot:
        self.rows += [[] for _ in range(spot.row + 1 - len(self.rows))]
        self.rows[spot.row].append(spot)
        return spot

    def route(self, source: Spot, target: Spot, style: Hashable) -> list[Spot]:
        """The spots that an edge visits. Edges of one source and style share a trunk."""
        path = [source]
        step = 1 if target.row > source.row else -1
        for row in range(source.row + step, target.row, step):
            if (key := (source, style, row)) not in self._crossings:
                self._crossings[key] = self._add(Spot(row))
            path.append(self._crossings[key])
        path.append(target)
        for a, b in pairwise(path):
            if a.row != b.row and a not in b.neighbours:
                a.neighbours.append(b)
                b.neighbours.append(a)
        return path

    def settle(self) -> None:
        """Moves each spot towards its neighbours, sweeping down and up, which untangles edges."""
        for row in self.rows:
            _pack(row, dict.fromkeys(row, 0.0))
        for sweep in range(SWEEPS):
            side = 1 if sweep % 2 else -1
            for row in self.rows[::-side]:
                near = {s: [n.x for n in s.neighbours if n.row == s.row + side] for s in row}
                wanted = {spot: fmean(near[spot] or [spot.x]) for spot in row}
                row.sort(key=wanted.__getitem__)
                _pack(row, wanted)


def _pack(row: list[Spot], wanted: dict[Spot, float]) -> None:
    """Keeps the order and the gaps, as near to the wanted places as least squares allows."""
    offsets, edge = [], 0.0
    for spot in row:
        offsets.append(edge + spot.width / 2)
        edge += spot.width + GAP
    blocks: list[tuple[float, int]] = []  # of touching spots: the sum of their shifts, and how many
    for spot, offset in zip(row, offsets, strict=True):
        total, count = wanted[spot] - offset, 1
        while blocks and blocks[-1][0] / blocks[-1][1] > total / count:
            before = blocks.pop()
            total, count = total + before[0], count + before[1]
        blocks.append((total, count))
    shifts = [total / count for total, count in blocks for _ in range(count)]
    for spot, offset, shift in zip(row, offsets, shifts, strict=True):
        spot.x = offset + shift
