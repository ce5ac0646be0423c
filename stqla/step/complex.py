"""Spells the primitives on complex values with real ones, so that no later stage meets one."""

from collections.abc import Callable
from math import inf, pi
from typing import Any, NamedTuple

from stqla.primitives import PRIMITIVES
from stqla.step.value import Shape, Value, m, union


class Complex(NamedTuple):
    """Both parts have the same axes, in some order. One that is None is exactly 0."""

    real: Value
    imag: Value | None = None

    def map(self, linear: Callable[[Value], Value]) -> "Complex":
        """Applies a function that takes 0 to 0, such as a slice or a sum, to each part."""
        return Complex(linear(self.real), self.imag and linear(self.imag))

    @property
    def parts(self) -> tuple[Value, Value]:
        """With the zeros written out."""
        return self.real, self.imag or m.spread(m.number(0, self.real.dtype), self.real.axes)


def apply(op: str, *args: Value | Complex, over: Shape = ()) -> Value | Complex:
    """As `m.apply`. The exponent of a complex base must be a whole `number`."""
    reals = [arg for arg in args if isinstance(arg, Value)]
    if len(reals) == len(args) and op not in ("imag", "complex"):
        return reals[0] if op in ("real", "conj") else m.apply(op, *reals, over=over)
    pairs = [arg if isinstance(arg, Complex) else Complex(arg) for arg in args]
    if PRIMITIVES[op].mixes:
        z = _mul(*pairs) if op == "dot" else pairs[0]
        return z.map(lambda part: m.apply("sum" if op == "dot" else op, part, over=over))
    axes = union([pair.real for pair in pairs])

    def widened(part: Value) -> Value:
        return part if len(part.axes) == len(axes) else m.spread(part, axes)

    result = _RULES[op](*pairs)
    return result.map(widened) if isinstance(result, Complex) else widened(result)


# Arithmetic on parts, in which None stands for 0.


def _plus(a: Value | None, b: Value | None) -> Any:
    return a + b if a and b else a or b


def _minus(a: Value | None, b: Value | None) -> Any:
    return a - b if a and b else a or (b and -b)


def _times(a: Value | None, b: Value | None) -> Any:
    return a and b and a * b


def _mul(a: Complex, b: Complex) -> Complex:
    return Complex(
        _minus(a.real * b.real, _times(a.imag, b.imag)),
        _plus(_times(a.real, b.imag), _times(a.imag, b.real)),
    )


def _scaled(z: Complex) -> tuple[Value, Value, Value]:
    """The size of z's larger part, and both parts in units of that, whose squares cannot overflow.

    The size cancels wherever it is used, so it needs no gradient. Where it is 0 or infinite, it
    decides the result alone.
    """
    real, imag = z.parts
    size = m.stopgrad(m.max(m.abs(real), m.abs(imag)))
    extreme = m.eq(size, 0) + m.eq(size, inf)
    unit = m.where(extreme, 1, size)
    return size, m.where(extreme, 1, real / unit), m.where(extreme, 0, imag / unit)


def _div(a: Complex, b: Complex) -> Complex:
    if not b.imag:
        return a.map(lambda part: part / b.real)
    size, real, imag = _scaled(b)
    square = real * real + imag * imag
    return _mul(a, Complex(real / square, -imag / square)).map(lambda part: part / size)


def _abs(z: Complex) -> Value:
    if not z.imag:
        return m.abs(z.real)
    size, real, imag = _scaled(z)
    return size * m.sqrt(real * real + imag * imag)


def _polar(radius: Value, angle: Value | None) -> Complex:
    return Complex(radius * m.cos(angle), radius * m.sin(angle)) if angle else Complex(radius)


def _exp(z: Complex) -> Complex:
    return _polar(m.exp(z.real), z.imag)


def _expm1(z: Complex) -> Complex:
    """Near 0, neither exp(x) - 1 nor cos(y) - 1 = -2 sin²(y / 2) is left to cancel."""
    if not z.imag:
        return z.map(m.expm1)
    half = m.sin(z.imag * 0.5)
    return Complex(m.expm1(z.real) * m.cos(z.imag) - 2 * (half * half), _exp(z).imag)


def _pow(base: Complex, exponent: Complex) -> Complex:
    if base.imag:
        assert exponent.real.op == "number"
        return _whole_power(base, int(exponent.real.number))
    a, (x, y) = base.real, exponent.parts
    if a.op == "number" and a.number > 0:
        return _polar(m.pow(a, x), y * m.log(a))
    # The logarithm of a negative number is log |a| + πi.
    size, turn = m.abs(a), m.lt(a, 0) * pi
    angle = y * m.log(m.where(m.eq(a, 0), 1, size)) + x * turn
    return _polar(m.pow(size, x) * m.exp(-y * turn), angle)


def _whole_power(z: Complex, n: int) -> Complex:
    one = Complex(m.number(1, z.real.dtype))
    z, result = _div(one, z) if n < 0 else z, one
    for bit in f"{abs(n):b}":
        result = _mul(result, result)
        result = _mul(result, z) if bit == "1" else result
    return result


def _where(test: Complex, a: Complex, b: Complex) -> Complex:
    holds = m.ne(test.real, 0) + m.ne(test.imag, 0) if test.imag else test.real
    imag = (a.imag or b.imag) and m.where(holds, a.imag or 0, b.imag or 0)
    return Complex(m.where(holds, a.real, b.real), imag)


_RULES: dict[str, Callable[..., Value | Complex]] = {
    "add": lambda a, b: Complex(a.real + b.real, _plus(a.imag, b.imag)),
    "sub": lambda a, b: Complex(a.real - b.real, _minus(a.imag, b.imag)),
    "neg": lambda z: z.map(m.neg),
    "mul": _mul,
    "outer": _mul,
    "div": _div,
    "pow": _pow,
    "exp": _exp,
    "expm1": _expm1,
    "abs": _abs,
    "where": _where,
    "stopgrad": lambda z: z.map(m.stopgrad),
    "complex": lambda a, b: Complex(a.real, b.real),
    "real": lambda z: z.real,
    "imag": lambda z: z.parts[1],
    "conj": lambda z: Complex(z.real, z.imag and -z.imag),
}
