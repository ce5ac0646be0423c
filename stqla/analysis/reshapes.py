"""What reshapes do to the coordinates of a value.

An index is read as *digits*, in row-major order: after `reshape(v, H -> (G, K))`, the index along H
has two, g and k. Three questions are asked in those terms.

    Coordinates    Does an entry come back to its own place?
    Digits         Which digits of a loop's states does a reshape only rename?
    only_renames   May a formula for one coordinate ignore all of a cell's reshapes?
"""

from collections.abc import Iterable

from sympy import Expr

from stqla.analysis.sizes import Sizes
from stqla.graphs import components, representatives, substituted
from stqla.ir.nodes import Axes, Typed
from stqla.ir.typed import TypedCell

Word = tuple[int, ...]
"""An index, as its digits. Each digit is an unknown, and has a serial number."""

Frame = dict[str, Word]
"""Where an entry lies: for each axis of a value, its index."""

Digit = tuple[str, int]
"""An axis, and a place in it. An axis that the loop never unflattens is one digit."""


class Coordinates:
    """Follows one entry of a value through the operations that keep it apart from the others."""

    def __init__(self, cell: TypedCell) -> None:
        self._sizes = Sizes(cell)
        self._spaces: list[str] = []  # that each digit runs over
        self._cuts: dict[object, Word] = {}  # the digits that an index was cut into, by their sizes
        self._origins: dict[
            int, tuple[Word, Word]
        ] = {}  # by the last of those: all, and that index

    def start(self, value: Typed) -> Frame:
        """The frame of an unknown entry."""
        return {a: (digit,) for a, digit in zip(value.axes, self._new(value.axes), strict=True)}

    def after(self, node: Typed, frame: Frame) -> Frame:
        """The entry's frame in the result of an operation, given its frame in an operand."""
        if node.op != "reshape":
            # An entry that is broadcast is no longer in one place, so it can never come back.
            return frame if frame.keys() == set(node.axes) else self.start(node)
        word = self._flattened([digit for axis in node.source for digit in frame[axis]])
        found = {axis: frame[axis] for axis in frame if axis not in node.source}
        spaces = tuple(self._spaces[digit] for digit in word)
        for ours, theirs in self._sizes.align_axes(spaces, node.target):
            axes = node.target[theirs]
            found |= zip(axes, self._cut(word[ours], axes), strict=True)
        return found

    def _new(self, axes: Axes) -> Word:
        self._spaces += axes
        return tuple(range(len(self._spaces) - len(axes), len(self._spaces)))

    def _cut(self, word: Word, axes: Axes) -> list[Word]:
        """The index along each of some axes. Equal cuts of one index give the same digits."""
        if len(axes) < 2:
            return [word] * len(axes)
        key = word, *map(self._sizes.of, axes)
        if key not in self._cuts:
            digits = self._cuts[key] = self._new(axes)
            self._origins[digits[-1]] = digits, word
        return [(digit,) for digit in self._cuts[key]]

    def _flattened(self, digits: list[int]) -> Word:
        """Digits in a row. All those of one cut, in their order, are the index that was cut."""
        found: Word = ()
        pending = digits[::-1]
        while pending:
            found += (pending.pop(),)
            cut, origin = self._origins.get(found[-1], ((), ()))
            if cut and found[-len(cut) :] == cut:
                found = found[: -len(cut)]
                pending += reversed(origin)
        return found


class Digits:
    """Cuts the axes of a loop as finely as its reshapes do, so that those only rename digits."""

    def __init__(self, cell: TypedCell, loop: Iterable[Typed]) -> None:
        self._sizes = Sizes(cell)
        self._factors: dict[Expr, list[Expr]] = {}  # by size, so that equal spaces are cut alike
        for node in loop:
            for source, target in self._sizes.reshaped(node) if node.op == "reshape" else ():
                self._cut(source, target)
                self._cut(target, source)

    def _cut(self, whole: Axes, parts: Axes) -> None:
        lengths, factors = self._lengths(whole), self._lengths(parts)
        if len(whole) == len(lengths) == 1 and lengths[0] not in factors:
            self._factors[lengths[0]] = factors

    def _lengths(self, axes: Axes) -> list[Expr]:
        return substituted(map(self._sizes.of, axes), self._factors)

    def of(self, axes: Iterable[str]) -> list[Digit]:
        """The digits of some axes, in row-major order."""
        return [(axis, place) for axis in axes for place in range(len(self._lengths((axis,))))]

    def length(self, digit: Digit) -> Expr:
        axis, place = digit
        return self._lengths((axis,))[place]

    def cuts_across(self, node: Typed) -> bool:
        """Whether it is a reshape that does more than rename digits."""
        return node.op == "reshape" and self._lengths(node.source) != self._lengths(node.target)

    def renamed(self, reshape: Typed) -> dict[Digit, Digit]:
        """What any other reshape calls each digit that it replaces."""
        return dict(zip(self.of(reshape.source), self.of(reshape.target), strict=True))


def only_renames(cell: TypedCell) -> bool:
    """Whether a cell's reshapes all fit one reading of its axes, in which none moves an entry.

    Then a name means the same entry of a value on both sides of any of them.
    """
    reshapes = [node for node in cell.reads if node.op == "reshape"]
    if not reshapes:
        return True
    sizes = Sizes(cell)
    runs = [sorted(run, key=len) for node in reshapes for run in sizes.reshaped(node)]
    same = representatives(cell.sizes, ((a[0], b[0]) for a, b in runs if len(a) == len(b) == 1))

    # An axis may be unflattened in only one way.
    factors: dict[str, list[str]] = {}
    for run in runs:
        few, many = ([same[axis] for axis in side] for side in run)
        if few != many and (len(few) != 1 or factors.setdefault(few[0], many) != many):
            return False

    # No axis may be a factor of itself, and no value may have one digit twice.
    digits: dict[str, list[str]] = {}
    for axis, *cycle in components(same.values(), lambda axis: factors.get(axis, ())):
        if cycle or axis in factors.get(axis, ()):
            return False
        digits[axis] = [digit for part in factors.get(axis, ()) for digit in digits[part]] or [axis]
        if _repeats(digits[axis]):
            return False
    shapes = {node.axes for node in cell.reads}
    return not any(_repeats([d for axis in axes for d in digits[same[axis]]]) for axes in shapes)


def _repeats(items: list[str]) -> bool:
    return len(set(items)) < len(items)
