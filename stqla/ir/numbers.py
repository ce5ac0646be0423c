"""Arithmetic on the numbers of a cell: exact while that is cheap, and never slow."""

import math
import operator
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

from stqla.primitives import PRIMITIVES

Real = Fraction | float
MOST_BITS = 2048  # of an exact numerator or denominator; longer ones are rounded to float64
HIGHEST_EXACT_POWER = 64
_EXP_OVERFLOWS = 709.78  # in float64, from about here on


def _pow(base: Real, exponent: Real) -> Real:
    if (
        isinstance(base, Fraction)
        and math.fabs(exponent) <= HIGHEST_EXACT_POWER
        and exponent == int(exponent)
    ):
        return base ** int(exponent)
    return math.pow(base, exponent)


def _exp(x: Real) -> float:
    # `sigmoid` of a very negative number passes through infinity.
    return math.exp(x) if x < _EXP_OVERFLOWS else math.inf


def _whole(rounding: Callable[[Real], int], x: Real) -> Real:
    return x if abs(x) == math.inf else rounding(x)


_RULES: dict[str, Callable[..., Any]] = {
    "floor": partial(_whole, math.floor),
    "ceil": partial(_whole, math.ceil),
    "round": partial(_whole, round),
    "remainder": operator.mod,
    "div": operator.truediv,
    "pow": _pow,
    "exp": _exp,
    "where": lambda condition, a, b: a if condition else b,
}


class _Numbers:
    """The namespace `m` of the primitives' rules, for plain numbers."""

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op in _RULES:
            return _RULES[op]
        record = PRIMITIVES[op]
        if rule := record.define or record.kernel:
            return partial(rule, self)
        return getattr(operator, op, None) or getattr(math, op)


def exact(number: Any) -> Real:
    """A fraction, or a float if infinite. Raises ArithmeticError for what float64 cannot hold."""
    if isinstance(number, float) and not math.isfinite(number):
        if math.isnan(number):
            raise ArithmeticError("not a number")
        return number
    fraction, rounded = Fraction(number), float(number)
    bits = max(fraction.numerator.bit_length(), fraction.denominator.bit_length())
    return Fraction(rounded) if bits > MOST_BITS else fraction


def calculate(op: str, *args: Real) -> Real:
    """A coordinatewise primitive. Raises as `exact` does, or as the module `math` does."""
    return exact(getattr(_Numbers(), op)(*args))
