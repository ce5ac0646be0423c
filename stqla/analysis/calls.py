"""Functions in the algebra's expressions."""

from sympy import Expr, Function


def call(name: str, *args: Expr) -> Expr:
    """A function that SymPy leaves alone: a primitive, its slope `name'`, or a kind of node."""
    return Function(name)(*args)


def called(expr: Expr) -> str:
    return expr.func.__name__ if expr.is_Function else ""
