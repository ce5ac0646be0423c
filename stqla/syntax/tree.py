"""The syntax tree: what was written and where, with no name looked up yet."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from types import MappingProxyType
from typing import NamedTuple

from stqla.diagnostics import Diagnostic, Span


class Expression(NamedTuple):
    """An expression.

    form        text            args
    number
    name        the name
    timed       the name        k in `v[t-k]`, and none in `v[t]`
    transposed                  the matrix
    call        the function    its arguments
    operator    its symbol      one or two operands
    tuple                       its items
    join                        its parts
    arrow                       both sides of `A -> B`, as an argument
    keyword     the keyword     its value, as an argument

    Expansion adds four forms. All but the first are the whole right side of an equation.

    given       a name          none; it has its built-in meaning, though the cell declares it
    piece                       a name, and the spaces that `split` cuts it into; `number` picks one
    enter       an instance     an argument, which becomes the input that this equation defines
    leave       an instance     the name of one of its outputs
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
    complex: bool = False
    static: bool = False


class Statement(NamedTuple):
    """What the source says about one name. `param a, b` gives two of these.

    The kinds are input, output, param, buffer, const, size, init, assume and equation. The value of
    an `assume` is one comparison, with the name on its left.

    Expansion removes the rest: a `def`, whose `parts` are its arguments; a `use`, whose name is in
    quotes if it is a path; and an equation with several targets, which are its `parts`. It adds
    `space`, which is the `size` of an instance that also has a value of that name.
    """

    kind: str
    name: str
    span: Span  # of the name
    shape: Annotation | None = None
    value: Expression | None = None
    parts: tuple["Statement", ...] = ()

    @property
    def targets(self) -> tuple["Statement", ...]:
        return self.parts or (self,)

    @property
    def kept(self) -> list["Statement"]:
        """The targets of an equation, without any `_` that stands among several."""
        return [each for each in self.parts if each.name != "_"] if self.parts else [self]


class Instance(NamedTuple):
    """A call of another cell, whose statements have been copied in under names such as `u.W`."""

    cell: str
    call: Span
    definition: Span
    chosen: frozenset[str]  # its spaces that keywords size, which no argument sizes again
    aliases: dict[str, str]  # its spaces that stand for one of the caller's, as `u.H` may for `H`


class CellTree(NamedTuple):
    name: str
    span: Span  # of the name
    statements: list[Statement]  # the header's inputs and outputs come first
    faults: list[Diagnostic]  # of the statements that did not parse, which are left out
    unclear: set[str]  # the names that those may have been about
    instances: Mapping[str, Instance] = MappingProxyType({})


class FileTree(NamedTuple):
    uses: list[Statement]
    functions: list[Statement]  # those before the first header
    cells: dict[str, CellTree]


def terms(root: Expression | None) -> Iterator[Expression]:
    """Each part of an expression, before its own parts and from right to left."""
    pending = [root] if root else []
    while pending:
        yield (term := pending.pop())
        pending += term.args


def is_hidden(name: str) -> bool:
    """Whether the compiler made the name up, as it does for an argument: `q._unit.v`."""
    return "._" in name
