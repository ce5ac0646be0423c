"""How the operations and axes of a cell appear in SymPy's expressions."""

import operator
from collections.abc import Callable

from sympy import Expr, Function, Symbol

# The primitives that SymPy may simplify. Any other is a `call`.
OPERATORS: dict[str, Callable[..., Expr]] = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "mul": operator.mul,
    "outer": operator.mul,
    "div": operator.truediv,
}
_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")


def call(name: str, *args: Expr) -> Expr:
    """A function that SymPy leaves alone: a primitive, its slope `name'`, or a kind of node."""
    return Function(name)(*args)


def called(expr: Expr) -> str:
    """The name of the function, or nothing if the expression is no `call`."""
    return expr.func.__name__ if expr.is_Function else ""


def space(name: str) -> Symbol:
    """An axis, or its size. The assumption keeps it apart from a value that has the same name."""
    return Symbol(name, positive=True)


def numbered(stem: str, number: int) -> str:
    """A made-up name such as `u₁`. No name in a cell has a subscript."""
    return stem + str(number).translate(_SUBSCRIPTS)
