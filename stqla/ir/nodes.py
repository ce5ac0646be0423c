"""The typed SymPy IR: inert expressions that keep what was written, and know their axes.

SymPy's own operators simplify as they are built, which erases what typing needs: `x - x` is 0.
These nodes do nothing. All that they hold is in `args`, so they survive `xreplace` and pickle.

Every node has `name`, `axes` and `operands`. An equation or an `init` is made of Number, Const,
Size, Input, Parameter, Variable, Delay, MatMul and Apply.

A parameter's initial value is made of Number, Const, Size, Parameter, Apply (`outer` and the
coordinatewise primitives, without `dropout`), Index, Draw and, for a matrix, Weights. It is
computed for each entry of the parameter, and an operand is broadcast by name over the axes that
it lacks. For a matrix those are per + axes + source, and a name on both sides means the output.
"""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache
from math import inf
from typing import Any, TypeVar

from sympy import Basic, Expr, Rational, S, Tuple
from sympy.core.symbol import Str

T = TypeVar("T")

Axes = tuple[str, ...]
"""The spaces that index a value, in storage order. A scalar has none."""


@lru_cache(maxsize=4096, typed=True)
def _basic(field: Any) -> Basic:
    """A field as SymPy holds it. Text never goes through `sympify`, which would run it."""
    if isinstance(field, str):
        return Str(field)
    if isinstance(field, tuple):
        return Tuple(*map(Str, field), sympify=False)
    return Rational(field.numerator, field.denominator)


def _names(field: Tuple) -> Axes:
    return tuple([name.name for name in field.args])


class Typed(Expr):
    """`Typed(name, axes, *operands)`. Some kinds have one more field, after the axes."""

    __slots__ = ()
    is_commutative = True
    is_number = False
    _fields = 2

    def __new__(cls, *args: Any) -> "Typed":
        node = Expr.__new__(cls, *[arg if isinstance(arg, Basic) else _basic(arg) for arg in args])
        hash(node)  # SymPy caches it; computed later, it would recurse through a long sum
        return node

    @property
    def name(self) -> str:
        return self.args[0].name

    @property
    def axes(self) -> Axes:
        return _names(self.args[1])

    @property
    def operands(self) -> tuple["Typed", ...]:
        return self.args[self._fields :]

    def _sympystr(self, printer: Any) -> str:
        from stqla.ir.printer import expression

        return expression(self)


class Number(Typed):
    """`Number("", (), value)`: an exact literal. `inf` and `pi` have their names."""

    _fields = 3

    @property
    def value(self) -> Fraction | float:
        """A float only when infinite."""
        value = self.args[2]
        return inf if value is S.Infinity else Fraction(value.p, value.q)


class Const(Typed):
    """The constant `name`."""


class Size(Typed):
    """The size of the space `name`, as a number."""


class Input(Typed):
    """The input `name`, at this step."""


class Variable(Typed):
    """The value of the equation `name`, at this step."""


class Parameter(Typed):
    """The vector or scalar parameter or buffer `name`."""


class Delay(Typed):
    """`Delay(name, axes, steps)`: an input or an equation, some steps back."""

    _fields = 3

    @property
    def steps(self) -> int | str:
        """A whole number, or the name of a constant."""
        steps = self.args[2]
        return steps.name if isinstance(steps, Str) else int(steps)


class MatMul(Typed):
    """`MatMul(name, axes, transposed, operand)`: the matrix `name`, applied."""

    _fields = 3

    @property
    def transposed(self) -> bool:
        return bool(self.args[2])


class Apply(Typed):
    """`Apply(name, axes, over, *operands)`: the primitive `name`."""

    _fields = 3

    @property
    def over(self) -> Axes:
        """The axes whose coordinates it mixes."""
        return _names(self.args[2])


class Index(Typed):
    """`index(N)`: 0 to N - 1, along its one axis `name`."""


class Draw(Typed):
    """An initialiser: `uniform(low, high)`, `normal(mean, std)`, `orthogonal` or `identity`.

    It fills the whole parameter, whatever its own `axes`, which are only those of its operands.
    Each that is written is drawn afresh, although equal ones are equal nodes. The last two have
    no operands, are only for matrices, and fill each block of a `per` matrix on its own.
    """


class Weights(Typed):
    """In a matrix's initial value, the entries of the earlier matrix `name`, of its shape."""


def postorder(root: Typed) -> list[Typed]:
    """Each written operation after its operands, left to right. Equal ones are not merged."""
    found, pending = [], [root]
    while pending:
        found.append(pending.pop())
        pending.extend(found[-1].operands)
    return found[::-1]


def fold(root: Typed, visit: Callable[[Any, Sequence[T]], T]) -> T:
    """`visit(node, its operands' results)` for the root. It does not recurse: any depth works."""
    stack: list[T] = []
    for node in postorder(root):
        first = len(stack) - len(node.operands)
        stack[first:] = [visit(node, stack[first:])]
    return stack[0]
