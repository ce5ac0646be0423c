"""The sizes of a cell's spaces: as formulas, which hold for any choice, and at their defaults."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise

from sympy import Add, Expr, Mul, Rational, Symbol, expand

from stqla.analysis.algebra.symbols import OPERATORS
from stqla.graphs import postorder, reachable, representatives
from stqla.ir.binding import Binding, default_consts
from stqla.ir.nodes import Axes, Typed, fold
from stqla.ir.sizes import Key, defaults_of, numbers_in
from stqla.ir.typed import TypedCell

_LONGEST_FORMULA = 200  # characters; a space with a longer one is a symbol

Runs = list[tuple[slice, slice]]
"""Stretches of two sequences, pair by pair, that have the same size."""


class Sizes:
    """A space that is declared in terms of others has that formula, and any other is a symbol."""

    def __init__(self, cell: TypedCell) -> None:
        declared = {name: size.expr for name, size in cell.sizes.items() if size}
        equal = [(name, expr.name) for name, expr in declared.items() if expr.op == "size"]
        for node in cell.reads:
            if node.op == "reshape" and len(node.source) == len(node.target) == 1:
                equal.append((node.source[0], node.target[0]))
        self._first = representatives(cell.sizes, equal)  # the first space of each one's size
        derived: dict[str, Typed] = {}
        for name, expr in declared.items():
            if expr.op != "size" and _spaces_in(expr):
                derived.setdefault(self._first[name], expr)

        def reads(name: str) -> list[str]:
            spaces = _spaces_in(derived[name]) if name in derived else []
            return [self._first[space] for space in spaces]

        self._formulas: dict[str, Expr] = {}
        for name in postorder(derived, reads):
            formula = fold(derived[name], self._formula) if name in derived else None
            if formula is not None and not formula.has(Symbol(name)):
                self._formulas[name] = formula

    def _formula(self, node: Typed, operands: Sequence[Expr | None]) -> Expr | None:
        if node.op == "size":
            return self.of(node.name)
        if node.op == "const":
            return Symbol(node.name, positive=True)  # This keeps it apart from a space.
        if node.op == "number" and not node.name:
            return Rational(*node.value.as_integer_ratio())
        if node.op not in OPERATORS or None in operands:
            return None
        formula = expand(OPERATORS[node.op](*operands))
        return formula if len(str(formula)) <= _LONGEST_FORMULA else None

    def of(self, *axes: str) -> Expr:
        """The number of coordinates that some axes have together."""
        spaces = [self._first[axis.rstrip("'")] for axis in axes]
        return Mul(*(self._formulas.get(space, Symbol(space)) for space in spaces))

    def align_parts(self, left: Sequence[Axes], right: Sequence[Axes]) -> Runs:
        """For two ways of laying parts end to end: (K, V, H) and (K + V, H) meet before H."""
        return _align([self.of(*part) for part in left], [self.of(*part) for part in right], Add)

    def align_axes(self, left: Axes, right: Axes) -> Runs:
        """For two ways of factoring one size: (G, K, V) and (G * K, V) meet before V."""
        return _align([*map(self.of, left)], [*map(self.of, right)], Mul)

    def reshaped(self, reshape: Typed) -> list[tuple[Axes, Axes]]:
        """A reshape as the smallest ones that it is made of: each one's source and target."""
        runs = self.align_axes(reshape.source, reshape.target)
        return [(reshape.source[ours], reshape.target[theirs]) for ours, theirs in runs]


def _align(left: list[Expr], right: list[Expr], combine: type[Add] | type[Mul]) -> Runs:
    """Divides two sums, or two products, of one size into the shortest runs that are equal."""

    def running_totals(side: list[Expr]) -> dict[Expr, int]:
        return {expand(total): at for at, total in enumerate(accumulate(side[:-1], combine), 1)}

    def meetings(first: list[Expr], second: list[Expr]) -> list[tuple[int, int]]:
        ours, theirs = running_totals(first), running_totals(second)
        return [(at, theirs[total]) for total, at in ours.items() if total in theirs]

    # The wholes are equal even if their formulas do not show it, so equal tails will also do.
    from_the_end = meetings(left[::-1], right[::-1])[::-1]
    inner = meetings(left, right) or [(len(left) - a, len(right) - b) for a, b in from_the_end]
    ends = [(0, 0), *inner, (len(left), len(right))]
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in pairwise(ends)]


def _spaces_in(expr: Typed) -> list[str]:
    return [name for kind, name in numbers_in(expr) if kind == "size"]


def defaults(cell: TypedCell) -> Binding:
    """The sizes and constants that need no choice of the caller's."""
    known = Binding({}, default_consts(cell))
    declared = {name: size.expr for name, size in cell.sizes.items() if size}
    for name in postorder(declared, lambda n: _spaces_in(declared[n]) if n in declared else ()):
        with suppress(LookupError, ArithmeticError, ValueError):
            known.sizes[name] = int(known.number(declared[name]))
    return known


def pinned(cell: TypedCell) -> set[Key]:
    """The sizes and constants that are judged at their defaults: those from which the index of an
    `at` and the length of its axis are made. A verdict holds for any values of the others."""
    formulas = defaults_of(cell)
    ats = (node for node in cell.reads if node.op == "at")
    read = [key for at in ats for key in (("size", at.name), *numbers_in(at.index))]
    return reachable(read, lambda key: numbers_in(formulas[key]) if key in formulas else ())
