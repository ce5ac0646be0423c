"""Where each block of a packed value lies, and the axes and the name that it has."""

from bisect import bisect
from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import product

from stqla.analysis.blocks import block_name
from stqla.analysis.cuts import Part, Track, find_cuts, own_axes, split_of, tracks
from stqla.ir.nodes import Axes, Typed
from stqla.ir.typed import TypedCell

Place = Mapping[str, int]
"""For each axis of a value, the number of a block. An axis that is left out is taken whole."""


class Blocking:
    def __init__(self, cell: TypedCell) -> None:
        self.cuts = find_cuts(cell)
        self.sizes = dict(cell.sizes)  # with the primed spaces that blocks need

    def places(self, node: Typed, fixed: Place) -> list[dict[str, int]]:
        """The blocks of a value that lie at the given ones of some of its axes."""
        free = [axis for axis in node.axes if axis not in fixed]
        numbers = product(*(range(self.cuts.count([Track(node, axis)])) for axis in free))
        return [{**fixed, **dict(zip(free, each, strict=True))} for each in numbers]

    def number(self, part: Part, place: Place) -> int:
        """Where a block lies among those of some tracks, in row-major order."""
        return reduce(lambda n, track: n * self.cuts.count([track]) + place[track.axis], part, 0)

    def place(self, part: Part, number: int) -> dict[str, int]:
        place = {}
        for track in reversed(part):
            number, place[track.axis] = divmod(number, self.cuts.count([track]))
        return place

    def spaces(self, node: Typed, place: Place) -> dict[str, Axes]:
        """The axes that each of a value's leaves in a block. One that comes twice gets a prime."""
        cut = sorted(a for a in node.axes if a in place and self.cuts.count([Track(node, a)]) > 1)
        found: dict[str, Axes] = {axis: () if axis in cut else (axis,) for axis in node.axes}
        for axis in cut:
            for name in self.cuts.blocks(Track(node, axis))[place[axis]].axes:
                while any(name in taken for taken in found.values()):
                    self.sizes.setdefault(f"{name}'", None)
                    name += "'"
                found[axis] += (name,)
        return found

    def axes(self, node: Typed, place: Place, among: Iterable[str] | None = None) -> Axes:
        spaces = self.spaces(node, place)
        return tuple(name for axis in (spaces if among is None else among) for name in spaces[axis])

    def labels(self, part: Part, place: Place) -> list[str]:
        found = (self.cuts.blocks(track)[place[track.axis]].label for track in part)
        return [label for label in found if label]

    def name(self, name: str, node: Typed, place: Place) -> str:
        return block_name(name, self.labels(tracks(node, node.axes), place))

    def across(self, node: Typed, place: Place) -> dict[str, int]:
        """A place, without the axes that the operation works on."""
        own = own_axes(node)
        return {axis: number for axis, number in place.items() if axis not in own}

    def source(self, node: Typed, place: Place) -> tuple[Typed, Part, int] | None:
        """Where a block of a join, a piece, an `at` or a reshape comes from, if a cut passes it.

        That is an operand, the tracks of it that are rearranged, and a block's number on them.
        """
        cuts, operand = self.cuts, node.operands[0]
        if node.op == "at":
            track = Track(operand, node.name)
            number = cuts.entry(track, cuts.index(node))
            return None if number is None else (operand, (track,), number)
        if node.op == "piece":
            taken, made = tracks(operand, node.source), tracks(node, node.parts[node.place])
            if not cuts.aligned[split_of(node)]:
                return None
            return operand, taken, cuts.starts(node)[node.place] + self.number(made, place)
        taken_parts, [made] = cuts.sides[node]
        # A reshape of axes that nothing cuts stays as it is, whatever their sizes.
        whole = node.op == "reshape" and cuts.count(taken_parts[0] + made) == 1
        if not (cuts.aligned[node] or whole):
            return None
        number, starts = self.number(made, place), cuts.starts(node)
        at = bisect(starts, number) - 1
        return node.operands[at], taken_parts[at], number - starts[at]
