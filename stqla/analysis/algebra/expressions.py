"""Evaluates the inert nodes of a cell, one coordinate at a time, so that SymPy can simplify them.

An equation off the loop at hand stays a symbol, and so does any expression that grows too long:
SymPy walks shared parts as trees, so inlining a cell would take exponential time.
"""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import cached_property, reduce
from math import inf

from sympy import Expr, Rational, S, Symbol

from stqla.analysis.algebra import intervals
from stqla.analysis.algebra.complex import ComplexAlgebra
from stqla.analysis.algebra.intervals import ANY, POSITIVE, UNIT, Interval
from stqla.analysis.algebra.symbols import OPERATORS, call, called, numbered, space
from stqla.analysis.packing.blocks import labels_of, written_name
from stqla.analysis.reshapes import only_renames
from stqla.graphs import postorder
from stqla.ir.nodes import Steps, Typed, spell
from stqla.ir.sizes import numbers_in
from stqla.ir.typed import Assumption, TypedCell
from stqla.primitives import PRIMITIVES
from stqla.syntax.tree import is_hidden

LONGEST = 60  # operations in an expression that gets no name
HIGHEST_POWER = 8  # that is a power to SymPy; a higher one stays a call of `pow`
_LONGEST_UNFOLDED, _UNFOLDINGS = 4 * LONGEST, 6  # operations and levels of names, in `unfold`
_LONGEST_TERM, _TERM_UNFOLDINGS = LONGEST // 2, 4  # the same in `_terms`
_HIGHEST_RANGED_POWER = 64


class Algebra:
    """The expressions of one cell, and the range of each, given what is `assumed`."""

    def __init__(
        self,
        cell: TypedCell,
        fixed: Mapping[str, Fraction | float] | None = None,
        assumed: Iterable[Assumption] = (),
    ) -> None:
        self.cell = cell
        self.fixed = fixed or {}  # the constants that are taken as numbers
        self.definitions: dict[Symbol, Expr] = {}  # of equations and abbreviations
        self.abbreviations: dict[Expr, Symbol] = {}
        self.timed: dict[Symbol, tuple[str, Steps]] = {}  # what changes: its name and delay
        self.complex = ComplexAlgebra(self.short, self.range)
        self._draws: dict[Typed, Symbol] = {}
        self._arrangements: dict[Typed, int] = {}
        self._values: dict[Typed, Expr] = {}
        self._ranges: dict[Expr, Interval] = {}
        self._sizes: dict[Expr, int] = {}
        self._assumed: dict[str, Interval] = {}
        # A bound may read constants, so what is assumed of those comes first.
        for each in sorted(
            assumed, key=lambda a: (a.name not in cell.consts, len(numbers_in(a.bound)))
        ):
            low, high = self.range(self.value(each.bound))
            limit = Interval(-inf, high) if each.relation in ("lt", "le") else Interval(low, inf)
            self._assumed[each.name] = self._narrowed(each.name, limit)

    def _narrowed(self, name: str, found: Interval) -> Interval:
        """A range, within what is assumed of a name. What cannot hold is not assumed."""
        narrowed = intervals.meet(found, self._assumed.get(written_name(name), ANY))
        return narrowed if narrowed.low <= narrowed.high else found

    @cached_property
    def only_renames(self) -> bool:
        """Whether reshapes can be left out of expressions."""
        return only_renames(self.cell)

    def value(self, root: Typed) -> Expr:
        """A typed node, written or derived, in terms of the names that it reads."""

        def reads(node: Typed) -> tuple[Typed, ...]:
            if node.op == "equation":
                return self.cell.reads.get(node, ())
            return node.operands + node.attached

        def unknown(node: Typed) -> list[Typed]:
            return [read for read in reads(node) if read not in self._values]

        for node in () if root in self._values else postorder([root], unknown):
            args = [self._values[read] for read in reads(node)]
            if not args:
                self._values[node] = self._leaf(node)
            elif node.op == "equation":
                is_alias = self._is_alias(node.name, *args)
                self._values[node] = args[0] if is_alias else self._define(node.name, *args)
            else:
                self._values[node] = self.operate(node, args)
        return self._values[root]

    def _is_alias(self, name: str, expr: Expr) -> bool:
        """Whether a hidden name, such as that of a function's argument, only stands for another."""
        adds_nothing = name not in self.cell.delays and written_name(name) not in self._assumed
        return is_hidden(name) and expr.is_Symbol and adds_nothing

    def operate(self, node: Typed, args: list[Expr]) -> Expr:
        """An operation of the cell's, on these arguments."""
        # Only what the cell has written is worth a name: the inside of a derivative is not.
        expr = self._operate(node, args)
        return self.short(expr) if node.owner or self.size(expr) > _LONGEST_UNFOLDED else expr

    def _operate(self, node: Typed, args: list[Expr]) -> Expr:
        op = node.op
        if op in OPERATORS:
            return OPERATORS[op](*args)
        if op in ("dropout", "locked_dropout"):
            return self.draw(node) * args[0]
        if op == "noise":
            return self._noise(node, *args)
        if op == "pow" and args[1].is_Integer and abs(args[1]) <= HIGHEST_POWER:
            return args[0] ** args[1]
        if op == "eq" and args[0].is_Rational and args[1].is_Rational:
            return S(int(args[0] == args[1]))
        if op == "where" and (args[0].is_Rational or args[1] == args[2]):
            return args[1] if args[0] != 0 else args[2]
        if op in PRIMITIVES:
            return call(op, *args, *map(space, node.over))
        return self._rearranged(node, args)

    def _rearranged(self, node: Typed, args: list[Expr]) -> Expr:
        """Two results are one expression only if they are equal, entry for entry."""
        match node.op:
            case "matmul":
                return call("matmul", *args[::-1])
            case "spread":
                return args[0]
            case "reshape":
                return self.reshaped(node, args[0])
            case "window":
                # Its older entries may come from a state, so even a constant's window varies.
                return call(node.op, *args, space(node.axis + labels_of(node.name)))
            case "portion":
                return call(node.op, args[0], Symbol(node.name))
            case "at":
                return call(node.op, args[0], space(node.name), args[1])
        # Blocks that are put together may be so in many ways, which only the node tells apart.
        number = self._arrangements.setdefault(node, len(self._arrangements) + 1)
        name = node.name or ("piece" if node.op == "piece" else "join")
        return call(numbered(name, number), *args)

    def reshaped(self, reshape: Typed, expr: Expr) -> Expr:
        """An expression in the operand of a reshape, as one in its result."""
        if self.only_renames or expr.is_Rational or reshape.source == reshape.target:
            return expr
        return call("reshape", expr, Symbol(f"{spell(reshape.source)} -> {spell(reshape.target)}"))

    def _noise(self, node: Typed, *args: Expr) -> Expr:
        draw = self.draw(node)
        if node.name == "bernoulli":
            return call("lt", draw, args[0])
        return args[0] + draw * (args[1] if node.name == "normal" else args[1] - args[0])

    def draw(self, node: Typed) -> Symbol:
        """The random part of some noise, or what a dropout multiplies by.

        That is 0 or 1 / (1 - p), and 1 outside training. Noise is standard normal, or in [0, 1].
        """
        if node not in self._draws:
            name = numbered("noise" if node.op == "noise" else "mask", len(self._draws) + 1)
            symbol = self._draws[node] = Symbol(name)
            self.timed[symbol] = name, 0
            if node.op != "noise":
                kept = self.range(1 - self.value(node.operands[1]))
                self._ranges[symbol] = intervals.hull(UNIT, intervals.power(kept, -1))
            elif node.name != "normal":
                self._ranges[symbol] = UNIT
        return self._draws[node]

    def variable(self, within: Interval) -> Symbol:
        """A new unknown, of which only a range is known."""
        return self._bounded(Symbol(numbered("x", len(self._ranges))), within)

    def _leaf(self, node: Typed) -> Expr:
        op, name = node.op, node.name
        if op == "number" or (op == "const" and name in self.fixed):
            number = node.value if op == "number" else self.fixed[name]
            return S(number) if abs(number) == inf else Rational(*number.as_integer_ratio())
        if op == "size":
            return self._bounded(space(name), Interval(1, inf))
        if op == "index":
            return self._bounded(call("index", space(name)), POSITIVE)
        if op == "identity":
            return self._bounded(call(name or "identity", *map(space, sorted(node.axes))), UNIT)
        if op == "const" and name not in self.cell.consts:
            # `layer` counts from 0, and `layers` from 1. A function can read them even if the cell
            # has a value of that name, from which the assumption keeps them apart.
            symbol = Symbol(name, nonnegative=True)
            return self._bounded(symbol, Interval(int(name == "layers"), inf))
        symbol = Symbol(str(node))
        if op == "delay" or (op == "input" and name not in self.cell.statics):
            self.timed[symbol] = name, node.steps if op == "delay" else 0
        if node.complex:
            self.complex.declare(symbol)
        elif op != "delay":  # A state has no range, because the caller may pass in any.
            self._ranges[symbol] = self._narrowed(name, ANY)
        return symbol

    def _bounded(self, expr: Expr, within: Interval) -> Expr:
        self._ranges[expr] = within
        return expr

    def _define(self, name: str, expr: Expr) -> Symbol:
        """A symbol for an expression, with all that is known of that."""
        symbol = Symbol(name)
        self._ranges[symbol] = self._narrowed(name, self.range(expr))
        if self._ranges[symbol] == self.range(expr):  # To unfold it would lose what is assumed.
            self.definitions[symbol] = expr
        if not self.timed.keys().isdisjoint(expr.free_symbols):
            self.timed[symbol] = name, 0
        if self.complex.is_complex(expr):
            self.complex.declare(symbol, expr)
        return symbol

    def size(self, expr: Expr) -> int:
        """The operations in an expression, and the bytes of its numbers."""
        if expr not in self._sizes:
            digits = max(abs(expr.p), expr.q).bit_length() // 8 if expr.is_Rational else 0
            self._sizes[expr] = 1 + digits + sum(map(self.size, expr.args))
        return self._sizes[expr]

    def short(self, expr: Expr) -> Expr:
        """The expression, or a name for it if it is long."""
        if self.size(expr) > LONGEST and expr not in self.abbreviations:
            name = numbered("u", len(self.abbreviations) + 1)
            self.abbreviations[expr] = Symbol(name)
            self._define(name, expr)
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
        if self.complex.is_complex(expr):
            return ANY
        if name in ("real", "imag"):
            part = self.complex.parts(expr.args[0])[name == "imag"]
            return ANY if part == expr else self.range(part)
        if name == "abs":
            return intervals.absolute(self.range(self.complex.modulus(expr.args[0])))
        if name in ("reshape", "portion", "at") or name.startswith("piece"):
            return self.range(expr.args[0])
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
            # The axes of a function that mixes coordinates come after its arguments.
            args = expr.args[: PRIMITIVES[name].arity] if PRIMITIVES[name].mixes else expr.args
            return intervals.image(name, *map(self.range, args))
        return ANY

    def _stabilised(self, exponent: Expr) -> Interval:
        """The range of an exponent, knowing that max(a, b) is at least a, as in a - max(a, b)."""
        found = self.range(exponent)
        if found.high <= 0 or not exponent.is_Add:
            return found
        gap = self._bounded(Symbol("gap₀"), POSITIVE)  # by which max(a, b) exceeds a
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
