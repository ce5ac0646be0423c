"""The syntax tree: what was written and where, with no name looked up yet."""

from fractions import Fraction
from typing import NamedTuple

from stqla.diagnostics import Diagnostic, Span


class Expression(NamedTuple):
    """An expression.

    form        text            args
    number
    name        the name
    timed       the name        k in `v[t-k]`, and none in `v[t]`
    transposed  the name
    call        the function    its arguments
    operator    its symbol      one or two operands
    tuple                       its items
    """

    form: str
    span: Span
    text: str = ""
    args: tuple["Expression", ...] = ()
    number: Fraction = Fraction(0)


class Annotation(NamedTuple):
    """An annotation: `axes`, or for a matrix `source -> axes per blocks`."""

    axes: tuple[Expression, ...]
    source: tuple[Expression, ...] | None = None
    per: tuple[Expression, ...] = ()


class Statement(NamedTuple):
    """What the source says about one name. `param a, b` gives two of these.

    The kinds are input, output, param, buffer, const, size, init and equation.
    """

    kind: str
    name: str
    span: Span  # of the name
    shape: Annotation | None = None
    value: Expression | None = None


class CellTree(NamedTuple):
    name: str
    span: Span  # of the name
    statements: list[Statement]  # the header's inputs and outputs come first
    faults: list[Diagnostic]  # of the statements that did not parse, which are left out
    unclear: set[str]  # the names that those may have been about
