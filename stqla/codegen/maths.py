"""Elementary functions from arithmetic alone, for vectors. LLVM would call libm lane by lane."""

from collections.abc import Sequence
from math import comb, factorial, inf, log, nan, perm, pi, sqrt

from stqla.codegen.formats import FORMATS, WAVE_LIMIT
from stqla.codegen.kernel import Kernel, Operand, Reg
from stqla.primitives import Rule

NEGLIGIBLE = 60  # Beyond ±60, either 1 or exp(x) is lost in the sum of the two.
POWER_LIMIT = 4  # The error of exp(b log a) grows with |b log a|. Beyond this it needs more digits.
OUT_OF_RANGE = 1000  # Beyond ±1000, exp(x) is 0 or infinite in any format.
PADE_DEGREES = {"f32": 3, "f64": 6}  # at which the quotient is exact to a tenth of a last place
# log 2 in two parts. The first is short, so that its product with an exponent is exact.
LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469058277e-4


def _polynomial(k: Kernel, x: Reg, coefficients: Sequence[Operand]) -> Reg:
    result = k.cast(coefficients[-1], "real")
    for coefficient in reversed(coefficients[:-1]):
        result = k.fma(result, x, coefficient)
    return result


def _quick_polynomial(k: Kernel, x: Reg, coefficients: Sequence[float]) -> Reg:
    """A polynomial in x² of pairs of terms, so that half as many operations wait for each other."""
    pairs = [_polynomial(k, x, coefficients[i : i + 2]) for i in range(0, len(coefficients), 2)]
    return _polynomial(k, x * x, pairs)


def _odd_series(k: Kernel, x: Reg, coefficients: Sequence[float]) -> Reg:
    """x, plus x³ times a polynomial in x²."""
    return k.fma(_polynomial(k, x * x, coefficients) * (x * x), x, x)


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


def _reduce_exp(k: Kernel, x: Reg, sign: int = 1) -> tuple[Reg, Reg, Reg]:
    """A whole n, 2ⁿ if that is in range, and a small r such that exp(sign x) = 2ⁿ exp(sign r)."""
    shifted = k.fma(x, sign / log(2), _rounder(k))
    n = shifted - _rounder(k)
    return n, k.raise_bits(shifted), k.fma(n, -sign * LN2_LOW, k.fma(n, -sign * LN2_HIGH, x))


def _split_exp(k: Kernel, x: Reg) -> tuple[Reg, Reg, Reg]:
    """A whole n, 2ⁿ if that is in range, and a small p such that exp(x) = 2ⁿ (1 + p)."""
    n, scale, r = _reduce_exp(k, x)
    return n, scale, k.fma(_quick_polynomial(k, r, FORMATS[k.real].exp), r * r, r)


def _exp(k: Kernel, x: Reg) -> Reg:
    digits, top, *_ = FORMATS[k.real]
    n, _, p = _split_exp(k, _clamp(k, x, -(top + digits + 1) * log(2), (top + 2) * log(2)))
    return _ldexp(k, p + 1, n)


def _sigmoid(k: Kernel, x: Reg) -> Reg:
    """A sigmoid divides anyway, so exp(r) is Padé's quotient, which has far fewer terms than a
    polynomial. Where the result would be subnormal, 2ⁿ is infinite and it comes out as 0."""
    overflow, degree = (FORMATS[k.real].max_exponent + 1) * log(2), PADE_DEGREES[k.real]
    _, scale, r = _reduce_exp(k, _clamp(k, x, -overflow, NEGLIGIBLE), -1)
    terms = [comb(degree, i) / perm(2 * degree, i) for i in range(degree + 1)]
    even, odd = (_polynomial(k, r * r, terms[first::2]) for first in (0, 1))
    above, below = k.fma(r, odd, even), k.fma(-r, odd, even)
    return above / k.fma(scale, below, above)


def _moderate_expm1(k: Kernel, x: Reg) -> Reg:
    """expm1 of an x that is at most NEGLIGIBLE."""
    _, scale, p = _split_exp(k, _clamp(k, x, -NEGLIGIBLE, NEGLIGIBLE))
    return k.fma(scale, p, scale - 1)


def _expm1(k: Kernel, x: Reg) -> Reg:
    return k.where(k.gt(x, NEGLIGIBLE), k.exp(x), _moderate_expm1(k, x))


def _tanh(k: Kernel, x: Reg) -> Reg:
    """e / (e + 1) for e = expm1(2|x|) / 2. Loops wait for this, so its chain of operations is
    short. log 2 needs no second part, since the larger n is, the less its error matters."""
    size = k.abs(x)
    size = k.where(k.gt(size, NEGLIGIBLE / 2), NEGLIGIBLE / 2, size)
    shifted = k.fma(size, 2 / log(2), _rounder(k))
    scale, r = k.raise_bits(shifted), k.fma(shifted - _rounder(k), -log(2) / 2, size)
    series = _quick_polynomial(k, r, [c * 2 ** (i + 1) for i, c in enumerate(FORMATS[k.real].exp)])
    e = k.fma(scale * (r * r), series, k.fma(scale, r, k.fma(scale, 0.5, -0.5)))
    return k.copysign(e, x) / (e + 1)


def _small_log1p(k: Kernel, f: Reg) -> Reg:
    """log(1 + f) for f from -1/2 to 1. It equals 2 atanh(s), and 2s = f - sf."""
    s = f / (f + 2)
    series = FORMATS[k.real].atanh
    return k.fma(s, k.fma(_polynomial(k, s * s, series), s * s, -f), f)


def _split_log(k: Kernel, x: Reg) -> tuple[Reg, Reg]:
    """A whole n and a small f such that x = 2ⁿ (1 + f)."""
    n = k.where(k.lt(x, 1), k.exponent(x * 2.0**64) - 64, k.exponent(x))  # x may be subnormal
    m = _ldexp(k, x, -n)
    high = k.gt(m, sqrt(2))
    return k.where(high, n + 1, n), k.where(high, m * 0.5, m) - 1


def _log(k: Kernel, x: Reg) -> Reg:
    n, f = _split_log(k, x)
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


def _erf(k: Kernel, x: Reg) -> Reg:
    near = k.fma(_polynomial(k, x * x, FORMATS[k.real].erf), x, x)
    return k.where(k.lt(k.abs(x), 1), near, k.copysign(1 - k.erfc(k.abs(x)), x))


def _atan(k: Kernel, x: Reg) -> Reg:
    a = k.abs(x)
    steep = k.gt(a, 1)
    t = k.where(steep, 1 / a, a)
    angle = _odd_series(k, t, FORMATS[k.real].atan)
    return k.copysign(k.where(steep, pi / 2 - angle, angle), x)


def _or_libm(k: Kernel, quick: Reg, fails: Reg, op: str, *args: Reg) -> Reg:
    """The quick result unless it fails. If any lane needs libm, it is called for every lane."""
    result = k.array(1, vector=quick.vector)
    result[0] = quick
    with k.when(k.anywhere(fails)):
        result[0] = k.where(fails, k.emit(op, list(args), "real", quick.vector), quick)
    return result[0]


def _less_half_turns(k: Kernel, x: Reg, n: Reg) -> Reg:
    """x - nπ, where 2n is whole."""
    for piece in FORMATS[k.real].pi:
        x = k.fma(n, -piece, x)
    return x


def _small_sin(k: Kernel, x: Reg) -> Reg:
    """For |x| up to π/2."""
    terms = range(1, FORMATS[k.real].sine_terms)
    return _odd_series(k, x, [(-1) ** i / factorial(2 * i + 1) for i in terms])


def _wave(k: Kernel, x: Reg, op: str, phase: float) -> Reg:
    """sin(x + π phase) = ±sin(x - π (n - phase)), and the sign is that of (-1)ⁿ."""
    n = _nearest(k, k.fma(x, 1 / pi, phase))
    r = _less_half_turns(k, x, n - phase)
    r = k.where(k.eq(_nearest(k, n * 0.5) * 2, n), r, -r)
    return _or_libm(k, _small_sin(k, r), k.ge(k.abs(x), WAVE_LIMIT), op, x)


def _tan(k: Kernel, x: Reg) -> Reg:
    """A quarter turn away, the tangent is minus the cotangent."""
    n = _nearest(k, x * (2 / pi)) * 0.5
    r = _less_half_turns(k, x, n)
    terms = range(FORMATS[k.real].sine_terms - 1)
    sin = _small_sin(k, r)
    cos = _polynomial(k, r * r, [(-1) ** i / factorial(2 * i) for i in terms])
    even = k.eq(_nearest(k, n), n)
    quick = k.where(k.eq(x, 0), x, k.where(even, sin, -cos) / k.where(even, cos, sin))
    return _or_libm(k, quick, k.ge(k.abs(x), WAVE_LIMIT), "tan", x)


def _round(k: Kernel, x: Reg) -> Reg:
    """LLVM's own rounding would call libm on a processor with only SSE2."""
    a, whole = k.abs(x), 2.0 ** (FORMATS[k.real].digits - 1)  # From here on, every number is whole.
    return k.copysign(k.where(k.lt(a, whole), (a + whole) - whole, a), x)


def _floor(k: Kernel, x: Reg) -> Reg:
    n = k.round(x)
    return k.where(k.gt(n, x), n - 1, n)


def _halves(k: Kernel, x: Reg) -> tuple[Reg, Reg]:
    """Two parts of x, each with half its digits, so that a product of two such parts is exact.

    This is Veltkamp's splitting. It stands in for a fused `fma`, which some processors lack.
    """
    scaled = x * (2.0 ** -(-FORMATS[k.real].digits // 2) + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _fmod(k: Kernel, a: Reg, b: Reg) -> Reg:
    """The result is exact, because the rounding error of the product n b is subtracted too."""
    digits, top, *_ = FORMATS[k.real]
    size, unit = k.abs(a), k.abs(b)
    n = _nearest(k, size / unit)
    product = n * unit
    lost = -product
    for part_of_n in _halves(k, n):
        for part_of_unit in _halves(k, unit):
            lost = k.fma(part_of_n, part_of_unit, lost)
    r = (size - product) - lost
    quick = k.copysign(k.where(k.lt(r, 0), r + unit, r), a)
    # A divisor of 0, as in the lanes beyond an axis, has given NaN already.
    many = k.gt(k.where(k.eq(b, 0), 0, size), unit * 2.0 ** (digits - 3))
    fails = k.gt(k.where(many, inf, size + unit), 2.0 ** (top - digits))
    return _or_libm(k, quick, fails, "fmod", a, b)


def _long_log(k: Kernel, x: Reg) -> tuple[Reg, Reg]:
    """The logarithm of a positive, finite x in two parts, of which the first is short."""
    n, f = _split_log(k, x)
    s = f / (f + 2)
    (head, _), (f_high, f_low) = _halves(k, s), _halves(k, f)
    # What `head` lacks of the exact quotient, where 1 - s is 2 / (f + 2).
    twice_tail = k.fma(-head, f_low, k.fma(-head, f_high, f - 2 * head)) * (1 - s)
    series = [2 / (2 * i + 1) for i in range(1, FORMATS[k.real].log_terms)]
    rest = k.fma(n, LN2_LOW, k.fma(_polynomial(k, s * s, series) * (s * s), s, twice_tail))
    high, _ = _halves(k, k.fma(n, LN2_HIGH, 2 * head) + rest)
    return high, (k.fma(n, LN2_HIGH, -high) + 2 * head) + rest


def _long_power(k: Kernel, a: Reg, b: Reg) -> tuple[Reg, Reg]:
    """A power and a factor such that a ** b is exp(power) times the factor, for any a and b."""
    size, huge = k.abs(a), 2.0 ** (FORMATS[k.real].digits + 12)
    b = _clamp(k, b, -huge, huge)  # Beyond this, every result is 0, 1 or infinite.
    (high, low), (b_high, b_low) = _long_log(k, size), _halves(k, b)
    exact, rest = b_high * high, k.fma(b_low, high, b * low)
    power = exact + rest
    factor = k.where(k.lt(k.abs(power), OUT_OF_RANGE), 1 + ((exact - power) + rest), 1)
    # Where the base is 0, infinite or NaN, or the exponent is NaN, the factor is the whole result.
    limit = k.where(k.gt(b, 0), size, k.where(k.lt(b, 0), 1 / size, b + 1))
    finite = k.lt(k.abs(b * k.log(size)), inf)
    power, factor = k.where(finite, power, 0), k.where(finite, factor, limit)
    # A negative base keeps its sign in an odd power, and has no power that is not whole.
    signed = k.where(k.eq(k.round(b * 0.5) * 2, b), factor, k.copysign(factor, a))
    unsigned = k.where(k.lt(k.where(finite, a, 0), 0), nan, factor)
    return power, k.where(k.eq(a, 1), 1, k.where(k.eq(k.round(b), b), signed, unsigned))


def _pow(k: Kernel, a: Reg, b: Reg) -> Reg:
    power = b * k.log(k.abs(a))
    plain = k.lt(k.where(k.gt(a, 0), k.abs(power), inf), POWER_LIMIT)
    parts = k.array(2, vector=power.vector)
    parts[0], parts[1] = power, 1
    with k.when(k.anywhere(k.eq(plain, 0))):
        for i, part in enumerate(_long_power(k, a, b)):
            parts[i] = k.where(plain, parts[i], part)
    return k.exp(parts[0]) * parts[1]


MATHS: dict[str, Rule] = {
    "exp": _exp,
    "expm1": _expm1,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "logsigmoid": lambda k, x: k.min(x, 0) - _small_log1p(k, k.exp(-k.abs(x))),
    "unit_elu": lambda k, x: k.where(k.ge(x, 0), x, _moderate_expm1(k, x)),
    "tanh": _tanh,
    "log": _log,
    "log1p": _log1p,
    "erf": _erf,
    "erfc": _erfc,
    "sin": lambda k, x: _wave(k, x, "sin", 0.0),
    "cos": lambda k, x: _wave(k, x, "cos", 0.5),
    "tan": _tan,
    "atan": _atan,
    "pow": _pow,
    "round": _round,
    "floor": _floor,
    "ceil": lambda k, x: -k.floor(-x),
    "fmod": _fmod,
}
