"""A cell as its users hold it: the typed IR, which can also be bound to sizes and printed."""

from functools import cached_property

from stqla.ir import binding, derivative, latex, printer
from stqla.ir.binding import Binding
from stqla.ir.typed import Definition, Param, TypedCell

__all__ = ["Binding", "Cell", "Definition", "Param"]


class Cell(TypedCell):
    """A recurrent cell. Two are equal if they print alike, whatever their comments and layout."""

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
        return binding.bind(self, input_size, hidden_size, sizes or {}, consts or {}, layer, layers)

    @property
    def core(self) -> "Cell":
        """The same cell with each `grad` written out, in equations with hidden names."""
        return self._differentiated or self

    @cached_property
    def _differentiated(self) -> "Cell | None":
        return derivative.write_out(self)

    @cached_property
    def _printed(self) -> str:
        return printer.source(self)

    def __str__(self) -> str:
        return self._printed

    def __repr__(self) -> str:
        return f"<{self._printed.splitlines()[0]}>"

    def _repr_latex_(self) -> str:
        """The equations, for a notebook."""
        return f"$${latex.aligned(latex.equations(self), 'aligned')}$$"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cell) and self._printed == other._printed

    def __hash__(self) -> int:
        return hash(self._printed)
