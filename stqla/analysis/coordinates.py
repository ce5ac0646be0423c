"""What a reshape does to the coordinates of a value."""

from sympy import Mul

from stqla.analysis.sizes import Sizes
from stqla.graphs import components, leaders
from stqla.ir.nodes import Axes, Typed
from stqla.ir.typed import TypedCell

Word = tuple[int, ...]
"""An index, as digits in row-major order. Each digit is known by a number."""

Frame = dict[str, Word]
"""For each axis of a value, its index in terms of those of the value that it came from."""


class Coordinates:
    """Follows one entry of a value through the operations that keep it apart from the others."""

    def __init__(self, cell: TypedCell) -> None:
        self._sizes = Sizes(cell)
        self._spaces: list[Axes] = []  # that each digit runs over
        self._digits: dict[object, Word] = {}  # of an index that was cut into several
        self._wholes: dict[int, tuple[Word, Word]] = {}  # by the last digit: all, and that index

    def _new(self, axes: Axes) -> Word:
        self._spaces += [(axis,) for axis in axes]
        return tuple(range(len(self._spaces) - len(axes), len(self._spaces)))

    def start(self, value: Typed) -> Frame:
        return {a: (digit,) for a, digit in zip(value.axes, self._new(value.axes), strict=True)}

    def after(self, node: Typed, frame: Frame) -> Frame:
        """The entry's frame in the result of an operation, given its frame in an operand."""
        if node.op != "reshape":
            # An entry that is broadcast is no longer in one place, so it can never come back.
            return frame if frame.keys() == set(node.axes) else self.start(node)
        word = self._flat([digit for axis in node.source for digit in frame[axis]])
        found = {axis: frame[axis] for axis in frame if axis not in node.source}
        spaces, target = [self._spaces[digit] for digit in word], [(a,) for a in node.target]
        for ours, theirs in self._sizes.align(spaces, target, Mul):
            axes = node.target[theirs]
            found |= zip(axes, self._cut(word[ours], axes), strict=True)
        return found

    def _flat(self, pending: list[int]) -> Word:
        """Digits in a row. All those of one index, in their order, are that index again."""
        found: Word = ()
        pending.reverse()
        while pending:
            found += (pending.pop(),)
            digits, whole = self._wholes.get(found[-1], ((), ()))
            if digits and found[-len(digits) :] == digits:
                found = found[: -len(digits)]
                pending += reversed(whole)
        return found

    def _cut(self, word: Word, axes: Axes) -> list[Word]:
        if len(axes) < 2:
            return [word] * len(axes)
        key = word, *(self._sizes.of((axis,)) for axis in axes)
        if key not in self._digits:
            digits = self._digits[key] = self._new(axes)
            self._wholes[digits[-1]] = digits, word
        return [(digit,) for digit in self._digits[key]]


def only_renames(cell: TypedCell) -> bool:
    """Whether a cell's reshapes all fit one reading of its axes, in which none moves an entry.

    Then a name means the same entry of a value on both sides of any of them.
    """
    reshapes = [node for node in cell.reads if node.op == "reshape"]
    if not reshapes:
        return True
    sizes, runs = Sizes(cell), []
    for node in reshapes:
        aligned = sizes.align([(a,) for a in node.source], [(a,) for a in node.target], Mul)
        runs += [sorted((node.source[a], node.target[b]), key=len) for a, b in aligned]
    number = {space: place for place, space in enumerate(cell.sizes)}
    renames = [(number[a[0]], number[b[0]]) for a, b in runs if len(a) == len(b) == 1]
    leader = leaders(len(number), renames)
    inner: dict[int, list[int]] = {}  # the axes that an axis is flattened from
    for short, long in runs:
        ours, theirs = ([leader[number[axis]] for axis in side] for side in (short, long))
        if ours != theirs and (len(ours) != 1 or inner.setdefault(ours[0], theirs) != theirs):
            return False
    smallest: dict[int, list[int]] = {}
    for [axis, *cycle] in components(leader, lambda axis: inner.get(axis, ())):
        if cycle or axis in inner.get(axis, ()):
            return False
        smallest[axis] = [leaf for part in inner.get(axis, ()) for leaf in smallest[part]] or [axis]
        if len(set(smallest[axis])) < len(smallest[axis]):
            return False
    for axes in {node.axes for node in cell.reads}:
        leaves = [leaf for axis in axes for leaf in smallest[leader[number[axis]]]]
        if len(set(leaves)) < len(leaves):
            return False
    return True
