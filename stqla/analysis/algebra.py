"""Evaluates the inert nodes of a cell, one coordinate at a time, so that SymPy can simplify them.

An equation off the loop at hand stays a symbol, and so does any expression that grows too long:
SymPy walks shared parts as trees, so inlining a cell would take exponential time.
"""

import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import cached_property, reduce
from math import inf
from typing import Any

from sympy import Expr, Function, Rational, S, Symbol

from stqla.analysis import intervals
from stqla.analysis.intervals import ANY, POSITIVE, UNIT, Interval
from stqla.diagnostics import Span
from stqla.graphs import postorder
from stqla.ir.binding import default_consts
from stqla.ir.cell import Cell
from stqla.ir.nodes import Typed
from stqla.primitives import PRIMITIVES

LONGEST = 60  # operations in an expression that gets no name
HIGHEST_POWER = 8  # that is a power to SymPy; a higher one stays a call of `pow`
_LONGEST_UNFOLDED, _UNFOLDINGS = 4 * LONGEST, 6  # operations and levels of names, in `unfold`
_LONGEST_TERM, _TERM_UNFOLDINGS = LONGEST // 2, 4  # the same in `_terms`
_HIGHEST_RANGED_POWER = 64
_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg")},
    "div": operator.truediv,
    "outer": operator.mul,
}


def call(name: str, *args: Expr) -> Expr:
    """A function that SymPy leaves alone: a primitive, its slope `name'`, or "matmul"."""
    return Function(name)(*args)


def called(expr: Expr) -> str:
    return expr.func.__name__ if expr.is_Function else ""


class Algebra:
    """The expressions of one cell, and the range of each."""

    def __init__(self, cell: Cell, fixed: Mapping[str, Fraction | float] | None = None) -> None:
        self.cell = cell
        self.fixed = fixed or {}  # the constants that are taken as numbers
        self.definitions: dict[Symbol, Expr] = {}  # of equations and abbreviations
        self.abbreviations: dict[Expr, Symbol] = {}
        self.timed: dict[Symbol, tuple[str, int | str]] = {}  # what changes: its name and delay
        self.consts: set[Symbol] = set()  # those that a caller may override
        self._masks: dict[Span, int] = {}  # by span, which a substitution leaves as it is
        self._values: dict[Typed, Expr] = {}
        self._ranges: dict[Expr, Interval] = {}
        self._sizes: dict[Expr, int] = {}

    def value(self, root: Typed) -> Expr:
        """A typed node, written or derived, in terms of the names that it reads."""

        def reads(node: Typed) -> tuple[Typed, ...]:
            return self.cell.reads[node] if node.op == "equation" else node.operands

        def unknown(node: Typed) -> list[Typed]:
            return [read for read in reads(node) if read not in self._values]

        for node in () if root in self._values else postorder([root], unknown):
            args = [self._values[read] for read in reads(node)]
            if node.op == "equation":
                self._values[node] = self._define(node.name, *args)
            elif not args:
                self._values[node] = self._leaf(node)
            else:
                # Only what the cell has written is worth a name: the inside of a derivative is not.
                expr = self._operate(node, args)
                self._values[node] = self.short(expr) if node.owner else expr
        return self._values[root]

    def _operate(self, node: Typed, args: list[Expr]) -> Expr:
        op = node.op
        if op in _ARITHMETIC:
            return _ARITHMETIC[op](*args)
        if op == "matmul":
            return call(op, Symbol(node.matrix), *args)
        if op == "dropout":
            return self.mask(node) * args[0]
        if op == "pow" and args[1].is_Integer and abs(args[1]) <= HIGHEST_POWER:
            return args[0] ** args[1]
        if op == "eq" and args[0].is_Rational and args[1].is_Rational:
            return S(int(args[0] == args[1]))
        if op == "where" and (args[0].is_Rational or args[1] == args[2]):
            return args[1] if args[0] != 0 else args[2]
        return call(op, *args, *map(Symbol, node.over))

    def mask(self, dropout: Typed) -> Symbol:
        """What a dropout multiplies by: 0 or 1 / (1 - p), and 1 outside training."""
        number = self._masks.setdefault(dropout.span, len(self._masks) + 1)
        mask = Symbol("mask" + str(number).translate(_SUBSCRIPTS))
        kept = self.range(1 - self.value(dropout.operands[1]))
        self._ranges[mask] = intervals.hull(UNIT, intervals.power(kept, -1))
        self.timed[mask] = mask.name, 0
        return mask

    def _leaf(self, node: Typed) -> Expr:
        if node.op == "number" or (node.op == "const" and node.name in self.fixed):
            number = node.value if node.op == "number" else self.fixed[node.name]
            return S(number) if abs(number) == inf else Rational(*number.as_integer_ratio())
        if node.op == "size":
            # The assumption keeps this apart from a constant that has the space's name.
            symbol = Symbol(node.name, positive=True)
            self._ranges[symbol] = Interval(1, inf)
            return symbol
        # A state has no range, because the caller may pass in any.
        symbol = Symbol(str(node))
        if node.op in ("input", "delay"):
            self.timed[symbol] = node.name, node.steps if node.op == "delay" else 0
        elif node.op == "const" and node.name in self.cell.consts:
            self.consts.add(symbol)
        elif node.op == "const":  # `layer` counts from 0, and `layers` from 1.
            self._ranges[symbol] = Interval(int(node.name == "layers"), inf)
        return symbol

    def _define(self, name: str, expr: Expr) -> Symbol:
        symbol = Symbol(name)
        self.definitions[symbol] = expr
        self._ranges[symbol] = self.range(expr)
        if not self.timed.keys().isdisjoint(expr.free_symbols):
            self.timed[symbol] = name, 0
        return symbol

    def size(self, expr: Expr) -> int:
        """The operations in an expression, and the bytes of its numbers."""
        if expr not in self._sizes:
            digits = max(abs(expr.p), expr.q).bit_length() // 8 if expr.is_Rational else 0
            self._sizes[expr] = 1 + digits + sum(map(self.size, expr.args))
        return self._sizes[expr]

    def short(self, expr: Expr) -> Expr:
        """The expression, or a name for it if it is long. No name in a cell has a subscript."""
        if self.size(expr) > LONGEST and expr not in self.abbreviations:
            name = "u" + str(len(self.abbreviations) + 1).translate(_SUBSCRIPTS)
            self.abbreviations[expr] = self._define(name, expr)
        return self.abbreviations.get(expr, expr)

    def unfold(self, expr: Expr) -> Expr:
        """Puts definitions for names while that stays short, so that equal parts meet."""
        for _ in range(_UNFOLDINGS):
            named = {s: self.definitions[s] for s in expr.free_symbols if s in self.definitions}
            unfolded = expr.xreplace(named)
            if not named or self.size(unfolded) > _LONGEST_UNFOLDED:
                break
            expr = unfolded
        return expr

    def range(self, expr: Expr) -> Interval:
        """Bounds on the expression, for all inputs, states, parameters and constants."""
        if expr not in self._ranges:
            self._ranges[expr] = self._range(expr)
        return self._ranges[expr]

    def _range(self, expr: Expr) -> Interval:
        name = called(expr)
        if expr.is_Rational:
            return intervals.between(Fraction(expr.p, expr.q), Fraction(expr.p, expr.q))
        if expr.is_Add:
            return intervals.total(map(self.range, expr.args))
        if expr.is_Mul:
            return reduce(intervals.product, map(self.range, expr.args))
        if expr.is_Pow and expr.exp.is_Integer and abs(expr.exp) <= _HIGHEST_RANGED_POWER:
            return intervals.power(self.range(expr.base), int(expr.exp))
        if name.endswith("'"):
            return intervals.between(*PRIMITIVES[name[:-1]].slope or ANY)
        if name == "exp":
            return intervals.image(name, self._stabilised(expr.args[0]))
        if name in PRIMITIVES:
            return intervals.image(name, *map(self.range, expr.args))
        return ANY

    def _stabilised(self, exponent: Expr) -> Interval:
        """The range of an exponent, knowing that max(a, b) is at least a, as in a - max(a, b)."""
        found = self.range(exponent)
        if found.high <= 0 or not exponent.is_Add:
            return found
        gap = Symbol("gap₀")
        self._ranges[gap] = POSITIVE
        terms = self._terms(exponent)
        for term, weight in terms.as_coefficients_dict().items():
            if sign := {"max": 1, "logaddexp": 1, "min": -1}.get(called(term)):
                for arg in term.args:
                    rest = terms + weight * (self._terms(arg) + sign * gap) - weight * term
                    found = intervals.meet(found, self.range(rest))
        return found

    def _terms(self, expr: Expr, depth: int = _TERM_UNFOLDINGS) -> Expr:
        """A sum with each named term replaced by its definition."""
        if expr.is_Add or (expr.is_Mul and len(expr.args) == 2 and expr.args[0].is_Rational):
            return expr.func(*(self._terms(arg, depth) for arg in expr.args))
        if depth and expr in self.definitions and self.size(self.definitions[expr]) < _LONGEST_TERM:
            return self._terms(self.definitions[expr], depth - 1)
        return expr

    @cached_property
    def at_defaults(self) -> "Algebra":
        """The same cell, for a caller who overrides no constant."""
        consts = default_consts(self.cell)
        return Algebra(
            self.cell, {name: consts[name] for name in self.cell.consts if name in consts}
        )
