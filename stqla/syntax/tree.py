"""The syntax tree: what was written and where, with no name looked up yet."""

from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from types import MappingProxyType
from typing import NamedTuple

from stqla.diagnostics import Diagnostic, Span

# Kinds of statement.
PORTS = ("input", "output")
WEIGHTS = ("param", "buffer")

SHAPES = ("scalar", "symmetric")  # These stand where the name of a space does, but are not spaces.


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

    given       a name          none; it has its built-in meaning, whatever the cell declares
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

    Three more exist only until expansion: a `def`, whose `parts` are its arguments; a `use`, whose
    name is in quotes if it is a path; and an equation with several targets, which are its `parts`.

    Expansion adds the kind `space`. That is a `size` of an instance which has a parameter or an
    equation of the same name, as a cell with `param H` does.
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

    @property
    def port_shape(self) -> Annotation:
        """The shape of an input or an output, which are in X and H unless they say otherwise."""
        default = Expression("name", self.span, "X" if self.kind == "input" else "H")
        return self.shape or Annotation((default,))


class Instance(NamedTuple):
    """A call of another cell, whose statements have been copied in under names such as `u.W`."""

    call: Span
    definition: Span
    chosen: frozenset[str]  # its spaces whose sizes the call's keywords give
    aliases: dict[str, str]  # its spaces that stand for one of the caller's, as `u.H` may for `H`


class CellTree(NamedTuple):
    name: str
    span: Span  # of the name
    statements: list[Statement]  # the header's inputs and outputs come first
    faults: list[Diagnostic]  # of the statements that did not parse, which are left out
    unclear: set[str]  # the names that those statements may have been about
    instances: Mapping[str, Instance] = MappingProxyType({})

    def of_kind(self, *kinds: str) -> list[Statement]:
        return [each for each in self.statements if each.kind in kinds]

    def names(self) -> set[str]:
        """Those that its statements are about, other than functions."""
        return {each.name for s in self.statements if s.kind != "def" for each in s.kept}

    def spaces(self) -> dict[str, Statement]:
        """A `size` statement for each space, in the order that inferred axes take.

        X and H always exist, and the header brings in any others that it names.
        """
        stated: dict[str, Statement] = {}
        for size in self.of_kind("size", "space"):
            stated.setdefault(size.name, size)
        implied = {name: Statement("size", name, self.span) for name in ("X", "H")}
        for port in self.of_kind(*PORTS):
            for axis in port.port_shape.axes:
                if axis.text not in stated and axis.text not in SHAPES:
                    implied.setdefault(axis.text, Statement("size", axis.text, axis.span))
        return implied | stated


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


MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


def mirror(comparison: Expression) -> Expression:
    """The same bound, read from its other side."""
    return comparison._replace(text=MIRRORED[comparison.text], args=comparison.args[::-1])


def is_current(term: Expression) -> bool:
    """Whether it is `v` or `v[t]`."""
    return term.form in ("name", "timed") and not term.args


def is_hidden(name: str) -> bool:
    """Whether the compiler made the name up, as it does for an argument: `q._unit.v`."""
    return "._" in name


class FreshNames:
    """Called with a stem, it gives the stem, then `stem2`, `stem3` and so on, but no taken name."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken, self._last = set(taken), dict[str, int]()

    def __call__(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._last[stem] = self._last.get(stem, 1) + 1
            name = f"{stem}{self._last[stem]}"
        self._taken.add(name)
        return name
