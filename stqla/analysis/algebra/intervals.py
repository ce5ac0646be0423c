"""Interval arithmetic. Ends are exact fractions where that is cheap, and rounded outward if not."""

from collections.abc import Callable, Iterable
from fractions import Fraction
from math import floor, inf, nextafter
from typing import NamedTuple

from stqla.ir.numbers import Real
from stqla.primitives import PRIMITIVES

_MOST_BITS = 256  # in the denominator of an end; a longer one is rounded to a multiple of 1 / _HUGE
_HUGE = 2**200  # the largest finite end
_SLACK = Fraction(1, 10**8)  # covers float64's error, and the small jump in softplus at 20


class Interval(NamedTuple):
    """The real numbers from `low` to `high`."""

    low: Real
    high: Real

    @property
    def magnitude(self) -> Real:
        return max(-self.low, self.high)

    def __str__(self) -> str:
        return f"[{float(self.low):.6g}, {float(self.high):.6g}]"


ANY = Interval(-inf, inf)
UNIT = Interval(0, 1)
POSITIVE = Interval(0, inf)


def between(low: Real, high: Real) -> Interval:
    return Interval(_rounded(low, -inf), _rounded(high, inf))


def _rounded(end: Real, outward: float) -> Real:
    """Rounds an end towards `outward`, so that no long product is slow and no sum is inf - inf."""
    if not -_HUGE <= end <= _HUGE:
        return outward if (end > 0) == (outward > 0) else (_HUGE if end > 0 else -_HUGE)
    if isinstance(end, int):
        return end
    end = Fraction(end)
    if end.denominator.bit_length() <= _MOST_BITS:
        return end
    return Fraction(floor(end * _HUGE) + (outward > 0), _HUGE)


def hull(a: Interval, b: Interval) -> Interval:
    """The least interval that holds both."""
    return Interval(min(a.low, b.low), max(a.high, b.high))


def meet(a: Interval, b: Interval) -> Interval:
    """Their intersection."""
    return Interval(max(a.low, b.low), min(a.high, b.high))


def total(terms: Iterable[Interval]) -> Interval:
    lows, highs = zip(*terms, strict=True)
    return between(sum(lows), sum(highs))


def product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]  # Here 0 * inf is 0.
    return between(min(corners), max(corners))


def absolute(a: Interval) -> Interval:
    return Interval(max(a.low, -a.high, 0), a.magnitude)


def power(a: Interval, exponent: int) -> Interval:
    """For a small whole exponent."""
    if exponent >= 0:
        low, high = a if exponent % 2 else absolute(a)
        return between(low**exponent, high**exponent)
    low, high = power(a, -exponent)
    if low < 0 < high or low == high == 0:
        return ANY
    return between(_inverse(high, -inf), _inverse(low, inf))


def _inverse(end: Real, at_zero: float) -> Real:
    return at_zero if end == 0 else 0 if abs(end) == inf else 1 / Fraction(end)


def image(op: str, *args: Interval) -> Interval:
    """The values that a primitive other than + - * / can take, wherever it is defined."""
    record = PRIMITIVES[op]
    if record.rising:
        lows, highs = zip(*args, strict=True)
        found = between(_end(record.rising, lows, -inf), _end(record.rising, highs, inf))
    elif op == "abs":
        found = absolute(args[0])
    elif op == "where":
        found = hull(args[1], args[2])
    elif op == "pow" and args[0].low >= 0:
        found = image("exp", product(args[1], image("log", args[0])))
    elif op == "logaddexp":
        found = total([image("max", *args), UNIT])
    elif op == "mean":
        found = args[0]
    elif op in ("leaky_relu", "elu"):
        slope = args[1] if len(args) > 1 else UNIT  # The default of either option lies in that.
        inner = image("unit_elu", args[0]) if op == "elu" else args[0]
        below = product(slope, Interval(min(inner.low, 0), min(inner.high, 0)))
        found = hull(below, image("relu", args[0]))
    elif op == "remainder":
        found = hull(args[1], Interval(0, 0))
    elif op == "rsqrt":
        found = power(image("sqrt", args[0]), -1)
    elif op in ("sum", "cumsum"):
        found = product(Interval(1, inf), args[0])
    else:
        found = ANY
    return meet(found, between(*record.bounds))


def _end(rising: Callable[..., Real], ends: tuple[Real, ...], outward: float) -> Real:
    """A rising function at the ends of its arguments, rounded towards `outward`."""
    try:
        value = rising(*ends)
        # Either no rounding took place, or this is a known point such as exp(0) or tanh(inf).
        known = ends[0] in (0, 1, inf, -inf) and value in (0, 0.5, 1, -1, inf, -inf)
        if known or not isinstance(value, float) or len(ends) > 1:
            return value
        value = Fraction(rising(nextafter(float(ends[0]), outward)))
    except (OverflowError, ValueError):
        return outward
    return value + (1 + abs(value)) * (_SLACK if outward > 0 else -_SLACK)
