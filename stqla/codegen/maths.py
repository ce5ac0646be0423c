"""Elementary functions from arithmetic alone, for vectors. LLVM would call libm lane by lane."""

from collections.abc import Callable, Sequence
from functools import cache
from math import factorial, inf, log, nan, pi, sqrt
from typing import Any, NamedTuple

import mpmath

from stqla.codegen.kernel import Kernel, Reg
from stqla.primitives import Rule


class Format(NamedTuple):
    digits: int  # bits in the significand
    max_exponent: int
    exp_terms: int  # of each polynomial: enough that rounding causes most of the error
    log_terms: int
    sine_terms: int
    erfc_terms: int


FORMATS = {"f32": Format(24, 127, 5, 4, 7, 10), "f64": Format(53, 1023, 11, 10, 11, 23)}
# log 2 in two parts. The first is short, so that its product with an exponent is exact.
LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469058277e-4


def polynomial(k: Kernel, x: Reg, coefficients: Sequence[float]) -> Reg:
    result = k.cast(coefficients[-1], "real")
    for coefficient in reversed(coefficients[:-1]):
        result = k.fma(result, x, coefficient)
    return result


def clamp(k: Kernel, x: Reg, low: float, high: float) -> Reg:
    """A NaN stays one."""
    x = k.where(k.lt(x, low), low, x)
    return k.where(k.gt(x, high), high, x)


def _shift(k: Kernel) -> float:
    """A sum with this has no bits left for a fraction. Its lowest bits are a biased exponent."""
    form = FORMATS[k.real]
    return 1.5 * 2 ** (form.digits - 1) + form.max_exponent


def nearest(k: Kernel, x: Reg) -> Reg:
    """The nearest whole number."""
    return (x + _shift(k)) - _shift(k)


def _ldexp(k: Kernel, x: Reg, n: Reg) -> Reg:
    """x 2ⁿ, in two steps, since 2ⁿ may be out of range when the result is not."""
    half = k.fma(n, 0.5, _shift(k))
    return x * k.raise_bits(half) * k.raise_bits(n - (half - _shift(k)) + _shift(k))


@cache
def _fit(function: Callable[[Any], Any], low: float, high: float, terms: int) -> list[float]:
    """The coefficients of a polynomial that is near the function over the whole interval."""
    with mpmath.workdps(40):
        return [float(c) for c in reversed(mpmath.chebyfit(function, [low, high], terms))]


def _exp_tail(r: Any) -> Any:
    return mpmath.hyp1f1(1, 3, r) / 2  # (exp(r) - 1 - r) / r²


def _reduce(k: Kernel, x: Reg) -> tuple[Reg, Reg, Reg]:
    """A whole n, 2ⁿ if that is in range, and a small p such that exp(x) = 2ⁿ (1 + p)."""
    shifted = k.fma(x, 1 / log(2), _shift(k))
    n = shifted - _shift(k)
    r = k.fma(n, -LN2_LOW, k.fma(n, -LN2_HIGH, x))
    series = _fit(_exp_tail, -0.35, 0.35, FORMATS[k.real].exp_terms)
    return n, k.raise_bits(shifted), k.fma(polynomial(k, r, series), r * r, r)


def _exp(k: Kernel, x: Reg) -> Reg:
    digits, top, *_ = FORMATS[k.real]
    n, _, p = _reduce(k, clamp(k, x, -(top + digits + 1) * log(2), (top + 2) * log(2)))
    return _ldexp(k, p + 1, n)


def _sigmoid(k: Kernel, x: Reg) -> Reg:
    """Where the result would be subnormal, 2ⁿ is infinite and it comes out as 0."""
    _, scale, p = _reduce(k, clamp(k, -x, -60, (FORMATS[k.real].max_exponent + 1) * log(2)))
    return 1 / k.fma(scale, p + 1, 1.0)


def _moderate_expm1(k: Kernel, x: Reg) -> Reg:
    """Beyond ±60, 1 and exp(x) cannot show in one sum."""
    _, scale, p = _reduce(k, clamp(k, x, -60, 60))
    return k.fma(scale, p, scale - 1)


def _expm1(k: Kernel, x: Reg) -> Reg:
    return k.where(k.gt(x, 60), k.exp(x), _moderate_expm1(k, x))


def _tanh(k: Kernel, x: Reg) -> Reg:
    e = _moderate_expm1(k, x + x)
    return e / (e + 2)


def _atanh_tail(square: Any) -> Any:
    return 2 * mpmath.hyp2f1(1, 1.5, 2.5, square) / 3  # (2 atanh(s) - 2s) / s³


def _small_log1p(k: Kernel, f: Reg) -> Reg:
    """For f from -1/2 to 1. It is 2 atanh(s), and 2s = f - sf."""
    s = f / (f + 2)
    series = _fit(_atanh_tail, 0, 1 / 9, FORMATS[k.real].log_terms)
    return k.fma(s, k.fma(polynomial(k, s * s, series), s * s, -f), f)


def _log(k: Kernel, x: Reg) -> Reg:
    n = k.where(k.lt(x, 1), k.exponent(x * 2.0**64) - 64, k.exponent(x))  # x may be subnormal
    m = _ldexp(k, x, -n)
    high = k.gt(m, sqrt(2))
    n, f = k.where(high, n + 1, n), k.where(high, m * 0.5, m) - 1
    result = k.fma(n, LN2_HIGH, k.fma(n, LN2_LOW, _small_log1p(k, f)))
    return k.where(k.gt(x, 0), k.where(k.eq(x, inf), inf, result), k.where(k.eq(x, 0), -inf, nan))


def _log1p(k: Kernel, x: Reg) -> Reg:
    u = x + 1
    lost = (x - (u - 1)) / u  # to rounding; not a number where u is 0 or infinite
    return k.log(u) + k.where(k.eq(lost, lost), lost, 0)


def _softplus(k: Kernel, x: Reg) -> Reg:
    return k.where(k.gt(x, 20), x, k.relu(x) + _small_log1p(k, k.exp(-k.abs(x))))


def _smooth_erfc(u: Any) -> Any:
    """erfc(a) exp(a²) / t, where t = 3 / (3 + a) and u = 2t - 1. It is smooth up to infinity."""
    t = (u + 1) / 2
    a = 3 / t - 3
    return mpmath.erfc(a) * mpmath.exp(a * a) / t


def _erfc(k: Kernel, x: Reg) -> Reg:
    form = FORMATS[k.real]
    limit = sqrt((form.max_exponent + form.digits + 1) * log(2))  # where it underflows
    a = clamp(k, k.abs(x), 0, limit)
    t, square = 3 / (3 + a), a * a
    gauss = k.exp(-square) * (1 - k.fma(a, a, -square))  # with what squaring lost to rounding
    series = _fit(_smooth_erfc, 6 / (3 + limit) - 1, 1, form.erfc_terms)
    tail = polynomial(k, t + t - 1, series) * t * gauss
    return k.where(k.lt(x, 0), 2 - tail, tail)


def _or_libm(k: Kernel, quick: Reg, holds: Reg, op: str, *args: Reg) -> Reg:
    """The quick result in the lanes where it holds. Any other lane costs a call for each."""
    result = k.array(1, vector=quick.vector)
    result[0] = quick
    fails = k.where(holds, 0.0, 1.0)
    with k.when(k.reduce("add", fails) if fails.vector else fails):
        result[0] = k.where(holds, quick, k.emit(op, list(args), "real", quick.vector))
    return result[0]


def _wave(k: Kernel, x: Reg, op: str, phase: float) -> Reg:
    """sin(x + π phase) = ±sin(x - π (n - phase)), and the sign is that of (-1)ⁿ."""
    form = FORMATS[k.real]
    n = nearest(k, k.fma(x, 1 / pi, phase))
    r, bits = x, form.digits - 13
    with mpmath.workdps(60):
        # Short pieces of π, whose products with a small n are exact. The last takes the rest.
        rest = +mpmath.pi
        for precision in (bits, bits, bits, form.digits):
            with mpmath.workprec(precision):
                piece = +rest
            r, rest = k.fma(n - phase, -float(piece), r), rest - piece
    r = k.where(k.eq(nearest(k, n * 0.5) * 2, n), r, -r)
    series = [(-1) ** i / factorial(2 * i + 1) for i in range(1, form.sine_terms)]
    quick = k.fma(polynomial(k, r * r, series) * (r * r), r, r)
    return _or_libm(k, quick, k.lt(k.abs(x), 2**13), op, x)


def _pow(k: Kernel, a: Reg, b: Reg) -> Reg:
    power = b * k.log(a)  # Its rounding error grows with its size, and becomes the result's.
    return _or_libm(k, k.exp(power), k.lt(k.abs(power), 4), "pow", a, b)


MATHS: dict[str, Rule] = {
    "exp": _exp,
    "expm1": _expm1,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
    "erfc": _erfc,
    "sin": lambda k, x: _wave(k, x, "sin", 0.0),
    "cos": lambda k, x: _wave(k, x, "cos", 0.5),
    "pow": _pow,
}
