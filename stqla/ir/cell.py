"""A cell after elaboration: every name resolved, and every space and shape known."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from stqla.diagnostics import CellError, Diagnostic, Span
from stqla.ir.graph import Axes, Graph
from stqla.ir.nodes import Typed


class Definition(NamedTuple):
    """The right-hand side of a statement. Equal expressions are one, so spans live beside it."""

    expr: Typed
    axes: Axes  # of the name that it defines; `expr` is broadcast to them
    span: Span  # of that name
    spans: tuple[Span, ...]  # of each node in `postorder(expr)`
    stated: bool  # whether the axes were annotated


@dataclass(frozen=True)
class Param:
    """A parameter or buffer. A matrix maps (*per, *source) to (*per, *axes)."""

    name: str
    axes: Axes
    span: Span
    source: Axes | None = None  # None for a vector or a scalar
    per: Axes = ()
    symmetric: bool = False
    learned: bool = True
    initial: Typed | None = None  # stqla.ir.nodes lists what it can be made of

    def shape(self, sizes: dict[str, int]) -> tuple[int, ...]:
        """The stored shape. A matrix is (out, in), or (blocks, out, in) with `per`."""
        if self.source is None:
            return tuple(sizes[axis] for axis in self.axes)
        sides = (self.per, self.axes, self.source) if self.per else (self.axes, self.source)
        return tuple(prod(sizes[axis] for axis in side) for side in sides)


@dataclass(frozen=True)
class Binding:
    """The numbers that make a cell one layer: every size, and every constant."""

    sizes: dict[str, int]
    consts: dict[str, Fraction | float]


@dataclass(frozen=True, eq=False, repr=False)
class Cell:
    """A recurrent cell. Two are equal if they print alike, whatever their comments and layout."""

    name: str
    text: str  # `parse(text, name=name)` gives this cell again
    inputs: dict[str, Axes]
    outputs: dict[str, Axes]
    params: dict[str, Param]  # in the order declared, without those that reach no output
    graph: Graph
    equations: dict[str, Definition]  # in the order written, without those that reach no output
    order: tuple[str, ...]  # the equations, each after those that it reads with no delay
    inits: dict[str, Definition]
    consts: dict[str, Definition]  # each declared constant's default
    sizes: dict[str, Definition | None]  # each space's default, in the order of inferred axes
    spans: dict[str, Span]  # where each name is declared
    span: Span  # of the cell's name
    file: str
    warnings: tuple[Diagnostic, ...]

    def bind(
        self,
        input_size: int | None,
        hidden_size: int | None,
        sizes: dict[str, int] | None = None,
        consts: dict[str, float] | None = None,
        *,
        layer: int = 0,
        layers: int = 1,
    ) -> Binding:
        """Every size and constant of one layer. A size that is None is not given."""
        from stqla.ir.binding import bind

        given = {"layer": layer, "layers": layers}
        return bind(self, input_size, hidden_size, sizes or {}, consts or {}, given)

    def error(self, message: str, span: Span | None = None, help: str = "") -> CellError:
        """A fault in this cell, shown at its name unless there is a better place."""
        fault = Diagnostic(message, span or self.span, help)
        return CellError(fault, text=self.text, file=self.file)

    @cached_property
    def _printed(self) -> str:
        from stqla.ir.printer import source

        return source(self)

    def __str__(self) -> str:
        return self._printed

    def __repr__(self) -> str:
        return f"<{self._printed.splitlines()[0]}>"

    def _repr_latex_(self) -> str:
        """The equations, for a notebook."""
        from stqla.display.latex import aligned, equations

        return f"$${aligned(equations(self), 'aligned')}$$"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cell) and self._printed == other._printed

    def __hash__(self) -> int:
        return hash(self._printed)

    def __reduce__(self) -> tuple[Any, ...]:
        from stqla.catalog import read

        # The text outlives any change to the IR.
        return read, (self.text, self.name, self.file)
