"""Proves inequalities in which the factors depend on one another, such as f / (f + i) <= 1.

The expression is a ratio of polynomials in atoms that each have a range. Each atom is written in
terms of a new variable that may be any positive number. If all coefficients then have one sign,
so does the expression.
"""

from functools import reduce
from itertools import product
from math import inf
from typing import Any

from sympy import QQ, Expr, ring

from stqla.analysis.algebra.expressions import HIGHEST_POWER, Algebra
from stqla.analysis.algebra.intervals import Interval
from stqla.analysis.algebra.symbols import call, called

_MOST_ATOMS = 8  # each unbounded one doubles the work
_MOST_TERMS = 3000  # in one product

Ratio = tuple[Any, Any]
"""A numerator and a denominator, as SymPy's sparse polynomials."""


class _TooLong(Exception):
    """A polynomial would have too many terms."""


def nonnegative(algebra: Algebra, expr: Expr) -> bool:
    """True only if the expression is at least 0 wherever it is defined."""
    if algebra.range(expr).low >= 0:
        return True
    expr = _rational(algebra.unfold(expr))
    atoms = list(dict.fromkeys(_atoms(expr)))
    if len(atoms) > _MOST_ATOMS or not all(atom.is_Symbol or atom.is_Function for atom in atoms):
        return False
    # A ring needs a variable, even if there are no atoms.
    polynomials, *variables = ring([f"v{i}" for i in range(len(atoms) + 1)], QQ)
    try:
        for box in product(*(_pieces(algebra.range(atom)) for atom in atoms)):
            leaves = dict(zip(atoms, map(_cover, box, variables), strict=False))
            top, bottom = _ratio(expr, leaves, polynomials.one)
            top_signs, bottom_signs = ({c > 0 for c in side.values()} for side in (top, bottom))
            if len(bottom_signs) != 1 or not top_signs <= bottom_signs:
                return False
    except _TooLong:
        return False
    return True


def _rational(expr: Expr) -> Expr:
    """Spells out how `where`, `expm1`, cos² and sqrt² relate to other atoms."""
    name = called(expr)
    if name == "where":
        chosen = call("ne", expr.args[0], 0)
        return chosen * _rational(expr.args[1]) + (1 - chosen) * _rational(expr.args[2])
    if name == "expm1":
        return call("exp", *expr.args) - 1
    if expr.is_Pow and expr.exp == 2 and called(expr.base) == "cos":
        return 1 - call("sin", *expr.base.args) ** 2
    if _arithmetic(expr) and expr.is_Pow and expr.exp % 2 == 0 and called(expr.base) == "sqrt":
        return _rational(expr.base.args[0]) ** (expr.exp // 2)
    return expr.func(*map(_rational, expr.args)) if _arithmetic(expr) else expr


def _arithmetic(expr: Expr) -> bool:
    power = expr.is_Pow and expr.exp.is_Integer and abs(expr.exp) <= HIGHEST_POWER
    return expr.is_Add or expr.is_Mul or power


def _atoms(expr: Expr) -> list[Expr]:
    if _arithmetic(expr):
        return [atom for arg in expr.args for atom in _atoms(arg)]
    return [] if expr.is_Rational else [expr]


def _pieces(interval: Interval) -> list[Interval]:
    """The interval, cut at 0 if it has no finite end."""
    low, high = interval
    return [Interval(low, 0), Interval(0, high)] if low == -inf and high == inf else [interval]


def _cover(interval: Interval, u: Any) -> Ratio:
    """A ratio that sweeps the interval as u runs over the positive numbers."""
    low, high = (None if abs(end) == inf else QQ(*end.as_integer_ratio()) for end in interval)
    if high is None:
        return u + low, u.ring.one
    return (-u + high, u.ring.one) if low is None else (u * high + low, u + 1)


def _ratio(expr: Expr, leaves: dict[Expr, Ratio], one: Any) -> Ratio:
    if expr.is_Rational:
        return one * expr.p, one * expr.q
    if expr in leaves:
        return leaves[expr]
    if expr.is_Pow:
        base = _ratio(expr.base, leaves, one)
        return reduce(_multiply, [base if expr.exp > 0 else base[::-1]] * abs(int(expr.exp)))
    return reduce(_add if expr.is_Add else _multiply, [_ratio(a, leaves, one) for a in expr.args])


def _times(a: Any, b: Any) -> Any:
    if len(a) * len(b) > _MOST_TERMS:
        raise _TooLong
    return a * b


def _multiply(a: Ratio, b: Ratio) -> Ratio:
    return _times(a[0], b[0]), _times(a[1], b[1])


def _add(a: Ratio, b: Ratio) -> Ratio:
    if a[1] == b[1]:
        return a[0] + b[0], a[1]
    return _times(a[0], b[1]) + _times(b[0], a[1]), _times(a[1], b[1])
