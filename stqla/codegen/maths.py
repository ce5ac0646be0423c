"""Elementary functions from arithmetic alone, for vectors. LLVM would call libm lane by lane."""

from collections.abc import Sequence
from math import factorial, inf, log, nan, pi, sqrt
from typing import NamedTuple

from stqla.codegen.kernel import Kernel, Reg
from stqla.primitives import Rule


class FloatFormat(NamedTuple):
    """A format of numbers, with polynomials just long enough that rounding causes most error.

    Coefficients start with the constant term. They interpolate at the interval's Chebyshev points.
    """

    digits: int  # bits in the significand
    max_exponent: int
    exp: tuple[float, ...]  # (exp(r) - 1 - r) / r², for |r| ≤ 0.35
    atanh: tuple[float, ...]  # (2 atanh(s) - 2s) / s³, in powers of s² ≤ 1/9
    erfc: tuple[float, ...]  # erfc(a) exp(a²) / t, in powers of 2t - 1, where t = 3 / (3 + a)
    sine_terms: int  # of Taylor's series
    pi: tuple[float, ...]  # add up to π; all but the last times a number below WAVE_LIMIT are exact


# fmt: off
FORMATS = {
    "f32": FloatFormat(
        digits=24, max_exponent=127, sine_terms=7,
        exp=(0.5, 0.16666573, 0.04166655, 0.008363767, 0.0013926919),
        atanh=(0.6666664, 0.4000756, 0.2823662, 0.268515),
        erfc=(0.3580023, 0.29446483, 0.1967428, 0.10348886, 0.039842397, 0.00894561,
              -0.00040566796, -0.0010261385, -0.00016622363, 0.00011122897),
        pi=(3.140625, 0.0009675025939941406, 1.5099067240953445e-07, 5.126688136514179e-12),
    ),
    "f64": FloatFormat(
        digits=53, max_exponent=1023, sine_terms=11,
        exp=(0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333325551,
             0.0013888888888883332, 0.00019841269876840357, 2.480158732699005e-05,
             2.755725286336732e-06, 2.755727183153613e-07, 2.5106262550879078e-08,
             2.0915433598076003e-09),
        atanh=(0.6666666666666666, 0.40000000000014585, 0.2857142856710876, 0.22222222717427864,
               0.18181789436132859, 0.15385570064958623, 0.13314144209654935, 0.12001072809590713,
               0.08800738486144674, 0.1616404561194353),
        erfc=(0.3580023023627799, 0.2944648177232946, 0.19674278570136686, 0.10348908730018448,
              0.039842587095792185, 0.008942411541644699, -0.00040413887649000765,
              -0.0010113540026204428, -0.00018276988733941933, 9.225929950388351e-05,
              3.5853754509811966e-05, -1.0132799102928797e-05, -5.8231814963345765e-06,
              1.5832734089296217e-06, 9.208145210346849e-07, -3.3320284489998456e-07,
              -1.3420258188975082e-07, 7.778633266530949e-08, 1.3386088229753093e-08,
              -1.6319358995134392e-08, 8.311610296974906e-10, 2.1449476477690627e-09,
              -5.437010203188364e-10),
        pi=(3.1415926535883045, 1.4887094960977053e-12, -3.806977924036909e-25,
            -1.7444111154568233e-37),
    ),
}
# fmt: on
NEGLIGIBLE = 60  # Beyond ±60, either 1 or exp(x) is lost in the sum of the two.
WAVE_LIMIT = 2**13  # Larger arguments of sin and cos go to the C library.
POWER_LIMIT = 4  # So do those of a ** b with a larger |b log a|, whose error grows with its size.
# log 2 in two parts. The first is short, so that its product with an exponent is exact.
LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469058277e-4


def _polynomial(k: Kernel, x: Reg, coefficients: Sequence[float]) -> Reg:
    result = k.cast(coefficients[-1], "real")
    for coefficient in reversed(coefficients[:-1]):
        result = k.fma(result, x, coefficient)
    return result


def _clamp(k: Kernel, x: Reg, low: float, high: float) -> Reg:
    """Limits x to an interval, and passes a NaN on."""
    x = k.where(k.lt(x, low), low, x)
    return k.where(k.gt(x, high), high, x)


def _rounder(k: Kernel) -> float:
    """Adding this rounds x to a whole n, and leaves 2ⁿ's exponent in the sum's lowest bits."""
    form = FORMATS[k.real]
    return 1.5 * 2 ** (form.digits - 1) + form.max_exponent


def _nearest(k: Kernel, x: Reg) -> Reg:
    """The nearest whole number."""
    return (x + _rounder(k)) - _rounder(k)


def _ldexp(k: Kernel, x: Reg, n: Reg) -> Reg:
    """x 2ⁿ, in two steps, since 2ⁿ may be out of range when the result is not."""
    half = k.fma(n, 0.5, _rounder(k))
    return x * k.raise_bits(half) * k.raise_bits(n - (half - _rounder(k)) + _rounder(k))


def _split_exp(k: Kernel, x: Reg) -> tuple[Reg, Reg, Reg]:
    """A whole n, 2ⁿ if that is in range, and a small p such that exp(x) = 2ⁿ (1 + p)."""
    shifted = k.fma(x, 1 / log(2), _rounder(k))
    n = shifted - _rounder(k)
    r = k.fma(n, -LN2_LOW, k.fma(n, -LN2_HIGH, x))
    return n, k.raise_bits(shifted), k.fma(_polynomial(k, r, FORMATS[k.real].exp), r * r, r)


def _exp(k: Kernel, x: Reg) -> Reg:
    digits, top, *_ = FORMATS[k.real]
    n, _, p = _split_exp(k, _clamp(k, x, -(top + digits + 1) * log(2), (top + 2) * log(2)))
    return _ldexp(k, p + 1, n)


def _sigmoid(k: Kernel, x: Reg) -> Reg:
    """Where the result would be subnormal, 2ⁿ is infinite and it comes out as 0."""
    overflow = (FORMATS[k.real].max_exponent + 1) * log(2)
    _, scale, p = _split_exp(k, _clamp(k, -x, -NEGLIGIBLE, overflow))
    return 1 / k.fma(scale, p + 1, 1.0)


def _moderate_expm1(k: Kernel, x: Reg) -> Reg:
    """expm1 of an x that is at most NEGLIGIBLE."""
    _, scale, p = _split_exp(k, _clamp(k, x, -NEGLIGIBLE, NEGLIGIBLE))
    return k.fma(scale, p, scale - 1)


def _expm1(k: Kernel, x: Reg) -> Reg:
    return k.where(k.gt(x, NEGLIGIBLE), k.exp(x), _moderate_expm1(k, x))


def _tanh(k: Kernel, x: Reg) -> Reg:
    e = _moderate_expm1(k, x + x)
    return e / (e + 2)


def _small_log1p(k: Kernel, f: Reg) -> Reg:
    """log(1 + f) for f from -1/2 to 1. It equals 2 atanh(s), and 2s = f - sf."""
    s = f / (f + 2)
    series = FORMATS[k.real].atanh
    return k.fma(s, k.fma(_polynomial(k, s * s, series), s * s, -f), f)


def _log(k: Kernel, x: Reg) -> Reg:
    n = k.where(k.lt(x, 1), k.exponent(x * 2.0**64) - 64, k.exponent(x))  # x may be subnormal
    m = _ldexp(k, x, -n)
    high = k.gt(m, sqrt(2))
    n, f = k.where(high, n + 1, n), k.where(high, m * 0.5, m) - 1
    result = k.fma(n, LN2_HIGH, k.fma(n, LN2_LOW, _small_log1p(k, f)))
    return k.where(k.gt(x, 0), k.where(k.eq(x, inf), inf, result), k.where(k.eq(x, 0), -inf, nan))


def _log1p(k: Kernel, x: Reg) -> Reg:
    u = x + 1
    lost = (x - (u - 1)) / u  # what rounding u took from the result; NaN if u is 0 or infinite
    return k.log(u) + k.where(k.eq(lost, lost), lost, 0)


def _softplus(k: Kernel, x: Reg) -> Reg:
    return k.where(k.gt(x, 20), x, k.relu(x) + _small_log1p(k, k.exp(-k.abs(x))))


def _erfc(k: Kernel, x: Reg) -> Reg:
    form = FORMATS[k.real]
    limit = sqrt((form.max_exponent + form.digits + 1) * log(2))  # erfc underflows beyond this
    a = _clamp(k, k.abs(x), 0, limit)
    t, square = 3 / (3 + a), a * a
    gauss = k.exp(-square) * (1 - k.fma(a, a, -square))  # The factor undoes rounding `square`.
    tail = _polynomial(k, t + t - 1, form.erfc) * t * gauss
    return k.where(k.lt(x, 0), 2 - tail, tail)


def _or_libm(k: Kernel, quick: Reg, holds: Reg, op: str, *args: Reg) -> Reg:
    """The quick result where it holds. If any lane needs libm, it is called for every lane."""
    result = k.array(1, vector=quick.vector)
    result[0] = quick
    fails = k.where(holds, 0.0, 1.0)
    with k.when(k.reduce("add", fails) if fails.vector else fails):
        result[0] = k.where(holds, quick, k.emit(op, list(args), "real", quick.vector))
    return result[0]


def _wave(k: Kernel, x: Reg, op: str, phase: float) -> Reg:
    """sin(x + π phase) = ±sin(x - π (n - phase)), and the sign is that of (-1)ⁿ."""
    form = FORMATS[k.real]
    n = _nearest(k, k.fma(x, 1 / pi, phase))
    r = x
    for piece in form.pi:
        r = k.fma(n - phase, -piece, r)
    r = k.where(k.eq(_nearest(k, n * 0.5) * 2, n), r, -r)
    series = [(-1) ** i / factorial(2 * i + 1) for i in range(1, form.sine_terms)]
    quick = k.fma(_polynomial(k, r * r, series) * (r * r), r, r)
    return _or_libm(k, quick, k.lt(k.abs(x), WAVE_LIMIT), op, x)


def _pow(k: Kernel, a: Reg, b: Reg) -> Reg:
    power = b * k.log(a)
    return _or_libm(k, k.exp(power), k.lt(k.abs(power), POWER_LIMIT), "pow", a, b)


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
