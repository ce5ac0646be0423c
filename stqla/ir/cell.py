"""A cell as its users hold it: the typed IR, which can also be bound to sizes and printed."""

from functools import cached_property
from typing import Protocol

from stqla.ir import binding, derivative, latex, printer
from stqla.ir.binding import Binding
from stqla.ir.sizes import Key
from stqla.ir.typed import Definition, Param, TypedCell

__all__ = ["Binding", "Cell", "Definition", "Param"]


class Origin(Protocol):
    """What a cell was written as, before its functions, instances and splits were written out."""

    cell: "Cell"  # at its default counts

    def source(self, cell: "Cell") -> str: ...
    def unrolled(self, binding: Binding) -> "Cell": ...
    def counted(self, binding: Binding) -> list[Key]: ...


class Cell(TypedCell):
    """A recurrent cell. Two are equal if they print alike, whatever their comments and layout."""

    # These are not dataclass fields, so that a changed copy from `replace` does not inherit them.
    origin: Origin | None = None
    unrolled_for: Binding | None = None  # if it is not at its default counts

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
        choices = (input_size, hidden_size, sizes or {}, consts or {}, layer, layers)
        if self.origin is None:
            return binding.bind(self, *choices)
        # The numbers decide the unrolling. But an `iterate` in a default changes a number in turn,
        # so this goes on until the two agree.
        cell, own = self, binding.bind(self, *choices, check=False)
        found = own
        while (unrolled := self.unrolled(found)) is not cell:
            cell, found = unrolled, binding.bind(unrolled, *choices, check=False)
        found = binding.bind(cell, *choices)
        return Binding(own.sizes | found.sizes, own.consts | found.consts)

    def unrolled(self, binding: Binding) -> "Cell":
        """The cell with each `iterate` at a layer's own count: itself, if none differs."""
        return self.origin.unrolled(binding) if self.origin else self

    def counted(self, binding: Binding) -> list[Key]:
        """The sizes and constants that decide a layer's unrolling."""
        return self.origin.counted(binding) if self.origin else []

    @property
    def core(self) -> "Cell":
        """The same cell with each `grad` written out, in equations with hidden names."""
        return self._differentiated or self

    @cached_property
    def _differentiated(self) -> "Cell | None":
        return derivative.write_out(self)

    @cached_property
    def _printed(self) -> str:
        return self.origin.source(self) if self.origin else printer.source(self)

    def __str__(self) -> str:
        return self._printed

    def __repr__(self) -> str:
        return f"<{printer.header(self)}>"

    def _repr_latex_(self) -> str:
        """The equations, for a notebook."""
        return f"$${latex.aligned(latex.equations(self), 'aligned')}$$"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cell) and self._printed == other._printed

    def __hash__(self) -> int:
        return hash(self._printed)
