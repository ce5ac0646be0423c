"""The axes of a loop as digits, so that its reshapes only rename them."""

from collections.abc import Iterable

from sympy import Expr, Mul

from stqla.analysis.sizes import Sizes
from stqla.ir.nodes import Axes, Typed
from stqla.ir.typed import TypedCell

Digit = tuple[str, int]
"""An axis, and a place in it. An axis that the loop never unflattens is one digit."""


class Digits:
    def __init__(self, cell: TypedCell, loop: Iterable[Typed]) -> None:
        self._sizes = Sizes(cell)
        self._parts: dict[Expr, list[Expr]] = {}  # by size, so that equal spaces are cut alike
        for node in loop:
            if node.op == "reshape":
                sides = [[(axis,) for axis in side] for side in (node.source, node.target)]
                for ours, theirs in self._sizes.align(sides[0], sides[1], Mul):
                    self._cut(node.source[ours], node.target[theirs])
                    self._cut(node.target[theirs], node.source[ours])

    def _cut(self, whole: Axes, parts: Axes) -> None:
        if len(whole) == 1 and len(lengths := self._lengths(whole)) == 1:
            inner = self._lengths(parts)
            if lengths[0] not in inner:
                self._parts[lengths[0]] = inner

    def _lengths(self, axes: Axes) -> list[Expr]:
        found, pending = [], [self._sizes.of((axis,)) for axis in reversed(axes)]
        while pending:
            if (length := pending.pop()) in self._parts:
                pending += reversed(self._parts[length])
            else:
                found.append(length)
        return found

    def of(self, axes: Iterable[str]) -> list[Digit]:
        """In row-major order."""
        return [(axis, place) for axis in axes for place in range(len(self._lengths((axis,))))]

    def length(self, digit: Digit) -> Expr:
        return self._lengths(digit[:1])[digit[1]]

    def renamed(self, reshape: Typed) -> dict[Digit, Digit] | None:
        """What a reshape calls each digit that it replaces. None if it cuts across them."""
        if self._lengths(reshape.source) != self._lengths(reshape.target):
            return None
        return dict(zip(self.of(reshape.source), self.of(reshape.target), strict=True))


def is_identity(node: Typed) -> bool:
    """Whether a value is `identity`, and not just a block of it."""
    return node.op == "identity" and "[" not in node.name
