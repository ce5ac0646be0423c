"""The sizes of a cell's spaces as formulas, which show where two ways of dividing one line up."""

import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

from sympy import Add, Expr, Mul, Rational, Symbol, expand

from stqla.graphs import leaders, postorder, reachable
from stqla.ir.binding import Binding, default_consts
from stqla.ir.nodes import Axes, Typed, fold
from stqla.ir.sizes import Key, defaults_of, numbers_in
from stqla.ir.typed import TypedCell

_LONGEST_FORMULA = 200  # characters; a space with a longer one is a symbol
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul")},
    "div": operator.truediv,
}


class Sizes:
    """A space that is declared in terms of others has that formula, and any other is a symbol."""

    def __init__(self, cell: TypedCell) -> None:
        self._declared = {name: size.expr for name, size in cell.sizes.items() if size}
        self._leader = self._equal_spaces(cell)
        self._formulas: dict[str, Expr] = {}
        derived: dict[str, Typed] = {}
        for name, expr in self._declared.items():
            if expr.op != "size" and _spaces_in(expr):
                derived.setdefault(self._leader[name], expr)

        def reads(name: str) -> list[str]:
            spaces = _spaces_in(derived[name]) if name in derived else []
            return [self._leader[space] for space in spaces]

        for name in postorder(derived, reads):
            formula = fold(derived[name], self._formula) if name in derived else None
            if formula is not None and not formula.has(Symbol(name)):
                self._formulas[name] = formula

    def _equal_spaces(self, cell: TypedCell) -> dict[str, str]:
        """For each space, the first one that is declared or reshaped to be of its size."""
        pairs = [(name, expr.name) for name, expr in self._declared.items() if expr.op == "size"]
        for node in cell.reads:
            if node.op == "reshape" and len(node.source) == len(node.target) == 1:
                pairs.append((node.source[0], node.target[0]))
        spaces = list(cell.sizes)
        number = {space: place for place, space in enumerate(spaces)}
        first = leaders(len(spaces), ((number[a], number[b]) for a, b in pairs))
        return {space: spaces[first[place]] for place, space in enumerate(spaces)}

    def _formula(self, node: Typed, operands: Sequence[Expr | None]) -> Expr | None:
        if node.op == "size":
            return self.of((node.name,))
        if node.op == "const":
            return Symbol(node.name, positive=True)  # This keeps it apart from a space.
        if node.op == "number" and not node.name:
            return Rational(*node.value.as_integer_ratio())
        if node.op not in _ARITHMETIC or None in operands:
            return None
        formula = expand(_ARITHMETIC[node.op](*operands))
        return formula if len(str(formula)) <= _LONGEST_FORMULA else None

    def of(self, axes: Axes) -> Expr:
        """The number of coordinates that some axes have together."""
        spaces = [self._leader[axis.rstrip("'")] for axis in axes]
        return Mul(*(self._formulas.get(space, Symbol(space)) for space in spaces))

    def align(
        self, left: Sequence[Axes], right: Sequence[Axes], combine: type[Add] | type[Mul]
    ) -> list[tuple[slice, slice]]:
        """Divides two sums, or two products, of one size into the shortest runs that are equal."""

        def inner(side: Sequence[Axes]) -> dict[Expr, int]:
            totals = accumulate(map(self.of, side[:-1]), combine)
            return {expand(total): place for place, total in enumerate(totals, 1)}

        def common(first: Sequence[Axes], second: Sequence[Axes]) -> list[tuple[int, int]]:
            theirs = inner(second)
            return [(at, theirs[total]) for total, at in inner(first).items() if total in theirs]

        backwards = common(left[::-1], right[::-1])[::-1]
        meetings = common(left, right) or [(len(left) - a, len(right) - b) for a, b in backwards]
        ends = [(0, 0), *meetings, (len(left), len(right))]
        return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in pairwise(ends)]


def _spaces_in(expr: Typed) -> list[str]:
    return [name for kind, name in numbers_in(expr) if kind == "size"]


def pinned(cell: TypedCell) -> set[Key]:
    """The sizes and constants that are judged at their defaults: those from which the index of an
    `at` and the length of its axis are made. A verdict holds for any values of the others."""
    formulas = defaults_of(cell)
    ats = (node for node in cell.reads if node.op == "at")
    read = [key for at in ats for key in (("size", at.name), *numbers_in(at.index))]
    return reachable(read, lambda key: numbers_in(formulas[key]) if key in formulas else ())


def defaults(cell: TypedCell) -> Binding:
    """The sizes and constants that need no choice of the caller's."""
    known = Binding({}, default_consts(cell))
    declared = {name: size.expr for name, size in cell.sizes.items() if size}
    for name in postorder(declared, lambda n: _spaces_in(declared[n]) if n in declared else ()):
        with suppress(LookupError, ArithmeticError, ValueError):
            known.sizes[name] = int(known.number(declared[name]))
    return known
