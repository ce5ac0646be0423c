"""Builds a cell from what was written, and builds it again where a layer's counts differ."""

from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from stqla.diagnostics import CellError, Diagnostic, distinct
from stqla.expansion import written
from stqla.expansion.counts import Choice
from stqla.expansion.expand import Expansion
from stqla.expansion.library import Library
from stqla.ir.binding import Binding, bind, check_defaults
from stqla.ir.cell import Cell
from stqla.ir.elaborate import elaborate
from stqla.ir.numbers import Real
from stqla.ir.printer import shape, source
from stqla.ir.sizes import Key
from stqla.syntax.tree import WEIGHTS, CellTree

MOST_KEPT = 64  # unrollings of one cell


class _Unrolling(NamedTuple):
    read: dict[Key, Real | None]  # the numbers that the counts depend on
    counts: list[int]
    cell: Cell


class Written:
    """A cell as it was written. `cell` is its unrolling at the default counts of `iterate`.

    This is the `origin` of that cell and of the other unrollings, unless nothing was written out.
    """

    def __init__(self, library: Library, tree: CellTree) -> None:
        self._library, self._tree = library, tree
        self._text = library.files.text
        expansion = Expansion(library, tree, choice := Choice())
        cell = self._elaborate(expansion)
        if inferred := _inferred_defaults(cell, expansion.counts.read):
            expansion = Expansion(library, tree, choice := Choice(inferred=inferred))
            cell = self._elaborate(expansion)
        check_defaults(cell.core)
        if expansion.counts.skips:
            # What a count of 0 leaves out is still the cell's, since another count needs it.
            whole = self._elaborate(Expansion(library, tree, choice._replace(nonzero=True)))
            cell = replace(_widened(cell, whole), warnings=whole.warnings)
        warnings = distinct([*cell.warnings, *self._warnings_of_callees(expansion.tree, cell)])
        self.cell = cell if warnings == cell.warnings else replace(cell, warnings=warnings)
        self._made = [space for space in cell.sizes if space not in expansion.spaces]  # for joins
        self._first = _Unrolling(expansion.counts.read, expansion.counts.found, self.cell)
        self._others = deque[_Unrolling](maxlen=MOST_KEPT)
        # Only the written form can leave the space of a join unnamed, as it was.
        if self._made or not expansion.is_plain:
            self.cell.origin = self

    def source(self, cell: Cell) -> str:
        """The cell as source. Any unrolling but the default is written out, so each is distinct."""
        if cell is not self.cell:
            return source(cell)
        return written.source(self._library, self._tree, cell, self._made)

    def unrolled(self, binding: Binding) -> Cell:
        return self._unrolling(binding).cell

    def counted(self, binding: Binding) -> list[Key]:
        return list(self._unrolling(binding).read)

    def _unrolling(self, binding: Binding) -> _Unrolling:
        known = [self._first, *self._others]
        for each in known:
            if all(n is not None and n == binding.get(key) for key, n in each.read.items()):
                return each
        try:
            expansion = Expansion(self._library, self._tree, Choice(binding))
            if expansion.tree.faults:
                raise CellError(*expansion.tree.faults)
            counts = expansion.counts
            same = (each.cell for each in known if each.counts == counts.found)
            cell = next(same, None) or self._unroll(expansion)
        except CellError as error:
            raise self._library.files.error(*error.faults) from None
        if cell is not self.cell:
            cell.origin, cell.unrolled_for = self, binding
        self._others.append(found := _Unrolling(counts.read, counts.found, cell))
        return found

    def _unroll(self, expansion: Expansion) -> Cell:
        cell = self._elaborate(expansion)
        for name, param in cell.params.items():
            if name not in self.cell.params or shape(param) != shape(self.cell.params[name]):
                message = f"`{name}` is not the same parameter at every count of `iterate`"
                raise cell.error(message, param.span, "state its shape, and use it at the default")
        return _widened(cell, self.cell)

    def _elaborate(self, expansion: Expansion) -> Cell:
        return elaborate(expansion.tree, self._text, self._library.files.name, self._library.stored)

    def _warnings_of_callees(self, flat: CellTree, cell: Cell) -> list[Diagnostic]:
        """The warnings that each callee gives on its own, if any part of it has been dropped.

        To be dropped from this cell is no fault, since a caller may leave an output unused.
        """
        kept = {*cell.equations, *cell.params}
        dropped = [s.name for s in flat.of_kind("equation", *WEIGHTS) if s.name not in kept]
        dropped += [s.name for s in flat.of_kind("init") if s.name not in cell.inits]
        holders = (flat.instances.get(name.rpartition(".")[0]) for name in dropped)
        suspects = {instance.definition for instance in holders if instance}
        warnings: list[Diagnostic] = []
        for callee in self._library.needed(self._tree) if suspects else ():
            if callee.span in suspects and isinstance(callee, CellTree):
                with suppress(CellError):  # It may be valid only with the keywords of its calls.
                    alone = Expansion(self._library, callee, Choice(nonzero=True))
                    warnings += self._elaborate(alone).warnings
        return warnings


def _inferred_defaults(cell: Cell, read: dict[Key, Real | None]) -> Binding | None:
    """The cell's defaults, if inference has found a size that some count needed and lacked."""
    if unknown := [key for key, value in read.items() if value is None]:
        with suppress(CellError):  # The cell may be valid only in a stack.
            defaults = bind(cell, None, None, {}, {}, layer=0, layers=1, check=False)
            if any(defaults.get(key) is not None for key in unknown):
                return defaults
    return None


def _widened(cell: Cell, whole: Cell) -> Cell:
    """The cell with all the parameters and spaces of another unrolling, in that one's order."""
    params, sizes = whole.params | cell.params, whole.sizes | cell.sizes
    return replace(cell, params=params, sizes=sizes, spans=whole.spans | cell.spans)
