"""Complex expressions in terms of real ones, so that no interval is ever taken of a complex one."""

from collections.abc import Callable
from functools import reduce

from sympy import Add, Expr, Mul, S, Symbol

from stqla.analysis.algebra.intervals import Interval
from stqla.analysis.algebra.symbols import call, called
from stqla.primitives import PRIMITIVES

Pair = tuple[Expr, Expr]
"""A real part and an imaginary part."""


class ComplexAlgebra:
    """`short` names a long expression, and `range_of` bounds a real one."""

    def __init__(self, short: Callable[[Expr], Expr], range_of: Callable[[Expr], Interval]) -> None:
        self._short, self._range_of = short, range_of
        self._complex: dict[Expr, bool] = {}
        self._parts: dict[Expr, Pair] = {}
        self._moduli: dict[Expr, Expr] = {}

    def declare(self, symbol: Symbol, definition: Expr | None = None) -> None:
        """Notes that a symbol is complex. Its definition is read at once, so nothing recurses."""
        self._complex[symbol] = True
        if definition is not None:
            self._parts[symbol], self._moduli[symbol] = (
                self.parts(definition),
                self.modulus(definition),
            )

    def is_complex(self, expr: Expr) -> bool:
        if expr not in self._complex:
            rule = PRIMITIVES[called(expr)].complex if called(expr) in PRIMITIVES else ""
            inner = rule != "real" and any(map(self.is_complex, expr.args))
            self._complex[expr] = rule == "makes" or inner
        return self._complex[expr]

    def modulus(self, expr: Expr) -> Expr:
        """A real expression whose absolute value is the modulus."""
        if not self.is_complex(expr):
            return expr
        if expr not in self._moduli:
            self._moduli[expr] = self._short(self._find_modulus(expr))
        return self._moduli[expr]

    def _find_modulus(self, z: Expr) -> Expr:
        name, args = called(z), z.args
        if z.is_Mul:
            return Mul(*map(self.modulus, args))
        if z.is_Pow:
            return self.modulus(z.base) ** z.exp
        if name == "exp":
            return _exp(self.parts(args[0])[0])
        if name == "pow":  # Its base or its exponent is real.
            base, (real, imaginary) = args[0], self.parts(args[1])
            # A negative base has the angle π, which the imaginary part turns into a length.
            angle = call("arg", base) if self._range_of(base).low < 0 else 0
            return call(name, call("abs", self.modulus(base)), real) * _exp(-angle * imaginary)
        if name in ("conj", "stopgrad"):
            return self.modulus(args[0])
        if name in ("where", "reshape"):
            return call(name, *map(self.modulus, args))
        return call("sqrt", Add(*(part**2 for part in self.parts(z))))

    def parts(self, expr: Expr) -> Pair:
        if not self.is_complex(expr):
            return expr, S.Zero
        if expr not in self._parts:
            self._parts[expr] = self._shorter(self._split(expr))
        return self._parts[expr]

    def _split(self, z: Expr) -> Pair:
        name, args = called(z), z.args
        if name == "complex":
            return args[0], args[1]
        if z.is_Add:
            real, imaginary = zip(*map(self.parts, args), strict=True)
            return Add(*real), Add(*imaginary)
        if z.is_Mul:
            return reduce(self._times, map(self.parts, args))
        if z.is_Pow:
            a, b = reduce(self._times, [self.parts(z.base)] * abs(int(z.exp)))
            return (a, b) if z.exp > 0 else (a / (a**2 + b**2), -b / (a**2 + b**2))
        if name in ("exp", "conj", "stopgrad"):
            a, b = self.parts(args[0])
            if name == "exp":
                return _exp(a) * call("cos", b), _exp(a) * call("sin", b)
            return a, -b if name == "conj" else b
        if name == "reshape":
            a, b = (call(name, part, *args[1:]) for part in self.parts(args[0]))
            return a, b
        return call("real", z), call("imag", z)

    def _times(self, left: Pair, right: Pair) -> Pair:
        (a, b), (c, d) = left, right
        return self._shorter((a * c - b * d, a * d + b * c))

    def _shorter(self, pair: Pair) -> Pair:
        return self._short(pair[0]), self._short(pair[1])


def _exp(real: Expr) -> Expr:
    return S.One if real == 0 else call("exp", real)
